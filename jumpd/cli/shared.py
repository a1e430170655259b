"""Options and output that several commands share."""

import contextlib
import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

import click

from jumpd.config import load
from jumpd.config.schema import Config
from jumpd.control import paths
from jumpd.control.client import CommandError, ControlConnection
from jumpd.control.finder import reach
from jumpd.control.messages import Message
from jumpd.core.causes import Program
from jumpd.core.text import printable

if TYPE_CHECKING:
    from rich.console import Console
    from rich.table import Table

F = TypeVar("F", bound=Callable[..., Any])
_COLOURS = {"up": "green", "open": "green", "down": "red", "login_required": "red"}


def _inherit(context: click.Context, _option: click.Parameter, value: str | None) -> str | None:
    """`--config` may stand before the command or after it."""
    return value or (context.parent.params.get("config") if context.parent else None)


config_option = click.option(
    "--config", metavar="FILE", type=click.Path(readable=False), callback=_inherit, help="The config file."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def tunnel_options(command: F) -> F:
    for option in (
        click.option("--target-user", metavar="NAME", help="Log in as this user for --helper target."),
        click.option("--helper", metavar="bastion|target", help="Where the helper runs."),
        click.option("--resume", metavar="D", help="Hold tunnels through an outage of up to this long."),
        click.option("--wait", metavar="D", help="Keep trying a host that is still booting for this long."),
        click.option("--dead-after", metavar="D", help="Cut after this much silence (20s)."),
        click.option("--via", metavar="ROUTE", help="A route's name, `direct`, or hops joined by commas."),
    ):
        command = option(command)
    return command


def given(options: dict[str, str | None]) -> Message:
    return {key: value for key, value in options.items() if value is not None}


def load_config(option: str | None) -> Config:
    try:
        return load.load(paths.named_config(option))
    except load.ConfigError as error:
        raise CommandError(str(error), 2) from None


def ask(
    config: str | None, op: str, fields: Message, *, start: bool = False, path: str | None = None
) -> Message:
    """One request and its reply."""
    with contextlib.closing(ControlConnection(path) if path else reach(config, start=start)) as session:
        session.request(op, fields)
        return session.receive()


def daemon_state(config: str | None) -> str:
    """The running daemon's state folder, which for a service need not be this shell's."""
    try:
        return ask(config, "unsaved", {})["state"]
    except CommandError:
        return paths.state_dir()


def program_name(client: Program | None) -> str:
    return f"{client['name']} (pid {client['pid']})" if client else ""


def target_name(target: str, alias: str | None) -> str:
    return f"{alias} ({target})" if alias else target


def table(heads: str, rows: list[list[str]]) -> "Table":
    from rich.table import Table
    from rich.text import Text

    made = Table(box=None, pad_edge=False, header_style="bold")
    for head in heads.split():
        made.add_column(head, overflow="fold")
    for row in rows:
        cells = [Text(printable(cell)) for cell in row]
        if "STATE" in heads:
            state = cells[heads.split().index("STATE")]
            state.stylize(_COLOURS.get(state.plain, "yellow"))
        made.add_row(*cells)
    return made


def print_json(document: dict[str, Any]) -> None:
    click.echo(json.dumps({"version": 1} | document, indent=2))


def console() -> "Console":
    """Nothing is markup, since much of what is shown came from a peer. A pipe gets whole lines."""
    from rich.console import Console

    made = Console(markup=False, highlight=False, emoji=False)
    if not made.is_terminal:
        made.width = 10_000
    return made
