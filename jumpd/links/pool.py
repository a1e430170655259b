"""Every link group of the daemon, and the choice among a route's ways."""

import hashlib
from collections.abc import Callable, Collection, Sequence
from functools import partial
from random import Random
from typing import Any, TypeVar
from weakref import WeakValueDictionary

from jumpd.core.causes import Cause, Failure, Place
from jumpd.core.dial_budget import DialBudget
from jumpd.links.addresses import Addresses
from jumpd.links.dial_history import DialHistory, Restraint
from jumpd.links.dialer import Dialer
from jumpd.links.group import GroupState, LinkGroup
from jumpd.links.lease import Lease
from jumpd.links.link import Link
from jumpd.links.reconcile import Demand
from jumpd.links.rows import rows_of
from jumpd.net.clock import Clock
from jumpd.net.signal import Signal
from jumpd.net.tasks import Tasks, Work, staggered
from jumpd.ssh.context import DialContext, Run
from jumpd.ssh.hop import Chain, chain_name, for_any_invocation, owner_of, place_of

# Longer than most logins, so that a healthy first choice is the only one dialled.
STAGGER = 1.0
# Ways that fall silent within this time of each other have one fault, as when a VPN drops.
TOGETHER = 3.0
MAX_GROUPS = 4096
SWEEP = 30.0

T = TypeVar("T")


class Pool:
    def __init__(
        self, dialer: Dialer, network_changed: Signal, clock: Clock, tasks: Tasks, rng: Random
    ) -> None:
        self.dialer, self._clock, self._tasks, self._rng = dialer, clock, tasks, rng
        self.groups: dict[Chain, LinkGroup] = {}
        # One for each way to a bastion, however many users and keys log in there.
        self._budgets: dict[str, DialBudget] = {}
        self._restraints: WeakValueDictionary[Chain, Restraint] = WeakValueDictionary()
        self._swept = clock.now()
        # Fires when there is a new link, and after a sleep or a change of network.
        self.news = Signal()
        network_changed.subscribe(partial(self._network_changed, woke=False))
        clock.woke.subscribe(partial(self._network_changed, woke=True))

    def group(self, chain: Chain, share: float = 1.0) -> LinkGroup:
        """`share` is the part of the limit that this caller may fill."""
        self._sweep()
        if (group := self.groups.get(chain)) is None:
            if len(self.groups) >= share * MAX_GROUPS:
                what = f"jumpd is tracking {len(self.groups)} routes. Try again in 10 minutes."
                raise Failure(Cause.OVERLOADED, what)
            parent = self.group(chain[:-1]) if len(chain) > 1 else None
            budget = self._budgets.setdefault(_way(chain), DialBudget())
            restraint = self._restraints.setdefault(for_any_invocation(chain), Restraint())
            before = parent.history if parent else None
            history = DialHistory(
                chain, budget, restraint, before.addresses if before else Addresses(), before
            )
            group = self.groups[chain] = LinkGroup(
                history, parent, self.dialer, self.news, self._clock, self._tasks, self._rng
            )
        group.note_names(chain)
        return group

    def _sweep(self) -> None:
        if self._clock.now() - self._swept > SWEEP:
            self._swept = self._clock.now()
            needed = [chain for chain, group in self.groups.items() if group.worth_keeping()]
            kept = {chain[:length] for chain in needed for length in range(1, len(chain) + 1)}
            self.groups = {chain: group for chain, group in self.groups.items() if chain in kept}
            budgets = {group.history.budget for group in self.groups.values()}
            budgets.update(self._budgets[way] for way in self.worked)
            self._budgets = {place: budget for place, budget in self._budgets.items() if budget in budgets}

    @property
    def worked(self) -> list[str]:
        """The ways that have worked, for this daemon or an earlier one."""
        return [way for way, budget in self._budgets.items() if budget.worked][-MAX_GROUPS:]

    def inherit(self, worked: list[str]) -> None:
        for way in worked:
            self._budgets.setdefault(way, DialBudget()).worked = True

    async def lease(self, chains: Sequence[Chain], demand: Demand) -> Lease[Link]:
        """A lease on a link along the best of the chains."""

        def acquire(chain: Chain) -> Work[Lease[Link]]:
            return self.group(chain).acquire(demand)

        return await self.first_of(chains, demand, acquire, Lease.release)

    async def first_of(
        self,
        chains: Sequence[Chain],
        demand: Demand,
        reach: Callable[[Chain], Work[T]],
        discard: Callable[[T], None],
    ) -> T:
        """Race `reach` along the chains, the best first. The empty chain stands for `direct`."""
        groups = {chain: self.group(chain) for chain in chains if chain}
        for group in groups.values():
            group.want(demand)
        if len(chains) == 1:
            return await reach(chains[0])

        async def attempt(chain: Chain) -> tuple[Chain, T]:
            return chain, await reach(chain)

        # A way that has only just recovered waits its turn, unless no other has a link to offer.
        ready = {chain for chain, group in groups.items() if group.ready(demand.context)}
        troubled = {chain for chain, group in groups.items() if group.troubled(demand.context)}
        order = sorted(
            chains, key=lambda chain: chain in troubled and bool(ready - troubled or chain not in ready)
        )

        def hold() -> bool:
            """The best way answers, and only waits for a further link. Or a person is being asked."""
            best = groups.get(order[0])
            return bool(best and best.ready(demand.context)) or any(map(_prompting, groups.values()))

        try:
            winner, reached = await staggered(
                [partial(attempt, chain) for chain in order],
                STAGGER,
                discard=lambda result: discard(result[1]),
                hold=hold,
            )
        except ExceptionGroup as errors:
            by_chain = dict(zip(order, errors.exceptions, strict=True))
            raise _all_failed({chain: by_chain[chain] for chain in chains}, self.silence) from None
        for chain in filter(None, order[: order.index(winner)]):
            groups[chain].passed_over()
        return reached

    def why_not(self, chain: Chain) -> str:
        """Why a way that comes earlier in its route was not taken."""
        group: LinkGroup | None = self.group(chain) if chain else None
        if group is None:
            return "it failed, or did not answer in time"
        if group.ready() and not group.history.failure:
            return "it has only just recovered"
        if group.state is GroupState.IDLE:
            return "it failed a short while ago"
        while group:
            if why := group.upkeep.why_no_link:
                return why.rstrip(".")
            group = group.parent
        return "it did not answer in time"

    def at_fault(self, chain: Chain) -> Place | None:
        """The first hop on this way that has no link to offer, if it is known to be in an outage."""
        for group in filter(None, (self.groups.get(chain[: length + 1]) for length in range(len(chain)))):
            if not group.ready():
                return place_of(group.chain) if group.away else None
        return None

    def silence(self, place: Place | None) -> float:
        """For how long that hop is known to have been away."""
        alike = (group for group in self.groups.values() if place_of(group.chain) == place)
        return min(filter(None, (group.silence for group in alike)), default=0.0)

    def _network_changed(self, *, woke: bool) -> None:
        for budget in self._budgets.values():
            budget.network_changed()
        for group in list(self.groups.values()):
            group.network_changed(woke=woke)
        self.news.fire()

    @property
    def links(self) -> list[Link]:
        return [link for group in self.groups.values() for link in group.links]

    @property
    def held_open(self) -> bool:
        """A link that a person logged in to is worth keeping a daemon for."""
        return any(group.history.needs_person and group.links for group in self.groups.values())

    def spares_a_prompt(self, chain: Chain, context: DialContext) -> bool:
        return chain in self.groups and self.groups[chain].spares_a_prompt(context)

    def describe(self, run: Run | None = None) -> list[dict[str, Any]]:
        """A run is not shown the links of another."""
        shown = (group for chain, group in self.groups.items() if not run or owner_of(chain) in (None, run))
        return [row for group in shown for row in rows_of(group)]

    def retire(self, behind: Chain = ()) -> None:
        """Retire the groups of a chain and of all behind it, or else every group. Inner hops go first."""
        for chain in sorted(self.groups, key=len, reverse=True):
            if chain[: len(behind)] == behind:
                self.groups[chain].retire()

    def forget(self, bastions: Collection[str]) -> None:
        """The config says something else of these now, or nothing. Their open tunnels run to their end."""
        for chain, group in list(self.groups.items()):
            if any(spelling[-1].bastion in bastions for spelling in group.spellings):
                self.retire(behind=chain)


