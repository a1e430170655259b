"""Puts together the outages that single tunnels saw, so that each is listed once."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import TypedDict

from jumpd.core.causes import Record
from jumpd.core.text import counted, printable, span
from jumpd.net.clock import timestamp

# A client that retries does so within this long. After a longer gap, nobody saw what the hop did.
RETRY_GAP = 30.0


class Listed(TypedDict):
    hop: str
    began_at: str
    # None if no tunnel saw its end.
    ended_at: str | None
    tunnels: list[str]


def merged(witnesses: Iterable[Record], others: Iterable[Record]) -> list[Listed]:
    """Oldest first. Sightings at one hop are one outage until some tunnel has got through.

    A tunnel that was cut or never opened saw no end, but its client's next try among the `others` shows one.
    """
    carried: dict[tuple[str, str], list[Record]] = {}
    for record in others:
        if record.bytes_down and not record.outages:
            carried.setdefault((record.route, record.target), []).append(record)
    seen = [(outage, record) for record in witnesses for outage in record.outages]
    listed: list[Listed] = []
    # For each hop: its latest outage, and the time from which a sighting is of another one.
    latest: dict[str, tuple[Listed, float]] = {}
    for outage, record in sorted(seen, key=lambda pair: pair[0]["began_at"]):
        hop, began = outage["hop"], _seconds(outage["began_at"])
        ended = outage["ended_at"] or _next_success(record, carried.get((record.route, record.target), ()))
        whole, over = latest.get(hop, (None, began))
        if whole is None or began >= over:
            whole = Listed(hop=hop, began_at=outage["began_at"], ended_at=None, tunnels=[])
            listed.append(whole)
        if record.id not in whole["tunnels"][-1:]:
            whole["tunnels"].append(record.id)
        # One tunnel that got through again shows the end, even if another was cut later.
        if ended:
            over = min(over, _seconds(ended)) if whole["ended_at"] else _seconds(ended)
            whole["ended_at"] = max(whole["ended_at"] or ended, ended)
        elif not whole["ended_at"]:
            over = max(over, _seconds(record.ended_at) + RETRY_GAP)
        latest[hop] = whole, over
    return listed


def _seconds(moment: str) -> float:
    return datetime.fromisoformat(moment).timestamp()


def _next_success(failed: Record, later: Sequence[Record]) -> str | None:
    """When the next tunnel began that took the same way, and not a fallback."""
    ended = _seconds(failed.ended_at)
    starts = (
        _seconds(one.ended_at) - one.duration_seconds for one in later if failed.bastion in ("", one.bastion)
    )
    start = min((began for began in starts if ended <= began <= ended + RETRY_GAP), default=None)
    return timestamp(start) if start else None


def sentence(outage: Listed) -> str:
    began = datetime.fromisoformat(outage["began_at"]).astimezone()
    end = ", its end not seen"
    if outage["ended_at"]:
        ended = datetime.fromisoformat(outage["ended_at"]).astimezone()
        end = f" to {ended:%H:%M:%S} ({span((ended - began).total_seconds())})"
    tunnels = counted(len(outage["tunnels"]), "tunnel")
    return printable(f"outage at {outage['hop']} from {began:%Y-%m-%d %H:%M:%S}{end}, {tunnels}", 500)
