"""Time in which jumpd ran.

A stalled loop, SIGSTOP or a sleeping laptop is not the peer's silence. Every verdict reads this
clock, which leaves such gaps out, so none of them has to know that stalls exist.
"""

# While any timer is set, the clock is read at least this often.
HEARTBEAT = 0.5
# So a gap this long between two readings means that we did not run.
STALL = 1.25


class AwakeTime:
    def __init__(self, raw: float) -> None:
        self._last = raw
        # All the time that was left out, and the number of gaps in which it was.
        self.lost = 0.0
        self.stalls = 0

    def read(self, raw: float, *, watched: bool = True) -> float:
        """`watched` is false after a rest with no timer set, in which a long gap is no stall."""
        gap = raw - self._last
        self._last = raw
        if gap > STALL and watched:
            self.lost += gap
            self.stalls += 1
        return raw - self.lost
