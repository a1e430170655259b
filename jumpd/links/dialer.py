"""Makes one new link to a chain's last hop, unless a try now could only earn a ban."""

import contextlib
import errno
import math
import socket
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from jumpd.config.schema import Config, Supervise
from jumpd.core import banner
from jumpd.core.address import Address
from jumpd.core.backoff import LoginBackoff
from jumpd.core.causes import CUTS, REFUSALS, STILL_RUNNING, Cause, Failure, Unanswered, connect_failure
from jumpd.core.dial_budget import WINDOW, Dial, DialBudget
from jumpd.core.pacing import WindowPool
from jumpd.core.text import span
from jumpd.links.link import Link
from jumpd.net import sockets
from jumpd.net.clock import Clock
from jumpd.net.network import Network, TcpOptions
from jumpd.net.signal import Signal
from jumpd.net.stream import Stream
from jumpd.net.tasks import Tasks
from jumpd.report.log import log
from jumpd.report.metrics import Metrics
from jumpd.ssh.client import Client, LoginAttempt
from jumpd.ssh.context import DialContext
from jumpd.ssh.hop import Chain, Hop, chain_name, login_command
from jumpd.ssh.known_hosts import UnconfirmedKey
from jumpd.ssh.prompter import Prompter

# Opens a plain forward through a link, in its turn at that address.
OpenForward = Callable[[Link, Address, Supervise], Awaitable[Stream]]
_NOT_SENT = (errno.ENETUNREACH, errno.ENETDOWN, errno.EADDRNOTAVAIL)


class Postponed(Failure):
    """Nothing was sent, since the dial budget is spent."""


@dataclass(eq=False)
class Restraint:
    """The refused logins of one set of credentials at one host."""

    backoff: LoginBackoff = field(default_factory=LoginBackoff)
    refusal: Failure | None = None


@dataclass
class DialHistory:
    """What earlier dials of one chain have shown."""

    chain: Chain
    budget: DialBudget
    restraint: Restraint
    # It has had a link, so a further dial is a repeat that plain ssh might not have made.
    linked: bool = False
    failure: Failure | None = None
    # What the last successful login took, and had to offer.
    needs_person: bool = False
    needs_touch: bool = False
    marks: set[bytes] = field(default_factory=set)
    # The latest dial's steps, for `doctor`: name, seconds, detail.
    steps: list[tuple[str, float, str]] = field(default_factory=list)


@dataclass(eq=False)
class DialRequest:
    parent: Link | None
    context: DialContext
    settings: Supervise
    prompter: Prompter
    # Links that logged in with an agent's key, which this caller's own agent may turn out to hold.
    candidates: Sequence[Link]
    began: float
    # When it last got further, or will be allowed to. Infinite once the login keeps its own deadlines.
    progress_at: float = -math.inf
    sending: bool = False
    stream: Stream | None = None


