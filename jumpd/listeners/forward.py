"""A forwarded local port. It has no login, so by default it serves only its owner."""

import contextlib
import socket
from dataclasses import replace

from jumpd.config.schema import Config, Forward
from jumpd.core.address import Address
from jumpd.core.causes import Failure
from jumpd.listeners.owner_only import owner_only
from jumpd.net import programs, tcp
from jumpd.net.descriptors import TcpStream
from jumpd.routing.plan import make_plan
from jumpd.ssh.context import DialContext, Invocation
from jumpd.tunnel.request import Client, Request, TunnelOptions
from jumpd.tunnel.scope import Scope


class ForwardListener:
    def __init__(self, scope: Scope, forward: Forward, context: DialContext | None) -> None:
        self._scope, self.forward, self.context = scope, forward, context
        self._invocation, self._since = Invocation(lasting=True), scope.clock.real()
        self._options = TunnelOptions(forward.via, dict(forward.options))
        # What its target stands for, as of the latest connection.
        self.followed = Request(*forward.to, "forward", self._options, context)
        self._described: tuple[Config, dict[str, object]] | None = None

    def describe(self, config: Config) -> dict[str, object]:
        """What a new tunnel would get. It is kept, since every scrape asks and the routes may be many."""
        if self._described is None or self._described[0] is not config:
            forward, route, settings = self.forward, None, None
            with contextlib.suppress(Failure):  # No route matches, as each of its tunnels will say.
                target = Address(self.followed.host, forward.to.port)
                plan = make_plan(config, self._scope.defaults, target, self.followed.options)
                route, settings = (
                    plan.label,
                    {
                        "dead_after_seconds": plan.settings.dead_after,
                        "wait_seconds": plan.settings.wait,
                        "resume_seconds": plan.settings.resume,
                        "helper": plan.settings.helper_on,
                    },
                )
            asked = {"to": str(forward.to), "via": forward.via, "allow": forward.allow}
            self._described = config, {**asked, "route": route, "settings": settings}
        return self._described[1]

    async def follow(self, request: Request) -> Request:
        """ssh_config is read for each connection, so an edit counts."""
        followed = await self._scope.aliases(request.context).follow(request)
        if followed.options.own or followed.host != self.followed.host:
            self._described = None
        self.followed = followed
        return followed

    def serve(self, sock: socket.socket) -> None:
        forward = self.forward
        usual = self._scope.context
        context = replace(self.context or usual, invocation=self._invocation, warn=usual.warn)
        context = self._scope.context_of(context)
        request = Request(
            *forward.to, "forward", self._options, context, listening_since=self._since, follow=self.follow
        )
        client = Client(TcpStream(sock))
        if forward.allow != "all":
            client.admit = owner_only(
                sock, 'this forward serves only its owner. Set allow = "all" to share it'
            )
        client.lookup = programs.behind_tcp(sock)
        self._scope.start(request, client)

    def refuse(self, sock: socket.socket, failure: Failure) -> None:
        self._scope.turn_away(failure)
        tcp.reset(sock)
