"""The links to one chain of hops: one dial for all who wait, redials, and the closing of idle links."""

import asyncio
import contextlib
import math
from collections.abc import Iterator
from random import Random
from typing import Any

from jumpd.config.schema import Supervise
from jumpd.core.backoff import BAN_WINDOW
from jumpd.core.causes import REFUSALS, Cause, Failure
from jumpd.core.dial_budget import WINDOW
from jumpd.core.group_state import GroupEvent, GroupLife, GroupState
from jumpd.core.liveness import LinkState
from jumpd.core.text import span
from jumpd.links.dialer import Dialer, DialHistory, DialRequest, Postponed
from jumpd.links.lease import Lease
from jumpd.links.link import Link
from jumpd.net.clock import Alarm, Clock
from jumpd.net.signal import Signal
from jumpd.net.tasks import Tasks
from jumpd.report.log import log
from jumpd.ssh.context import DialContext
from jumpd.ssh.hop import chain_name
from jumpd.ssh.known_hosts import UnconfirmedKey
from jumpd.ssh.prompter import Prompter

# A dial that began this shortly before a caller came counts as that caller's own try.
SAME_TRY = 0.25
# How long a tunnel waits for a further link under `links`, before it takes a busy one.
EXTRA_LINK_WAIT = 2.0
SPARE_LINK_IDLE = 30.0
# How long `status` shows a hop that was never reached, such as a mistyped one.
NEVER_REACHED_SHOWN = 30.0
MAX_RESTARTS = 3


class _Dial:
    def __init__(self, request: DialRequest, *, extra: bool) -> None:
        self.request, self.extra = request, extra
        self.task: asyncio.Task[None] | None = None
        self.failure: Failure | None = None
        # The group was retired meanwhile, so the dial ends when nobody waits for it.
        self.retired = False


