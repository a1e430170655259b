"""Puts together the outages that single tunnels saw, so that each is listed once."""

import bisect
from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime
from itertools import product
from typing import NamedTuple, TypedDict

from jumpd.config.schema import Supervise
from jumpd.core.causes import Outage, Record
from jumpd.core.text import counted, printable, span
from jumpd.net.clock import timestamp

# A client that retries does so within this long. After a longer gap, nobody saw what the hop did.
RETRY_GAP = 30.0
# Nobody retries while a fallback serves, so sightings are further apart.
FALLBACK_GAP = 600.0
# jumpd redials a lost link for this long by default, so one that is made before a tunnel comes shows an end.
REDIALS_FOR = Supervise.link_idle


class Listed(TypedDict):
    hop: str
    began_at: str
    # None if no tunnel saw its end.
    ended_at: str | None
    tunnels: list[str]


class _Opening(NamedTuple):
    opened: float
    # Since when its link had been answering, and when its client came.
    link_up: float
    asked: float


class _Openings:
    """When tunnels opened, by the way that each has shown to work."""

    def __init__(self, records: Iterable[Record]) -> None:
        # The key is a route and a fallback's hop, empty for the first choice, or else a route, a target and a
        # last bastion, each empty for any.
        self._times: defaultdict[tuple[str, ...], list[_Opening]] = defaultdict(list)
        for one in (one for one in records if one.bytes_down):
            opened = opened_at(one)
            opening = _Opening(opened, opened - one.link_up_seconds, opened - one.open_seconds)
            if not one.resumes and all(outage.get("avoided") for outage in one.outages):
                for hop in one.fallback.split(","):
                    self._times[one.route, hop].append(opening)
            # One that waited in an outage has recorded its end itself. One that moved has another way now.
            waited = any(seconds(outage["began_at"]) < opened for outage in one.outages)
            if not (waited or any(outage.get("avoided") for outage in one.outages)):
                for target, bastion in product({"", one.target}, {"", one.bastion}):
                    self._times[one.route, target, bastion].append(opening)
        for times in self._times.values():
            times.sort()

    def first_after(self, outage: Outage, witness: Record) -> str | None:
        """Any tunnel through a bastion shows the end of its outage, whatever the target."""
        at_bastion = outage["hop"] in witness.route.split(",")
        way: tuple[str, ...] = witness.route, "" if at_bastion else witness.target, witness.bastion
        if outage.get("avoided"):
            hop, taken = outage["hop"], witness.fallback.split(",")
            # A hop that the witness came through after all was away only on the first choice's way to it.
            at_fallback = hop not in taken and ((witness.route, hop) in self._times or not witness.fallback)
            way = witness.route, hop if at_fallback else ""
        times = self._times.get(way, [])
        since = seconds(outage["ended_at"] or witness.ended_at)
        index = bisect.bisect_left(times, (since,))
        if index == len(times):
            return None
        opened, link_up, asked = times[index]
        # A bastion was back when its link was, which may be long before a tunnel needed it.
        ended = link_up if outage["hop"] != witness.target and link_up > since else opened
        watched_for = max(_gap(outage), REDIALS_FOR if ended < asked else 0.0)
        return timestamp(ended) if ended <= since + watched_for else None


def merged(witnesses: Iterable[Record], others: Iterable[Record]) -> list[Listed]:
    """Oldest first. Sightings at one hop are one outage until some tunnel has got through.

    A tunnel that was cut, never opened or took another way saw no end, but a next one among `others` may.
    """
    seen = [(outage, record) for record in witnesses for outage in record.outages]
    if not seen:
        return []
    openings = _Openings(others)
    listed: list[Listed] = []
    # For each hop: its latest outage, and the time from which a sighting is of another one.
    latest: dict[str, tuple[Listed, float]] = {}
    for outage, record in sorted(seen, key=lambda pair: pair[0]["began_at"]):
        hop, began = outage["hop"], seconds(outage["began_at"])
        ended, last_seen = outage["ended_at"], outage["ended_at"] or record.ended_at
        if outage.get("avoided") or not ended:
            ended = openings.first_after(outage, record)
        whole, over = latest.get(hop, (None, began))
        if whole is None or began >= over:
            whole = Listed(hop=hop, began_at=outage["began_at"], ended_at=None, tunnels=[])
            listed.append(whole)
        if record.id not in whole["tunnels"][-1:]:
            whole["tunnels"].append(record.id)
        # The first tunnel that got through again shows the end, even if another took longer or was cut.
        if ended:
            whole["ended_at"] = min(whole["ended_at"] or ended, ended)
        if whole["ended_at"]:
            over = seconds(whole["ended_at"])
        else:
            over = max(over, seconds(last_seen) + _gap(outage))
        latest[hop] = whole, over
    return listed


def opened_at(record: Record) -> float:
    return seconds(record.ended_at) - record.duration_seconds + record.open_seconds


def length(outage: Outage) -> float:
    """In seconds, until now if it has no end."""
    return max(0.0, seconds(outage["ended_at"] or timestamp()) - seconds(outage["began_at"]))


def _gap(outage: Outage) -> float:
    return FALLBACK_GAP if outage.get("avoided") else RETRY_GAP


def seconds(moment: str) -> float:
    return datetime.fromisoformat(moment).timestamp()


def sentence(outage: Listed) -> str:
    began = datetime.fromisoformat(outage["began_at"]).astimezone()
    end = ", its end not seen"
    if outage["ended_at"]:
        ended = datetime.fromisoformat(outage["ended_at"]).astimezone()
        end = f" to {ended:%H:%M:%S} ({span((ended - began).total_seconds())})"
    tunnels = counted(len(outage["tunnels"]), "tunnel")
    return printable(f"outage at {outage['hop']} from {began:%Y-%m-%d %H:%M:%S}{end}, {tunnels}", 500)
