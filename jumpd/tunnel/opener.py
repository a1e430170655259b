"""Gets a stream to the target: along the best way, and patiently if asked."""

import asyncio
import random
from collections.abc import Callable
from functools import partial

from jumpd.core.address import Address
from jumpd.core.causes import Cause, Failure
from jumpd.core.text import span
from jumpd.links.link import Link
from jumpd.net.stream import Stream
from jumpd.net.tasks import first
from jumpd.ssh.context import DialContext
from jumpd.ssh.hop import Chain
from jumpd.ssh.proxy_command import DIALING
from jumpd.targets.gate import Lane
from jumpd.tunnel import direct
from jumpd.tunnel.last_leg import NOT_CONNECTED, LastLeg, Opened
from jumpd.tunnel.request import Plan
from jumpd.tunnel.services import Services

WAIT_GAP = 0.75
MAX_MOVES = 8
_LINK_LOST = (Cause.BASTION_CLOSED, Cause.BASTION_SILENT)


def _discard(result: object) -> None:
    if isinstance(result, Opened):
        result.stream.abort()


class Opener:
    def __init__(self, services: Services, plan: Plan, target: Address, context: DialContext) -> None:
        self._services, self._plan, self._target, self._context = services, plan, target, context
        self._pool, self._clock, self._settings = services.pool, services.clock, plan.settings
        self.wait_until = self._clock.now() + plan.settings.wait
        self._chains: list[Chain] = []

    async def open(self, progress: Callable[[str], None]) -> Opened:
        shown = None
        while True:
            began = self._clock.now()
            try:
                return await self._attempt()
            except Failure as failure:
                now = self._clock.now()
                if not failure.retryable or now >= self.wait_until:
                    raise self._final(failure) from None
                if failure.cause != shown:
                    shown = failure.cause
                    progress(f"waiting up to {span(self.wait_until - now)}: {failure.evidence}")
            await asyncio.sleep(max(0.0, began + WAIT_GAP * random.uniform(0.7, 1) - self._clock.now()))

    def _final(self, failure: Failure) -> Failure:
        if self._settings.wait and failure.retryable:
            failure = failure.adding(f"jumpd kept trying for {span(self._settings.wait)}.")
        if self._plan.implicit and failure.cause in NOT_CONNECTED:
            failure = failure.adding("No bastion is configured: pass --via, or add [[routes]] to the config.")
        return failure

    async def chains(self) -> list[Chain]:
        """A way whose settings can't be used is passed over while another is left."""
        config, chains, failures = self._services.config(), [], []
        for hops in self._plan.ways:
            try:
                chains.append(await self._services.resolver.chain(config, hops, self._context))
            except Failure as failure:
                failures.append(failure)
        if not chains:
            raise failures[0]
        # The caller may be part of a hop's own ProxyCommand. It can't go through that hop.
        dialing = self._context.env.get(DIALING, "").split()
        usable = [chain for chain in chains if not (chain and str(chain[0].address) in dialing)]
        return list(dict.fromkeys(usable if len(usable) == len(chains) else [()]))

    async def _attempt(self) -> Opened:
        self._chains = await self.chains()
        way = await self._reach(self._chains)
        last_leg = LastLeg(self._services, self._plan, self._target, self._context, self._chains)
        stalled: set[Chain] = set()
        moves = 0
        while isinstance(way, Link):
            link = way
            if link.full:
                way = await self._reach(self._chains)
                continue
            moves += 1
            link.claims += 1
            try:
                way = await first(
                    last_leg.through(link), self._better(link, stalled, moves), discard=_discard
                )
            except Failure as failure:
                if failure.cause not in _LINK_LOST:
                    raise
                # A link that died just as we used it, such as an idle one, says little about its bastion.
                if failure.cause is Cause.BASTION_SILENT or moves >= 3:
                    what = f"{failure.evidence}. Check the bastion and your network, then try again."
                    raise Failure(Cause.BASTION_UNREACHABLE, what, retryable=True) from None
                way = await self._reach(self._chains)
            finally:
                link.claims -= 1
        return way

    async def _reach(self, chains: list[Chain]) -> Link | Opened:
        reached = await self._pool.reach(chains, self._context, self._settings, self._direct)
        return (
            reached if isinstance(reached, Link) else Opened(reached, self._pool.approach((), self._target))
        )

    async def _direct(self) -> Stream:
        # To one of our own forwards, a guest's connection would come from the owner.
        remote_only = self._plan.guest and self._target.port in self._services.private_ports()
        start = partial(direct.connect, self._target, self._settings.dead_after, self._clock, remote_only)
        approach = self._pool.approach((), self._target)
        return await approach.open(
            Lane(None, start, object()), self._settings.connect_timeout, self._settings.dead_after
        )

    async def _better(self, link: Link, stalled: set[Chain], moves: int) -> Link | Opened:
        """Another way, should this link stop answering while the open is pending."""
        while True:
            await self._clock.until(lambda: link.late and not link.failure and moves < MAX_MOVES)
            if link.resolving:
                stalled.add(link.chain)
            if not (others := [chain for chain in self._chains if chain not in stalled]):
                await self._clock.until(lambda: not link.resolving)
                stalled.discard(link.chain)
                continue
            try:
                if (way := await self._reach(others)) is not link:
                    return way
            except Failure:
                if link.suspect and not link.resolving:
                    raise
                await asyncio.sleep(WAIT_GAP)
