"""Is the peer of a TCP socket that we own still there? The helper ships this, so it suits Python 3.6.

TCP keepalive never fires while data is unacknowledged, and TCP_USER_TIMEOUT kills a healthy peer
that has merely stopped reading. So the kernel's counters are polled, and the peer is dead only
when retransmissions, window probes or keepalives have gone unanswered.
"""

from typing import NamedTuple, Optional

NOTICEABLE = 2.0
ANSWER_WITHIN = 1.0
LEAST_RTO = 0.2


class TcpSample(NamedTuple):
    unanswered: int  # Retransmissions and probes since the peer last spoke.
    silence: float
    retransmissions: int = 0  # Of the oldest segment that is unacknowledged.


class TcpWatch:
    def __init__(self, dead_after: float, patience: float = 0.0) -> None:
        """With more `patience` than `dead_after`, one more try must also go unanswered."""
        self._dead_after, self._patience = dead_after, max(dead_after, patience)
        self._owed_since: Optional[float] = None
        self._stalled_since, self._retransmissions, self._looked_at = 0.0, 0, 0.0
        # The count of tries when the time ran out, and when one more was first seen.
        self._tries_by_then: Optional[int] = None
        self._last_try_at: Optional[float] = None
        # For how long the peer has not answered, once that is worth telling. Otherwise zero.
        self.silence = 0.0

    def dead(self, now: float, sample: TcpSample) -> bool:
        if not 0 < self._retransmissions <= sample.retransmissions:
            # The resends that there have been since the last look took at least this long.
            self._stalled_since = max(self._looked_at, now - LEAST_RTO * (2**sample.retransmissions - 1))
        self._retransmissions, self._looked_at = sample.retransmissions, now
        # The kernel's count wraps round in a long silence, so reset ours only when the peer is heard.
        if self._owed_since is not None and sample.silence < now - self._owed_since:
            self._owed_since = None
        if self._owed_since is None and sample.unanswered:
            self._owed_since = now
        owed = 0.0 if self._owed_since is None else now - self._owed_since
        # The peer's own packets may still arrive while ours are lost, so each direction is judged.
        stalled = now - self._stalled_since if sample.retransmissions >= 3 else 0.0
        # Window probes can be minutes apart, so a long silence and one probe in flight is healthy.
        unheard = sample.silence if owed >= min(NOTICEABLE, self._dead_after / 2) else 0.0
        unheard *= bool(sample.unanswered >= 2 or self.silence)
        self.silence = max(unheard, stalled if stalled >= NOTICEABLE else 0.0)
        if max(stalled, unheard * (owed >= self._dead_after / 2)) < self._patience:
            self._tries_by_then = self._last_try_at = None
            return False
        if self._tries_by_then is None:
            self._tries_by_then = sample.unanswered
        elif self._last_try_at is None and sample.unanswered != self._tries_by_then:
            self._last_try_at = now
        tried = self._last_try_at is not None and now - self._last_try_at >= ANSWER_WITHIN
        return tried or self._patience == self._dead_after

    @property
    def next_look(self) -> float:
        if self._owed_since is None and not self._retransmissions:
            return self._dead_after / 20
        return 1.0 if self._dead_after + NOTICEABLE < self.silence < self._patience - 1 else 0.2
