"""The life of a link group: the links to one bastion, and the redials that replace them.

`TRANSITIONS` is the whole of it. A group may hold several links, and its state is that of the best.
"""

from enum import Enum, StrEnum, auto

from jumpd.core.backoff import redial_delay
from jumpd.core.hold_down import HoldDown

# A link that lasted this long before it was lost starts the redials' back-off afresh.
STABLE_AFTER = 30.0


class GroupState(StrEnum):
    IDLE = "idle"
    DIALING = "dialing"
    UP = "up"
    SUSPECT = "suspect"
    DOWN = "down"
    LOGIN_REQUIRED = "login_required"


class GroupEvent(Enum):
    DIAL_BEGAN = auto()
    DIAL_FAILED = auto()
    # The bastion refused the credentials or showed the wrong key, so trying again would not help.
    DIAL_REFUSED = auto()
    PERSON_NEEDED = auto()
    LINK_ANSWERS = auto()
    ALL_LINKS_SUSPECT = auto()
    LAST_LINK_LOST = auto()
    # It was closed for being idle, by either end.
    LAST_LINK_RETIRED = auto()
    UNWANTED = auto()


_S, _E = GroupState, GroupEvent
_LINKED = {_E.LAST_LINK_LOST: _S.DOWN, _E.LAST_LINK_RETIRED: _S.IDLE}
# An event that is not listed leaves the state as it is.
TRANSITIONS: dict[GroupState, dict[GroupEvent, GroupState]] = {
    _S.IDLE: {_E.DIAL_BEGAN: _S.DIALING},
    _S.DIALING: {
        _E.LINK_ANSWERS: _S.UP,
        _E.DIAL_FAILED: _S.DOWN,
        _E.DIAL_REFUSED: _S.DOWN,
        _E.PERSON_NEEDED: _S.LOGIN_REQUIRED,
        _E.UNWANTED: _S.IDLE,
    },
    _S.UP: {_E.ALL_LINKS_SUSPECT: _S.SUSPECT} | _LINKED,
    _S.SUSPECT: {_E.LINK_ANSWERS: _S.UP} | _LINKED,
    _S.DOWN: {
        _E.DIAL_BEGAN: _S.DIALING,
        _E.LINK_ANSWERS: _S.UP,
        _E.PERSON_NEEDED: _S.LOGIN_REQUIRED,
        _E.UNWANTED: _S.IDLE,
    },
    _S.LOGIN_REQUIRED: {_E.DIAL_BEGAN: _S.DIALING, _E.LINK_ANSWERS: _S.UP, _E.UNWANTED: _S.IDLE},
}


class GroupLife:
    def __init__(self) -> None:
        self.state = GroupState.IDLE
        self.hold_down = HoldDown()
        # When to dial with no caller waiting, to find out that the bastion is back.
        self.redial_at: float | None = None
        self._redials = 0
        self._up_since = 0.0

    def handle(self, event: GroupEvent, now: float, chance: float) -> None:
        """`chance`, from 0 to 1, spreads redials out."""
        before, self.state = self.state, TRANSITIONS[self.state].get(event, self.state)
        if self.state is before:
            return
        if self.state is GroupState.UP:
            self.hold_down.well(now)
            self._up_since = self._up_since if before is GroupState.SUSPECT else now
        elif self.state not in (GroupState.IDLE, GroupState.DIALING):
            self.hold_down.troubled(now)
        if event is GroupEvent.LAST_LINK_LOST and now - self._up_since > STABLE_AFTER:
            self._redials = 0
        self.redial_at = None
        if self.state is GroupState.DOWN and event is not GroupEvent.DIAL_REFUSED:
            self.redial_at = now + redial_delay(self._redials, chance)
            self._redials += 1

    def network_changed(self, now: float) -> None:
        self._redials = 0
        if self.redial_at is not None:
            self.redial_at = now
