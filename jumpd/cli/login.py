import click

from jumpd.cli.shared import ask, config_option
from jumpd.control.client import caller_fields
from jumpd.core.text import printable


@click.command()
@click.argument("hop")
@config_option
def login(hop: str, config: str | None) -> None:
    """Answer a bastion's prompts once, and keep its link.

    HOP may also be a route's name, or hops joined by commas.
    """
    reply = ask(config, "login", caller_fields() | {"hop": hop}, start=True)
    click.echo(printable(f"logged in to {reply['link']} as {reply['user']}; tunnels will share this link"))
