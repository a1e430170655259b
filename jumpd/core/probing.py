"""When to probe a target, and when its silence is a verdict.

A probe is a TCP connection that the bastion opens to the target and closes again. Each one that
succeeds leaves a line in the target's log, and too many get the bastion banned, so successes are
rationed per target over all its tunnels.

A firewall may have begun to drop new connections to the SSH port, so an idle target whose probe goes
unanswered is also asked on a spare port, where nothing listens. Its refusal is life, and costs no budget.
A client that is owed an answer needs no such proof: its own connection has been tried.
"""

import math
from collections import deque
from enum import Enum

from jumpd.core.backoff import BAN_TRIES, BAN_WINDOW
from jumpd.core.liveness import ProvenTimer

IDLE_GAP = BAN_WINDOW / 2
SUSPICIONS = PERMISSIONS = 2

# The shares of `dead_after` below are 7, 3, 10 and 16 s by default.
# Probe for an unanswered write after this much silence. It spares `ServerAliveInterval 5`.
OWED_SILENCE = 0.35
OWED_AGE = 0.15
IDLE_SILENCE = 0.5
LONGEST_IDLE_SILENCE = 10.0
# A probe must go unanswered this long. The bastion resends its SYN at 7 and 15 s, or at 7 and 11 s
# on newer kernels, so anything shorter would convict a target after an outage of 8 s.
UNANSWERED = 0.8
# A write this long after the target last spoke is no mere reaction, such as a window update.
UNPROMPTED = 1.0
RETRY_GAP = 2.0
# traceroute's first port, which hosts leave closed by convention.
SPARE_PORT = 33434


class Reason(Enum):
    IDLE = "idle"
    SUSPICION = "suspicion"
    # To find out whether the bastion forwards there, before the helper connects.
    PERMISSION = "permission"


class ProbeResult(Enum):
    CONNECTED = "connected"
    REFUSED = "refused"
    UNREACHABLE = "unreachable"
    # A prohibited forward, a failed lookup or a lost link: nothing about the target.
    NO_VERDICT = "no_verdict"


class ProbeBudget:
    """Connections that reached the target's sshd and never logged in."""

    def __init__(self) -> None:
        self._all: deque[float] = deque(maxlen=BAN_TRIES)
        self._suspicions: deque[float] = deque(maxlen=SUSPICIONS)
        self._permissions: deque[float] = deque(maxlen=PERMISSIONS)
        self._last_idle = -math.inf

    def charge(self, now: float, reason: Reason | None) -> None:
        """`None` is an open that succeeded after its caller had left."""
        self._all.append(now)
        if reason is Reason.IDLE:
            self._last_idle = now
        elif reason is Reason.SUSPICION:
            self._suspicions.append(now)
        elif reason is Reason.PERMISSION:
            self._permissions.append(now)

    def allows(self, now: float, reason: Reason) -> bool:
        def has_room(times: deque[float]) -> bool:
            return len(times) != times.maxlen or now - times[0] > BAN_WINDOW

        if not has_room(self._all):
            return False
        if reason is Reason.IDLE:
            return now - self._last_idle > IDLE_GAP
        return has_room(self._suspicions if reason is Reason.SUSPICION else self._permissions)