def close_politely(links: list[Link], failure: Failure) -> None:
    """Inner links go first, unless their first hop is late and so is to hear no goodbye."""
    for link in sorted(links, key=lambda link: (bool(link.parent) or not link.late, -len(link.way))):
        link.close(failure, politely=True)


def _way(chain: Chain) -> str:
    """It is stored, so keep its form. It is a digest because a ProxyCommand may hold a secret."""
    hops = [(str(hop.address), hop.proxy and hop.proxy.command) for hop in chain[-2:]]
    return hashlib.sha256(ascii(hops).encode()).hexdigest()[:16]


def _prompting(group: LinkGroup | None) -> bool:
    return group is not None and (group.dials.prompter.prompting or _prompting(group.parent))


def _all_failed(errors: dict[Chain, Exception], silence: Callable[[Place | None], float]) -> Exception:
    """A clear answer on the first way, or else the latest outage of a bastion, or else the first's cause."""
    failures: dict[str, Failure] = {}
    for chain, error in errors.items():
        if not isinstance(error, Failure):
            return error
        failures[chain_name(chain)] = error
    first = next(iter(failures))
    is_clear = failures[first].cause in (Cause.TARGET_REFUSED, Cause.HOST_KEY_REJECTED)
    away = [name for name, failure in failures.items() if failure.outage and not is_clear]
    hops = [name for name in away if failures[name].cause is not Cause.TARGET_UNREACHABLE]
    lead = hops[0] if hops else first
    for name in hops:
        if 0 < silence(failures[name].hop) < silence(failures[lead].hop) - TOGETHER:
            lead = name
    others = ", ".join(f"{name} [{failure.cause}]" for name, failure in failures.items() if name != lead)
    if lead == first:
        combined = failures[lead].adding(f"The fallback failed too: {others}.")
    else:
        combined = failures[lead].adding(f"Another way failed too: {others}. {failures[first].message}")
    combined.retryable, combined.outage = any(one.retryable for one in failures.values()), bool(away)
    return combined
