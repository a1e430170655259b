"""The links to one chain of hops, and their life: dial once for all, redial, retire."""

import asyncio
import math
import random
from typing import Any

from jumpd.config.schema import Supervise
from jumpd.core.backoff import BAN_WINDOW, redial_delay
from jumpd.core.causes import Cause, Failure
from jumpd.core.hold_down import HoldDown
from jumpd.links.dialer import REFUSALS, Dialer, Surroundings
from jumpd.links.link import Link
from jumpd.net.tasks import first
from jumpd.report.log import log
from jumpd.ssh.context import DialContext
from jumpd.ssh.hop import Chain, chain_name
from jumpd.ssh.prompter import Prompter

# Each caller gets a real try, but a crowd of them can't hammer a host that refuses at once.
DIAL_SPACING = 0.25
# After our own stall every link is suspect. A healthy one answers within this, and saves a login.
LAST_CHANCE = 0.3
SPARE_LINK_IDLE = 30.0


class LinkGroup:
    def __init__(self, chain: Chain, parent: "LinkGroup | None", around: Surroundings) -> None:
        self.chain, self.hop, self.parent = chain, chain[-1], parent
        self._around, self._clock = around, around.clock
        self.links: list[Link] = []
        self.hold_down = HoldDown()
        # Why there is no link, if one is missed.
        self.failure: Failure | None = None
        self.prompter = Prompter(self._clock)
        self.dialer = Dialer(chain, around, self.prompter)
        self._pinned = False
        self._dial: asyncio.Task[Failure | None] | None = None
        self._last_caller, self._settings = DialContext(), around.defaults()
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
        return not self.hold_down.good(self._clock.now()) or (bool(self._takers()) and not self.ready())

    def want(self, context: DialContext, settings: Supervise) -> None:
        self._wanted_at, self._last_caller, self._settings = self._clock.now(), context.absent(), settings
        self._pinned |= context.force

    async def acquire(self, context: DialContext, settings: Supervise) -> Link:
        arrived = self._clock.now()
        # A failure that is not this caller's last word: it came from an older dial, or a link still stands.
        earlier: Failure | None = None
        refused = False

        def may_dial() -> bool:
            if not (doubtful := self._takers()):
                return True
            unattended = refused or (self.dialer.needs_person and not context.force)
            return not unattended and all(link.suspect and not link.resolving for link in doubtful)

        def out_of_time() -> bool:
            return earlier is not None and self._clock.now() - arrived >= settings.connect_timeout

        self.prompter.callers.append(context)
        try:
            while not (link := self.ready()):
                if not may_dial():
                    await self._clock.until(lambda: self.ready() or may_dial())
                    continue
                if self._dial is None:
                    parent = await self.parent.acquire(context, settings) if self.parent else None
                    if self._dial is None and not self.ready():
                        self._dial = self._around.tasks.spawn(self._run_dial(parent, context, settings))
                    continue
                failure = await first(
                    self._outcome(self._dial), self._clock.until(lambda: self.ready() or out_of_time())
                )
                if failure is None:
                    if earlier and out_of_time() and not self.ready():
                        raise earlier
                elif failure.cause in REFUSALS and self._takers() and not context.force:
                    refused = True
                elif (
                    failure.cause is Cause.BASTION_UNREACHABLE
                    and self.dialer.began_at < arrived - DIAL_SPACING
                ):
                    earlier = failure
                    if out_of_time() or not failure.retryable:
                        raise failure
                else:
                    raise failure
            link.used_at = self._clock.now()
            return link
        finally:
            self.prompter.callers.remove(context)

    @staticmethod
    async def _outcome(task: "asyncio.Task[Failure | None]") -> Failure | None:
        return await asyncio.shield(task)

    async def _run_dial(
        self, parent: Link | None, context: DialContext, settings: Supervise
    ) -> Failure | None:
        try:
            await asyncio.sleep(max(0.0, self.dialer.began_at + DIAL_SPACING - self._clock.now()))
            if self._takers():
                await asyncio.sleep(LAST_CHANCE)
            if not self.ready():
                link = await self.dialer.dial(parent, context, settings)
                link.on_close.append(lambda: self._closed(link))
                self.links.append(link)
                self.failure = self._redial_at = None
        except Failure as failure:
            self.failure = failure
            return failure
        finally:
            self._dial = None
        return None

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
        self.hold_down.troubled(now)
        if self._redial_at is None:
            self._redial_at = now + redial_delay(self._redials, random.random())

    async def _redial(self) -> None:
        self._redials += 1
        try:
            await self.acquire(self._last_caller, self._settings)
        except Failure as failure:
            self.failure = failure
            if failure.cause not in REFUSALS and failure.retryable:
                self.missed()

    def _people_needed(self) -> bool:
        if self.dialer.needs_person or self.dialer.needs_touch:
            return True
        return self.parent is not None and not self.parent.ready() and self.parent._people_needed()

    def tick(self, now: float) -> bool:
        """False when there is nothing left to remember."""
        if self.ready():
            self.hold_down.well(now)
        elif any(link.suspect for link in self.links):
            self.hold_down.troubled(now)
        takers = self._takers()
        for link in list(self.links):
            if link.busy:
                link.used_at = self._wanted_at = now
                continue
            limit = math.inf if self._pinned or self.dialer.needs_person else self._settings.link_idle
            if link not in takers or self._around.stopping:
                limit = 0.0
            elif link is not takers[0]:
                limit = min(limit, SPARE_LINK_IDLE)
            if now - link.used_at > limit + 0.2:
                link.close(
                    Failure(Cause.SHUTDOWN, f"The link to {self.hop} was no longer in use."), politely=True
                )
        wanted = now - self._wanted_at < self._settings.link_idle
        if self._redial_at is not None and now >= self._redial_at and not self.prompter.callers:
            self._redial_at = None
            # A target that is gone has most likely been destroyed.
            if wanted and not (self.ready() or self._people_needed() or self.hop.is_target):
                self._around.tasks.spawn(self._redial())
        if not wanted and not self.dialer.needs_person:
            self.failure = None
        remembered = now - self._wanted_at < BAN_WINDOW or self.dialer.needs_person
        return bool(self.links or self._dial or self.prompter.callers or wanted or remembered)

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
            asks = self.dialer.needs_person or self.failure.cause is Cause.LOGIN_REQUIRED
            rows.append(row("login_required" if asks else "down"))
        return rows
