"""New connections to one address behind one way: paced, and never piled up on a silent host.

A bastion can't cancel an open. It sends SYNs for two minutes, and they all land when the host
returns, each a connection without a login that counts towards a ban. So while the host is not
answering, at most two opens are outstanding, and a late success goes to whoever is waiting.

sshd drops connections once ten are logging in, so new SSH connections also take turns.
"""

import asyncio
import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import chain

from jumpd.core.address import Address
from jumpd.core.causes import Cause, Failure, Unanswered
from jumpd.core.liveness import ProvenTimer
from jumpd.core.probing import Answer, Reason, TargetWatch
from jumpd.core.text import span
from jumpd.links.link import Link, connect_failure
from jumpd.net.clock import Clock
from jumpd.net.stream import Stream
from jumpd.net.tasks import Tasks, Work

WHILE_SILENT = 2
# Under sshd's MaxStartups of 10, with room for someone else.
LOGGING_IN = 8
OTHER_PROTOCOLS = 32
ANSWERING_FOR = 1.0
# A login is encrypted, so its end is inferred: from the server's turn that a key login ends on,
# or from a pause. If that is wrong, sshd drops someone, and their opening is replayed.
LOGIN_TURNS = 7
LOGIN_PAUSE = 1.0
# After a drop, a pause more likely means a busy machine than a finished login.
CROWDED_PAUSE = 10.0
CROWDED_FOR = 60.0
LONGEST_QUEUE = 300.0


@dataclass(frozen=True)
class Lane:
    """One manner of connecting. Callers in equal lanes can use each other's connections."""

    link: Link | None
    start: Callable[[], Work[Stream]] = field(compare=False)
    # None for a plain forward, the only kind that can't be cancelled.
    kind: Hashable = None


@dataclass(eq=False)
class _Waiter:
    lane: Lane
    timeout: float
    patience: float
    since: float
    timer: ProvenTimer
    result: "asyncio.Future[Stream]"
    open: "_Open | None" = None


@dataclass(eq=False)
class _Open:
    lane: Lane
    waiter: _Waiter | None
    probed: Callable[[Answer], None] | None = None
    task: "asyncio.Task[None] | None" = None


