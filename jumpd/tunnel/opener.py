"""Gets a stream to the target: along the best way, through the helper if asked, patiently if asked."""

import asyncio
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from weakref import WeakKeyDictionary

import asyncssh

from jumpd.core import greeting
from jumpd.core.address import Address
from jumpd.core.causes import Cause, Failure
from jumpd.core.text import span
from jumpd.helper.launcher import Unavailable
from jumpd.helper.stream import HelperEnd
from jumpd.net.end import End
from jumpd.net.tasks import first
from jumpd.tunnel import direct
from jumpd.tunnel.request import Plan
from jumpd.tunnel.services import Services
from jumpd.upstream.approach import Approach, Lane
from jumpd.upstream.caller import Caller
from jumpd.upstream.hop import Chain, Hop
from jumpd.upstream.link import Link
from jumpd.upstream.proxy_command import DIALING

WAIT_GAP = 0.75
MAX_MOVES = 8
# How long a target whose sshd can't be reached gets plain tunnels before the next try.
NO_LOGIN_FOR = 30.0
_LINK_LOST = (Cause.BASTION_CLOSED, Cause.BASTION_SILENT)
_NOT_CONNECTED = (Cause.TARGET_REFUSED, Cause.TARGET_UNREACHABLE, Cause.FORWARD_PROHIBITED)

