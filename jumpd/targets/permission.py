"""Asks a server whether it would forward to a target, before the helper connects there in its place.

The only sure way to ask is to open a forward, which hands the target an empty connection. So that
is done once for each link and target, and not at all on a server that is seen to allow everything.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, WeakSet

from jumpd.config.schema import Supervise
from jumpd.core.address import Address
from jumpd.core.causes import Cause, Failure
from jumpd.core.probing import Reason
from jumpd.links.link import Link
from jumpd.net.clock import Clock
from jumpd.net.stream import Stream
from jumpd.net.tasks import Work
from jumpd.targets.gate import TargetGate
from jumpd.targets.replay import read_banner

# Nothing can listen here, and no list of permitted targets names it.
CANARY = Address("127.0.0.1", 0)
# These know only lists of what is permitted, so one that tries the canary has no list.
_PERMIT_LISTS_ONLY = ("SSH-2.0-OpenSSH_", "SSH-2.0-dropbear")
BANNER_WITHIN = 0.3


class Unconfirmed(Exception):
    """Asking now would risk a ban."""


@dataclass
class _Asked:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    # For a link: it forwards anywhere. For a target: it has been reached.
    answer: bool | None = None
    links: WeakSet[Link] = field(default_factory=WeakSet)


class Permissions:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._asked: WeakKeyDictionary[Link | TargetGate, _Asked] = WeakKeyDictionary()

    async def forwards_anywhere(self, link: Link) -> bool:
        asked = self._asked.setdefault(link, _Asked())
        async with asked.lock:
            if asked.answer is None and link.session.software.startswith(_PERMIT_LISTS_ONLY):
                try:
                    (await link.open_tcp(CANARY)).abort()
                except Failure as failure:
                    asked.answer = failure.cause in (Cause.TARGET_REFUSED, Cause.TARGET_UNREACHABLE)
                else:
                    asked.answer = True
        return bool(asked.answer)

    async def confirm(
        self,
        link: Link | None,
        gate: TargetGate,
        settings: Supervise,
        start: Callable[[], Work[Stream]] | None = None,
    ) -> None:
        """Raises the Failure with which a plain tunnel would have ended. With no link, `start` connects."""
        asked, budget = self._asked.setdefault(gate, _Asked()), gate.watch.budget
        async with asked.lock:
            if asked.answer and (link is None or link in asked.links or await self.forwards_anywhere(link)):
                return
            if gate.admission.speaks_ssh and not budget.allows(self._clock.now(), Reason.PERMISSION):
                raise Unconfirmed(f"asking again whether {gate.target} may be reached could earn a ban there")
            stream = await gate.open(link, settings.connect_timeout, start)
            try:
                await read_banner(stream, gate, BANNER_WITHIN + ((link and link.life.rtt) or 0), self._clock)
            finally:
                stream.abort()
                if gate.admission.speaks_ssh:
                    budget.charge(self._clock.now(), Reason.PERMISSION)
            asked.answer = True
            if link:
                asked.links.add(link)
