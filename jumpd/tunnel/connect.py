"""Gets a stream to a target: along the route's best way, and patiently if asked."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from random import Random
from typing import NamedTuple

from jumpd.config.schema import NO_HOLD_ON_DIRECT
from jumpd.core.address import Address, as_ip
from jumpd.core.causes import NOT_CONNECTED, Cause, Failure
from jumpd.core.dial_budget import Need
from jumpd.core.liveness import SUSPECT_MARGIN
from jumpd.core.retries import WAIT_GAP, Retries
from jumpd.links.lease import Lease
from jumpd.links.link import Link
from jumpd.links.pool import Pool
from jumpd.links.reconcile import Demand
from jumpd.net.clock import Clock
from jumpd.net.tasks import first
from jumpd.resume.launcher import Unavailable
from jumpd.routing.plan import Plan
from jumpd.routing.resolve import Resolver, Ways
from jumpd.ssh.hop import Chain, chain_name, login_command
from jumpd.targets.gate import Gates
from jumpd.tunnel.connectors import (
    Connection,
    DirectConnector,
    ForwardConnector,
    HelperConnector,
    demand_of,
    share_of,
)

# How often one try moves to another link. Each move may leave an open behind, which counts towards a ban.
MAX_MOVES = 4
MAX_PROHIBITED = 1024


class _Reached(NamedTuple):
    """How far a try has come along one of the route's ways: to its last bastion, or to the target."""

    ways: Ways
    end: Lease[Link] | Connection


def _discard(loser: _Reached | None) -> None:
    if loser is None:
        return
    if isinstance(loser.end, Lease):
        loser.end.release()
    else:
        loser.end.abort()


class _Job(NamedTuple):
    plan: Plan
    target: Address
    retries: Retries
    waiting: Callable[[Failure], None]

    def again(self) -> "_Job":
        """Plain ssh would have made one fresh connection, so later ones count as retries."""
        return self._replace(plan=replace(self.plan, need=Need.RETRY))


