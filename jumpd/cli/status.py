import contextlib
import json
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from jumpd.cli.shared import ask, config_option, console, json_option, print_json
from jumpd.core.text import printable, size, span

if TYPE_CHECKING:
    from rich.console import RenderableType

Snapshot = dict[str, Any]
REFRESH = 1.0
_COLOURS = {"up": "green", "open": "green", "down": "red", "login_required": "red"}


@click.command()
@json_option
@click.option("--watch", is_flag=True, help="Refresh every second, with rates.")
@config_option
def status(as_json: bool, watch: bool, config: str | None) -> None:
    """Show links and open tunnels."""

    def snapshots() -> Iterator[tuple[Snapshot, Snapshot | None]]:
        before = None
        while before is None or watch:
            time.sleep(REFRESH if before else 0)
            now = json.loads(ask(config, "status", {})["json"])
            yield now, before
            before = now

    with contextlib.suppress(KeyboardInterrupt):
        if as_json:
            for now, _ in snapshots():
                click.echo(json.dumps(now)) if watch else print_json(now)
            return
        screen = console()
        if watch and screen.is_terminal:
            from rich.live import Live

            with Live(console=screen, auto_refresh=False) as live:
                for now, before in snapshots():
                    live.update(_render(now, before), refresh=True)
        else:
            for now, before in snapshots():
                screen.print(_render(now, before))


def _table(heads: str, rows: list[list[str]]) -> "list[RenderableType]":
    from rich.table import Table
    from rich.text import Text

    table = Table(box=None, pad_edge=False, header_style="bold")
    for head in heads.split():
        table.add_column(head, overflow="fold")
    for row in rows:
        cells = [Text(printable(cell)) for cell in row]
        if "STATE" in heads:
            state = cells[heads.split().index("STATE")]
            state.stylize(_COLOURS.get(state.plain, "yellow"))
        table.add_row(*cells)
    return ["", table] if rows else []


def _render(now: Snapshot, before: Snapshot | None) -> "RenderableType":
    from rich.console import Group

    daemon = now["daemon"]
    earlier = {tunnel["id"]: tunnel for tunnel in before["tunnels"]} if before else {}

    def traffic(tunnel: Snapshot, key: str) -> str:
        old = earlier.get(tunnel["id"])
        if old is None or (seconds := tunnel["age_seconds"] - old["age_seconds"]) <= 0:
            return size(tunnel[key])
        return f"{size(tunnel[key])} ({size((tunnel[key] - old[key]) / seconds)}/s)"

    def state(tunnel: Snapshot) -> str:
        left = tunnel["hold_left_seconds"]
        return str(tunnel["state"]) if left is None else f"held, {span(left)} left"

    links = [
        [
            link["name"],
            link["state"],
            "" if (rtt := link["rtt_seconds"]) is None else f"{rtt * 1000:.1f} ms",
            str(link["tunnels"]),
        ]
        for link in now["links"]
    ]
    tunnels = [
        [
            t["id"],
            t["target"],
            t["route"],
            state(t),
            t["guard"],
            span(t["age_seconds"]),
            traffic(t, "bytes_up"),
            traffic(t, "bytes_down"),
        ]
        for t in now["tunnels"]
    ]
    forwards = [[one["listen"], one["to"], one["via"] or ""] for one in now["forwards"]]
    notes = [link["message"] for link in now["links"]] + [tunnel["note"] for tunnel in now["tunnels"]]
    ports = "".join(f", {name} on {daemon[name]}" for name in ("ssh", "metrics") if daemon[name])
    return Group(
        f"jumpd {daemon['version']} ({daemon['mode']}, pid {daemon['pid']}), "
        f"up {span(daemon['uptime_seconds'])}{ports}",
        *_table("LINK STATE RTT TUNNELS", links),
        *(_table("TUNNEL TARGET ROUTE STATE GUARD AGE UP DOWN", tunnels) or ["", "No open tunnels."]),
        *_table("FORWARD TO VIA", forwards),
        *("\n" + printable(note, 1500) for note in dict.fromkeys(filter(None, notes))),
    )
