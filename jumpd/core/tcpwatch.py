"""Is the peer of a TCP socket that we own still there? The helper ships this, so it suits Python 3.6.

TCP keepalive never fires while data is unacknowledged, and TCP_USER_TIMEOUT kills a healthy peer
that has merely stopped reading. So the kernel's counters are polled, and the peer is dead only
when retransmissions, window probes or keepalives have gone unanswered.
"""

from typing import NamedTuple, Optional


class TcpSample(NamedTuple):
    unanswered: int  # Retransmissions and probes since the peer last spoke.
    silence: float
    retransmissions: int = 0  # Of the oldest segment that is unacknowledged.


class TcpWatch:
    def __init__(self, dead_after: float) -> None:
        self._dead_after = dead_after
        self._owed_since: Optional[float] = None
        self._stalled_since, self._retransmissions = 0.0, 0

    def dead(self, now: float, sample: TcpSample) -> bool:
        if not 0 < self._retransmissions <= sample.retransmissions:
            self._stalled_since = now
        self._retransmissions = sample.retransmissions
        if not sample.unanswered:
            self._owed_since = None
            return False
        if self._owed_since is None or sample.silence < now - self._owed_since:
            self._owed_since = now
        # The peer's own packets may still arrive while ours are lost, so each direction is judged.
        if sample.retransmissions >= 3 and now - self._stalled_since >= self._dead_after:
            return True
        # Window probes can be minutes apart, so a long silence and one probe in flight is healthy.
        owed_long = now - self._owed_since >= self._dead_after / 2
        return owed_long and sample.unanswered >= 2 and sample.silence >= self._dead_after

    @property
    def next_look(self) -> float:
        return self._dead_after / 5 if self._owed_since is None else 0.2
