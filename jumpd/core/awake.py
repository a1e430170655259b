"""Time in which jumpd ran.

A stalled loop, SIGSTOP or a sleeping laptop is not the peer's silence. Every verdict reads this
clock, which leaves such gaps out, so none of them has to know that stalls exist.
"""

# The clock is read ten times a second, so a gap this long means that we did not run.
STALL = 1.0


class AwakeTime:
    def __init__(self, raw: float) -> None:
        self._last = raw
        self._lost = 0.0
        self.stalls = 0

    def read(self, raw: float) -> float:
        gap = raw - self._last
        self._last = raw
        if gap > STALL:
            self._lost += gap
            self.stalls += 1
        return raw - self._lost
