import click

from jumpd.cli.shared import ask, config_option, given, json_option, print_json, tunnel_options
from jumpd.control.client import caller_fields


@click.command()
@tunnel_options
@click.option("--listen", metavar="ADDR", help="[ADDRESS:]PORT. By default, a free port on loopback.")
@click.option("--allow", type=click.Choice(["owner", "all"]), help="Who may use the port (owner).")
@json_option
@config_option
@click.argument("host")
@click.argument("port")
def forward(as_json: bool, config: str | None, **fields: str | None) -> None:
    """Add a local port to the daemon, and print its address.

    Asking again gives the same port. It lasts until the daemon stops.
    """
    reply = ask(config, "forward", caller_fields() | given(fields), start=True)
    if as_json:
        print_json(
            {"listen": reply["listen"], "host": reply["host"], "port": int(reply["port"]), "to": reply["to"]}
        )
    else:
        click.echo(reply["listen"])
