"""From a link to the target: a plain forward, or a stream through the helper where it can run."""

from dataclasses import dataclass, replace
from functools import partial
from weakref import WeakKeyDictionary

import asyncssh

from jumpd.core import banner
from jumpd.core.address import Address
from jumpd.core.causes import Cause, Failure
from jumpd.links.link import Link
from jumpd.net.stream import Stream
from jumpd.resume.launcher import Unavailable
from jumpd.resume.stream import HelperStream
from jumpd.ssh.context import DialContext
from jumpd.ssh.hop import Chain, Hop
from jumpd.targets.gate import Lane, TargetGate
from jumpd.tunnel.request import Plan
from jumpd.tunnel.services import Services

# How long a target whose sshd can't be reached gets plain tunnels before the next try.
NO_LOGIN_FOR = 30.0
NOT_CONNECTED = (Cause.TARGET_REFUSED, Cause.TARGET_UNREACHABLE, Cause.FORWARD_PROHIBITED)

# The targets to which each link has been seen to forward.
_permitted: WeakKeyDictionary[Link, set[Address]] = WeakKeyDictionary()


@dataclass(frozen=True)
class Opened:
    stream: Stream
    approach: TargetGate
    link: Link | None = None
    # The ways by which a helper's stream can be reached again.
    ways_back: tuple[Chain, ...] = ()
    # Why there is no helper, though one was asked for.
    no_helper: str | None = None

    @property
    def current_link(self) -> Link | None:
        """A helper's stream may have moved since."""
        return self.stream.link if isinstance(self.stream, HelperStream) else self.link


class LastLeg:
    def __init__(
        self, services: Services, plan: Plan, target: Address, context: DialContext, chains: list[Chain]
    ) -> None:
        self._services, self._plan, self._target, self._context = services, plan, target, context
        self._pool, self._clock, self._settings = services.pool, services.clock, plan.settings
        self._chains = chains

    async def _take(self, approach: TargetGate, lane: Lane) -> Stream:
        return await approach.open(lane, self._settings.connect_timeout, self._settings.dead_after)

    async def through(self, link: Link) -> Opened:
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
        link.guard(opened.stream, self._settings, self._settings.dead_after)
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
            inner = await self._pool.link([chain], self._context, self._settings)
        except Failure as failure:
            if link.failure or (failure.cause in NOT_CONNECTED and hop.address == self._target):
                raise link.failure or failure from None
            why = f"the login there failed [{failure.cause}]: {failure.evidence}; see target_login"
            if failure.cause in NOT_CONNECTED:
                raise self._services.launcher.give_up(chain, why, NO_LOGIN_FOR) from None
            raise Unavailable(why) from None
        return await self._helped(inner, approach, tuple((*chain, hop) for chain in self._chains if chain))

    async def _target_hop(self, link: Link, approach: TargetGate) -> Hop:
        login = self._plan.target_login
        try:
            hop = await self._services.resolver.target(
                self._services.config(), self._target, login, self._context
            )
        except Failure as failure:
            raise Unavailable(failure.message) from None
        if hop.address != self._target:
            await self._check_permitted(link, approach)
            if approach.speaks_ssh and hop.address.port == 22 and login.port is None:
                return replace(hop, address=self._target)
        return hop

    async def _check_permitted(self, link: Link, approach: TargetGate) -> None:
        """A helper on the target could reach a port to which the bastion does not forward. So ask it once."""
        if self._target in _permitted.setdefault(link, set()):
            return
        stream = (await self._plain(link)).stream
        try:
            until = self._clock.now() + 0.3 + (link.life.rtt or 0)
            await self._clock.until(lambda: stream.inbox or self._clock.now() > until)
            if banner.is_banner(stream.inbox):
                approach.greeted()
                approach.watch.budget.charge(self._clock.now(), None)
        finally:
            stream.abort()
        _permitted[link].add(self._target)

    async def _helped(self, link: Link, approach: TargetGate, ways: tuple[Chain, ...]) -> Opened:
        launcher = self._services.launcher

        async def start() -> Stream:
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
                stream = HelperStream(helper, link, self._target, self._settings, self._clock)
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
