"""The daemon's one clock and the tick that drives its timers."""

import asyncio
import time
from collections.abc import Callable

from jumpd.core.awake import AwakeTime

TICK = 0.1
# Each of these keeps counting while the machine sleeps, so that a sleep shows as a stall.
_SOURCE = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)


class Clock:
    def __init__(self) -> None:
        self._awake = AwakeTime(time.clock_gettime(_SOURCE))
        self._tickers: dict[Callable[[float], None], None] = {}

    def now(self) -> float:
        """Seconds in which jumpd ran."""
        return self._awake.read(time.clock_gettime(_SOURCE))

    @property
    def stalls(self) -> int:
        return self._awake.stalls

    def subscribe(self, ticker: Callable[[float], None]) -> None:
        self._tickers[ticker] = None

    def unsubscribe(self, ticker: Callable[[float], None]) -> None:
        self._tickers.pop(ticker, None)

    async def until(self, condition: Callable[[], object]) -> None:
        """Wait for a state that timers bring about. It is checked on each tick."""
        if condition():
            return
        met = asyncio.Event()

        def check(_now: float) -> None:
            if condition():
                met.set()

        self.subscribe(check)
        try:
            await met.wait()
        finally:
            self.unsubscribe(check)

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        while True:
            await asyncio.sleep(TICK)
            for ticker in list(self._tickers):
                try:
                    if ticker in self._tickers:
                        ticker(self.now())
                except Exception as error:  # One broken timer must not stop every other.
                    loop.call_exception_handler({"message": "a timer failed", "exception": error})
