"""The three ways from the last hop to a target: direct, a plain forward, and through the helper."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from jumpd.access.principal import GUEST_SHARE, check_guest_addresses
from jumpd.core.address import Address
from jumpd.core.causes import NOT_CONNECTED, STILL_RUNNING, Cause, Failure, connect_failure
from jumpd.core.tcpwatch import TcpWatch
from jumpd.core.text import span
from jumpd.links.link import Link
from jumpd.links.pool import Pool
from jumpd.net import sockets
from jumpd.net.clock import Alarm, Clock
from jumpd.net.network import Network, TcpOptions
from jumpd.net.stream import Stream
from jumpd.resume.launcher import Launcher, Unavailable
from jumpd.resume.session import Hold
from jumpd.routing.plan import Plan
from jumpd.routing.resolve import Resolver
from jumpd.ssh.hop import Chain
from jumpd.ssh.session import ChannelRefused
from jumpd.targets.gate import Gates, TargetGate
from jumpd.targets.permission import Permissions, Unconfirmed

# How long a target whose sshd can't be reached gets plain tunnels before the next try.
NO_LOGIN_FOR = 30.0


@dataclass
class Connection:
    """An open stream to a target."""

    stream: Stream
    gate: TargetGate
    # What watches the last leg: `tcp`, `helper`, or `none` until a probe does.
    guard: str
    # The link to the last bastion, as the stream was opened.
    bastion: Link | None = None
    hold: Hold | None = None
    # Why there is no helper, though one was asked for.
    no_helper: str | None = None
    # Why each way that the route prefers was not taken.
    passed_over: list[str] = field(default_factory=list)

    @property
    def link(self) -> Link | None:
        """The link that carries the stream now. A helper's stream may have moved."""
        return self.hold.stream.link if self.hold else self.bastion


def _share(plan: Plan) -> float:
    return GUEST_SHARE if plan.guest else 1.0


class DirectConnector:
    """Our own TCP connection, watched through the kernel's counters."""

    def __init__(
        self, network: Network, gates: Gates, clock: Clock, serves_only_owner: Callable[[int], bool]
    ) -> None:
        self._network, self._gates, self._clock, self._serves_only_owner = (
            network,
            gates,
            clock,
            serves_only_owner,
        )

    async def open(self, plan: Plan, target: Address) -> Connection:
        gate = self._gates.gate(None, target, _share(plan))
        stream = await gate.open(None, plan.settings.connect_timeout, partial(self.connect, plan, target))
        return Connection(stream, gate, "tcp")

    async def check_guest(self, plan: Plan, target: Address, addresses: list[str]) -> None:
        """To a jumpd's own port, a guest's connection would come from the owner."""
        check_guest_addresses(target, addresses, plan.targets)
        if any(map(sockets.is_local, addresses)) and await asyncio.to_thread(
            self._serves_only_owner, target.port
        ):
            raise Failure(
                Cause.DENIED, f"{target} is a port of jumpd's that serves only its owner. Ask for a route."
            )

    async def connect(self, plan: Plan, target: Address) -> Stream:
        def silent(evidence: str) -> Failure:
            advice = f"Check that host and your network, or raise dead_after; {STILL_RUNNING}."
            return Failure(Cause.TARGET_SILENT, f"{target} {evidence}. {advice}")

        def blame(error: OSError) -> Failure:
            if not isinstance(error, ConnectionError):
                return silent(f"is lost: {sockets.reason(error)}")
            advice = "It may have rebooted; check the command's state."
            return Failure(Cause.TARGET_RESET, f"{target} reset the connection. {advice}")

        def look() -> None:
            if counters := stream.path and stream.path.counters():
                if watch.dead(self._clock.now(), counters.sample):
                    stream.hang_up(
                        silent(f"has not answered for {span(max(counters.sample.silence, dead_after))}")
                    )
                else:
                    alarm.set(self._clock.now() + watch.next_look)

        dead_after, check = (
            plan.settings.dead_after,
            partial(self.check_guest, plan, target) if plan.guest else None,
        )
        try:
            stream = await self._network.connect(target, TcpOptions(dead_after, blame, resolved=check))
        except OSError as error:
            raise connect_failure(target, sockets.reason(error), "this machine") from None
        watch, alarm = TcpWatch(dead_after), Alarm(self._clock, look)
        alarm.set(self._clock.now() + watch.next_look)
        stream.on_close.append(alarm.cancel)
        return stream


