import click

from jumpd.cli.shared import ask, config_option, given, json_option, print_json, tunnel_options
from jumpd.control.client import caller_fields


@click.command()
@tunnel_options
@click.option("--listen", metavar="ADDR", help="[ADDRESS:]PORT. By default, a free port on loopback.")
@click.option("--allow", type=click.Choice(["owner", "all"]), help="Who may use the port (owner).")
@click.option("--remove", metavar="ADDR", help="Drop the forward that listens on [ADDRESS:]PORT.")
@json_option
@config_option
@click.argument("host", required=False)
@click.argument("port", required=False)
def forward(remove: str | None, as_json: bool, config: str | None, **fields: str | None) -> None:
    """Add a local port to the daemon, and print its address.

    Asking again gives the same port. It lasts until --remove, or until the daemon stops.
    """
    if remove is not None:
        if given(fields):
            raise click.UsageError("--remove takes the forward's own address, and no host, port or settings")
        reply = ask(config, "remove_forward", {"listen": remove})
        text = f"removed the forward from {reply['listen']} to {reply['to']}; open tunnels go on"
    elif fields["port"] is None:
        raise click.UsageError("give a HOST and a PORT, or --remove ADDR")
    else:
        reply = ask(config, "forward", caller_fields() | given(fields), start=True)
        text = reply["listen"]
    if as_json:
        print_json(
            {"listen": reply["listen"], "host": reply["host"], "port": int(reply["port"]), "to": reply["to"]}
        )
    else:
        click.echo(text)
