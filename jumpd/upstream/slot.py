"""The links to one chain of hops, and their life: dial once for all, restrain, redial, retire."""

import asyncio
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jumpd.config.schema import Supervise
from jumpd.core.address import Address
from jumpd.core.backoff import BAN_WINDOW, Restraint, redial_delay
from jumpd.core.causes import CUTS, Cause, Failure
from jumpd.core.standing import Standing
from jumpd.core.text import span
from jumpd.net import sockets
from jumpd.net.clock import Clock
from jumpd.net.end import End
from jumpd.net.tasks import Tasks, first
from jumpd.report.log import log
from jumpd.report.metrics import Metrics
from jumpd.upstream import credentials, dial, internals
from jumpd.upstream.approach import Approach
from jumpd.upstream.caller import Caller
from jumpd.upstream.hop import Chain, chain_name
from jumpd.upstream.keyring import Keyring
from jumpd.upstream.known_hosts import HostKeyJudge
from jumpd.upstream.link import Link
from jumpd.upstream.login import Login
from jumpd.upstream.proxy_command import ProxyEnd
from jumpd.upstream.wire import Wire

# Each caller gets a real try, but a crowd of them can't hammer a host that refuses at once.
DIAL_SPACING = 0.25
# After our own stall every link is suspect. A healthy one answers within this, and saves a login.
LAST_CHANCE = 0.3
SPARE_LINK_IDLE = 30.0
_REFUSALS = (Cause.AUTH_FAILED, Cause.LOGIN_REQUIRED, Cause.HOST_KEY_REJECTED)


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


