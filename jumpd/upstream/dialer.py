"""Makes new links to one chain's last hop, unless a try now could only earn a ban."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass

from jumpd.config.schema import Supervise
from jumpd.core.address import Address
from jumpd.core.backoff import Restraint
from jumpd.core.causes import CUTS, Cause, Failure
from jumpd.core.text import span
from jumpd.net import sockets
from jumpd.net.clock import Clock
from jumpd.net.end import End
from jumpd.net.tasks import Tasks
from jumpd.report.log import log
from jumpd.report.metrics import Metrics
from jumpd.upstream import credentials, dial, internals
from jumpd.upstream.approach import Approach
from jumpd.upstream.audience import Audience
from jumpd.upstream.caller import Caller
from jumpd.upstream.hop import Chain, chain_name
from jumpd.upstream.keyring import Keyring
from jumpd.upstream.known_hosts import HostKeyJudge
from jumpd.upstream.link import Link
from jumpd.upstream.login import Login
from jumpd.upstream.proxy_command import ProxyEnd
from jumpd.upstream.wire import Wire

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
    approach: Callable[[Chain, Address], Approach]
    own_host_key: bytes | None = None
    # The daemon is draining, so no link is kept for later.
    stopping: bool = False


class Dialer:
    def __init__(self, chain: Chain, around: Surroundings, audience: Audience) -> None:
        self.chain, self.hop = chain, chain[-1]
        self._around, self._clock, self._audience = around, around.clock, audience
        # The latest dial's steps, for `doctor`: name, seconds, detail.
        self.steps: list[tuple[str, float, str]] = []
        self.began_at = self._step_began = -math.inf
        # What the last successful login took.
        self.needs_person = self.needs_touch = False
        self._marks_with_person: set[bytes] = set()
        self._restraint = Restraint()
        self._refusal: Failure | None = None

    async def dial(self, parent: Link | None, caller: Caller, settings: Supervise) -> Link:
        around = self._around
        try:
            judge = await asyncio.to_thread(HostKeyJudge, self.chain, around.state, around.own_host_key)
            offers = await credentials.gather(self.hop.login, around.keyring, caller)
            login = Login(self.chain, judge, offers, self._audience, self._step)
            self._hold_back(login.marks)
            return await self._log_in(parent, login, settings)
        except OSError as error:
            if error.errno in sockets.EXHAUSTED:
                raise sockets.out_of_descriptors() from None
            raise
        finally:
            self._audience.prompting = False

    def _step(self, name: str, detail: str) -> None:
        now = self._clock.now()
        self.steps.append((name, now - self._step_began, detail))
        self._step_began = now

    def _hold_back(self, marks: set[bytes]) -> None:
        """Raise what is remembered, unless a try now could end differently and harms nobody."""
        if self._audience.insists:
            return
        if self.needs_person and not self._audience.attended and marks <= self._marks_with_person:
            command = f"jumpd login {chain_name(self.chain)}"
            what = f"{self.hop} needs a person to log in again. Run `{command}` in a terminal."
            raise Failure(Cause.LOGIN_REQUIRED, what, passing=True)
        if self._refusal is None or (self._refusal.cause is Cause.LOGIN_REQUIRED and self._audience.attended):
            return
        if delay := self._restraint.delay(self._clock.now(), marks):
            raise self._refusal.adding(
                f"To avoid a ban, the next try is in {span(delay)}, or when the keys change."
            )

    async def _log_in(self, parent: Link | None, login: Login, settings: Supervise) -> Link:
        around, name = self._around, chain_name(self.chain)
        self.began_at = self._step_began = self._clock.now()
        self.steps = []
        end: End | None = None
        try:
            if parent:
                end = await dial.through(
                    parent, self.hop, around.approach(parent.chain, self.hop.address), settings
                )
                self._step("TCP", f"{self.hop.address} from {parent.hop.name}")
            elif self.hop.proxy:
                end = ProxyEnd(self.hop, around.tasks)
                self._step("TCP", "by ProxyCommand")
            else:
                end = await dial.over_tcp(self.hop, settings, self._step)
            wire = Wire(end)
            if not internals.is_open(await login.run(wire, settings.connect_timeout)):
                raise Failure(Cause.BASTION_CLOSED, "it hung up after the login.")
        except BaseException as error:
            if not isinstance(error, Failure):
                if end:
                    end.abort()
                raise
            failure = await self._explain(error, end)
            if failure.cause in REFUSALS or (end and not failure.passing):
                self._restraint.failed(self._clock.now(), login.marks)
                self._refusal = failure
            around.metrics.dials.labels(self.hop.bastion, failure.cause).inc()
            log.warning("dial_failed", link=name, cause=failure.cause.value, message=failure.message)
            raise failure from None
        self._step("login", f"as {self.hop.user}")
        link = Link(self.chain, parent, wire, self._clock, around.tasks, around.defaults())
        link.expect(settings, settings.dead_after)
        login.on_lost = link.lost
        self._refusal = None
        self._restraint.succeeded()
        self.needs_person, self.needs_touch = login.needed_person, login.needed_touch
        self._marks_with_person = login.marks
        around.metrics.dials.labels(self.hop.bastion, "ok").inc()
        log.info("link_up", link=name, seconds=round(self._clock.now() - self.began_at, 3))
        return link

    async def _explain(self, failure: Failure, end: End | None) -> Failure:
        if failure.cause in CUTS:
            what = f"The way to {self.hop} broke during the login: {failure.evidence}."
            failure = Failure(
                Cause.BASTION_UNREACHABLE, f"{what} Check your network, and try again.", passing=True
            )
        if isinstance(end, ProxyEnd) and failure.cause is Cause.BASTION_UNREACHABLE:
            await asyncio.sleep(0.05)  # Its stdout may close a moment before its last words.
            failure = failure.adding(end.last_words())
        if end:
            end.abort()
        return failure
