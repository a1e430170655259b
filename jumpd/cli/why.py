import contextlib
import dataclasses
import json
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Any

import click

from jumpd.cli.shared import (
    ask,
    config_option,
    console,
    json_option,
    load_config,
    print_json,
    program_name,
    target_name,
)
from jumpd.control import paths
from jumpd.control.client import CommandError
from jumpd.core.address import as_ip, parse_host, split_port
from jumpd.core.causes import Cause, Record
from jumpd.core.durations import parse_duration
from jumpd.core.routes import DIRECT, parse_alias, parse_hops
from jumpd.core.text import counted, printable, size, span
from jumpd.openssh.host import SshHost
from jumpd.report import history, journal, outages

Filter = Callable[[Record], bool]


def _records(config: str | None) -> tuple[list[Record], list[Record]]:
    """The tunnels that have ended, newest first, and the open ones.

    The daemon is asked only for what is not on disk, so it need not be running.
    """
    state, unsaved, still_open = paths.state_dir(), [], []
    try:
        reply = ask(config, "unsaved", {})
        state, unsaved = reply["state"], [history.parse(json.dumps(one)) for one in json.loads(reply["json"])]
        still_open = [_so_far(one) for one in json.loads(reply["open"])]
    except CommandError as error:
        if error.status == 2:
            raise
    # `jumpd run` writes to this shell's state folder, which a service's need not be.
    folders = {state, *paths.with_other_state(paths.state_dir())}
    found = [record for folder in folders for record in (*journal.abandoned(folder), *history.read(folder))]
    unique = {(record.id, record.ended_at): record for record in (*found, *filter(None, unsaved))}
    return sorted(unique.values(), key=lambda record: record.ended_at)[::-1], still_open


def _so_far(tunnel: dict[str, Any]) -> Record:
    now = datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")
    names = (tunnel["id"], tunnel["target"], tunnel["route"])
    return Record(
        *names,
        Cause.FINISHED,
        "",
        now,
        tunnel["bytes_up"],
        tunnel["bytes_down"],
        duration_seconds=tunnel["age_seconds"],
        bastion=tunnel["bastion"],
        outages=tunnel.get("outages", []),
        alias=tunnel.get("alias"),
        fallback=tunnel.get("fallback", ""),
        open_seconds=tunnel.get("open_seconds", 0.0),
        link_up_seconds=tunnel.get("link_up_seconds", 0.0),
    )


def _as_alias(name: str, config: str | None) -> SshHost | None:
    """What ssh_config says that the name stands for. No `Match exec` is run for this."""
    with contextlib.suppress(CommandError, ValueError):
        if (source := load_config(config).ssh_config) and not as_ip(name):
            file = ["-F", source] if isinstance(source, str) else []
            return SshHost.ask("ssh", [*file, "--", parse_alias(name)], pretend=False)
    return None


def _concerns(wanted: str, config: str | None) -> Filter:
    """Match an id, a target or an alias. An alias also matches tunnels to its HostName by its route."""
    host, port = split_port(wanted)
    with contextlib.suppress(ValueError):
        host = parse_host(host)
    host, alias = host.lower(), _as_alias(host, config)

    def keeps(record: Record) -> bool:
        its_host, its_port = split_port(record.target)
        names = {its_host.strip("[]"), (record.alias or "").lower()}
        if (
            alias
            and not record.alias
            and alias.host.lower() in names
            and (not alias.hops or _went_by(record, alias.hops.lower()))
        ):
            names.add(host)
        return record.id == wanted or (host in names and port in (None, its_port))

    return keeps


def _went_by(record: Record, route: str) -> bool:
    """Does `route` name the tunnel's route, one of its hops, its bastion, or a hop that had an outage?"""
    ways = [way.lower() for way in (record.route, record.fallback) if way]
    hops = [*(hop for way in ways for hop in way.split(",")), *(one["hop"].lower() for one in record.outages)]
    return route in (*ways, record.bastion, *hops)


def _ended_at(record: Record) -> datetime | None:
    try:
        return datetime.fromisoformat(record.ended_at).astimezone()
    except (ValueError, OverflowError):
        return None


def _hung_up_while_held(record: Record) -> bool:
    """An ordinary end comes with advice only if the target gave its client up."""
    return record.ordinary and bool(record.advice)


