"""Gets a stream to a target: along the route's best way, and patiently if asked."""

from collections.abc import Callable
from random import Random
from typing import NamedTuple

from jumpd.access.principal import GUEST_SHARE
from jumpd.config.schema import NO_HOLD_ON_DIRECT
from jumpd.core.address import Address
from jumpd.core.causes import NOT_CONNECTED, Cause, Failure
from jumpd.core.retries import WAIT_GAP, Retries
from jumpd.core.text import span
from jumpd.links.lease import Lease
from jumpd.links.link import Link
from jumpd.links.pool import Pool
from jumpd.net.clock import Clock
from jumpd.net.tasks import first
from jumpd.resume.launcher import Unavailable
from jumpd.routing.plan import Plan
from jumpd.routing.resolve import Resolver, Ways
from jumpd.ssh.hop import Chain, chain_name, login_command
from jumpd.tunnel.connectors import Connection, DirectConnector, ForwardConnector, HelperConnector

# How many links one open may be pending on, as each in turn stops answering.
MAX_MOVES = 4
MAX_PROHIBITED = 1024


class _Reached(NamedTuple):
    """How far a way has come: to its last bastion, or, if it has none, to the target."""

    lease: Lease[Link] | None = None
    connection: Connection | None = None

    def discard(self) -> None:
        if self.lease:
            self.lease.release()
        if self.connection:
            self.connection.stream.abort()


class Opener:
    def __init__(
        self,
        resolver: Resolver,
        pool: Pool,
        direct: DirectConnector,
        forward: ForwardConnector,
        helper: HelperConnector,
        clock: Clock,
        rng: Random,
    ) -> None:
        self._resolver, self._pool, self._clock, self._rng = resolver, pool, clock, rng
        self._direct, self._forward, self._helper = direct, forward, helper

    async def connect(
        self,
        plan: Plan,
        target: Address,
        deadline: float,
        progress: Callable[[str], None] = lambda text: None,
    ) -> Connection:
        """Until `deadline`, what a booting host would show is tried again. Each try has its own timeouts."""
        retries, shown = Retries(deadline, plan.settings.wait), None
        while True:
            began = self._clock.now()
            try:
                ways = await self._resolver.ways(plan)
                reached = await self._reach(plan, target, ways.chains)
                connection = await self._open(plan, target, ways.chains, reached, MAX_MOVES)
            except Failure as error:
                now = self._clock.now()
                failure, pause = retries.after(error, began, now, self._rng.random())
                if pause is None:
                    if plan.implicit and failure.cause in NOT_CONNECTED:
                        failure = failure.adding(
                            "No bastion is configured: pass --via, or add [[routes]] to the config."
                        )
                    raise failure from None
                if pause and failure.cause != shown:
                    shown = failure.cause
                    progress(f"waiting up to {span(deadline - now)}: {failure.evidence}")
                await self._clock.sleep(pause)
            else:
                connection.passed_over = self._passed_over(ways, connection)
                return connection

    async def _reach(self, plan: Plan, target: Address, chains: list[Chain]) -> _Reached:
        """Race the ways, the best first, until one has a link that answers."""

        async def reach(chain: Chain) -> _Reached:
            if not chain:
                return _Reached(connection=await self._last_leg(plan, target, chains, None))
            return _Reached(await groups[chain].acquire(plan.context, plan.settings))

        groups = {
            chain: self._pool.group(chain, GUEST_SHARE if plan.guest else 1.0) for chain in chains if chain
        }
        return await self._pool.first_of(chains, plan.context, plan.settings, reach, _Reached.discard)

    async def _open(
        self, plan: Plan, target: Address, chains: list[Chain], reached: _Reached, moves: int
    ) -> Connection:
        """Should the link stop answering while the open is pending, another is tried beside it."""
        if reached.lease is None:
            assert reached.connection is not None
            return reached.connection
        async with reached.lease as link:
            here = self._last_leg_or_relogin(plan, target, chains, link)
            if not moves:
                return await here
            elsewhere = self._open_elsewhere(plan, target, chains, link, moves - 1)
            return await first(here, elsewhere, discard=lambda connection: connection.stream.abort())

    async def _open_elsewhere(
        self, plan: Plan, target: Address, chains: list[Chain], link: Link, moves: int
    ) -> Connection:
        while True:
            # A slow name lookup would stall a fresh link to the same bastion just as well.
            others = [chain for chain in chains if chain != link.chain or not link.resolving]
            if not (link.late and others):
                await self._clock.wait(link.changed)
                continue
            try:
                reached = await self._reach(plan, target, others)
            except Failure:
                if link.suspect:
                    raise
                await self._clock.sleep(WAIT_GAP)
                continue
            if reached.lease is None or reached.lease.link is not link:
                return await self._open(plan, target, chains, reached, moves)
            reached.discard()

    async def _last_leg_or_relogin(
        self, plan: Plan, target: Address, chains: list[Chain], link: Link
    ) -> Connection:
        """sshd reads its rules at the login, so a caller who is refused twice gets a fresh one."""
        try:
            return await self._last_leg(plan, target, chains, link)
        except Failure as failure:
            if failure.cause is not Cause.FORWARD_PROHIBITED:
                raise
            group, again = self._pool.group(link.chain), target in link.prohibited
            if len(link.prohibited) < MAX_PROHIBITED:
                link.prohibited.add(target)
            if group.history.needs_person or group.history.needs_touch:
                raise failure.adding(f"After a change there, run `{login_command(link.chain)}`.") from None
            if plan.guest or not (again and group.has_spare_dial()):
                raise
            try:
                lease = await group.acquire(plan.context.unattended(), plan.settings, unlike=link)
            except Failure:
                raise failure from None
        link.retired = True
        async with lease as fresh:
            fresh.prohibited.add(target)
            return await self._last_leg(plan, target, chains, fresh)

    async def _last_leg(
        self, plan: Plan, target: Address, chains: list[Chain], link: Link | None
    ) -> Connection:
        """Choose the connector. Where the helper can't run, the tunnel is plain and says so."""
        settings, no_helper = plan.settings, None
        if settings.helper_on == "target" or (settings.helper_on and link):
            try:
                return await self._helper.open(plan, target, link, chains)
            except Unavailable as error:
                host = link.hop if link and settings.helper_on == "bastion" else target.host
                no_helper = f"no helper on {host}, so tunnels are plain and can't resume: {error}"
        elif settings.resume:
            no_helper = NO_HOLD_ON_DIRECT
        connection = await (
            self._forward.open(plan, target, link) if link else self._direct.open(plan, target)
        )
        connection.no_helper = no_helper
        return connection

    def _passed_over(self, ways: Ways, connection: Connection) -> list[str]:
        taken = connection.bastion.chain if connection.bastion else ()
        position = ways.chains.index(taken)
        reasons = [(name, why) for before, name, why in ways.unusable if before <= position]
        reasons += [(chain_name(chain), self._pool.why_not(chain)) for chain in ways.chains[:position]]
        return [f"passed over {name} and took {chain_name(taken)}: {why}" for name, why in reasons]