class TargetGate:
    def __init__(self, target: Address, clock: Clock, tasks: Tasks) -> None:
        self.target = target
        self.watch = TargetWatch(clock.now())
        self.speaks_ssh = target.port == 22
        self.greeted_at = -math.inf
        self.used_at = clock.now()
        self._clock, self._tasks = clock, tasks
        self._queue: dict[_Waiter, None] = {}
        self._waiters: dict[_Waiter, None] = {}
        self._opens: set[_Open] = set()
        # When each login in progress last moved.
        self._logins: dict[Stream, float] = {}
        self._answered_at = self._dropped_at = -math.inf

    @property
    def busy(self) -> bool:
        return bool(self._waiters or self._opens)

    async def open(self, lane: Lane, timeout: float, patience: float) -> Stream:
        """`timeout` is for the host to answer, and `patience` for the link's silence."""
        now = self.used_at = self._clock.now()
        waiter = _Waiter(lane, timeout, patience, now, ProvenTimer(now), asyncio.Future())
        self._queue[waiter] = self._waiters[waiter] = None
        self._clock.subscribe(self._tick)
        self._advance()
        try:
            return await waiter.result
        except asyncio.CancelledError:
            if waiter.result.done() and not waiter.result.cancelled() and not waiter.result.exception():
                waiter.result.result().abort()
            raise
        finally:
            self._dismiss(waiter)

    def probe(self, link: Link, reason: Reason, probed: Callable[[Answer], None]) -> None:
        now = self._clock.now()
        if self._has_room(now):
            self.watch.probe_sent(now, reason)
            self._start(_Open(Lane(link, lambda: link.open_tcp(self.target)), None, probed))

    def _has_room(self, now: float) -> bool:
        # An open on a link that has gone quiet has probably not reached the bastion.
        fresh = [one for one in self._opens if not (one.lane.link and one.lane.link.suspect)]
        if now - self._answered_at > ANSWERING_FOR and len(fresh) >= WHILE_SILENT:
            return False
        wanted = sum(one.waiter is not None for one in fresh)
        return wanted + self._logging_in(now) < LOGGING_IN if self.speaks_ssh else wanted < OTHER_PROTOCOLS

    def _advance(self) -> None:
        now = self._clock.now()
        while self._queue and self._has_room(now):
            waiter = next(iter(self._queue))
            del self._queue[waiter]
            if not waiter.result.done():
                waiter.timer = ProvenTimer(now)
                waiter.open = _Open(waiter.lane, waiter)
                self._start(waiter.open)

    def _start(self, one: _Open) -> None:
        self._opens.add(one)
        one.task = self._tasks.spawn(self._run(one))
        one.task.add_done_callback(lambda _: self._opens.discard(one))

    async def _run(self, one: _Open) -> None:
        try:
            stream = await one.lane.start()
        except Exception as error:
            self._failed(one, error)
        else:
            self._connected(one, stream)
        self._opens.discard(one)
        self._advance()

    def _failed(self, one: _Open, error: Exception) -> None:
        now = self._clock.now()
        answer = Answer.UNREACHABLE if isinstance(error, Unanswered) else Answer.NO_VERDICT
        if isinstance(error, Failure) and error.cause is Cause.TARGET_REFUSED:
            answer = Answer.REFUSED
            self._answered(now)
        if one.probed:
            self.watch.probe_ended(now, answer)
            one.probed(answer)
        if one.waiter and not one.waiter.result.done():
            one.waiter.result.set_exception(error)

    def _connected(self, one: _Open, stream: Stream) -> None:
        now = self._clock.now()
        self._answered(now)
        heirs = chain([one.waiter] if one.waiter else [], self._queue, self._waiters)
        heir = next((w for w in heirs if w.lane == one.lane and not w.result.done()), None)
        if heir:
            if heir.open:
                heir.open.waiter = None
            heir.result.set_result(stream)
            self._queue.pop(heir, None)
            self.login_turn(stream, 0)
        else:
            stream.abort()
        if one.probed:
            one.probed(Answer.CONNECTED)
            if heir:
                self.watch.probe_dropped()
            else:
                self.watch.probe_ended(now, Answer.CONNECTED)
        elif not heir:
            self.watch.budget.charge(now, None)

    def _answered(self, now: float) -> None:
        self._answered_at = now
        self.watch.target_answered(now)

    def _dismiss(self, waiter: _Waiter) -> None:
        self._queue.pop(waiter, None)
        del self._waiters[waiter]
        if not self._waiters:
            self._clock.unsubscribe(self._tick)
        if (one := waiter.open) and one in self._opens:
            one.waiter = None
            if one.task and one.lane.kind is not None:
                one.task.cancel()

    def _tick(self, now: float) -> None:
        self._advance()
        if self._logging_in(now) or now - self._answered_at < ANSWERING_FOR:
            for waiter in self._queue:  # The queue is moving.
                waiter.timer = ProvenTimer(now)
        for waiter in self._waiters:
            if not waiter.result.done() and (failure := self._overdue(waiter, now)):
                waiter.result.set_exception(failure)

    def _overdue(self, waiter: _Waiter, now: float) -> Failure | None:
        link = waiter.lane.link
        if link and (failure := link.blame(waiter.patience)):
            return failure
        if waiter.timer.elapsed(now, link.life.proven_until if link else now) >= waiter.timeout:
            origin = str(link.hop) if link else "this machine"
            return connect_failure(self.target, f"timed out after {span(now - waiter.since)}", origin)
        if now - waiter.since >= LONGEST_QUEUE + waiter.timeout:
            what = f"No turn to connect to {self.target} came within {span(now - waiter.since)}."
            return Failure(Cause.OVERLOADED, f"{what} Lower the parallelism.")
        return None

    # Logins in progress.

    def greeted(self) -> None:
        self.speaks_ssh = True
        self.greeted_at = self._clock.now()

    def dropped(self) -> None:
        """sshd dropped a connection before its banner, so more were logging in than we thought."""
        self._dropped_at = self._clock.now()

    def _logging_in(self, now: float) -> int:
        self._logins = {stream: at for stream, at in self._logins.items() if now - at < CROWDED_PAUSE}
        pause = CROWDED_PAUSE if now - self._dropped_at < CROWDED_FOR else LOGIN_PAUSE
        return sum(now - at < pause and not stream.is_closed for stream, at in self._logins.items())

    def login_turn(self, stream: Stream, turns: int) -> bool:
        """The host has answered a new connection `turns` times. False once the login must be over."""
        if turns >= LOGIN_TURNS:
            self.login_ended(stream)
        elif self.speaks_ssh:
            self._logins[stream] = self._clock.now()
        return turns < LOGIN_TURNS

    def login_ended(self, stream: Stream) -> None:
        if self._logins.pop(stream, None):
            self._advance()