# The targets to which each link has been seen to forward.
_permitted: WeakKeyDictionary[Link, set[Address]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Opened:
    end: End
    approach: Approach
    link: Link | None = None
    # The ways by which a helper's stream can be reached again.
    ways_back: tuple[Chain, ...] = ()
    # Why there is no helper, though one was asked for.
    no_helper: str | None = None

    @property
    def current_link(self) -> Link | None:
        """A helper's stream may have moved since."""
        return self.end.link if isinstance(self.end, HelperEnd) else self.link


def discard(result: object) -> None:
    if isinstance(result, Opened):
        result.end.abort()


class Opener:
    def __init__(self, services: Services, plan: Plan, target: Address, caller: Caller) -> None:
        self._services, self._plan, self._target, self._caller = services, plan, target, caller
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
                if not failure.passing or now >= self.wait_until:
                    raise self._final(failure) from None
                if failure.cause != shown:
                    shown = failure.cause
                    progress(f"waiting up to {span(self.wait_until - now)}: {failure.evidence}")
            await asyncio.sleep(max(0.0, began + WAIT_GAP * random.uniform(0.7, 1) - self._clock.now()))

    def _final(self, failure: Failure) -> Failure:
        if self._settings.wait and failure.passing:
            failure = failure.adding(f"jumpd kept trying for {span(self._settings.wait)}.")
        if self._plan.implicit and failure.cause in _NOT_CONNECTED:
            failure = failure.adding("No bastion is configured: pass --via, or add [[routes]] to the config.")
        return failure

    async def chains(self) -> list[Chain]:
        """A way whose settings can't be used is passed over while another is left."""
        config, chains, failures = self._services.config(), [], []
        for hops in self._plan.ways:
            try:
                chains.append(await self._services.resolver.chain(config, hops, self._caller))
            except Failure as failure:
                failures.append(failure)
        if not chains:
            raise failures[0]
        # The caller may be part of a hop's own ProxyCommand. It can't go through that hop.
        dialing = self._caller.env.get(DIALING, "").split()
        usable = [chain for chain in chains if not (chain and str(chain[0].address) in dialing)]
        return list(dict.fromkeys(usable if len(usable) == len(chains) else [()]))

    async def _attempt(self) -> Opened:
        self._chains = await self.chains()
        way = await self._reach(self._chains)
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
                way = await first(self._through(link), self._better(link, stalled, moves), discard=discard)
            except Failure as failure:
                if failure.cause not in _LINK_LOST:
                    raise
                # A link that died just as we used it, such as an idle one, says little about its bastion.
                if failure.cause is Cause.BASTION_SILENT or moves >= 3:
                    what = f"{failure.evidence}. Check the bastion and your network, then try again."
                    raise Failure(Cause.BASTION_UNREACHABLE, what, passing=True) from None
                way = await self._reach(self._chains)
            finally:
                link.claims -= 1
        return way

    async def _reach(self, chains: list[Chain]) -> Link | Opened:
        reached = await self._pool.reach(chains, self._caller, self._settings, self._direct)
        return (
            reached if isinstance(reached, Link) else Opened(reached, self._pool.approach((), self._target))
        )

    async def _direct(self) -> End:
        # To one of our own forwards, a guest's connection would come from the owner.
        remote_only = self._plan.guest and self._target.port in self._services.private_ports()
        start = partial(direct.connect, self._target, self._settings.dead_after, self._clock, remote_only)
        return await self._take(self._pool.approach((), self._target), Lane(None, start, object()))

    async def _take(self, approach: Approach, lane: Lane) -> End:
        return await approach.open(lane, self._settings.connect_timeout, self._settings.dead_after)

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

    async def _through(self, link: Link) -> Link | Opened:
        no_helper = None
        if where := self._settings.helper_on:
            try:
                return await (
                    self._helper_on_target(link) if where == "target" else self._helper_on_bastion(link)
                )
            except Unavailable as error:
                host = self._target.host if where == "target" else link.hop
                no_helper = f"no helper on {host}, so tunnels are plain and can't resume: {error}"
        opened = await self._plain(link)
        link.guard(opened.end, self._settings, self._settings.dead_after)
        return replace(opened, no_helper=no_helper)

    async def _plain(self, link: Link) -> Opened:
        approach = self._pool.approach(link.chain, self._target)
        link.expect(self._settings, self._settings.dead_after)
        return Opened(
            await self._take(approach, Lane(link, partial(link.open_tcp, self._target))), approach, link
        )

    # The helper.

    async def _helper_on_bastion(self, link: Link) -> Opened:
        ways = tuple(chain for chain in self._chains if chain and chain[-1].address == link.hop.address)
        return await self._helped(link, self._pool.approach(link.chain, self._target), ways)

    async def _helper_on_target(self, link: Link) -> Opened:
        approach = self._pool.approach(link.chain, self._target)
        hop = await self._target_hop(link, approach)
        chain = (*link.chain, hop)
        self._services.launcher.check(chain)
        try:
            inner = await self._pool.link([chain], self._caller, self._settings)
        except Failure as failure:
            if link.failure or (failure.cause in _NOT_CONNECTED and hop.address == self._target):
                raise link.failure or failure from None
            why = f"the login there failed [{failure.cause}]: {failure.evidence}; see target_login"
            if failure.cause in _NOT_CONNECTED:
                raise self._services.launcher.give_up(chain, why, NO_LOGIN_FOR) from None
            raise Unavailable(why) from None
        return await self._helped(inner, approach, tuple((*chain, hop) for chain in self._chains if chain))

    async def _target_hop(self, link: Link, approach: Approach) -> Hop:
        login = self._plan.target_login
        try:
            hop = await self._services.resolver.target(
                self._services.config(), self._target, login, self._caller
            )
        except Failure as failure:
            raise Unavailable(failure.message) from None
        if hop.address != self._target:
            await self._check_permitted(link, approach)
            if approach.speaks_ssh and hop.address.port == 22 and login.port is None:
                return replace(hop, address=self._target)
        return hop

    async def _check_permitted(self, link: Link, approach: Approach) -> None:
        """A helper on the target could reach a port to which the bastion does not forward. So ask it once."""
        if self._target in _permitted.setdefault(link, set()):
            return
        end = (await self._plain(link)).end
        try:
            until = self._clock.now() + 0.3 + (link.life.rtt or 0)
            await self._clock.until(lambda: end.inbox or self._clock.now() > until)
            if greeting.is_banner(end.inbox):
                approach.greeted()
                approach.watch.ration.charge(self._clock.now(), None)
        finally:
            end.abort()
        _permitted[link].add(self._target)

    async def _helped(self, link: Link, approach: Approach, ways: tuple[Chain, ...]) -> Opened:
        launcher = self._services.launcher

        async def start() -> End:
            for _ in range(2):
                helper = await launcher.helper(link)
                try:
                    channel = await link.open_unix(helper.path)
                except asyncssh.Error:
                    helper.session.abort()
                    if helper.reached:
                        continue
                    break
                helper.reached = True
                stream = HelperEnd(helper, link, self._target, self._settings, self._clock)
                try:
                    await stream.open(channel)
                except Failure as failure:
                    if failure.cause is not Cause.RESUME_FAILED:
                        raise
                    helper.session.abort()  # It exited, being idle, just as we came.
                    continue
                return stream
            advice = "check AllowStreamLocalForwarding, AllowTcpForwarding and PermitOpen"
            raise launcher.give_up(link.chain, f"sshd does not forward to its socket; {advice}")

        link.claims += 1
        try:
            await launcher.helper(link)  # Its start is not the target's time.
            return Opened(await self._take(approach, Lane(link, start, object())), approach, link, ways)
        finally:
            link.claims -= 1
