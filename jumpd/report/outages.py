"""Puts together the outages that single tunnels saw, so that each is listed once."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import NamedTuple, TypedDict

from jumpd.core.causes import Outage
from jumpd.core.text import counted, printable, span


class Witness(NamedTuple):
    tunnel: str
    outages: Sequence[Outage]
    # When the tunnel ended, or the present if it is open.
    until: str


class Listed(TypedDict):
    hop: str
    began_at: str
    # None if no tunnel saw its end.
    ended_at: str | None
    tunnels: list[str]


def merged(witnesses: Iterable[Witness]) -> list[Listed]:
    """Oldest first. Sightings at one hop that overlap are one outage."""
    seen = [(outage, one) for one in witnesses for outage in one.outages]
    listed: list[Listed] = []
    latest: dict[str, tuple[Listed, str]] = {}
    for outage, one in sorted(seen, key=lambda pair: pair[0]["began_at"]):
        hop, until = outage["hop"], outage["ended_at"] or one.until
        whole, known_until = latest.get(hop, (None, ""))
        if whole is None or outage["began_at"] > known_until:
            whole, known_until = Listed(hop=hop, began_at=outage["began_at"], ended_at=None, tunnels=[]), ""
            listed.append(whole)
        if one.tunnel not in whole["tunnels"][-1:]:
            whole["tunnels"].append(one.tunnel)
        # One tunnel that got through again shows the end, even if another was cut later.
        ends = [end for end in (whole["ended_at"], outage["ended_at"]) if end]
        whole["ended_at"] = max(ends, default=None)
        latest[hop] = whole, max(until, known_until)
    return listed


def sentence(outage: Listed) -> str:
    began = datetime.fromisoformat(outage["began_at"]).astimezone()
    end = ", its end not seen"
    if outage["ended_at"]:
        ended = datetime.fromisoformat(outage["ended_at"]).astimezone()
        end = f" to {ended:%H:%M:%S} ({span((ended - began).total_seconds())})"
    tunnels = counted(len(outage["tunnels"]), "tunnel")
    return printable(f"outage at {outage['hop']} from {began:%Y-%m-%d %H:%M:%S}{end}, {tunnels}", 500)
