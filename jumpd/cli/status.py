import contextlib
import json
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import click

from jumpd.cli.quit_key import quit_key
from jumpd.cli.shared import ask, config_option, console, json_option, print_json, table, target_name
from jumpd.control import private_runs
from jumpd.control.errors import NotRunning
from jumpd.core.text import counted, printable, size, span

if TYPE_CHECKING:
    from rich.console import RenderableType

Snapshot = dict[str, Any]
REFRESH = 1.0


@click.command()
@json_option
@click.option("--watch", is_flag=True, help="Refresh every second, with rates. Press q to leave.")
@config_option
def status(as_json: bool, watch: bool, config: str | None) -> None:
    """Show links, open tunnels and forwards."""

    def snapshots(quits: Callable[[float], bool]) -> Iterator[tuple[Snapshot, Snapshot | None]]:
        before = None
        while before is None or (watch and not quits(REFRESH)):
            now = _snapshot(config)
            yield now, before
            before = now

    keys = watch and sys.stdout.isatty()
    with contextlib.suppress(KeyboardInterrupt), quit_key(listen=keys) as quits:
        if as_json:
            for now, _ in snapshots(quits):
                click.echo(json.dumps(now)) if watch else print_json(now)
            return
        screen = console()
        if watch and screen.is_terminal:
            from rich.live import Live

            with Live(console=screen, auto_refresh=False) as live:
                for now, before in snapshots(quits):
                    live.update(_render(now, before), refresh=True)
        else:
            for now, before in snapshots(quits):
                screen.print(_render(now, before))


def _snapshot(config: str | None) -> Snapshot:
    """The daemon's, with those of any private runs in it."""
    parts = private_runs.statuses(config)
    try:
        parts.insert(0, json.loads(ask(config, "status", {})["json"]))
    except NotRunning:
        if not parts:
            raise
    lists = {
        key: [row for part in parts for row in part[key]] for key in ("links", "tunnels", "forwards", "runs")
    }
    return dict(
        parts[0] | lists | {key: sum(part[key] for part in parts) for key in ("bytes_up", "bytes_down")}
    )


def _table(heads: str, rows: list[list[str]]) -> "list[RenderableType]":
    return ["", table(heads, rows)] if rows else []


def _forward(forward: Snapshot) -> list[str]:
    settings = forward["settings"] or {}
    words = [
        f"{name} {span(seconds)}"
        for name in ("dead_after", "wait", "resume")
        if (seconds := settings.get(f"{name}_seconds"))
    ]
    if settings.get("helper"):
        words.append(f"helper on {settings['helper']}")
    if forward.get("allow") == "all":
        words.append("open to all")
    origin = "command" if forward["added"] else "config"
    return [forward["listen"], forward["to"], forward["route"] or "no route", origin, ", ".join(words)]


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
            target_name(t["target"], t.get("alias")),
            t["route"],
            state(t),
            t["guard"],
            "{name}[{pid}]".format(**t["client"]) if t.get("client") else "",
            span(t["age_seconds"]),
            traffic(t, "bytes_up"),
            traffic(t, "bytes_down"),
        ]
        for t in now["tunnels"]
    ]
    forwards = [_forward(one) for one in now["forwards"]]
    runs = [
        [run["command"], str(run["pid"]), str(sum(one["run"] == run["pid"] for one in now["tunnels"]))]
        for run in now["runs"]
    ]
    notes = [daemon["config_problem"]]
    notes += [
        f"A replaced daemon ({old['version']}, pid {old['pid']}) has {counted(old['tunnels'], 'tunnel')}."
        for old in now["predecessors"]
    ]
    notes += [link["message"] for link in now["links"]]
    notes += [
        f"ssh logged in to {one['name']}, since {one['login_reason']}."
        for one in now["links"]
        if one["login_reason"]
    ]
    notes += [tunnel["note"] for tunnel in now["tunnels"]]
    ports = "".join(f", {name} on {daemon[name]}" for name in ("ssh", "proxy", "metrics") if daemon.get(name))
    return Group(
        f"jumpd {daemon['version']} ({daemon['mode']}, pid {daemon['pid']}), "
        f"up {span(daemon['uptime_seconds'])}{ports}",
        *_table("LINK STATE RTT TUNNELS", links),
        *(_table("TUNNEL TARGET ROUTE STATE GUARD PROGRAM AGE UP DOWN", tunnels) or ["", "No open tunnels."]),
        *_table("RUN PID TUNNELS", runs),
        *_table("FORWARD TO ROUTE FROM SETTINGS", forwards),
        *("\n" + printable(note, 1500) for note in dict.fromkeys(filter(None, notes))),
    )
