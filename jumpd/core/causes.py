"""Why a tunnel ended, and the one record that every report of it comes from."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple, Self, TypedDict

from jumpd.core.address import Address
from jumpd.core.text import printable


class Cause(StrEnum):
    FINISHED = "finished"
    CLIENT_GONE = "client_gone"

    BAD_REQUEST = "bad_request"
    NO_ROUTE = "no_route"
    DENIED = "denied"
    OVERLOADED = "overloaded"
    BASTION_UNREACHABLE = "bastion_unreachable"
    AUTH_FAILED = "auth_failed"
    LOGIN_REQUIRED = "login_required"
    HOST_KEY_REJECTED = "host_key_rejected"
    FORWARD_PROHIBITED = "forward_prohibited"
    TARGET_REFUSED = "target_refused"
    TARGET_UNREACHABLE = "target_unreachable"
    TARGET_NO_BANNER = "target_no_banner"

    BASTION_SILENT = "bastion_silent"
    BASTION_CLOSED = "bastion_closed"
    TARGET_SILENT = "target_silent"
    TARGET_RESET = "target_reset"
    RESUME_FAILED = "resume_failed"
    CLOSED = "closed"
    SHUTDOWN = "shutdown"
    INTERNAL_ERROR = "internal_error"
    DAEMON_DIED = "daemon_died"


ORDINARY = frozenset({Cause.FINISHED, Cause.CLIENT_GONE})
CUTS = frozenset(
    {
        Cause.BASTION_SILENT,
        Cause.BASTION_CLOSED,
        Cause.TARGET_SILENT,
        Cause.TARGET_RESET,
        Cause.RESUME_FAILED,
        Cause.CLOSED,
        Cause.SHUTDOWN,
        Cause.INTERNAL_ERROR,
        Cause.DAEMON_DIED,
    }
)
_SILENCE = ("no route to host", "timed out", "is unreachable", "host is down")
KEYS_REFUSED = frozenset({Cause.AUTH_FAILED, Cause.LOGIN_REQUIRED})
# A login that ends in one of these is not tried again soon, for fear of a ban.
REFUSALS = KEYS_REFUSED | {Cause.HOST_KEY_REJECTED}
PEER_CLOSED = frozenset({Cause.BASTION_CLOSED, Cause.TARGET_RESET})
NOT_CONNECTED = frozenset({Cause.TARGET_REFUSED, Cause.TARGET_UNREACHABLE, Cause.FORWARD_PROHIBITED})
# A client that leaves after waiting this long for an open has given up, and has not merely changed its mind.
NOTICEABLE = 1.0

STILL_RUNNING = "the remote command may still be running"


class Place(NamedTuple):
    """A hop or a target that is to blame."""

    name: str
    # The metrics' label.
    bastion: str


class Outcome(NamedTuple):
    """How a tunnel ended, well or badly."""

    cause: Cause
    message: str
    # The hop whose outage ended it.
    hop: Place | None = None


class Failure(Exception):
    """A cause, the hop at fault, what was seen there, and the next step.

    `retryable` marks what a host that is still booting would also show, so `wait` tries again.
    `outage` marks what an outage would show, so `resume` does.
    """

    def __init__(
        self,
        cause: Cause,
        evidence: str,
        advice: str = "",
        *,
        hop: Place | None = None,
        retryable: bool = False,
        outage: bool = False,
    ) -> None:
        self.cause, self.evidence, self.advice = cause, printable(evidence, 1500), advice
        self.hop, self.retryable, self.outage = hop, retryable, outage
        self.message = printable(f"{evidence} {advice.strip()}".strip(), 1500)
        super().__init__(self.message)

    @classmethod
    def internal(cls, error: BaseException) -> "Failure":
        what = f"jumpd hit a bug ({type(error).__name__})."
        return cls(Cause.INTERNAL_ERROR, what, "Please report it with the daemon's log.")

    @property
    def outcome(self) -> Outcome:
        return Outcome(self.cause, self.message, self.hop if self.outage else None)

    def adding(self, more: str) -> Self:
        advice = f"{self.advice} {more}".strip()
        return type(self)(
            self.cause, self.evidence, advice, hop=self.hop, retryable=self.retryable, outage=self.outage
        )


class Unanswered(Failure):
    """An attempt to connect met silence, or "no route to host", which is silence one hop nearer."""


class Unresolved(Failure):
    """A name could not be looked up."""


def connect_failure(target: Address, reason: str, origin: str) -> Failure:
    """The cause for a failed connect, from the words that its errno has on Linux and macOS alike."""
    if "refused" in reason.lower():
        what = f"{target} refused a connection from {origin}."
        return Failure(Cause.TARGET_REFUSED, what, "Check the port.", retryable=True)
    kind = Unanswered if any(words in reason.lower() for words in _SILENCE) else Failure
    advice = "Check the address and any firewall."
    # The resolvers of Linux and macOS say "name" in each of their usual errors.
    if "name" in reason.lower():
        kind, advice = Unresolved, "Check the name, and DNS there."
    what = f"{target} can't be reached from {origin}: {reason or 'no reason given'}."
    return kind(Cause.TARGET_UNREACHABLE, what, advice, retryable=True, outage="timed out" in reason.lower())


def target_reset(what: str) -> Failure:
    advice = "It may have rebooted, or closed with input unread; check the command's state."
    return Failure(Cause.TARGET_RESET, what, advice)


def target_silent(what: str, setting: str) -> Failure:
    """`setting` is the one that would have made jumpd wait longer."""
    advice = f"Check that host and its network{f', or raise {setting}' if setting else ''}; {STILL_RUNNING}."
    return Failure(Cause.TARGET_SILENT, what, advice)


class Outage(TypedDict):
    """A time in which one tunnel could not get through."""

    hop: str
    bastion: str
    began_at: str
    # None if the tunnel did not see its end.
    ended_at: str | None
    # The tunnel then took another way, so the outage itself may have gone on.
    avoided: bool


class Program(TypedDict):
    """The program that asked for a tunnel."""

    pid: int
    name: str


@dataclass(frozen=True, slots=True)
class Record:
    """How one tunnel ended. The fields are those of `why --json` and of the history file."""

    id: str
    target: str
    route: str
    cause: str
    message: str
    ended_at: str
    bytes_up: int
    bytes_down: int
    duration_seconds: float = 0.0
    resumes: int = 0
    # How long the path had been silent when the client left by itself, if it was.
    silent_seconds: float = 0.0
    held_seconds: float = 0.0
    # The last hop, as the metrics label it, or `direct`. Empty if the tunnel never had a way.
    bastion: str = ""
    client: Program | None = None
    # What would have saved it.
    advice: str = ""
    outages: list[Outage] = field(default_factory=list)
    # The name in ssh_config by which the target was asked for.
    alias: str | None = None
    # The process id of its `jumpd run`.
    run: int | None = None
    # The way that it took last, unless that was its route's first choice.
    fallback: str = ""
    # From its request until it was open. Zero if it never was.
    open_seconds: float = 0.0
    # For how long its link had been answering by then.
    link_up_seconds: float = 0.0

    @property
    def blamed(self) -> str:
        """The metrics' label for its latest trouble."""
        unended = self.outages and self.outages[-1]["ended_at"] is None
        return self.outages[-1]["bastion"] if unended else self.bastion

    @property
    def ordinary(self) -> bool:
        return self.cause in ORDINARY

    @property
    def failed(self) -> bool:
        """jumpd ended it, or its client gave up on an open or on a silent link."""
        never_open = self.cause == Cause.CLIENT_GONE and not self.bastion
        gave_up = self.silent_seconds > 0 or (never_open and self.duration_seconds >= NOTICEABLE)
        return gave_up or not self.ordinary

    def sentence(self) -> str:
        verb = "ended" if self.ordinary else "cut" if self.cause in CUTS else "failed"
        return printable(f"jumpd: {self.target} {verb} [{self.cause}]: {self.message}", 2000)