class Dialer:
    def __init__(
        self,
        network: Network,
        ssh: Client,
        open_forward: OpenForward,
        config: Callable[[], Config],
        clock: Clock,
        tasks: Tasks,
        metrics: Metrics,
    ) -> None:
        self._network, self._ssh, self._open_forward, self._config = network, ssh, open_forward, config
        self._clock, self._tasks, self._metrics = clock, tasks, metrics
        self.windows = WindowPool()
        # A bastion whose dials were failing works again, so callers who wait for its budget may go.
        self._recovered = Signal()

    def delay(self, history: DialHistory, *, optional: bool = False) -> float:
        limits = self._config().limits
        # While dials succeed, a caller's first login goes out as promptly as its own ssh's would have.
        if not (optional or history.linked or history.budget.failing or "dials" in limits.explicit):
            return 0.0
        return history.budget.delay(self._clock.real(), limits.dials, optional=optional)

    async def dial(self, history: DialHistory, request: DialRequest) -> Link:
        """A new link, or one of the request's candidates. Raises Failure."""
        step_began = self._clock.now()

        def step(name: str, detail: str) -> None:
            nonlocal step_began
            now = self._clock.now()
            history.steps.append((name, now - step_began, detail))
            step_began = now

        try:
            while True:
                login = await self._ssh.prepare(history.chain, request.context, request.prompter, step)
                for link in request.candidates:
                    if _has_key(link, request.context, login):
                        return link
                self._hold_back(history, request.prompter, login.marks)
                if (delay := self.delay(history)) <= 0:
                    break
                self._refuse_to_wait(history, request, delay)
                request.progress_at = self._clock.now() + delay
                news = (self._network.changed, self._clock.woke, self._recovered)
                await self._clock.wait(*news, until=request.progress_at)
            history.steps, step_began = [], self._clock.now()
            return await self._log_in(history, request, login, step)
        except OSError as error:
            if error.errno in sockets.EXHAUSTED:
                raise sockets.out_of_descriptors() from None
            raise
        finally:
            request.prompter.prompting = False

    async def check(
        self, history: DialHistory, parent: Link | None, context: DialContext, settings: Supervise
    ) -> Failure | None:
        """Connect, read the banner and leave. Returns why that did not work."""
        hop, budget, clock = history.chain[-1], history.budget, self._clock
        request = DialRequest(parent, context, settings, Prompter(), (), clock.now())
        dial, stream, changed = budget.began(clock.real()), None, Signal()
        try:
            async with parent.lease(settings) if parent else contextlib.nullcontext():
                stream = await self._reach(hop, request, budget, dial, lambda *_: None)
                stream.on_change, deadline = changed.fire, clock.now() + settings.connect_timeout
                while not banner.is_banner(stream.inbox):
                    if stream.at_eof or stream.is_closed or clock.now() >= deadline:
                        return Failure(
                            Cause.BASTION_UNREACHABLE, f"{hop} sent no SSH banner. Check its sshd."
                        )
                    await clock.wait(changed, until=deadline)
            return None
        except Failure as failure:
            return failure
        finally:
            budget.checked(dial)
            if stream:
                stream.abort()

    def _hold_back(self, history: DialHistory, prompter: Prompter, marks: set[bytes]) -> None:
        """Raise what is remembered, unless a try now could end differently and harms nobody."""
        if prompter.force:
            return
        if history.needs_person and not prompter.attended and marks <= history.marks:
            command = login_command(history.chain)
            what = f"{history.chain[-1]} needs a person to log in again. Run `{command}` in a terminal."
            raise Failure(Cause.LOGIN_REQUIRED, what, retryable=True)
        refusal = history.restraint.refusal
        if refusal is None or (refusal.cause is Cause.LOGIN_REQUIRED and prompter.attended):
            return
        if delay := history.restraint.backoff.delay(self._clock.real(), marks):
            raise refusal.adding(
                f"To avoid a ban, the next try is in {span(delay)}, or when the keys change. "
                f"`{login_command(history.chain)}` tries at once."
            )

    def _refuse_to_wait(self, history: DialHistory, request: DialRequest, delay: float) -> None:
        """A caller waits its turn at a bastion that works. At one that fails, it hears why at once."""
        waited = self._clock.now() + delay - request.began
        failure, most = history.failure, WINDOW + request.settings.connect_timeout
        if waited <= (
            most if failure is None or request.prompter.force else request.settings.connect_timeout
        ):
            return
        limit = f"limits.dials allows {self._config().limits.dials} new connections in 30 s"
        pause = f"The next try is in {span(delay)}, since {limit}."
        if failure:
            raise Postponed(failure.cause, f"{failure.message} {pause}", retryable=failure.retryable)
        what = f"Too many different logins to {history.chain[-1]} are wanted at once."
        raise Postponed(Cause.OVERLOADED, f"{what} {pause}", retryable=True)

    async def _log_in(
        self,
        history: DialHistory,
        request: DialRequest,
        login: LoginAttempt,
        step: Callable[[str, str], None],
    ) -> Link:
        chain, hop, settings, clock = history.chain, history.chain[-1], request.settings, self._clock
        began, request.sending = clock.now(), True

        def key_exchanged() -> None:
            request.progress_at = math.inf
            if hop.proxy:  # Nothing shows when the command's own connection arrived, but it has by now.
                history.budget.answered(dial, clock.real())

        dial, logged_in, refused = history.budget.began(clock.real()), False, False
        try:
            request.stream = await self._reach(hop, request, history.budget, dial, step)
            request.progress_at = clock.now()
            session = await login.run(request.stream, settings.connect_timeout, key_exchanged)
            logged_in = True
        except Failure as failure:
            refused = failure.cause in REFUSALS
            raise await self._failed(history, request, login, failure) from None
        finally:
            # A bastion that gives a verdict on a key is up, and is not blocking us.
            was_failing = history.budget.failing
            history.budget.ended(dial, worked=logged_in or refused)
            if was_failing and not history.budget.failing:
                self._recovered.fire()
            if request.stream and not logged_in:
                request.stream.abort()
        step("login", f"as {hop.user}")
        history.restraint.refusal, history.failure, history.linked = None, None, True
        history.restraint.backoff.succeeded()
        history.needs_person, history.needs_touch, history.marks = (
            login.needed_person,
            login.needed_touch,
            login.marks,
        )
        self._metrics.dials.labels(hop.bastion, "ok").inc()
        log.info("link_up", link=chain_name(chain), seconds=round(clock.now() - began, 3))
        return Link(
            chain, request.parent, session, request.context, settings, clock, self._tasks, self.windows
        )

    async def _reach(
        self, hop: Hop, request: DialRequest, budget: DialBudget, dial: Dial, step: Callable[[str, str], None]
    ) -> Stream:
        """A byte stream to the hop: through the hop before it, through its ProxyCommand, or over TCP."""
        parent, settings = request.parent, request.settings
        try:
            if parent:
                stream = await self._open_forward(parent, hop.address, settings)
                parent.carry(stream, settings, math.inf)
                step("TCP", f"{hop.address} from {parent.hop.name}")
            elif hop.proxy:
                stream = self._ssh.start_proxy(hop, request.context)
                step("TCP", "by ProxyCommand")
            else:
                stream = await self._connect(hop, settings, step, lambda: budget.never_sent(dial))
                step("TCP", str(hop.address))
        except Failure as failure:
            if not isinstance(failure, Unanswered):
                budget.answered(dial, self._clock.real())
            if failure.cause in (Cause.TARGET_REFUSED, Cause.TARGET_UNREACHABLE) and not hop.is_target:
                raise Failure(
                    Cause.BASTION_UNREACHABLE, f"The hop {failure.message}", retryable=True
                ) from None
            raise
        budget.answered(dial, self._clock.real())
        return stream

    async def _connect(
        self, hop: Hop, settings: Supervise, step: Callable[[str, str], None], never_sent: Callable[[], None]
    ) -> Stream:
        awaited, refused = "DNS", False

        def blame(error: OSError) -> Failure:
            silent, closed = Cause.BASTION_SILENT, Cause.BASTION_CLOSED
            if hop.is_target:
                silent, closed = Cause.TARGET_SILENT, Cause.TARGET_RESET
            what = f"The link to {hop} broke: {sockets.reason(error)}."
            advice = f"It may have restarted, or your network changed; {STILL_RUNNING}."
            return Failure(silent if isinstance(error, TimeoutError) else closed, f"{what} {advice}")

        async def resolved(addresses: list[str]) -> None:
            nonlocal awaited
            awaited = "the host"
            step("DNS", ", ".join(addresses))

        options = TcpOptions(settings.dead_after, blame, True, hop.family, hop.bind, resolved)
        try:
            async with self._clock.timeout(settings.connect_timeout):
                return await self._network.connect(hop.address, options)
        except TimeoutError:
            why = f"no answer from {awaited} within {settings.connect_timeout:g} s (connect_timeout)"
        except OSError as error:
            why, refused = sockets.reason(error), isinstance(error, ConnectionError)
            if isinstance(error, socket.gaierror) or error.errno in _NOT_SENT:
                never_sent()
        if hop.is_target:
            raise connect_failure(hop.address, why, "this machine")
        advice, kind = "Check its address, and your network or VPN.", Failure if refused else Unanswered
        if refused:
            advice = f"Check that its sshd runs on port {hop.address.port}, and any firewall on the way."
        raise kind(Cause.BASTION_UNREACHABLE, f"{hop} can't be reached: {why}. {advice}", retryable=True)

    async def _failed(
        self, history: DialHistory, request: DialRequest, login: LoginAttempt, failure: Failure
    ) -> Failure:
        """Put the failure in words for the caller, and remember it."""
        hop, stream = history.chain[-1], request.stream
        if failure.cause in CUTS:
            what = f"The way to {hop} broke during the login: {failure.evidence}."
            failure = Failure(
                Cause.BASTION_UNREACHABLE, f"{what} Check your network, and try again.", retryable=True
            )
        if stream and hop.proxy and failure.cause is Cause.BASTION_UNREACHABLE:
            await self._clock.sleep(0.05)  # Its stdout may close a moment before its last words.
            failure = failure.adding(stream.last_words())
        refused = failure.cause in REFUSALS or (stream and not failure.retryable)
        if refused and not isinstance(failure, UnconfirmedKey):
            history.restraint.backoff.failed(self._clock.real(), login.marks)
            history.restraint.refusal = failure
        if request.context.trial:
            return failure
        self._metrics.dials.labels(hop.bastion, failure.cause).inc()
        # An outage of hours is logged once, and not at each try.
        if refused or history.failure is None or history.failure.message != failure.message:
            log.warning(
                "dial_failed",
                link=chain_name(history.chain),
                cause=failure.cause.value,
                message=failure.message,
            )
        history.failure = failure
        return failure


def _has_key(link: Link, context: DialContext, login: LoginAttempt) -> bool:
    """Could this caller have made that link's login with its own credentials?"""
    if link.sharing.agent_key and login.offers(link.sharing.agent_key):
        link.sharing.key_shown(context)
    return link.failure is None and link.serves(context)
