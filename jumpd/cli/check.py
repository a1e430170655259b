import click

from jumpd.cli.shared import config_option, load_config
from jumpd.config import load
from jumpd.control.client import say
from jumpd.core.text import counted, printable


@click.command()
@config_option
def check(config: str | None) -> None:
    """Validate the config."""
    loaded = load_config(config)
    for warning in load.warnings(loaded):
        kind = "note" if warning.endswith(load.TERRAFORM_NOTE) else "warning"
        say(printable(f"jumpd: {kind}: {warning}", 1000))
    if not loaded.exists:
        click.echo(f"{loaded.path} does not exist, so the defaults apply")
        return
    parts = (counted(len(loaded.bastions), "bastion"), counted(len(loaded.routes), "route"))
    click.echo(f"{loaded.path} is valid: {', '.join(parts)}, {counted(len(loaded.forwards), 'forward')}")
