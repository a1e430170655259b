"""Asks a server whether it would forward to a target, before the helper connects there in its place.

The only sure way to ask is to open a forward, which hands the target an empty connection. So that
is done once for each link and target, and not at all on a server that is seen to allow everything.
"""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, WeakSet

from jumpd.core.address import Address
from jumpd.core.causes import Cause, Failure
from jumpd.core.liveness import ProvenTimer
from jumpd.core.probing import Reason
from jumpd.links.link import Link
from jumpd.net.clock import Clock
from jumpd.net.signal import Signal
from jumpd.net.stream import Stream
from jumpd.net.tasks import Work, first
from jumpd.resume.launcher import Unavailable
from jumpd.routing.plan import Plan
from jumpd.targets.gate import TargetGate
from jumpd.targets.replay import read_banner

# Nothing can listen on port 0, and no list of permitted targets names this loopback address.
# 127.0.0.1 would not do, since `permitopen="127.0.0.1:*"` is common.
CANARY = Address("127.106.117.109", 0)
# The server's own kernel refuses the canary at once, unless its firewall drops it.
CANARY_WITHIN = 1.0
# These know only lists of what is permitted, so one that tries the canary has no list.
_PERMIT_LISTS_ONLY = ("SSH-2.0-OpenSSH_", "SSH-2.0-dropbear")
BANNER_WITHIN = 0.3


@dataclass
class _Server:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    forwards_anywhere: bool | None = None


@dataclass(eq=False)
class _Question:
    """One caller's open of a plain forward. Its outcome stands for others who would have waited as long."""

    link: Link | None
    timeout: float
    ended: Signal = field(default_factory=Signal)
    failure: Failure | None = None


@dataclass
class _Target:
    reached_at: float = -math.inf
    reached_by: WeakSet[Link] = field(default_factory=WeakSet)
    questions: list[_Question] = field(default_factory=list)


class Permissions:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._servers: WeakKeyDictionary[Link, _Server] = WeakKeyDictionary()
        self._targets: WeakKeyDictionary[TargetGate, _Target] = WeakKeyDictionary()

    async def forwards_anywhere(self, link: Link) -> bool:
        server = self._servers.setdefault(link, _Server())
        async with server.lock:
            if server.forwards_anywhere is None and link.session.software.startswith(_PERMIT_LISTS_ONLY):
                answer = await first(_tries_canary(link), self._time_passes(link, CANARY_WITHIN))
                server.forwards_anywhere = bool(answer)
        return bool(server.forwards_anywhere)

    async def confirm(
        self,
        link: Link | None,
        gate: TargetGate,
        plan: Plan,
        start: Callable[[], Work[Stream]] | None = None,
        since: float = -math.inf,
    ) -> None:
        """Raises the Failure with which a plain tunnel would have ended. With no link, `start` connects.

        An answer from before `since` does not count.
        """
        target, timeout = self._targets.setdefault(gate, _Target()), plan.settings.connect_timeout

        def alike(other: Link | None) -> bool:
            """What one link may reach, the same login could reach through that link anyway."""
            return other is link or bool(link and other and other.chain == link.chain and not other.suspect)

        while not (
            target.reached_at > since
            and (link is None or any(map(alike, target.reached_by)) or await self.forwards_anywhere(link))
        ):
            if asked := next(
                (one for one in target.questions if one.timeout == timeout and alike(one.link)), None
            ):
                await self._clock.wait(asked.ended, *([asked.link.changed] if asked.link else []))
                if asked.failure and alike(asked.link):
                    raise asked.failure
                continue
            target.questions.append(question := _Question(link, timeout))
            try:
                await self._ask(link, gate, plan, start)
            except Failure as failure:
                question.failure = failure
                raise
            finally:
                target.questions.remove(question)
                question.ended.fire()
            target.reached_at = self._clock.now()
            if link:
                target.reached_by.add(link)

    async def _ask(
        self, link: Link | None, gate: TargetGate, plan: Plan, start: Callable[[], Work[Stream]] | None
    ) -> None:
        budget = gate.watch.budget
        if gate.admission.speaks_ssh and not budget.allows(self._clock.now(), Reason.PERMISSION):
            raise Unavailable(f"asking again whether {gate.target} may be reached could earn a ban there")
        stream = await gate.open(link, plan.settings.connect_timeout, start, need=lambda: plan.need)
        try:
            await read_banner(
                stream, gate, BANNER_WITHIN + min((link and link.life.rtt) or 0, 1), self._clock
            )
        finally:
            stream.abort()
            if gate.admission.speaks_ssh:
                budget.charge(self._clock.now(), Reason.PERMISSION)

    async def _time_passes(self, link: Link, seconds: float) -> None:
        """Only time in which the link answers counts. Its silence is for the caller's lease to judge."""
        timer = ProvenTimer(self._clock.now())
        while timer.elapsed(self._clock.now(), link.life.proven_until) < seconds:
            await self._clock.wait(link.answered)


async def _tries_canary(link: Link) -> bool:
    try:
        (await link.open_tcp(CANARY)).abort()
    except Failure as failure:
        return failure.cause in (Cause.TARGET_REFUSED, Cause.TARGET_UNREACHABLE)
    return True
