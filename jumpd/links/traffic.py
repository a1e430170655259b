"""Meters one link's traffic: weaves pings into it, and sizes its windows."""

from collections.abc import Callable

from jumpd.core import windows
from jumpd.core.liveness import Liveness
from jumpd.core.windows import FirstWindow, RateMeter, WindowPool
from jumpd.net.clock import Clock
from jumpd.net.multiplexer import Channel, Meter, Multiplexer


class Traffic(Meter):
    def __init__(
        self,
        multiplexer: Multiplexer,
        life: Liveness,
        pool: WindowPool,
        clock: Clock,
        arrived: Callable[[int], None],
        ping: Callable[[], None],
    ) -> None:
        self._multiplexer, self._life, self._pool, self._clock = multiplexer, life, pool, clock
        self._arrived, self._ping, self._first = arrived, ping, FirstWindow()
        # The kernel's latest round trip for the TCP connection below, where it tells.
        self.tcp_rtt: float | None = None

    def arrived(self, count: int) -> None:
        if self._first.size < windows.WINDOW:  # It never shrinks, so a fast line is soon done with this.
            self._first.arrived(self._clock.now(), count)
        self._arrived(count)

    def may_send(self) -> bool:
        return self._life.may_send()

    def sent(self, count: int) -> None:
        if self._life.payload_sent(count):
            self._ping()

    def first_window(self) -> int:
        return self._first.size

    def next_window(self, channel: Channel, consumed: int) -> int:
        if (life := self._life).rtt is None:
            return channel.window
        inflow = channel.inflow = channel.inflow or RateMeter()
        inflow.delivered(self._clock.now(), consumed, life.least_rtt)
        rtt = windows.path_rtt(life.rtt, life.least_rtt, self.tcp_rtt)
        wanted = windows.window(
            inflow, rtt, life.least_rtt, self._first.size, shared=len(self._multiplexer.channels) > 1
        )
        return self._pool.resize(channel.window, max(wanted, channel.window - consumed))

    def closed(self, channel: Channel) -> None:
        self._pool.resize(channel.window, 0)
