"""How fast bulk data may move on a link: enough to fill the line, with a short queue while someone types.

A keystroke waits behind whatever is in flight beyond the line's own capacity. Pings wait in the same
queue, so their delay steers the bulk data, as in LEDBAT (RFC 6817). Nothing is held back until they
show a queue, and never to less than half of the rate that it has lately reached.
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

# The queue to aim for is this, and a tenth of the round trip.
TARGET_QUEUE = 0.008
# The queue is judged by the quickest of at least this many pings. sshd leaves Nagle's algorithm on,
# so any one reply may have waited a whole round trip at the bastion.
PINGS_PER_ROUND = 4
PEAK_HALF_LIFE = 30.0
# In bytes a second. An upload slower than this makes no queue worth a pace.
LEAST_PACE = 64 * KIB
# How far sending may run ahead of its pace, or behind it, since timers are coarse.
PACE_SLACK = 0.002

# Well over OpenSSH's 2 MiB, so that this window is never what limits an SSH stream inside it.
WINDOW = 3 * MIB
LARGEST_WINDOW = 16 * MIB
# A window can't be taken back, so on a link that someone may start to type on, it shrinks to what it needs.
SHARED_WINDOW, LEAST_WINDOW = 256 * KIB, 16 * KIB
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


class RateMeter:
    """Bytes a second, taken over two round trips, since data moves in bursts of one."""

    __slots__ = ("_bytes", "measured_at", "peak", "rate")

    def __init__(self) -> None:
        self.measured_at = -math.inf
        self._bytes = 0
        self.rate = self.peak = 0.0

    def delivered(self, now: float, count: int, rtt: float, *, may_end: bool = True) -> bool:
        """True when that completes a measurement."""
        if self.measured_at == -math.inf:
            self.measured_at = now
            return False
        self._bytes += count
        if not may_end or (elapsed := now - self.measured_at) < 2 * rtt + TARGET_QUEUE:
            return False
        before, self.rate = self.rate, self._bytes / elapsed
        # A burst follows each stall, so a peak must have lasted for two measurements.
        self.peak = max(min(before, self.rate), self.peak * 0.5 ** (elapsed / PEAK_HALF_LIFE))
        self.measured_at, self._bytes = now, 0
        return True


def roomy_window(inflow: RateMeter, least_rtt: float, *, shared: bool) -> int:
    """A window that is not the limit, since it grows with each measurement while it is.

    Past `WINDOW` it stays close to what the line holds. sshd keeps the excess in its own memory,
    where megabytes make it slow and delay every other channel.
    """
    ample = min(max(inflow.rate, inflow.peak) * (3 * least_rtt + 6 * TARGET_QUEUE), WINDOW)
    close = min(inflow.rate * least_rtt * 4 / 3, LARGEST_WINDOW)
    return int(max(SHARED_WINDOW if shared else WINDOW, ample, close))


class Pacer:
    """Steers bulk data while a tunnel is interactive: uploads by a pace, downloads by their windows."""

    def __init__(self, least_rtt: float) -> None:
        self.outflow = RateMeter()
        # In bytes a second. None while uploads make no queue.
        self.pace: float | None = None
        self.next_send = -math.inf
        # How many seconds of its own rate a download's window holds.
        self._allowance = 2 * least_rtt + TARGET_QUEUE
        self._rtt, self._quickest = least_rtt, math.inf
        self._pings = self._clear_rounds = 0

    def ping_answered(self, now: float, rtt: float, least_rtt: float, confirmed: int) -> None:
        self._quickest, self._pings = min(self._quickest, rtt), self._pings + 1
        if not self.outflow.delivered(now, confirmed, least_rtt, may_end=self._pings >= PINGS_PER_ROUND):
            return
        self._rtt, self._quickest, self._pings = self._quickest, math.inf, 0
        target = TARGET_QUEUE + least_rtt / 10
        room = target - (self._rtt - least_rtt)
        # The longer the line has been clear, the larger the step.
        self._clear_rounds = self._clear_rounds + 1 if room > target / 2 else 0
        step = room * max(1, self._clear_rounds) / 2
        least, most = least_rtt + target, 4 * (least_rtt + target)
        # A download moves in bursts, one for each grant, and the quickest ping slips in between two.
        self._allowance = min(max(least, self._allowance + step - target / 4), most)

        rate, gain = self.outflow.rate, 1 + step / (2 * least_rtt + target)
        if self.pace is not None:
            rate = min(rate, max(self.pace, self.outflow.peak))
        if rate < LEAST_PACE:
            self.pace = None
        elif room < 0:
            self.pace = max(rate * gain, rate / 2, self.outflow.peak / 2)
        elif self.pace is not None:
            self.pace = max(self.pace, rate) * gain if self.pace < 3 * rate else None

    def may_send(self, now: float) -> bool:
        return self.pace is None or now >= self.next_send - PACE_SLACK

    def sent(self, now: float, count: int) -> None:
        if self.pace is not None:
            self.next_send = max(self.next_send, now - PACE_SLACK) + count / self.pace

    def window(self, inflow: RateMeter) -> int:
        wanted = max(inflow.rate * self._allowance, inflow.peak / 2 * self._rtt)
        return min(max(LEAST_WINDOW, int(wanted)), LARGEST_WINDOW)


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
