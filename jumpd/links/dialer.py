"""Makes new links to one chain's last hop, unless a try now could only earn a ban."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass

from jumpd.config.schema import Supervise
from jumpd.core.address import Address
from jumpd.core.backoff import LoginBackoff
from jumpd.core.causes import CUTS, Cause, Failure
from jumpd.core.text import span
from jumpd.links import dial
from jumpd.links.link import Link
from jumpd.net import sockets
from jumpd.net.clock import Clock
from jumpd.net.stream import Stream
from jumpd.net.tasks import Tasks
from jumpd.report.log import log
from jumpd.report.metrics import Metrics
from jumpd.ssh import credentials, internals
from jumpd.ssh.context import DialContext
from jumpd.ssh.hop import Chain, chain_name
from jumpd.ssh.keyring import Keyring
from jumpd.ssh.known_hosts import HostKeyJudge
from jumpd.ssh.login import Login
from jumpd.ssh.prompter import Prompter
from jumpd.ssh.proxy_command import ProxyStream
from jumpd.ssh.transport import SshTransport
from jumpd.targets.gate import TargetGate

REFUSALS = (Cause.AUTH_FAILED, Cause.LOGIN_REQUIRED, Cause.HOST_KEY_REJECTED)


@dataclass
class Surroundings:
    """What every slot shares."""

    clock: Clock
    tasks: Tasks
    metrics: Metrics
    keyring: Keyring
    state: str
    defaults: Callable[[], Supervise]
    approach: Callable[[Chain, Address], TargetGate]
    own_host_key: bytes | None = None
    # The daemon is draining, so no link is kept for later.
    stopping: bool = False


class Dialer:
    def __init__(self, chain: Chain, around: Surroundings, prompter: Prompter) -> None:
        self.chain, self.hop = chain, chain[-1]
        self._around, self._clock, self._prompter = around, around.clock, prompter
        # The latest dial's steps, for `doctor`: name, seconds, detail.
        self.steps: list[tuple[str, float, str]] = []
        self.began_at = self._step_began = -math.inf
        # What the last successful login took.
        self.needs_person = self.needs_touch = False
        self._marks_with_person: set[bytes] = set()
        self._backoff = LoginBackoff()
        self._refusal: Failure | None = None

    async def dial(self, parent: Link | None, context: DialContext, settings: Supervise) -> Link:
        around = self._around
        try:
            judge = await asyncio.to_thread(HostKeyJudge, self.chain, around.state, around.own_host_key)
            offers = await credentials.gather(self.hop.login, around.keyring, context)
            login = Login(self.chain, judge, offers, self._prompter, self._step)
            self._hold_back(login.marks)
            return await self._log_in(parent, login, settings)
        except OSError as error:
            if error.errno in sockets.EXHAUSTED:
                raise sockets.out_of_descriptors() from None
            raise
        finally:
            self._prompter.prompting = False

    def _step(self, name: str, detail: str) -> None:
        now = self._clock.now()
        self.steps.append((name, now - self._step_began, detail))
        self._step_began = now

    def _hold_back(self, marks: set[bytes]) -> None:
        """Raise what is remembered, unless a try now could end differently and harms nobody."""
        if self._prompter.force:
            return
        if self.needs_person and not self._prompter.attended and marks <= self._marks_with_person:
            command = f"jumpd login {chain_name(self.chain)}"
            what = f"{self.hop} needs a person to log in again. Run `{command}` in a terminal."
            raise Failure(Cause.LOGIN_REQUIRED, what, retryable=True)
        if self._refusal is None or (self._refusal.cause is Cause.LOGIN_REQUIRED and self._prompter.attended):
            return
        if delay := self._backoff.delay(self._clock.now(), marks):
            raise self._refusal.adding(
                f"To avoid a ban, the next try is in {span(delay)}, or when the keys change."
            )

    async def _log_in(self, parent: Link | None, login: Login, settings: Supervise) -> Link:
        around, name = self._around, chain_name(self.chain)
        self.began_at = self._step_began = self._clock.now()
        self.steps = []
        stream: Stream | None = None
        try:
            if parent:
                stream = await dial.through(
                    parent, self.hop, around.approach(parent.chain, self.hop.address), settings
                )
                self._step("TCP", f"{self.hop.address} from {parent.hop.name}")
            elif self.hop.proxy:
                stream = ProxyStream(self.hop, around.tasks)
                self._step("TCP", "by ProxyCommand")
            else:
                stream = await dial.over_tcp(self.hop, settings, self._step)
            transport = SshTransport(stream)
            if not internals.is_open(await login.run(transport, settings.connect_timeout)):
                raise Failure(Cause.BASTION_CLOSED, "it hung up after the login.")
        except BaseException as error:
            if not isinstance(error, Failure):
                if stream:
                    stream.abort()
                raise
            failure = await self._explain(error, stream)
            if failure.cause in REFUSALS or (stream and not failure.retryable):
                self._backoff.failed(self._clock.now(), login.marks)
                self._refusal = failure
            around.metrics.dials.labels(self.hop.bastion, failure.cause).inc()
            log.warning("dial_failed", link=name, cause=failure.cause.value, message=failure.message)
            raise failure from None
        self._step("login", f"as {self.hop.user}")
        link = Link(self.chain, parent, transport, self._clock, around.tasks, around.defaults())
        link.expect(settings, settings.dead_after)
        login.on_lost = link.lost
        self._refusal = None
        self._backoff.succeeded()
        self.needs_person, self.needs_touch = login.needed_person, login.needed_touch
        self._marks_with_person = login.marks
        around.metrics.dials.labels(self.hop.bastion, "ok").inc()
        log.info("link_up", link=name, seconds=round(self._clock.now() - self.began_at, 3))
        return link

    async def _explain(self, failure: Failure, stream: Stream | None) -> Failure:
        if failure.cause in CUTS:
            what = f"The way to {self.hop} broke during the login: {failure.evidence}."
            failure = Failure(
                Cause.BASTION_UNREACHABLE, f"{what} Check your network, and try again.", retryable=True
            )
        if isinstance(stream, ProxyStream) and failure.cause is Cause.BASTION_UNREACHABLE:
            await asyncio.sleep(0.05)  # Its stdout may close a moment before its last words.
            failure = failure.adding(stream.last_words())
        if stream:
            stream.abort()
        return failure