class LinkGroup:
    def __init__(
        self,
        history: DialHistory,
        parent: "LinkGroup | None",
        dialer: Dialer,
        clock: Clock,
        tasks: Tasks,
        rng: Random,
    ) -> None:
        self.chain, self.hop, self.history, self.parent = history.chain, history.chain[-1], history, parent
        self._dialer, self._clock, self._tasks, self._rng = dialer, clock, tasks, rng
        self.links: list[Link] = []
        self.life, self.prompter, self.changed = GroupLife(), Prompter(), Signal()
        # Why there is no link, if one is wanted.
        self.failure: Failure | None = None
        self._dial: _Dial | None = None
        self._redial_task: asyncio.Task[None] | None = None
        self._retired_at = -math.inf
        self._restarts, self._succeeded_at = 0, -math.inf
        # The latest caller, for whom a redial is made.
        self._context, self._settings, self._wanted_at = DialContext(), Supervise(), clock.now()
        # `jumpd login` has asked to keep the link; a link was lost, or a fallback had to stand in.
        self.pinned = self._missed = False
        self._alarm = Alarm(clock, self._review)
        invocation = self.chain[0].proxy and self.chain[0].proxy.invocation
        # Its ProxyCommand runs for one ssh, so nobody will want the link after that one's tunnels.
        self._single_use = bool(invocation and not invocation.lasting)

    # For callers.

    def _takers(self, context: DialContext | None = None) -> list[Link]:
        """The links that take new tunnels: anyone's, or this caller's."""
        oldest = self._clock.real() - (self.hop.max_age or math.inf)
        takers = [link for link in self.links if link.room > 0 and not link.retired and link.born > oldest]
        return [link for link in takers if context is None or link.serves(context)]

    def ready(self, context: DialContext | None = None) -> Link | None:
        """The oldest link that answers, so that spare ones fall idle."""
        return next((link for link in self._takers(context) if not link.late), None)

    def troubled(self, context: DialContext) -> bool:
        doubtful = bool(self._takers(context)) and not self.ready(context)
        return doubtful or not self.life.hold_down.good(self._clock.now())

    def want(self, context: DialContext, settings: Supervise) -> None:
        self._context, self._settings, self._wanted_at = context.unattended(), settings, self._clock.now()
        self.pinned |= context.force
        if self.parent:
            self.parent.want(context, settings)

    async def acquire(
        self, context: DialContext, settings: Supervise, *, unlike: Link | None = None
    ) -> Lease[Link]:
        """A lease on a link that answers. That takes at most one dial of this caller's own."""
        arrived = self._clock.now()
        # The dial that this caller is waiting for, and the last failure that was not its last word.
        dial: _Dial | None = None
        earlier: Failure | None = None
        tried_extra = False
        with self._waiting(context):
            while True:
                takers = [link for link in self._takers(context) if link is not unlike]
                answering = [link for link in takers if not link.late]
                if answering:
                    link = min(answering[: settings.links], key=lambda link: link.leases)
                    wants_more = link.leases and len(takers) < settings.links and not (dial and dial.failure)
                    if wants_more and not self._dial and self.has_spare_dial() and not tried_extra:
                        tried_extra = True
                        with contextlib.suppress(Failure):
                            dial = await self._start_dial(context.unattended(), settings, extra=True)
                    elif (
                        wants_more
                        and self._dial
                        and self._clock.now() < (until := self._dial.request.began + EXTRA_LINK_WAIT)
                    ):
                        await self._clock.wait(self.changed, until=until)
                    else:
                        return link.lease(settings)
                    continue
                if dial and (failure := dial.failure):
                    if (
                        takers
                        and not context.force
                        and (failure.cause in REFUSALS or isinstance(failure, Postponed))
                    ):
                        await self._wait_on(takers[0], settings)
                        continue
                    if self._settles(dial, context, settings, arrived):
                        raise failure
                    earlier = failure if dial.request.context.agent == context.agent else None
                unattended = self.history.needs_person and not context.force
                if takers and (unattended or not all(link.suspect for link in takers)):
                    await self._wait_on(takers[0], settings)
                elif self._dial is None:
                    dial = await self._start_dial(context, settings, unlike=unlike)
                else:
                    dial = self._dial
                    own = dial.request.context is context and dial.request.began >= arrived and not earlier
                    await self._wait_for(
                        dial, math.inf if own else settings.connect_timeout, arrived, earlier
                    )

    @contextlib.contextmanager
    def _waiting(self, context: DialContext) -> Iterator[None]:
        try:
            with self.prompter.waiting(context):
                yield
        finally:
            self._drop_unwanted_dial()

    def _drop_unwanted_dial(self) -> None:
        if (
            self._dial
            and (self._dial.retired or not self._dial.request.sending)
            and not self.prompter.callers
        ):
            self._cancel_dial()

    async def _wait_on(self, link: Link, settings: Supervise) -> None:
        """Wait for news of a link that is in doubt, within this caller's own `dead_after`."""

        def news() -> object:
            return [(one, one.state, one.suspect) for one in self._takers()], self._dial, self._retired_at

        try:
            # The release of a lease fires `changed` too, so without the loop two waiters would spin.
            async with link.lease(settings):
                before = news()
                while news() == before:
                    await self._clock.wait(self.changed)
        except Failure:
            if link.failure is None:
                raise

    async def _wait_for(self, dial: _Dial, timeout: float, arrived: float, earlier: Failure | None) -> None:
        """Another caller's dial may have longer timers than this one's. One that succeeded is progress."""
        since = max(arrived, self._succeeded_at, dial.request.progress_at)
        deadline = since + timeout + (0 if earlier else 2 * SAME_TRY)
        if self.prompter.prompting:
            deadline = math.inf  # A ProxyCommand is waiting for a person, within the login's own deadline.
        if self._clock.now() >= deadline:
            what = f"{self.hop} can't be reached: no answer within {span(timeout)} (connect_timeout)."
            raise earlier or Failure(
                Cause.BASTION_UNREACHABLE, f"{what} Check your network or VPN.", retryable=True
            )
        await self._clock.wait(self.changed, until=deadline)

    def _settles(self, dial: _Dial, context: DialContext, settings: Supervise, arrived: float) -> bool:
        """Would this caller's own dial have failed just as that one did?"""
        request, failure = dial.request, dial.failure
        assert failure is not None
        if dial.extra or request.context.agent != context.agent:
            return False
        if isinstance(failure, UnconfirmedKey):
            return request.context is context or context.for_ssh
        if failure.cause is not Cause.BASTION_UNREACHABLE or not failure.retryable:
            return True
        recent = (
            request.began >= arrived - SAME_TRY
            and request.settings.connect_timeout >= settings.connect_timeout
        )
        return recent or self._clock.now() - arrived >= settings.connect_timeout

    # Dialling.

    def has_spare_dial(self) -> bool:
        """A further login now would cost no prompt, no touch and no wait."""
        people = self.history.needs_person or self.history.needs_touch
        return not people and self._dialer.delay(self.history, optional=True) <= 0

    async def _start_dial(
        self, context: DialContext, settings: Supervise, *, unlike: Link | None = None, extra: bool = False
    ) -> _Dial | None:
        """Each caller gets the hop before by itself, so that any of them can answer that hop's prompts."""
        lease = await self.parent.acquire(context, settings) if self.parent else None
        if lease and (self._dial or not (extra or self.ready(context) in (None, unlike))):
            lease.release()
            return self._dial
        parent = lease.link if lease else None
        others = [
            link
            for link in self._takers()
            if link.parent is parent and not (link.serves(context) or link.suspect)
        ]
        request = DialRequest(
            parent, context, settings, Prompter() if extra else self.prompter, others, self._clock.now()
        )
        return self._spawn(_Dial(request, extra=extra), lease)

    def _spawn(self, dial: _Dial, parent: Lease[Link] | None) -> _Dial:
        self._dial, dial.task = dial, self._tasks.spawn(self._run(dial, parent))
        if parent:
            dial.task.add_done_callback(lambda _: parent.release())
        self._handle(GroupEvent.DIAL_BEGAN)
        return dial

    async def _run(self, dial: _Dial, parent: Lease[Link] | None) -> None:
        try:
            async with parent or contextlib.nullcontext():
                link = await self._dialer.dial(self.history, dial.request)
        except Exception as error:
            failure = self.failure = dial.failure = (
                error if isinstance(error, Failure) else Failure.internal(error)
            )
            if failure.cause is Cause.LOGIN_REQUIRED:
                self._handle(GroupEvent.PERSON_NEEDED)
            hopeless = failure.cause in REFUSALS or not failure.retryable
            self._handle(GroupEvent.DIAL_REFUSED if hopeless else GroupEvent.DIAL_FAILED)
            if failure is not error:
                raise
        else:
            self.failure, self._missed, self._succeeded_at = None, False, self._clock.now()
            if link not in self.links:
                self.links.append(link)
                link.changed.subscribe(self._review)
        finally:
            if self._dial is dial:
                self._dial, self._restarts = None, 0
                self._review()

    def _cancel_dial(self) -> None:
        if self._dial and self._dial.task:
            self._dial.task.cancel()
            self._dial = None
            self._handle(GroupEvent.DIAL_FAILED if self._missed or self.failure else GroupEvent.UNWANTED)
            self._review()

    async def _redial(self) -> None:
        with contextlib.suppress(Failure):
            (await self.acquire(self._context, self._settings)).release()

    # What happens to it.

    def passed_over(self) -> None:
        """A fallback has stood in for this way. Find out in the background when it is back."""
        self._missed = not self.links
        self.life.hold_down.troubled(self._clock.now())
        if self.parent and not self.parent.ready():
            self.parent.passed_over()
        self._review()

    def network_changed(self, *, woke: bool) -> None:
        """Whatever was tried on the old network is tried again at once."""
        now, dial = self._clock.now(), self._dial
        self.life.network_changed(now)
        if dial and dial.request.sending and not self.prompter.prompting and self._restarts < MAX_RESTARTS:
            stream, old = dial.request.stream, now - dial.request.began > (0 if woke else SAME_TRY)
            # A ProxyCommand hides its socket. Its first run is spared, since it may itself bring up a VPN.
            unseen = self.hop.proxy and (self.links or self._missed) and dial.request.progress_at < math.inf
            if (stream.path and stream.path.moved()) if stream and not unseen else old:
                self._restarts += 1
                self._cancel_dial()
        for link in list(self.links) if not woke else ():
            link.network_changed()
        self._review()

    def retire(self, failure: Failure | None = None) -> None:
        """Keep no link for later, and redial none. With a failure, cut the links now."""
        self.pinned = self._missed = self.history.needs_person = False
        self._wanted_at, self._retired_at = -math.inf, self._clock.now()
        if self._redial_task:
            self._redial_task.cancel()
        if self._dial:
            self._dial.retired = True
            self._drop_unwanted_dial()
        for link in list(self.links):
            link.retired = True
            if failure:
                link.close(failure, politely=True)
        self._review()

    def _handle(self, event: GroupEvent) -> None:
        self.life.handle(event, self._clock.now(), self._rng.random())

    def _review(self) -> None:
        """Bring the state up to date with the links, act on what is due, and tell those who wait."""
        now = self._clock.now()
        for link in [link for link in self.links if link.failure]:
            self._closed(link, now)
        if any(link.state is not LinkState.SUSPECT for link in self.links):
            self._handle(GroupEvent.LINK_ANSWERS)
            self.life.hold_down.well(now)
        elif self.links:
            self._handle(GroupEvent.ALL_LINKS_SUSPECT)
        closes = {link: self._close_time(link) for link in self.links if not link.leases}
        self._alarm.set(min(self._review_redial(now), *closes.values(), math.inf))
        for link in [link for link, at in closes.items() if at <= now]:
            link.close(
                Failure(Cause.SHUTDOWN, f"The link to {self.hop} was no longer in use."), politely=True
            )
        self.changed.fire()

    def _closed(self, link: Link, now: float) -> None:
        failure = link.failure
        assert failure is not None
        self.links.remove(link)
        # sshd's UnusedConnectionTimeout closes idle links as a matter of routine.
        unused = failure.cause is Cause.BASTION_CLOSED and not link.leases and now - link.used_at > 1
        routine = unused or link.retired or failure.cause in (Cause.SHUTDOWN, Cause.CLOSED)
        report = log.info if routine else log.warning
        report("link_down", link=chain_name(self.chain), cause=failure.cause.value, message=failure.message)
        if self.links:
            return
        self._handle(GroupEvent.LAST_LINK_RETIRED if routine else GroupEvent.LAST_LINK_LOST)
        if not routine:
            self.failure, self._missed = failure, True
            self._wanted_at = now if link.leases else max(self._wanted_at, link.used_at)
            if self.history.needs_person:
                self._handle(GroupEvent.PERSON_NEEDED)
        if self._dial:
            self._handle(GroupEvent.DIAL_BEGAN)

    def _close_time(self, link: Link) -> float:
        """When an idle link is closed. The moment's grace lets a caller who has been woken take it."""
        takers, now = self._takers(link.context), self._clock.now()
        idle = math.inf if self.pinned or self.history.needs_person else self._settings.link_idle
        logged_out = self._wanted_at == -math.inf
        if link not in takers or logged_out or self._single_use:
            idle = 0.0
        elif link is not takers[0]:
            idle = min(idle, SPARE_LINK_IDLE)
        too_old = now + link.born + (self.hop.max_age or math.inf) - self._clock.real()
        return max(link.used_at + 0.2, min(link.used_at + idle, too_old))

    def _review_redial(self, now: float) -> float:
        """Start a redial if one is due. Returns when to look again."""
        waits_for_person = self.history.needs_person and not self._single_use
        if self.life.state not in (GroupState.DOWN, GroupState.LOGIN_REQUIRED) or waits_for_person:
            return math.inf
        shown = self._settings.link_idle
        if self._single_use or (not self._missed and self.life.state is GroupState.DOWN):
            shown = min(shown, NEVER_REACHED_SHOWN)
        if now >= (until := self._wanted_at + shown):
            self.failure, self._missed = None, False
            self._handle(GroupEvent.UNWANTED)
            return math.inf
        # A hardware key would blink for a touch, and a target that is gone has most likely been destroyed.
        unwanted = self.history.needs_touch or self.hop.is_target or self._single_use
        if self.life.redial_at is None or not self._missed or unwanted:
            return until
        at = max(self.life.redial_at, now + self._dialer.delay(self.history, optional=True))
        under_way = self.prompter.callers or (self._redial_task and not self._redial_task.done())
        if at <= now and not under_way and (not self.parent or self.parent.ready(self._context)):
            self._redial_task = self._tasks.spawn(self._redial())
        return min(until, at if at > now else now + 1)

    def worth_keeping(self) -> bool:
        """A refusal must be remembered for as long as fail2ban remembers it."""
        spent = self._single_use and not self.history.restraint.refusal
        recent = self._clock.now() - max(self._wanted_at, self._retired_at) < (
            WINDOW if spent else BAN_WINDOW
        )
        waits_for_person = self.history.needs_person and not self._single_use
        return recent or self.life.state is not GroupState.IDLE or waits_for_person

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
                "advice": link.advice if link else None,
            }

        rows = [
            row(GroupState.SUSPECT if link.state is LinkState.SUSPECT else GroupState.UP, link)
            for link in self.links
        ]
        if self._dial and rows:
            rows.append(row(GroupState.DIALING))
        return rows or ([] if self.life.state is GroupState.IDLE else [row(self.life.state)])
