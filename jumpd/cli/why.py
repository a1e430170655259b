import contextlib
import dataclasses
import json
import os
from datetime import datetime

import click

from jumpd.cli.shared import ask, config_option, console, json_option, print_json
from jumpd.control import paths
from jumpd.control.client import CommandError
from jumpd.core.address import parse_host, split_port
from jumpd.core.causes import Record
from jumpd.core.text import printable, size, span
from jumpd.report import history


def _records(config: str | None) -> list[Record]:
    """Newest first. The daemon is asked only for what it could not write, so it need not be running."""
    state, unsaved = paths.state_dir(), []
    try:
        reply = ask(config, "unsaved", {})
        state, unsaved = reply["state"], [history.parse(json.dumps(one)) for one in json.loads(reply["json"])]
    except CommandError as error:
        if error.status == 2:
            raise
    # `jumpd run` writes to this shell's state folder, which a service's need not be.
    folders = {state, paths.state_dir()}
    system_unit = f"/var/lib/jumpd-{paths.user_name()}"  # Its StateDirectory, for when it is stopped.
    if not os.environ.get("JUMPD_STATE_DIR") and os.access(system_unit, os.R_OK):
        folders.add(system_unit)
    found = [record for folder in folders for record in history.read(folder)]
    unique = {(record.id, record.ended_at): record for record in (*found, *filter(None, unsaved))}
    return sorted(unique.values(), key=lambda record: record.ended_at)[::-1]


def _concerns(record: Record, wanted: str) -> bool:
    host, port = split_port(wanted)
    with contextlib.suppress(ValueError):
        host = parse_host(host)
    its_host, its_port = split_port(record.target)
    return record.id == wanted or (its_host.strip("[]") == host.lower() and port in (None, its_port))


@click.command()
@click.argument("host", required=False)
@click.option(
    "--limit", "-n", type=click.IntRange(1), help="Show at most this many (20, or all with --json)."
)
@json_option
@config_option
def why(host: str | None, limit: int | None, as_json: bool, config: str | None) -> None:
    """Show how recent tunnels ended, newest first."""
    records = [record for record in _records(config) if host is None or _concerns(record, host)]
    if as_json:
        print_json({"tunnels": [dataclasses.asdict(record) for record in records[:limit]]})
        return
    from rich.text import Text

    screen = console()
    for record in records[: limit or 20]:
        when = record.ended_at
        with contextlib.suppress(ValueError):
            when = f"{datetime.fromisoformat(when).astimezone():%Y-%m-%d %H:%M:%S}"
        facts = f"via {record.route or 'no route'}, {span(record.duration_seconds)}"
        facts += f", {size(record.bytes_up)} up, {size(record.bytes_down)} down"
        cause = Text(printable(record.cause), "green" if record.ordinary else "bold red")
        screen.print(printable(f"{when}  {record.target} "), cause, printable(f" {facts}"), soft_wrap=True)
        if not record.ordinary or record.silent_seconds:
            screen.print("    " + printable(record.message, 1500), soft_wrap=True)
    if not records:
        screen.print(printable(f"No tunnel{f' to {host}' if host else ''} has ended yet."))
