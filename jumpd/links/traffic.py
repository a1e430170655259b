"""Meters one link's traffic: weaves pings into it, sizes its windows, and keeps its queue short."""

from collections.abc import Callable

from jumpd.core.liveness import MAX_STRIDE, Liveness
from jumpd.core.pacing import LEAST_IN_FLIGHT, WINDOW, FlightLimit, Typing, WindowPool
from jumpd.net.clock import Clock
from jumpd.net.multiplexer import TURN, Channel, Meter


class Traffic(Meter):
    def __init__(
        self,
        life: Liveness,
        windows: WindowPool,
        clock: Clock,
        arrived: Callable[[int], None],
        ping: Callable[[], None],
    ) -> None:
        self._life, self._windows, self._clock = life, windows, clock
        self._arrived, self._ping = arrived, ping
        self._typists: dict[Channel, Typing] = {}
        self._outflow = FlightLimit()
        self._confirmed = 0
        # What bulk uploads may have in flight, while a tunnel is interactive.
        self._limit: int | None = None

    def _interactive(self, now: float) -> bool:
        while self._typists:
            channel, typing = next(iter(self._typists.items()))
            if typing.interactive(now, channel.moved):
                return self._life.rtt is not None
            del self._typists[channel]
        return False

    def ping_answered(self, now: float) -> None:
        life = self._life
        self._outflow.delivered(now, life.confirmed - self._confirmed, life.least_rtt)
        self._confirmed = life.confirmed
        self._limit = self._outflow.beside_typing(life.least_rtt) if self._interactive(now) else None
        life.stride = min(self._limit // 8, MAX_STRIDE) if self._limit else MAX_STRIDE
        self.turn = min(life.stride, TURN)

    def arrived(self, count: int) -> None:
        self._arrived(count)

    def may_send(self, *, short: bool) -> bool:
        return self._life.may_send() and (short or self._limit is None or self._life.in_flight < self._limit)

    def sent(self, count: int) -> None:
        if self._life.payload_sent(count):
            self._ping()

    def short_write(self, channel: Channel) -> None:
        now, typing = self._clock.now(), channel.typing or Typing()
        channel.typing = typing
        typing.short_write(now, channel.moved)
        if typing.interactive(now, channel.moved):
            self._typists[channel] = typing

    def first_window(self) -> int:
        """A window can't be taken back, so beside typing it starts small."""
        return 4 * LEAST_IN_FLIGHT if self._interactive(self._clock.now()) else WINDOW

    def next_window(self, channel: Channel, consumed: int) -> int:
        if self._life.rtt is None:
            return channel.window
        now, rtt, inflow = self._clock.now(), self._life.least_rtt, channel.inflow or FlightLimit()
        channel.inflow = inflow
        inflow.delivered(now, consumed, rtt)
        if not self._interactive(now):
            wanted = inflow.alone(rtt)
        else:
            wanted = inflow.beside_typing(rtt) if inflow.rate else channel.window
        return self._windows.resize(channel.window, max(wanted, channel.window - consumed))

    def closed(self, channel: Channel) -> None:
        self._typists.pop(channel, None)
        self._windows.resize(channel.window, 0)
