"""How much bulk data a link may have in flight: enough to fill the line, and no queue while someone types.

A keystroke waits behind whatever is in flight beyond the line's own capacity, its rate times its
round trip. So while a tunnel is interactive, bulk data is held to the measured rate times a little
more than the least round trip, as FAST TCP does. Below the line's rate that grows with each round
trip, and at the line's rate it leaves a queue of just that little.
"""

import math

KIB, MIB = 1024, 1024 * 1024

# A keystroke with SSH's framing around it, or a short query.
SHORT_WRITE = 512
# Typing is this many short writes, each within the gap of the last. Keepalives are further apart.
TYPING_WRITES, TYPING_GAP = 3, 0.9
INTERACTIVE_FOR = 10.0
# A bulk stream makes short writes too, its acknowledgements, but moves this much between two of them.
BETWEEN_KEYS = 8 * KIB
BULK = 256 * KIB

QUEUE_SECONDS = 0.012
LEAST_IN_FLIGHT = 16 * KIB

# Well over OpenSSH's 2 MiB, so that this window is never what limits an SSH stream inside it.
WINDOW = 3 * MIB
LARGEST_WINDOW = 16 * MIB
# All that the daemon's windows may grow by, together.
WINDOW_POOL = 64 * MIB


class Typing:
    """Is one channel interactive? `moved` is always its total of bytes, both ways."""

    __slots__ = ("_at", "_moved", "_streak", "_until")

    def __init__(self) -> None:
        self._at = self._until = -math.inf
        self._moved = self._streak = 0

    def short_write(self, now: float, moved: int) -> None:
        if moved - self._moved > BULK:
            self._until = -math.inf
        in_rhythm = now - self._at < TYPING_GAP and moved - self._moved < BETWEEN_KEYS
        self._streak = self._streak + 1 if in_rhythm else 1
        if self._streak >= TYPING_WRITES:
            self._until = now + INTERACTIVE_FOR
        if in_rhythm or now >= self._until:
            self._moved = moved
        self._at = now

    def interactive(self, now: float, moved: int) -> bool:
        return now < self._until and moved - self._moved < BULK


class FlightLimit:
    """The limit for one direction, from the rate at which its data is being delivered."""

    __slots__ = ("_began", "_bytes", "_peak", "rate")

    def __init__(self) -> None:
        self._began: float | None = None
        self._bytes = 0
        self.rate = self._peak = 0.0

    def delivered(self, now: float, count: int, rtt: float) -> None:
        """The rate is taken over two round trips, since data moves in bursts of one."""
        if self._began is None:
            self._began = now
            return
        self._bytes += count
        if (elapsed := now - self._began) >= 2 * rtt + QUEUE_SECONDS:
            self.rate = self._bytes / elapsed
            self._peak = max(self.rate, self._peak * 0.5 ** (elapsed / INTERACTIVE_FOR))
            self._began, self._bytes = now, 0

    def beside_typing(self, least_rtt: float) -> int:
        # Jitter reads as a queue. Half of the recent peak keeps it from starving the bulk data.
        rate = max(self.rate, self._peak / 2)
        return max(LEAST_IN_FLIGHT, int(rate * (1.15 * least_rtt + QUEUE_SECONDS)))

    def alone(self, least_rtt: float) -> int:
        """A window that is not the limit: it more than doubles with each measurement while it is."""
        return min(max(WINDOW, int(3 * self.rate * least_rtt)), LARGEST_WINDOW)


class WindowPool:
    """Bounds what stalled readers can cost: `WINDOW` each, and this pool between them."""

    def __init__(self, size: int = WINDOW_POOL) -> None:
        self.free = size

    def resize(self, window: int, wanted: int) -> int:
        """The size that a window may take, on the way from its present size to the one it wants."""
        held = max(0, window - WINDOW)
        wanted = min(wanted, WINDOW + held + self.free)
        self.free += held - max(0, wanted - WINDOW)
        return wanted