class Opener:
    def __init__(
        self,
        resolver: Resolver,
        pool: Pool,
        gates: Gates,
        direct: DirectConnector,
        forward: ForwardConnector,
        helper: HelperConnector,
        clock: Clock,
        rng: Random,
    ) -> None:
        self._resolver, self._pool, self._clock, self._rng = resolver, pool, clock, rng
        self._gates, self._direct, self._forward, self._helper = gates, direct, forward, helper

    async def connect(
        self,
        plan: Plan,
        target: Address,
        retries: Retries,
        waiting: Callable[[Failure], None] = lambda failure: None,
    ) -> Connection:
        """`waiting` is told of each failure that is waited out."""
        try:
            job, left = _Job(plan, target, retries, waiting), retries.time_left(self._clock.now())
            # The last try is made when the time is up, but a person who is typing a code is not disturbed.
            if retries.patience and left > 0 and not plan.context.ask:
                with contextlib.suppress(TimeoutError):
                    async with self._clock.timeout(left):
                        return await self._persist(job)
                job = job._replace(plan=replace(plan, need=Need.LAST_TRY))
            return await self._persist(job)
        except Failure as failure:
            failure = retries.last_word(failure)
            if plan.implicit and failure.cause in NOT_CONNECTED:
                failure = failure.adding(
                    "No bastion is configured: pass --via, or add [[routes]] to the config."
                )
            raise failure from None

    async def _persist(self, job: _Job) -> Connection:
        """Try until the job's retries say no more. Each try has its own timeouts."""
        came = self._clock.real()
        while True:
            began, link, moves = self._clock.now(), None, 0
            try:
                ways, end = await self._reach(job, is_first=job.plan.need is Need.ASKED)
                while isinstance(end, Lease):
                    async with end as link:
                        tries = [self._last_leg_or_relogin(job, link, ways)]
                        if moves or end.dialled:
                            job = job.again()
                        if moves < MAX_MOVES:
                            tries.append(self._stand_by(job, link))
                        ways, end = await first(*tries, discard=_discard)
                    moves += 1
                return self._noted(end, ways)
            except Failure as failure:
                # After a bastion's restart, each of its old links closes as it is used.
                stale = failure.cause is Cause.BASTION_CLOSED and link and link.born < came
                if (pause := 0.0 if stale else self._pause_after(failure, job, began)) is None:
                    raise
            job = job.again()
            await self._clock.wait(self._pool.news, until=self._clock.now() + pause)

    def _pause_after(self, failure: Failure, job: _Job, began: float) -> float | None:
        """The time until the next try, if there is one. The one that failed `began` then."""
        if pause := job.retries.pause(failure, began, self._clock.now(), self._rng.random()):
            job.waiting(failure)
        return pause

    async def _stand_by(self, job: _Job, link: Link) -> _Reached:
        """An open can't be taken back, so it stays on a late link until a better one has been found."""

        async def until(late: bool) -> None:
            while (link.late and not link.resolving) is not late:
                await self._clock.wait(link.changed)

        while True:
            await until(late=True)
            if found := await first(self._find_better(job, link), until(late=False), discard=_discard):
                return found
            job = job.again()

    async def _find_better(self, job: _Job, silent: Link) -> _Reached:
        clock, settings = self._clock, job.plan.settings
        while True:
            began, pause = clock.now(), 0.0
            try:
                ways, end = reached = await self._reach(job)
                if isinstance(end, Connection):
                    return reached
                async with end as link:
                    if link is not silent and await self._does_better(link, silent):
                        if link.chain == silent.chain:
                            return _Reached(ways, link.lease(settings, settings.target_patience))
                        # Another way must show that it leads to the target.
                        leg, job = self._last_leg_or_relogin(job, link, ways), job.again()
                        if found := await first(leg, link.until_suspect(), discard=_discard):
                            return found
            except Failure as failure:
                if (due := self._pause_after(failure, job, began)) is None and silent.suspect:
                    raise
                job, pause = job.again(), WAIT_GAP if due is None else due
            await clock.wait(self._pool.news, until=clock.now() + pause)

    async def _does_better(self, link: Link, silent: Link) -> bool:
        """A link beside a silent one may be just as silent, and not know it yet."""
        since = min(silent.life.oldest_ping, self._clock.now())
        while not link.late and link.life.proven_until < since:
            link.ping_soon()
            await self._clock.wait(link.answered, link.changed)
        if not silent.life.doubted:
            # After a lost packet, or an outage of both, the silent one's next retransmission is near.
            await self._clock.wait(until=max(since, link.recovered_at) + SUSPECT_MARGIN)
        return not link.late

    async def _reach(self, job: _Job, *, is_first: bool = False) -> _Reached:
        """Race the ways, the best first, until one has a link that answers."""
        plan, target, ways = job.plan, job.target, await self._resolver.ways(job.plan)

        async def reach(chain: Chain) -> _Reached:
            end = groups[chain].acquire(demand) if chain else self._last_leg(job, None)
            return _Reached(ways, await end)

        demand = demand_of(plan)._replace(by_name=not as_ip(target.host))
        groups = {chain: self._pool.group(chain, share_of(plan)) for chain in ways.chains if chain}
        if is_first and not plan.hurried and (best := groups.get(ways.chains[0])):
            best.caller_came()
        return await self._pool.first_of(ways.chains, demand, reach, _discard)

    async def _last_leg_or_relogin(self, job: _Job, link: Link, ways: Ways) -> _Reached:
        """sshd reads its rules at the login, so a caller who is refused twice gets a fresh one."""
        plan, target = job.plan, job.target
        try:
            return _Reached(ways, await self._last_leg(job, link))
        except Failure as failure:
            if failure.cause is not Cause.FORWARD_PROHIBITED:
                raise
            group = self._pool.group(link.chain)
            stale, again = [link, *group.links], any(target in one.prohibited for one in group.links)
            if len(link.prohibited) < MAX_PROHIBITED:
                link.prohibited.add(target)
            if group.history.needs_person or group.history.needs_touch:
                raise failure.adding(f"After a change there, run `{login_command(link.chain)}`.") from None
            if plan.guest or not again or self._pool.dialer.delay(group.history, Need.SPARE) > 0:
                raise
            try:
                lease = await group.acquire(
                    Demand(plan.context.unattended(), plan.settings, Need.SPARE, stale)
                )
            except Failure:
                raise failure from None
        for one in stale:
            one.retired = True
        async with lease as fresh:
            fresh.prohibited.add(target)
            return _Reached(ways, await self._last_leg(job, fresh))

    async def _last_leg(self, job: _Job, link: Link | None) -> Connection:
        """A remembered refusal answers only a try that `wait` will follow with another."""
        plan, target, now = job.plan, job.target, self._clock.now()
        gate = self._gates.gate(link, target, share_of(plan))
        polls = plan.need is Need.RETRY and now < job.retries.began + job.retries.wait
        if polls and gate.admission.speaks_ssh and (refusal := gate.refusals.stands(now)):
            raise refusal.adding("")  # A copy, so that callers share no traceback.
        gate.refusals.asked(now)
        try:
            connection = await self._by_connector(plan, target, link)
        except Failure as failure:
            gate.refusals.answered(now, failure if failure.cause is Cause.TARGET_REFUSED else None)
            # An ssh with a ConnectTimeout does not wait for a host that has been down all along.
            has_timeout = plan.own and plan.own.host.number("connecttimeout")
            if has_timeout and not (failure.hop or gate.admission.has_answered):
                final = failure.adding("")
                final.outage = False
                raise final from None
            raise
        gate.refusals.answered(now, None)
        return connection

    async def _by_connector(self, plan: Plan, target: Address, link: Link | None) -> Connection:
        """Where the helper can't run, the tunnel is plain and says so."""
        settings, no_helper = plan.settings, None
        if settings.helper_on == "target" or (settings.helper_on and link):
            try:
                return await self._helper.open(plan, target, link)
            except Unavailable as error:
                host = link.hop if link and settings.helper_on == "bastion" else target.host
                no_helper = (
                    f"no helper on {host}, so tunnels are plain and can't resume after a reset: {error}"
                )
        elif settings.resume:
            no_helper = NO_HOLD_ON_DIRECT
        connection = await (
            self._forward.open(plan, target, link) if link else self._direct.open(plan, target)
        )
        connection.no_helper = no_helper
        return connection

    def _noted(self, connection: Connection, ways: Ways) -> Connection:
        """With the reason why each way that the route prefers was not taken."""
        taken = connection.bastion.chain if connection.bastion else ()
        position = ways.chains.index(taken)
        reasons = [(name, why) for before, name, why in ways.unusable if before <= position]
        reasons += [(chain_name(chain), self._pool.why_not(chain)) for chain in ways.chains[:position]]
        connection.passed_over = [
            f"passed over {name} and took {chain_name(taken)}: {why}" for name, why in reasons
        ]
        return connection
