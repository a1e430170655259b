"""A tunnel's states, and which outcome it ends with. The first outcome stands.

    OPENING <──> OPEN ──> CLOSING: the client has gone, and its last bytes are still on their way
    any of them ──> ENDED

An event that the state does not allow is an error, unless the tunnel has ended.
"""

from enum import StrEnum
from typing import NamedTuple

from jumpd.core.causes import Cause, Outcome
from jumpd.core.liveness import SUSPECT_MARGIN
from jumpd.core.text import span

# How long a target that has stopped reading may keep the last bytes of a client that has left.
LINGER = 300.0


class TunnelState(StrEnum):
    OPENING = "opening"
    OPEN = "open"
    CLOSING = "closing"
    ENDED = "ended"


class Departure(NamedTuple):
    """How things stood when the client's stream closed."""

    client_finished: bool
    target_finished: bool
    # The hop that carries the tunnel, and for how long it has been suspect.
    hop: str = ""
    silence: float = 0.0
    # What the open was waiting for.
    obstacle: str = ""


class TunnelLife:
    def __init__(self) -> None:
        self.state = TunnelState.OPENING
        self.outcome: Outcome | None = None
        # How long the link had been silent when the client left by itself, if it was.
        self.silent_for = 0.0
        # The ordinary outcome that stands if what the client wrote before it left gets through.
        self._parting: Outcome | None = None
        # The client has ended its stream of its own accord, and not because jumpd cut or dismissed it.
        self.client_left = False

    def _move(self, source: TunnelState, to: TunnelState) -> None:
        if self.state is source:
            self.state = to
        elif self.state is not TunnelState.ENDED:
            raise ValueError(f"a tunnel that is {self.state} can't become {to}")

    def opened(self) -> None:
        self._move(TunnelState.OPENING, TunnelState.OPEN)

    def reopening(self) -> None:
        """sshd dropped the connection before its banner, and another is being made."""
        self._move(TunnelState.OPEN, TunnelState.OPENING)

    def dismissed(self, outcome: Outcome) -> None:
        """jumpd is about to hang up on the client, and blames nobody."""
        self._parting = outcome

    def client_ended(self) -> None:
        """It will write no more."""
        self.client_left |= self.state is TunnelState.OPEN and self._parting is None

    def client_closed(self, seen: Departure) -> None:
        self.client_ended()
        if self.state is TunnelState.OPENING:
            what = f"The client left before the tunnel was open. {seen.obstacle}".strip()
            self.end(self._parting or Outcome(Cause.CLIENT_GONE, what))
        elif self.state is TunnelState.OPEN and seen.silence >= SUSPECT_MARGIN and not seen.target_finished:
            self.silent_for = round(seen.silence, 1)
            what = f"The client left while {seen.hop} had not answered for {span(seen.silence)}."
            advice = "Its last bytes may be lost, or arrive late; check your network."
            self.end(Outcome(Cause.CLIENT_GONE, f"{what} {advice}"))
        else:
            self._move(TunnelState.OPEN, TunnelState.CLOSING)
            if seen.client_finished or seen.target_finished:
                self._parting = self._parting or Outcome(Cause.FINISHED, "The stream closed.")
            self._parting = self._parting or Outcome(Cause.CLIENT_GONE, "The client left.")

    def upstream_closed(self, failure: Outcome | None) -> None:
        """Only an orderly close upstream shows that the client's last bytes arrived."""
        if outcome := failure or (self._parting if self.state is TunnelState.CLOSING else None):
            self.end(outcome)

    def end(self, outcome: Outcome) -> None:
        if self.state is not TunnelState.ENDED:
            self.state, self.outcome = TunnelState.ENDED, outcome
