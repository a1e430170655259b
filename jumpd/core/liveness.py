"""Is a link alive? Pings, what counts as life, and how much may be sent unconfirmed.

Life is a ping's reply, or progress that explains why it is late: bytes are arriving, or bytes
written before it are being acknowledged. Later acknowledgements prove nothing, because a frozen
sshd's kernel sends them too.

Inner hops and ProxyCommands show no acknowledgements. So pings are also woven between the data,
and the data that no reply has confirmed is kept to a few seconds' worth. However slow the link,
the next reply is then never far behind.
"""

import math
from collections import deque
from typing import NamedTuple

# A ping that is this much overdue makes the link suspect: 3 s of silence at the default interval.
SUSPECT_MARGIN = 2.0
# Before that the link is late: worth racing against a fallback, not yet worth a second login.
LATE_AFTER = 1.0
# sshd resolves names with a blocking call. A stock resolver tries 3 servers twice for 5 s each.
DNS_ALLOWANCE = 30.0

QUEUE_SECONDS = 3.0
MIN_BUDGET = 64 * 1024
FIRST_BUDGET = 256 * 1024
MAX_BUDGET = 64 * 1024 * 1024
# The most data between two pings: 8 s at 256 kbit/s, should a fast link suddenly drop to that.
MAX_STRIDE = 256 * 1024
MAX_PINGS = 1024


class _Ping(NamedTuple):
    sent_at: float
    wire_offset: int
    payload_sent: int
    payload_confirmed: int


class Liveness:
    def __init__(self, now: float, interval: float) -> None:
        self.interval = interval
        self.last_life = now
        # The peer has handled everything that we sent up to this moment.
        self.proven_until = now
        self.rtt: float | None = None
        self._pings: deque[_Ping] = deque()
        self._last_ping = -math.inf
        self._acknowledged = 0
        self._unproven_since: float | None = None
        self._lookups: deque[float] = deque()
        self._budget = FIRST_BUDGET
        self._sent = self._sent_at_ping = self._confirmed = 0

    # What happened.

    def ping_sent(self, now: float, wire_offset: int) -> None:
        self._pings.append(_Ping(now, wire_offset, self._sent, self._confirmed))
        self._last_ping = now
        self._sent_at_ping = self._sent

    def ping_answered(self, now: float) -> None:
        ping = self._pings.popleft()
        self.rtt = rtt = max(now - ping.sent_at, 1e-6)
        self.last_life = now
        self.proven_until = ping.sent_at
        self._confirmed = ping.payload_sent
        if self._unproven_since is not None and ping.sent_at >= self._unproven_since:
            self._unproven_since = None
        while self._lookups and self._lookups[0] <= ping.sent_at:
            self._lookups.popleft()
        delivered = self._confirmed - ping.payload_confirmed
        worth = int(delivered * QUEUE_SECONDS / rtt)
        if rtt > QUEUE_SECONDS:
            self._budget = max(MIN_BUDGET, worth)
        else:
            # A short burst overstates the rate, so grow only as far as real flights justify.
            self._budget = max(self._budget, min(worth, 4 * delivered, MAX_BUDGET))

    def payload_sent(self, count: int) -> bool:
        """Count channel data. True when a ping should follow it."""
        self._sent += count
        return self._sent - self._sent_at_ping >= min(self._budget // 4, MAX_STRIDE)

    def data_arrived(self, now: float) -> None:
        self.last_life = now

    def acknowledged(self, now: float, wire_offset: int) -> None:
        if self._pings and self._acknowledged < min(wire_offset, self._pings[0].wire_offset):
            self.last_life = now
        self._acknowledged = wire_offset

    def lookup_sent(self, now: float) -> None:
        """We asked the bastion to connect to a name. The next ping's reply shows that it is done."""
        if not self.late(now):
            self._lookups.append(now)

    def woke(self, now: float) -> None:
        """jumpd did not run for a while. Trust nothing until a new ping is answered."""
        self._unproven_since = now
        self._last_ping = -math.inf

    # What follows.

    def ping_due(self, now: float) -> bool:
        return now - self._last_ping >= self.interval and len(self._pings) < MAX_PINGS

    def may_send(self) -> bool:
        return self._sent - self._confirmed < self._budget

    def silence(self, now: float) -> float:
        return now - self.last_life

    def _overdue(self, now: float) -> float:
        return now - max(self._pings[0].sent_at, self.last_life) if self._pings else 0.0

    def late(self, now: float) -> bool:
        return self._unproven_since is not None or self._overdue(now) >= LATE_AFTER

    def suspect(self, now: float) -> bool:
        return self._unproven_since is not None or self._overdue(now) >= SUSPECT_MARGIN

    def resolving(self, now: float) -> bool:
        return bool(self._lookups) and self.silence(now) < DNS_ALLOWANCE

    def dead(self, now: float, dead_after: float, *, reachable: bool, way_proven_until: float | None) -> bool:
        """Has this hop itself been silent for `dead_after`?

        `reachable` is false when the hop's kernel has stopped acknowledging, which no slow
        resolver explains. An inner hop is only to blame when the way there has been shown to work
        well into its silence.
        """
        if self.silence(now) < dead_after or (reachable and self.resolving(now)):
            return False
        return way_proven_until is None or way_proven_until >= self.last_life + dead_after / 2


class ProvenTimer:
    """A stopwatch for what lies behind a link. It runs only while the link is proven responsive.

    It starts when a ping sent after `now` is answered, and reads up to the last ping answered.
    Replies come in order, so whatever the bastion had to say by then has reached us.
    """

    def __init__(self, now: float) -> None:
        self._asked = now
        self._started: float | None = None

    def elapsed(self, now: float, proven_until: float) -> float:
        if self._started is None:
            if proven_until < self._asked:
                return 0.0
            self._started = now
        return max(0.0, proven_until - self._started)
