"""Meters one link's traffic: weaves pings into it, sizes its windows, and keeps its queue short."""

import math
from collections.abc import Callable

from jumpd.core.liveness import MAX_STRIDE, Liveness
from jumpd.core.pacing import SHARED_WINDOW, WINDOW, Pacer, RateMeter, Typing, WindowPool, roomy_window
from jumpd.net.clock import Alarm, Clock
from jumpd.net.multiplexer import TURN, Channel, Meter, Multiplexer

LEAST_STRIDE = 4096
BUSY_FOR = 10.0


class Traffic(Meter):
    def __init__(
        self,
        multiplexer: Multiplexer,
        life: Liveness,
        windows: WindowPool,
        clock: Clock,
        arrived: Callable[[int], None],
        ping: Callable[[], None],
    ) -> None:
        self._multiplexer, self._life, self._windows, self._clock = multiplexer, life, windows, clock
        self._arrived, self._ping = arrived, ping
        self._typists: dict[Channel, Typing] = {}
        # It exists while a tunnel is interactive.
        self._pacer: Pacer | None = None
        self._next_turn = Alarm(clock, multiplexer.writable)
        self._confirmed, self._download_pinged_at = 0, -math.inf

    def _review(self, now: float) -> Pacer | None:
        while self._typists and self._life.rtt is not None:
            channel, typing = next(iter(self._typists.items()))
            if typing.interactive(now, channel.moved):
                self._pacer = self._pacer or Pacer(self._life.least_rtt)
                return self._pacer
            del self._typists[channel]
        self._pacer = None
        return None

    @property
    def _ping_gap(self) -> float:
        """Beside typing, pings are this far apart in bulk data."""
        return self._life.least_rtt / 8 + 0.002

    def ping_answered(self, now: float) -> None:
        life = self._life
        confirmed, self._confirmed = life.confirmed - self._confirmed, life.confirmed
        life.stride, self.turn = MAX_STRIDE, TURN
        if life.rtt is not None and (pacer := self._review(now)):
            pacer.ping_answered(now, life.rtt, life.least_rtt, confirmed)
            life.stride = min(max(LEAST_STRIDE, int(pacer.outflow.rate * self._ping_gap)), MAX_STRIDE)
            self.turn = min(life.stride // 2 + 1, TURN)

    def busy(self, now: float) -> int:
        """How many channels are moving bulk data."""
        return sum(
            bool(channel.unsent or (channel.inflow and now - channel.inflow.measured_at < BUSY_FOR))
            for channel in self._multiplexer.channels
        )

    def arrived(self, count: int) -> None:
        self._arrived(count)

    def may_send(self, *, short: bool) -> bool:
        if not short and self._pacer and not self._pacer.may_send(self._clock.now()):
            self._next_turn.set_by(self._pacer.next_send)
            return False
        return self._life.may_send()

    def sent(self, count: int) -> None:
        if self._pacer:
            self._pacer.sent(self._clock.now(), count)
        if self._life.payload_sent(count):
            self._ping()

    def short_write(self, channel: Channel) -> None:
        now, typing = self._clock.now(), channel.typing or Typing()
        channel.typing = typing
        typing.short_write(now, channel.moved)
        if typing.interactive(now, channel.moved):
            self._typists[channel] = typing

    def first_window(self) -> int:
        return SHARED_WINDOW if self._review(self._clock.now()) else WINDOW

    def next_window(self, channel: Channel, consumed: int) -> int:
        if self._life.rtt is None:
            return channel.window
        now, rtt, inflow = self._clock.now(), self._life.least_rtt, channel.inflow or RateMeter()
        channel.inflow = inflow
        inflow.delivered(now, consumed, rtt)
        if not inflow.rate:
            return channel.window
        if pacer := self._review(now):
            wanted = pacer.window(inflow)
            if now - self._download_pinged_at >= self._ping_gap:
                self._download_pinged_at = now
                self._ping()
        else:
            wanted = roomy_window(inflow, rtt, shared=len(self._multiplexer.channels) > 1)
        return self._windows.resize(channel.window, max(wanted, channel.window - consumed))

    def closed(self, channel: Channel) -> None:
        self._typists.pop(channel, None)
        self._windows.resize(channel.window, 0)
