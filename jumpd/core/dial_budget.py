"""How often jumpd may make new connections to one bastion.

`ufw limit` blocks an address at its sixth connection in 30 s. It counts refused ones too, and stays
shut while they go on, so a client that retries quickly locks itself and its user out. Once it is shut, it
counts each of them twice. Other programs at this address count too, so any refusal may be its doing.
"""

from collections import deque
from dataclasses import dataclass
from enum import Enum, auto

# ufw's 30 s, and a margin for a connection that is counted later there than here.
WINDOW = 31.0
QUICK_RETRY = 1.0
# Dials that are this far apart let a limit that is shut open again.
REOPENING_GAP = 11.0
MAX_CALLERS = 64


class Need(Enum):
    """Why a link is wanted."""

    # A caller's own ssh would have connected now.
    ASKED = auto()
    RETRY = auto()
    # A held tunnel is cut if this fails.
    LAST_TRY = auto()
    # It spreads tunnels that one link could carry, so it leaves one dial for others.
    FURTHER = auto()
    # Nothing depends on it, so it leaves two dials for others and troubles no person.
    SPARE = auto()


@dataclass(eq=False)
class CountedDial:
    began: float
    need: Need
    # The failures in a row that came before it. Dials that fail side by side count as one.
    follows: int
    # When the bastion can last have counted it. None while its SYN may still land.
    counted: float | None = None
    answered: bool = False
    # The port was closed to it, and whether a firewall is known to have said so.
    shut_out: bool = False
    by_firewall: bool = False
    # Its failure says nothing of the bastion: the way there broke or changed, or it was only a check.
    stale: bool = False
    # It logged in for one session, as plain ssh would have.
    per_session: bool = False


class DialBudget:
    def __init__(self) -> None:
        self._dials: list[CountedDial] = []
        # When each of the latest callers came.
        self._callers: deque[float] = deque(maxlen=MAX_CALLERS)
        # The dials since the last login, and whether the latest of them failed to reach the bastion's sshd.
        self._failures, self.failing = 0, False
        # How many dials in a row were shut out.
        self._shut_out = 0
        # Some daemon has logged in, so a failure now is an outage and no typo.
        self.worked = False
        # This daemon has.
        self.logged_in = False

    # What happened.

    def caller_came(self, now: float) -> None:
        """Its own ssh would have connected now."""
        self._callers.append(now)

    def began(self, now: float, need: Need) -> CountedDial:
        self._dials.append(dial := CountedDial(now, need, self._failures))
        return dial

    def answered(self, dial: CountedDial, now: float) -> None:
        """The bastion has seen the connection."""
        dial.counted, dial.answered = now, True

    def ended(self, dial: CountedDial, *, logged_in: bool = False, refused: bool = False) -> None:
        """A SYN that got no answer is counted from when it was sent, in case only the answer was lost."""
        self._shut_out = self._shut_out + 1 if dial.shut_out else 0
        if logged_in:
            self._failures, self.failing = 0, False
            self.worked = self.logged_in = True
        elif dial in self._dials and not dial.stale:
            self._failures, self.failing = max(self._failures, dial.follows + 1), not refused
        if dial.counted is None:
            dial.counted = dial.began

    def never_sent(self, dial: CountedDial) -> None:
        self._dials = [other for other in self._dials if other is not dial]

    def network_changed(self) -> None:
        """Earlier failures say nothing of the new network, and SYNs lost on the old one cost nothing."""
        self._dials = [dial for dial in self._dials if dial.answered or dial.counted is None]
        for dial in self._dials:
            dial.stale = True
        self._failures, self.failing, self._shut_out = 0, False, 0

    # What follows.

    def _counted(self, limit: int, need: Need) -> list[CountedDial]:
        """Sessions' logins hold back no session or last try, and nothing once they are over the limit."""
        sessions = [dial for dial in self._dials if dial.per_session]
        if (need in (Need.ASKED, Need.LAST_TRY) and not self.failing) or len(sessions) > limit:
            sessions = sessions[-1:]
        return [dial for dial in self._dials if not dial.per_session] + sessions

    def frees_up(self, now: float, limit: int, dials: int, need: Need = Need.RETRY) -> float:
        """When there will be room for that many dials."""
        counted = sorted(now if dial.counted is None else dial.counted for dial in self._counted(limit, need))
        room = max(1, limit + 1 - dials)
        return max(now, counted[-room] + WINDOW) if len(counted) >= room else now

    def gap(self, limit: int) -> float:
        """Dials that fail are spread out, so that the budget lasts, with one left for the user's own ssh."""
        return WINDOW / max(1, limit - 1)

    def _reopening_gap(self) -> float:
        """The pause that jumpd's own dials leave for a limit to open again."""
        if self._dials[-1].by_firewall:
            return WINDOW if self._shut_out >= 3 else REOPENING_GAP
        return REOPENING_GAP if self._shut_out >= 4 else 0.0

    def delay(self, now: float, limit: int, need: Need, *, binds_all: bool = False) -> float:
        """Seconds until the next dial may begin."""
        self._dials = [dial for dial in self._dials if dial.counted is None or now - dial.counted < WINDOW]
        self._failures = min(self._failures, len(self._dials))
        # Retries can make a caller's dial the one too many, unless plain ssh would have made as many.
        retried = any(dial.need in (Need.RETRY, Need.LAST_TRY) for dial in self._dials)
        ahead = retried and len(self._dials) >= sum(now - at < WINDOW - 1 for at in self._callers)
        if need is Need.ASKED and not (self.failing or ahead or binds_all):
            return 0.0
        # Spreading must not cost a held tunnel the dial that finds out whether its path works.
        spread = sum(dial.need is Need.FURTHER for dial in self._dials)
        wanted = 1 + {Need.SPARE: max(0, 2 - spread), Need.FURTHER: 1}.get(need, 0)
        ready = self.frees_up(now, limit, wanted, need)
        if self._failures and need is not Need.LAST_TRY:
            gap, last = self.gap(limit), self._dials[-1].began
            quick = self._failures == 1 or (need is Need.ASKED and self.frees_up(now, limit, 3) <= now)
            ready = max(ready, last + (min(gap, QUICK_RETRY) if quick else gap))
            if need is not Need.ASKED:
                ready = max(ready, last + self._reopening_gap())
                # A retry takes the last dial halfway between the previous dial and the next free one.
                if (next_free := self.frees_up(now, limit, wanted + 1)) > now:
                    ready = max(ready, (last + next_free) / 2)
        return ready - now