class TargetWatch:
    def __init__(self, now: float) -> None:
        self.budget = ProbeBudget()
        self.last_life = now
        self._first_write: float | None = None
        self._last_write = -math.inf
        self._in_flight: Reason | None = None
        self._timer: ProvenTimer | None = None
        self._not_before = self._accused_at = -math.inf
        # New connections can't tell us anything, so the tunnels' guard is `none`.
        self.blind = False
        # Only the spare port answers, so that is the one to ask.
        self._filtered = False
        self._spare_in_flight, self._spare_not_before = False, -math.inf

    # What happened.

    def client_wrote(self, now: float) -> None:
        if self._first_write is None:
            self._first_write = now
        self._last_write = now

    def target_spoke(self, now: float, proven_until: float) -> None:
        if self._in_flight and self._timer and self._timer.elapsed(now, proven_until) >= RETRY_GAP:
            # Old flows work while a new one does not: a firewall. An answer later takes this back.
            self.blind = True
        self._alive(now)

    def target_answered(self, now: float) -> None:
        """A new connection was accepted or refused, whoever asked for it."""
        self.blind = self._filtered = False
        self._alive(now)

    def _alive(self, now: float) -> None:
        self.last_life = now
        self._first_write = self._timer = None

    def probe_sent(self, now: float, reason: Reason) -> None:
        self._in_flight = reason
        self._accuse(now)

    def _accuse(self, now: float) -> None:
        if self._timer is None:
            self._timer, self._accused_at = ProvenTimer(now), now

    def probe_ended(self, now: float, answer: ProbeResult) -> None:
        if answer is ProbeResult.CONNECTED:
            self.budget.charge(now, self._in_flight)
        self._in_flight = None
        if answer is ProbeResult.UNREACHABLE:
            self._not_before = now + RETRY_GAP
        elif answer is ProbeResult.NO_VERDICT:
            self._timer = None
            self._not_before = now + IDLE_GAP / 10
        else:
            self.target_answered(now)

    def spare_sent(self, now: float) -> None:
        self._spare_in_flight = True
        self._accuse(now)

    def spare_ended(self, now: float, answer: ProbeResult) -> None:
        self._spare_in_flight = False
        if answer in (ProbeResult.CONNECTED, ProbeResult.REFUSED):
            self._spare_not_before = now + RETRY_GAP
            # A firewall may be refusing for a dead host, so this does not excuse an unanswered write.
            if self.accused and not self.owed:
                self._filtered = True
                self._alive(now)
        elif answer is ProbeResult.UNREACHABLE:
            self._spare_not_before = now + RETRY_GAP
        else:
            self._spare_not_before = now + IDLE_GAP / 10
            self._timer = None if self._filtered else self._timer

    def probe_dropped(self) -> None:
        """The probe went to a caller, who will log in, or is of no use to anyone now."""
        self._in_flight = self._timer = None

    def probe_link_lost(self, now: float) -> None:
        """Unlike a prohibition, this does not speak against trying another link soon."""
        self._not_before = now + RETRY_GAP

    # What follows.

    def probe_wanted(self, now: float, dead_after: float) -> Reason | None:
        if self._in_flight or self.blind or self._filtered or now < self._not_before:
            return None
        silence = now - self.last_life
        reasons = []
        if self._first_write is None:
            if silence >= min(IDLE_SILENCE * dead_after, LONGEST_IDLE_SILENCE):
                reasons = [Reason.IDLE]
        elif silence >= OWED_SILENCE * dead_after and now - self._first_write >= OWED_AGE * dead_after:
            # One write is enough: Terraform sends no second ping before the first is answered.
            reasons = [Reason.SUSPICION, Reason.IDLE] if self.owed else [Reason.IDLE]
        return next((reason for reason in reasons if self.budget.allows(now, reason)), None)

    def spare_wanted(self, now: float, dead_after: float, proven_until: float) -> bool:
        if self._spare_in_flight or self.blind or now < self._spare_not_before:
            return False
        if self._filtered:
            return now - self.last_life >= min(IDLE_SILENCE * dead_after, LONGEST_IDLE_SILENCE)
        unanswered = self._timer.elapsed(now, proven_until) if self._timer else 0.0
        return not self.owed and unanswered >= min(RETRY_GAP, dead_after / 10)

    @property
    def owed(self) -> bool:
        """A client has written of its own accord since the target last spoke."""
        return self._last_write - self.last_life >= UNPROMPTED

    @property
    def accused(self) -> bool:
        return self._timer is not None

    def away_for(self, now: float, dead_after: float) -> float:
        """Since the first write or probe that it left unanswered. Before that it was only idle.

        A client may write for minutes to a target that has nothing to say, so only recent writes count.
        """
        wrote_at = self._first_write if self.owed and self._first_write else math.inf
        return now - min(self._accused_at, max(wrote_at, self._accused_at - OWED_SILENCE * dead_after))

    def convicts(self, now: float, dead_after: float, proven_until: float) -> bool:
        if self._timer is None or self.blind:
            return False
        unanswered = self._timer.elapsed(now, proven_until)
        return unanswered >= UNANSWERED * dead_after and now - self.last_life >= dead_after
