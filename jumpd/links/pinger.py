"""Sends a link's pings: as keepalives, or as channel opens to a server that ignores those."""

import asyncio
from collections.abc import Callable
from functools import partial

from jumpd.core.liveness import LATE_AFTER, Liveness
from jumpd.net.tasks import Tasks
from jumpd.ssh.session import Session


class Pinger:
    def __init__(
        self,
        session: Session,
        life: Liveness,
        now: Callable[[], float],
        answered: Callable[[int], None],
        tasks: Tasks,
    ) -> None:
        """`answered` gets the ping's number."""
        self._session, self._life, self._tasks = session, life, tasks
        self._now, self._answered = now, answered
        self._answers_keepalives = False

    def ping(self, *, spacer: bool) -> None:
        now, life = self._now(), self._life
        # Until a keepalive has been answered, a late link is asked for a channel instead.
        late = now - life.oldest_ping >= min(LATE_AFTER, life.interval) / 2
        if self._answers_keepalives or not (late or life.rtt is not None):
            number = life.ping_sent(now, self._session.transport.written, spacer=spacer)
            self._session.ping(partial(self._keepalive_answered, number))
        elif not life.ping_queued:
            life.ping_queued = True
            self._tasks.spawn(self._by_channel())

    def _keepalive_answered(self, number: int) -> None:
        self._answers_keepalives = True
        self._answered(number)

    async def _by_channel(self) -> None:
        """It is counted here, where it is written, since its place in the stream says what delays it."""
        transport = self._session.transport
        number = self._life.ping_sent(self._now(), transport.written)
        asyncio.get_running_loop().call_soon(transport.writable)
        if await self._session.ping_by_channel():
            self._answered(number)
            transport.writable()
