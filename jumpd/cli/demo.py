import click

from jumpd.cli.shared import config_option
from jumpd.control.client import CommandError

WITHIN = 60


@click.command()
@config_option
def demo(config: str | None) -> None:
    """Show the main job on embedded hosts.

    It needs no root, config or network, and touches none of your files.
    """
    import asyncio
    import logging
    import tempfile

    from jumpd.demo.show import show

    logging.disable()
    with tempfile.TemporaryDirectory(prefix="jumpd-demo-", dir="/tmp") as folder:
        try:
            asyncio.run(asyncio.wait_for(show(folder), WITHIN))
        except TimeoutError:
            raise CommandError(f"the demo did not end within {WITHIN} s; please report this") from None
