"""A host that a person names, as to `jumpd forward`, means what it would mean to `ssh HOST`."""

from dataclasses import replace

from jumpd.config import load
from jumpd.config.schema import Config
from jumpd.core.address import Address, as_ip, as_reached, parse_target
from jumpd.core.causes import Cause, Failure
from jumpd.core.routes import parse_alias
from jumpd.core.selection import means_here
from jumpd.openssh.host import SshHost
from jumpd.routing.adoption import why_left
from jumpd.routing.plan import SshWay, TunnelOptions, make_plan
from jumpd.routing.resolve import Resolver, our_options
from jumpd.ssh.context import DialContext
from jumpd.tunnel.request import Request


class Aliases:
    def __init__(
        self, config: Config, defaults: TunnelOptions, resolver: Resolver, context: DialContext
    ) -> None:
        self._config, self._defaults, self._resolver, self._context = config, defaults, resolver, context

    def _is_routed(self, request: Request, host: str) -> bool:
        routed = self._config.route_for(Address(host.lower(), int(request.port))) is not None
        return routed or request.options.via is not None or self._defaults.via is not None

    async def find(
        self, request: Request, *, only_listed: bool = False, any_proxy: bool = False
    ) -> SshHost | None:
        """What ssh_config says of the request's host, if it has a say. An empty port is the host's own."""
        try:
            name = parse_alias(request.host)
            request = replace(request, port=parse_target("host", request.port or 22).port)
        except ValueError:
            return None  # The tunnel says what is wrong with it.
        if self._config.ssh_config is False or (as_ip(name) and self._is_routed(request, name)):
            return None
        host, listed = await self._resolver.ssh_host(name, self._context, only_listed=only_listed)
        if host is None:
            return None
        routed = self._is_routed(request, name)
        if host.host != name.lower():
            has_way = host.jump or host.command or host.block or self._is_routed(request, host.host)
            # If only the name has a route, the bastion resolves the name, and HostName is not used.
            return host if has_way or not routed else None
        has_bastion = host.hops or host.block or "jumpd" in host.command or (any_proxy and host.command)
        return host if (listed or has_bastion) and not (routed or means_here(name)) else None

    def applied(self, request: Request, host: SshHost) -> Request:
        """The request for that host, with its way and any options that ssh_config gives `jumpd connect`."""
        ours = our_options(host.block or host.command, self._config, self._context)
        try:
            overrides = load.tunnel_options(ours or {}) | dict(request.options.overrides)
        except ValueError as error:
            raise Failure(
                Cause.BAD_REQUEST, f"The ProxyCommand of {host.alias} can't be used: {error}."
            ) from None
        via, own = request.options.via, None
        if via is None and ours is not None:
            via = ours.get("via")
        if request.options.via is None and (host.block or ours is None):
            own = SshWay.of(host, self._context.env, (ours or {}).get("hosts", ""))
        alias = host.alias if host.alias.lower() != host.host.lower() else None
        options = TunnelOptions(via, overrides, own)
        return replace(request, host=host.host, port=request.port or host.port, options=options, alias=alias)

    async def follow(self, request: Request, *, only_listed: bool = False) -> Request:
        """Raises Failure for an alias whose way only ssh can take."""
        if (host := await self.find(request, only_listed=only_listed)) is None:
            return request
        request = self.applied(request, host)
        try:
            target = as_reached(parse_target(request.host, request.port))
        except ValueError:
            return request
        if not request.options.own or make_plan(self._config, self._defaults, target, request.options).ways:
            return request
        if not (host.jump or host.command):  # It is direct, and only ssh's own socket is bound.
            return replace(request, options=replace(request.options, own=None), or_direct=True)
        reason = why_left(self._config, self._defaults, request.options)
        raise Failure(
            Cause.BAD_REQUEST, f"Only ssh can reach {host.alias}: {reason}.", "Use `ssh -L`, or pass --via."
        )
