"""Is a link losing packets? Its tunnels share one congestion window, which each loss shrinks."""

from typing import NamedTuple

PERIOD = 3.0
# Cubic fills 10 Mbit/s at 50 ms up to about this share of lost segments.
LOSSY = 0.001
LEAST_LOST = 3
REMEMBERED = 30.0


class Segments(NamedTuple):
    """Totals of one TCP connection, both ways. An arrival out of order stands for a loss on the way in."""

    total: int = 0
    lost: int = 0


class LossWatch:
    def __init__(self, now: float) -> None:
        self._began, self._before = now, Segments()
        self.losing = False
        self._busy, self._shared_at = 0, now

    def counted(self, now: float, segments: Segments) -> None:
        if now - self._began >= PERIOD:
            total, lost = segments.total - self._before.total, segments.lost - self._before.lost
            self.losing = lost >= max(LEAST_LOST, LOSSY * total)
            self._began, self._before = now, segments

    def shared(self, now: float, busy: int) -> None:
        """This many tunnels are moving bulk data while it loses packets."""
        if busy > 1:
            self._busy, self._shared_at = busy, now

    def sufferers(self, now: float) -> int:
        """How many busy tunnels lately shared it under loss. A lone one would do no better by itself."""
        return self._busy if now - self._shared_at < REMEMBERED else 0