class ForwardConnector:
    """A direct-tcpip channel, as `ssh -W` opens."""

    def __init__(self, gates: Gates) -> None:
        self._gates = gates

    async def open(self, plan: Plan, target: Address, link: Link) -> Connection:
        gate = self._gates.gate(link, target, _share(plan))
        stream = await gate.open(link, plan.settings.connect_timeout)
        link.carry(stream, plan.settings)
        return Connection(stream, gate, "none", link)


class HelperConnector:
    """A stream through the helper. Raises Unavailable where the helper can't run."""

    def __init__(
        self,
        resolver: Resolver,
        pool: Pool,
        gates: Gates,
        launcher: Launcher,
        direct: DirectConnector,
        clock: Clock,
    ) -> None:
        self._resolver, self._pool, self._gates, self._launcher = resolver, pool, gates, launcher
        self._direct, self._permissions = direct, Permissions(clock)

    async def open(
        self, plan: Plan, target: Address, link: Link | None, chains: Sequence[Chain]
    ) -> Connection:
        """`link` leads to the last bastion, if there is one. `chains` are the route's ways."""
        gate = self._gates.gate(link, target, _share(plan))
        try:
            if plan.settings.helper_on == "target":
                hold = await self._on_target(plan, gate, link, chains)
            else:
                assert link is not None
                ways = tuple(chain for chain in chains if chain and chain[-1].address == link.hop.address)
                hold = await self._through(plan, gate, link, ways)
        except Unconfirmed as error:
            raise Unavailable(str(error)) from None
        return Connection(hold.stream, gate, "helper", link, hold)

    async def _on_target(
        self, plan: Plan, gate: TargetGate, link: Link | None, chains: Sequence[Chain]
    ) -> Hold:
        target, login = gate.target, plan.target_login
        if plan.guest and not link:
            raise Unavailable("jumpd logs in to no direct host for a guest")
        try:
            hop = await self._resolver.target(target, plan)
        except Failure as failure:
            raise Unavailable(failure.message) from None
        if hop.address != target:
            # The helper could reach a port that can't be reached from outside, so that is tried first.
            start = None if link else partial(self._direct.connect, plan, target)
            await self._permissions.confirm(link, gate, plan.settings, start)
            if gate.admission.speaks_ssh and hop.address.port == 22 and login.port is None:
                hop = replace(hop, address=target)
        chain = (*(link.chain if link else ()), hop)
        self._launcher.check(chain)
        try:
            lease = await self._pool.lease([chain], plan.context, plan.settings)
        except Failure as failure:
            if (link and link.failure) or (failure.cause in NOT_CONNECTED and hop.address == target):
                raise (link and link.failure) or failure from None
            why = (
                f"the login there failed [{failure.cause}]: {failure.evidence.rstrip('.')}; see target_login"
            )
            if failure.cause in NOT_CONNECTED:
                raise self._launcher.give_up(chain, why, NO_LOGIN_FOR) from None
            raise Unavailable(why) from None
        async with lease as inner:
            return await self._through(plan, gate, inner, tuple((*way, hop) for way in chains))

    async def _through(self, plan: Plan, gate: TargetGate, link: Link, ways: tuple[Chain, ...]) -> Hold:
        launcher = self._launcher
        holds: list[Hold] = []

        async def start() -> Stream:
            # An idle helper may exit just as we come, and then another is started.
            for last_try in (False, True):
                session = await launcher.session(link, ways)
                try:
                    channel = await link.open_unix(session.helper.path)
                    holds.append(await session.open(channel, link, gate.target, plan.settings, plan.context))
                    return holds[0].stream
                except ChannelRefused:
                    launcher.dismiss(session)
                except Failure as failure:
                    if failure.cause is not Cause.RESUME_FAILED or last_try:
                        raise
                    launcher.dismiss(session)
            advice = "check AllowStreamLocalForwarding, AllowTcpForwarding and PermitOpen"
            raise launcher.give_up(link.chain, f"sshd does not forward to its socket; {advice}")

        # The helper's start is not the target's time.
        await launcher.session(link, ways)
        if not await self._permissions.forwards_anywhere(link):
            await self._permissions.confirm(link, gate, plan.settings)
        await gate.open(link, plan.settings.connect_timeout, start)
        return holds[0]
