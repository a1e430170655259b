"""Can the configured bastions be reached? It is found out for each scrape of the metrics, before anyone asks.

A bastion with a link is known by that. Any other is sent a connection that reads its banner and closes. No
login is tried, so nobody is prompted and no key is refused.
"""

import asyncio
import math
from collections.abc import Callable
from dataclasses import dataclass

from jumpd.config.schema import Config
from jumpd.core.causes import Cause, Failure
from jumpd.core.dial_budget import Need
from jumpd.core.probing import IDLE_GAP
from jumpd.core.routes import DYNAMIC
from jumpd.links.dialer import Dialer
from jumpd.links.group import LinkGroup
from jumpd.links.pool import Pool
from jumpd.links.reconcile import Demand
from jumpd.net.clock import Clock
from jumpd.net.tasks import Tasks
from jumpd.report.log import log
from jumpd.routing.resolve import Resolver
from jumpd.ssh.context import DialContext, Invocation
from jumpd.ssh.hop import Chain, chain_name

# Each check that arrives is a line in the bastion's log, so those are as rare as idle probes of a target.
WHILE_UP = IDLE_GAP
WHILE_DOWN = 30.0


@dataclass
class _Known:
    up: bool | None = None
    next_check: float = -math.inf
    # The last failed dial that has been counted.
    failure: Failure | None = None


class Health:
    def __init__(
        self,
        config: Callable[[], Config],
        resolver: Resolver,
        pool: Pool,
        dialer: Dialer,
        clock: Clock,
        tasks: Tasks,
    ) -> None:
        self._config, self._resolver, self._pool, self._dialer = config, resolver, pool, dialer
        self._clock, self._tasks = clock, tasks
        self._context = DialContext(invocation=Invocation(lasting=True))
        self._known: dict[Chain, _Known] = {}
        self._resolved: tuple[Config, float] | None = None
        self._round: asyncio.Task[None] | None = None

    def scrape(self) -> dict[str, bool]:
        """Whether each bastion is up, where that is known. It starts the checks that are due."""
        if self._round is None or self._round.done():
            self._round = self._tasks.spawn(self._check_all())
        now, result = self._clock.now(), dict[str, bool]()
        for chain, known in self._known.items():
            self._learn_from_dials(chain, known, now)
            if known.up is not None:
                result[chain[-1].bastion] = known.up or result.get(chain[-1].bastion, False)
        return result

    def _learn_from_dials(self, chain: Chain, known: _Known, now: float) -> None:
        # A ProxyCommand gives each caller a group of its own.
        groups = [group for group in self._pool.groups.values() if _same_place(group.chain, chain)]
        failures = [group.history.failure for group in groups if group.history.failure]
        if any(group.ready() for group in groups):
            known.up, known.next_check = True, now + WHILE_DOWN
        elif failures and failures[-1] is not known.failure:
            known.up = failures[-1].cause is not Cause.BASTION_UNREACHABLE
            known.next_check = now + (WHILE_UP if known.up else WHILE_DOWN)
        elif now > known.next_check + WHILE_UP:
            known.up = None
        known.failure = failures[-1] if failures else None

    async def _check_all(self) -> None:
        config, now = self._config(), self._clock.now()
        if not (self._resolved and self._resolved[0] is config and now - self._resolved[1] < WHILE_UP):
            self._resolved = config, now
            chains = await self._resolver.configured(self._context)
            hops = (chain[:length] for chain in chains for length in range(1, len(chain) + 1))
            self._known = {
                hop: self._known.get(hop) or _Known() for hop in hops if hop[-1].bastion != DYNAMIC
            }
        for chain, known in self._known.items():
            self._learn_from_dials(chain, known, now)
        due = [chain for chain, known in self._known.items() if now >= known.next_check]
        if config.supervise.probe:
            await asyncio.gather(*(self._check(config, chain) for chain in due))

    async def _check(self, config: Config, chain: Chain) -> None:
        def unattended(group: LinkGroup) -> bool:
            bastion = config.bastions.get(group.hop.bastion)
            return bastion is not None and bastion.unattended

        known, group = self._known[chain], self._pool.group(chain)
        parent = group.parent and group.parent.ready()
        # A ProxyCommand, or the login to an outer hop, might open a browser or wait for a touch.
        may_prompt = (group.hop.proxy and not unattended(group)) or (
            group.parent
            and not parent
            and not all(unattended(self._pool.group(chain[:n])) for n in range(1, len(chain)))
        )
        if may_prompt or self._dialer.delay(group.history, Need.SPARE) > 0:
            return
        demand = Demand(self._context, config.supervise, Need.SPARE)
        try:
            if group.parent and not parent:
                group.parent.want(demand)
                async with await group.parent.acquire(demand) as parent:
                    pass
        except Failure:
            known.up, known.next_check = None, self._clock.now() + WHILE_UP
            return
        failure = await self._dialer.check(group.history, parent or None, demand)
        if failure and known.up is not False:
            log.warning("bastion_down", link=chain_name(chain), message=failure.message)
        known.up, known.next_check = not failure, self._clock.now() + (WHILE_DOWN if failure else WHILE_UP)


def _same_place(one: Chain, other: Chain) -> bool:
    return len(one) == len(other) and all(a.address == b.address for a, b in zip(one, other, strict=True))