class Slot:
    def __init__(self, chain: Chain, parent: "Slot | None", around: Surroundings) -> None:
        self.chain, self.hop, self.parent = chain, chain[-1], parent
        self._around, self._clock = around, around.clock
        self.links: list[Link] = []
        self.standing = Standing()
        # Why there is no link, if one is missed.
        self.failure: Failure | None = None
        # The latest dial's steps, for `doctor`: name, seconds, detail.
        self.steps: list[tuple[str, float, str]] = []
        self.needs_person = self.prompting = False
        self._needs_touch = self._pinned = False
        self._restraint = Restraint()
        self._refusal: Failure | None = None
        self._marks_with_person: set[bytes] = set()
        self._dial: asyncio.Task[Failure | None] | None = None
        self._dialled_at = self._step_began = -math.inf
        self._callers: list[Caller] = []
        self._last_caller, self._settings = Caller(), around.defaults()
        self._wanted_at = self._clock.now()
        self._redial_at: float | None = None
        self._redials = 0

    # For callers.

    def _takers(self) -> list[Link]:
        now, max_age = self._clock.now(), self.hop.max_age or math.inf
        return [link for link in self.links if not link.full and now - link.born < max_age]

    def ready(self) -> Link | None:
        """The oldest link that answers, so that spare ones fall idle."""
        return next((link for link in self._takers() if not link.late), None)

    @property
    def troubled(self) -> bool:
        return not self.standing.good(self._clock.now()) or (bool(self._takers()) and not self.ready())

    def want(self, caller: Caller, settings: Supervise) -> None:
        self._wanted_at, self._last_caller, self._settings = self._clock.now(), caller.absent(), settings
        self._pinned |= caller.insists

    async def acquire(self, caller: Caller, settings: Supervise) -> Link:
        arrived = self._clock.now()
        # A failure that is not this caller's last word: it came from an older dial, or a link still stands.
        earlier: Failure | None = None
        refused = False

        def may_dial() -> bool:
            if not (doubtful := self._takers()):
                return True
            unattended = refused or (self.needs_person and not caller.insists)
            return not unattended and all(link.suspect and not link.resolving for link in doubtful)

        def out_of_time() -> bool:
            return earlier is not None and self._clock.now() - arrived >= settings.connect_timeout

        self._callers.append(caller)
        try:
            while not (link := self.ready()):
                if not may_dial():
                    await self._clock.until(lambda: self.ready() or may_dial())
                    continue
                if self._dial is None:
                    parent = await self.parent.acquire(caller, settings) if self.parent else None
                    if self._dial is None and not self.ready():
                        self._dial = self._around.tasks.spawn(self._run_dial(parent, caller, settings))
                    continue
                failure = await first(
                    self._outcome(self._dial), self._clock.until(lambda: self.ready() or out_of_time())
                )
                if failure is None:
                    if earlier and out_of_time() and not self.ready():
                        raise earlier
                elif failure.cause in _REFUSALS and self._takers() and not caller.insists:
                    refused = True
                elif failure.cause is Cause.BASTION_UNREACHABLE and self._dialled_at < arrived - DIAL_SPACING:
                    earlier = failure
                    if out_of_time() or not failure.passing:
                        raise failure
                else:
                    raise failure
            link.used_at = self._clock.now()
            return link
        finally:
            self._callers.remove(caller)

    @staticmethod
    async def _outcome(task: "asyncio.Task[Failure | None]") -> Failure | None:
        return await asyncio.shield(task)

    # As the audience of a login.

    @property
    def attended(self) -> bool:
        return any(caller.ask for caller in self._callers)

    async def ask(self, prompt: str, echo: bool) -> str | None:
        """One caller is asked for all. If that one leaves, the next is."""
        asked: list[Caller] = []
        while caller := next((one for one in self._callers if one.ask and one not in asked), None):
            self.prompting = True
            asked.append(caller)
            if (answer := await self._ask_while_waiting(caller, prompt, echo)) is not None:
                return answer
        return None

    async def _ask_while_waiting(self, caller: Caller, prompt: str, echo: bool) -> str | None:
        """A caller who gets through by another way needs the terminal back."""
        assert caller.ask is not None
        return await first(caller.ask(prompt, echo), self._clock.until(lambda: caller not in self._callers))

    def tell(self, text: str) -> None:
        self.prompting = True
        if caller := next((one for one in self._callers if one.ask), None):
            caller.notify(text)

    def step(self, name: str, detail: str = "") -> None:
        now = self._clock.now()
        self.steps.append((name, now - self._step_began, detail))
        self._step_began = now

    # Dialling.

    async def _run_dial(self, parent: Link | None, caller: Caller, settings: Supervise) -> Failure | None:
        try:
            await asyncio.sleep(max(0.0, self._dialled_at + DIAL_SPACING - self._clock.now()))
            if self._takers():
                await asyncio.sleep(LAST_CHANCE)
            if self.ready():
                return None
            around = self._around
            judge = await asyncio.to_thread(HostKeyJudge, self.chain, around.state, around.own_host_key)
            offers = await credentials.gather(self.hop.login, around.keyring, caller)
            login = Login(self.chain, judge, offers, self)
            self._hold_back(login.marks)
            await self._log_in(parent, login, settings)
        except Failure as failure:
            self.failure = failure
            return failure
        except OSError as error:
            if error.errno not in sockets.EXHAUSTED:
                raise
            return sockets.out_of_descriptors()
        finally:
            self._dial, self.prompting = None, False
        return None

    def _hold_back(self, marks: set[bytes]) -> None:
        """Raise what is remembered, unless a try now could end differently and harms nobody."""
        if any(caller.insists for caller in self._callers):
            return
        if self.needs_person and not self.attended and marks <= self._marks_with_person:
            command = f"jumpd login {chain_name(self.chain)}"
            what = f"{self.hop} needs a person to log in again. Run `{command}` in a terminal."
            raise Failure(Cause.LOGIN_REQUIRED, what, passing=True)
        if self._refusal is None or (self._refusal.cause is Cause.LOGIN_REQUIRED and self.attended):
            return
        if delay := self._restraint.delay(self._clock.now(), marks):
            raise self._refusal.adding(
                f"To avoid a ban, the next try is in {span(delay)}, or when the keys change."
            )

    async def _log_in(self, parent: Link | None, login: Login, settings: Supervise) -> None:
        around, name = self._around, chain_name(self.chain)
        self._dialled_at = self._step_began = self._clock.now()
        self.steps = []
        end: End | None = None
        try:
            if parent:
                end = await dial.through(
                    parent, self.hop, around.approach(parent.chain, self.hop.address), settings
                )
                self.step("TCP", f"{self.hop.address} from {parent.hop.name}")
            elif self.hop.proxy:
                end = ProxyEnd(self.hop, around.tasks)
                self.step("TCP", "by ProxyCommand")
            else:
                end = await dial.over_tcp(self.hop, settings, self.step)
            wire = Wire(end)
            if not internals.is_open(await login.run(wire, settings.connect_timeout)):
                raise Failure(Cause.BASTION_CLOSED, "it hung up after the login.")
        except BaseException as error:
            if not isinstance(error, Failure):
                if end:
                    end.abort()
                raise
            failure = await self._explain(error, end)
            if failure.cause in _REFUSALS or (end and not failure.passing):
                self._restraint.failed(self._clock.now(), login.marks)
                self._refusal = failure
            around.metrics.dials.labels(self.hop.bastion, failure.cause).inc()
            log.warning("dial_failed", link=name, cause=failure.cause.value, message=failure.message)
            raise failure from None
        self.step("login", f"as {self.hop.user}")
        link = Link(self.chain, parent, wire, self._clock, around.tasks, around.defaults())
        link.expect(settings, settings.dead_after)
        login.on_lost = link.lost
        link.on_close.append(lambda: self._closed(link))
        self.links.append(link)
        self.failure = self._refusal = self._redial_at = None
        self._restraint.succeeded()
        self.needs_person, self._needs_touch = login.needed_person, login.needed_touch
        self._marks_with_person = login.marks
        around.metrics.dials.labels(self.hop.bastion, "ok").inc()
        log.info("link_up", link=name, seconds=round(self._clock.now() - self._dialled_at, 3))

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

    # Upkeep.

    def _closed(self, link: Link) -> None:
        assert link.failure is not None
        self.links.remove(link)
        # sshd's UnusedConnectionTimeout closes idle links as a matter of routine.
        routine = link.failure.cause is Cause.SHUTDOWN or (
            link.failure.cause is Cause.BASTION_CLOSED
            and self._clock.now() - link.used_at > 1
            and not link.busy
        )
        report = log.info if routine else log.warning
        report(
            "link_down",
            link=chain_name(self.chain),
            cause=link.failure.cause.value,
            message=link.failure.message,
        )
        if not routine and not self.links:
            self.failure, self._wanted_at = link.failure, max(self._wanted_at, link.used_at)
            if self._clock.now() - link.born > SPARE_LINK_IDLE:
                self._redials = 0
            self.missed()

    def missed(self) -> None:
        """This way failed, or lost to a fallback. Find out in the background when it is back."""
        now = self._clock.now()
        self.standing.troubled(now)
        if self._redial_at is None:
            self._redial_at = now + redial_delay(self._redials, random.random())

    async def _redial(self) -> None:
        self._redials += 1
        try:
            await self.acquire(self._last_caller, self._settings)
        except Failure as failure:
            self.failure = failure
            if failure.cause not in _REFUSALS and failure.passing:
                self.missed()

    def _people_needed(self) -> bool:
        if self.needs_person or self._needs_touch:
            return True
        return self.parent is not None and not self.parent.ready() and self.parent._people_needed()

    def tick(self, now: float) -> bool:
        """False when there is nothing left to remember."""
        if self.ready():
            self.standing.well(now)
        elif any(link.suspect for link in self.links):
            self.standing.troubled(now)
        takers = self._takers()
        for link in list(self.links):
            if link.busy:
                link.used_at = self._wanted_at = now
                continue
            limit = math.inf if self._pinned or self.needs_person else self._settings.link_idle
            if link not in takers:
                limit = 0.0
            elif link is not takers[0]:
                limit = min(limit, SPARE_LINK_IDLE)
            if now - link.used_at > limit + 0.2:
                link.close(
                    Failure(Cause.SHUTDOWN, f"The link to {self.hop} was no longer in use."), politely=True
                )
        wanted = now - self._wanted_at < self._settings.link_idle
        if self._redial_at is not None and now >= self._redial_at and not self._callers:
            self._redial_at = None
            # A target that is gone has most likely been destroyed.
            if wanted and not (self.ready() or self._people_needed() or self.hop.is_target):
                self._around.tasks.spawn(self._redial())
        if not wanted and not self.needs_person:
            self.failure = None
        remembered = now - self._wanted_at < BAN_WINDOW or self.needs_person
        return bool(self.links or self._dial or self._callers or wanted or remembered)

    def describe(self) -> list[dict[str, Any]]:
        def row(state: str, link: Link | None = None) -> dict[str, Any]:
            rtt = link.life.rtt if link else None
            return {
                "name": chain_name(self.chain),
                "bastion": self.hop.bastion,
                "address": str(self.hop.address),
                "state": state,
                "rtt_seconds": None if rtt is None else round(rtt, 6),
                "tunnels": link.tunnels if link else 0,
                "message": self.failure.message if self.failure and not link else None,
            }

        rows = [row("suspect" if link.suspect else "up", link) for link in self.links]
        if self._dial:
            rows.append(row("dialing"))
        elif self.failure and not rows:
            asks = self.needs_person or self.failure.cause is Cause.LOGIN_REQUIRED
            rows.append(row("login_required" if asks else "down"))
        return rows
