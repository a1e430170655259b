"""How much a channel may have on its way to us: enough to fill the line, and little more.

Whatever a download has beyond that waits in the bastion's buffers, ahead of every other channel of its link.
"""

import math

KIB, MIB = 1024, 1024 * 1024

# Well over OpenSSH's 2 MiB, so that this window is never what limits an SSH stream inside it.
WINDOW = 3 * MIB
LARGEST_WINDOW = 16 * MIB
LEAST_WINDOW = 128 * KIB
# On a link that has shown nothing yet. It takes 8 s at 256 kbit/s.
FIRST_WINDOW = 256 * KIB
# A later first window holds this many times what arrived in the link's best second.
FIRST_SECONDS = 4
# All that the daemon's windows may grow by, together.
WINDOW_POOL = 64 * MIB
# Time that a grant spends in the two programs, beyond the round trip.
TURNAROUND = 0.04
PEAK_HALF_LIFE = 30.0


class RateMeter:
    """Bytes a second, taken over two round trips, since data moves in bursts of one."""

    __slots__ = ("_bytes", "_measured_at", "peak", "rate", "total")

    def __init__(self) -> None:
        self._measured_at = -math.inf
        self._bytes = 0
        self.rate = self.peak = 0.0
        # What has been delivered since there has been a rate.
        self.total = 0

    def delivered(self, now: float, count: int, rtt: float) -> None:
        self.total += count if self.rate else 0
        if self._measured_at == -math.inf:
            self._measured_at = now
            return
        self._bytes += count
        if (elapsed := now - self._measured_at) >= 2 * rtt + 0.008:
            before, self.rate = self.rate, self._bytes / elapsed
            # A burst follows each stall, so a peak must have lasted for two measurements.
            self.peak = max(min(before, self.rate), self.peak * 0.5 ** (elapsed / PEAK_HALF_LIFE))
            self._measured_at, self._bytes = now, 0


class FirstWindow:
    """What one link's channels start with. A window can't be taken back, so a slow line gets a small one."""

    def __init__(self) -> None:
        self.size = FIRST_WINDOW
        self._second_began, self._bytes = -math.inf, 0

    def arrived(self, now: float, count: int) -> None:
        if now - self._second_began >= 1:
            self._second_began, self._bytes = now, 0
        self._bytes += count
        self.size = min(max(self.size, FIRST_SECONDS * self._bytes), WINDOW)


def path_rtt(ping: float, least_ping: float, by_tcp: float | None) -> float:
    """The round trip as it is now. A ping also waits in the bastion's buffers, and TCP's own segments don't.

    A time far below the pings' is that of a proxy, or of an outer hop.
    """
    return max(least_ping, by_tcp) if by_tcp is not None and by_tcp > least_ping / 2 - 0.005 else ping


def window(inflow: RateMeter, rtt: float, least_rtt: float, first: int, *, shared: bool) -> int:
    """Twice what arrives in a round trip, as Linux sizes TCP's. While it is the limit, it doubles.

    Past `WINDOW` it stays close to what the line holds. sshd keeps the excess in its own memory,
    where megabytes make it slow.
    """
    ample = min(max(inflow.rate, inflow.peak) * (2 * rtt + TURNAROUND), WINDOW)
    close = min(inflow.rate * least_rtt * 4 / 3, LARGEST_WINDOW)
    least = max(LEAST_WINDOW, first - inflow.total) if shared else first
    return int(max(least, ample, close))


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
