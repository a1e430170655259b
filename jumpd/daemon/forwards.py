"""The forwards that `jumpd forward` has added, beside those of the config."""

from dataclasses import replace

from jumpd.config.schema import Forward
from jumpd.control.client import CommandError
from jumpd.core.address import Address
from jumpd.core.causes import Cause, Failure
from jumpd.daemon.no_such import no_such
from jumpd.daemon.ports import ListenSpec, Ports
from jumpd.listeners.forward import ForwardListener
from jumpd.routing.plan import TunnelOptions, make_plan
from jumpd.routing.resolve import Resolver, Ways
from jumpd.ssh.context import DialContext
from jumpd.tunnel.request import Request
from jumpd.tunnel.scope import Scope

MAX_FORWARDS = 256


def spec_of(forward: Forward) -> ListenSpec:
    return ListenSpec(forward.listen, f"the forward to {forward.to}", forward)


def _request(forward: Forward, context: DialContext | None) -> Request:
    return Request(*forward.to, "forward", TunnelOptions(forward.via, dict(forward.options)), context)


def _among(ports: Ports) -> list[tuple[Address, ForwardListener]]:
    return [
        (port.address, port.listener)
        for port in ports.open.values()
        if isinstance(port.listener, ForwardListener)
    ]


class Forwards:
    def __init__(self, scope: Scope, resolver: Resolver, configured: Ports) -> None:
        self._scope, self._resolver, self._configured = scope, resolver, configured
        self.ports = Ports()

    @property
    def added(self) -> list[tuple[Address, ForwardListener]]:
        return _among(self.ports)

    @property
    def all(self) -> list[tuple[Address, ForwardListener]]:
        return _among(self._configured) + self.added

    async def add(self, forward: Forward, context: DialContext | None) -> Address:
        """Asking again gives the same port, unless the route leads this caller elsewhere."""
        for address, listener in self.all:
            other = listener.forward
            same_place = forward.listen in (address, Address(address.host, 0))
            same = same_place and replace(other, listen=forward.listen) == forward
            if same and await self._lead_alike(forward, context, listener.context):
                return address
            if forward.listen == address:
                whose = ", as another folder or environment resolves its route" if same else ""
                raise CommandError(f"{address} already forwards to {other.to}{whose}; choose another port")
        if len(self.ports.open) >= MAX_FORWARDS:
            raise Failure(
                Cause.OVERLOADED,
                f"jumpd has {MAX_FORWARDS} added forwards. Drop some with `jumpd forward --remove`.",
            )
        followed = await self._scope.aliases(context).follow(_request(forward, context))
        address = self.open(forward, context)
        dict(self.added)[address].followed = followed
        return address

    def open(self, forward: Forward, context: DialContext | None) -> Address:
        kept = {spec: port.listener for spec, port in self.ports.open.items()}
        spec = replace(spec_of(forward), detail=(forward, context))
        self.ports.apply(kept | {spec: ForwardListener(self._scope, forward, context)})
        return self.ports.open[spec].address

    async def _lead_alike(self, forward: Forward, *contexts: DialContext | None) -> bool:
        one, other = (context or self._scope.context for context in contexts)
        if one.fingerprint == other.fingerprint:
            return True

        async def leads(context: DialContext) -> tuple[Address, Ways]:
            request = await self._scope.aliases(context).follow(_request(forward, context))
            target = Address(request.host, forward.to.port)
            plan = make_plan(self._scope.config(), self._scope.defaults, target, request.options)
            return target, await self._resolver.ways(replace(plan, context=context))

        try:
            return await leads(one) == await leads(other)
        except Failure:
            return False

    def remove(self, address: Address) -> Forward:
        """Close the port. Its open tunnels go on."""
        if (listener := dict(self.added).get(address)) is None:
            if address in dict(self.all):
                raise CommandError(
                    f"the forward on {address} is in {self._scope.config().path}; "
                    "delete it there, and run `jumpd reload`"
                )
            choices = {str(at): f"{at} (to {one.forward.to})" for at, one in self.added}
            raise no_such(f"no forward listens on {address}", str(address), choices, "jumpd status")
        self.ports.apply(
            {spec: port.listener for spec, port in self.ports.open.items() if port.listener is not listener}
        )
        return listener.forward

    def describe(self) -> list[dict[str, object]]:
        config, added = self._scope.config(), dict(self.added)
        return [{"listen": str(at), **one.describe(config), "added": at in added} for at, one in self.all]