def _filters(
    host: str | None, failed: bool, since: str | None, via: str | None, config: str | None
) -> list[Filter]:
    filters: list[Filter] = []
    if host is not None:
        filters.append(_concerns(host, config))
    if failed:
        filters.append(lambda record: record.failed or _hung_up_while_held(record))
    if since is not None:
        try:
            earliest = datetime.now(UTC) - timedelta(seconds=parse_duration(since))
        except ValueError as error:
            raise CommandError(f"--since: {error}", 2) from None
        filters.append(lambda record: (ended := _ended_at(record)) is not None and ended >= earliest)
    if via is not None:
        # A mistyped route is in the history as it was typed, and can be asked for that way.
        route = via.strip().lower()
        with contextlib.suppress(ValueError):
            route = ",".join(map(str, parse_hops(route))) or DIRECT
        filters.append(lambda record: _went_by(record, route))
    return filters


def _verdict(record: Record) -> tuple[str, str]:
    """A word and its colour. Many clients, such as Terraform, end a good tunnel by just leaving."""
    if not record.ordinary:
        return record.cause, "bold red"
    if record.cause == Cause.FINISHED:
        return record.cause, "yellow" if _hung_up_while_held(record) else "green"
    if record.silent_seconds or not (record.bytes_up or record.bytes_down):
        return record.cause, "yellow"
    return "ended", "green"


def _facts(record: Record) -> str:
    route = record.route or "no route"
    facts = [
        f"via {record.fallback} instead of {route}" if record.fallback else f"via {route}",
        span(record.duration_seconds),
        f"{size(record.bytes_up)} up",
        f"{size(record.bytes_down)} down",
    ]
    if record.resumes:
        facts.append(counted(record.resumes, "resume"))
    if record.held_seconds:
        facts.append(f"held {span(record.held_seconds)}")
    if record.client:
        facts.append(f"for {program_name(record.client)}")
    return ", ".join(facts)


@click.command()
@click.argument("host", required=False)
@click.option("--failed", is_flag=True, help="Leave out tunnels that ended in the ordinary way.")
@click.option("--since", metavar="D", help="Only those that ended within this long, such as 10m.")
@click.option("--via", metavar="ROUTE", help="Only those that went by this route or bastion.")
@click.option(
    "--limit", "-n", type=click.IntRange(1), help="Show at most this many (20, or all with --json)."
)
@json_option
@config_option
def why(
    host: str | None,
    failed: bool,
    since: str | None,
    via: str | None,
    limit: int | None,
    as_json: bool,
    config: str | None,
) -> None:
    """Show how recent tunnels ended, newest first."""
    filters = _filters(host, failed, since, via, config)
    everything, all_open = _records(config)
    records, still_open = (
        [one for one in some if all(keeps(one) for keeps in filters)] for some in (everything, all_open)
    )
    # A tunnel that is left out may be the one that saw an outage end.
    dated, shown = list(filter(_ended_at, (*everything, *all_open))), {one.id for one in records + still_open}
    listed = [one for one in outages.merged(dated, dated)[::-1] if not shown.isdisjoint(one["tunnels"])]
    if as_json:
        print_json(
            {"tunnels": [dataclasses.asdict(record) for record in records[:limit]], "outages": listed[:limit]}
        )
        return
    from rich.text import Text

    screen = console()
    for record in records[: limit or 20]:
        when = f"{ended:%Y-%m-%d %H:%M:%S}" if (ended := _ended_at(record)) else record.ended_at
        word, colour = _verdict(record)
        screen.print(
            printable(f"{when}  {target_name(record.target, record.alias)} "),
            Text(printable(word), colour),
            printable(f" {_facts(record)}", 600),
            soft_wrap=True,
        )
        if colour != "green":
            screen.print("    " + printable(record.message, 1500), soft_wrap=True)
    for outage in listed[: limit or 20]:
        screen.print(Text(outages.sentence(outage), "yellow"), soft_wrap=True)
    if not records:
        which = (f" to {host}" if host else "") + (f" via {via}" if via else "")
        when = f"in the last {since}" if since else "yet"
        screen.print(printable(f"No tunnel{which} has {'failed' if failed else 'ended'} {when}."))
