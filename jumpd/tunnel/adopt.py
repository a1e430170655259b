"""Decides whether jumpd carries a host that ssh could reach without it.

That must be known before the first byte of ssh's stream is read, since afterwards nobody else can take
over. So the login to the host's own bastion comes first.
"""

import asyncio
from dataclasses import replace

from jumpd.core.address import Address, as_reached, parse_target
from jumpd.core.causes import Cause, Failure
from jumpd.links.pool import Pool
from jumpd.links.reconcile import Demand
from jumpd.routing.own_way import OwnWay
from jumpd.routing.plan import Plan, TunnelOptions, make_plan
from jumpd.routing.resolve import Resolver
from jumpd.ssh.context import DialContext
from jumpd.ssh.known_hosts import UnconfirmedKey
from jumpd.tunnel.registry import Tunnels
from jumpd.tunnel.request import Request

# ssh may get past these, with a setting or a way to log in that jumpd lacks. A rejected host key is not
# among them: whoever caused it must not get a second try.
_SSH_MAY_MANAGE = (Cause.BAD_REQUEST, Cause.AUTH_FAILED, Cause.LOGIN_REQUIRED)
# The new link is kept this long for the tunnel to take it, however short link_idle is.
HANDOVER = 1.0


class LeftToSsh(Exception):
    """jumpd won't carry this host. The text is the reason, or empty if that is no news."""


class Adopter:
    def __init__(self, tunnels: Tunnels, resolver: Resolver, pool: Pool) -> None:
        self._tunnels, self.resolver, self._pool = tunnels, resolver, pool

    async def plan(
        self, target: Address, options: TunnelOptions, own: OwnWay, context: DialContext
    ) -> tuple[Plan, TunnelOptions]:
        """The plan, and the options that lead to it."""
        config, defaults = self._tunnels.config(), self._tunnels.defaults
        options = replace(options, own=own)
        plan = replace(make_plan(config, defaults, target, options), context=context)
        if not plan.is_own and await self._is_on_its_way(plan, target, own):
            return await self.plan(target, options, replace(own, beats_via=True, beats_routes=True), context)
        if not plan.ways:
            raise LeftToSsh
        return replace(plan, context=replace(context, for_ssh=plan.is_own)), options

    async def _is_on_its_way(self, plan: Plan, target: Address, own: OwnWay) -> bool:
        """A route's patterns often match its own bastions, which are not behind themselves."""
        try:
            chains = (await self.resolver.ways(plan)).chains
        except Failure:
            return False
        return any(
            hop.address == target and (index == 0 or own.alias in hop.name.split("@"))
            for chain in chains
            for index, hop in enumerate(chain)
        )

    async def adopt(self, request: Request, own: OwnWay) -> Request:
        """The request to start the tunnel with. Raises LeftToSsh."""
        try:
            target = as_reached(parse_target(request.host, request.port))
        except ValueError:
            raise LeftToSsh from None
        plan, options = await self.plan(target, request.options, own, request.context or DialContext())
        try:
            if plan.is_own and not self._tunnels.refusal:
                await self._log_in(plan)
        except Failure as failure:
            if failure.cause in _SSH_MAY_MANAGE:
                raise LeftToSsh(f"[{failure.cause}] {failure.message}") from None
            if isinstance(failure, UnconfirmedKey) and plan.context.ask:
                raise LeftToSsh("a bastion's host key is new, and ssh asks about that itself") from None
            if not (
                plan.settings.wait or (plan.settings.resume and failure.outage)
            ):  # Otherwise the tunnel goes on trying.
                return replace(request, options=TunnelOptions(plan.label), refusal=failure)
        return replace(request, options=options, context=plan.context)

    async def _log_in(self, plan: Plan) -> None:
        (chain,) = (await self.resolver.ways(plan)).chains
        if chain and not self._pool.group(chain).ready(plan.context):
            lease = await self._pool.lease([chain], Demand(plan.context, plan.settings))
            asyncio.get_running_loop().call_later(HANDOVER, lease.release)
