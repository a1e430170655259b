"""One tunnel's outages, and how long it waits in them.

    CARRIED ── its link is suspect or lost ──> LINK_AWAY ── a link carries it again ──> CARRIED
       └────── what is behind it is silent ──> STALLED ──── that answers again ───────> CARRIED

Either trouble can also give way to the other. Deadlines are in the time in which jumpd ran, since a sleep
is no outage. What is reported is in real time.
"""

from collections import deque
from dataclasses import dataclass
from enum import Enum, auto

from jumpd.core.causes import Place
from jumpd.core.liveness import LONGEST_BACKOFF, LONGEST_RETRANSMITTING, SUSPECT_MARGIN

MAX_OUTAGES = 100
# A last try gets LAST_TRY plus twice the last login's time, and at most LONGEST_LAST_TRY.
LAST_TRY, LONGEST_LAST_TRY = 2.0, 9.0


class Trouble(Enum):
    CARRIED = auto()
    LINK_AWAY = auto()
    STALLED = auto()


@dataclass
class Span:
    place: Place
    began: float
    ended: float | None = None
    # The tunnel took another way, so the outage itself may have gone on.
    avoided: bool = False


class Patience:
    def __init__(self) -> None:
        self.state = Trouble.CARRIED
        self.outages: deque[Span] = deque(maxlen=MAX_OUTAGES)
        self.resumes = 0
        # The last sign of life before this trouble, and how long the tunnel waits from then. Zero is no hold.
        self.since = self.allowed = 0.0
        self._began = self._real_since = self._held_before = 0.0

    @property
    def held(self) -> bool:
        return self.allowed > 0

    @property
    def deadline(self) -> float:
        return self.since + self.allowed

    @property
    def _ongoing(self) -> Span | None:
        """The outage that has not ended."""
        return self.outages[-1] if self.outages and self.outages[-1].ended is None else None

    @property
    def waits_for(self) -> Place | None:
        return self._ongoing.place if self._ongoing else None

    def time_held(self, real: float) -> float:
        return self._held_before + (real - self._real_since if self.held else 0.0)

    def blame(self, place: Place, real: float) -> None:
        """From that time on, this is where the fault is."""
        if last := self._ongoing:
            if last.place == place:
                return
            real = last.ended = max(real, last.began)
        self.outages.append(Span(place, real))

    def cleared(self, real: float) -> None:
        if last := self._ongoing:
            last.ended = real

    def avoided(self, real: float) -> None:
        self.cleared(real)
        self.outages[-1].avoided = True

    def troubled(self, trouble: Trouble, place: Place, since: float, real_since: float) -> None:
        if trouble in (self.state, Trouble.CARRIED):
            raise ValueError(f"{trouble.name} is no new trouble for a tunnel that is {self.state.name}")
        if self.outages and (ended := self.outages[-1].ended):
            real_since = max(real_since, ended)
        if not self.held:
            self._real_since = real_since
        self.state, self.since, self._began = trouble, since, since
        self.blame(place, real_since)

    def hold(self, allowed: float) -> None:
        """Wait that long in this trouble, from its start. Zero leaves the tunnel to `dead_after`."""
        if self.state is Trouble.CARRIED:
            raise ValueError("a tunnel that is in no trouble can't be held")
        self.allowed = allowed

    def path_worked(self, until: float) -> None:
        """TCP's back-off can miss the gap between two outages, so each of them gets the whole wait."""
        self.since = max(self.since, min(until, self._began + LONGEST_RETRANSMITTING))

    def recovered(self, now: float, real: float) -> float:
        """Returns how long it was held."""
        if self.state is Trouble.CARRIED:
            raise ValueError("the tunnel was in no trouble")
        lasted = self.time_held(real) - self._held_before
        self.cleared(real)
        if not self.held and now - self.since < SUSPECT_MARGIN:
            self.outages.pop()  # Doubt after a sleep is no outage.
        self.resumes += self.held
        self.state, self.allowed, self._held_before = Trouble.CARRIED, 0.0, self._held_before + lasted
        return lasted


def backoff_allowance(silence: float, dead_after: float, unseen: float = 0.0) -> float:
    """How long a silent link may need once the path is known to work, as both ends have backed off.

    `unseen` is a back-off to allow for though the silence so far does not show it.
    """
    return max(dead_after, min(max(2 * silence, unseen), LONGEST_BACKOFF + SUSPECT_MARGIN))
