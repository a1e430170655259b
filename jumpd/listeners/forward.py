"""A forwarded local port. It has no login, so by default it serves only its owner."""

import contextlib
import os
import socket
import sys

from jumpd.config.schema import Config, Forward
from jumpd.core.causes import Cause, Failure
from jumpd.listeners.local_stream import LocalStream
from jumpd.net import owners, programs, tcp
from jumpd.routing.plan import make_plan
from jumpd.ssh.context import DialContext
from jumpd.tunnel.registry import Tunnels
from jumpd.tunnel.request import Client, Request, TunnelOptions


class ForwardListener:
    def __init__(self, tunnels: Tunnels, forward: Forward, context: DialContext | None) -> None:
        self._tunnels, self.forward, self.context = tunnels, forward, context
        self._options = TunnelOptions(forward.via, dict(forward.options))
        self._described: tuple[Config, dict[str, object]] | None = None

    def describe(self, config: Config) -> dict[str, object]:
        """What a new tunnel would get. It is kept, since every scrape asks and the routes may be many."""
        if self._described is None or self._described[0] is not config:
            forward, route, settings = self.forward, None, None
            with contextlib.suppress(Failure):  # No route matches, as each of its tunnels will say.
                plan = make_plan(config, self._tunnels.defaults, forward.to, self._options)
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

    def serve(self, sock: socket.socket) -> None:
        forward, refusal = self.forward, None
        if (
            forward.allow != "all"
            and sys.platform == "linux"
            and (uid := owners.peer_uid(sock)) != os.geteuid()
        ):
            who = (
                "The client closed before its user could be told"
                if uid is None
                else f"The client is user {uid}"
            )
            advice = 'Set allow = "all" to share it.'
            refusal = Failure(Cause.DENIED, f"{who}, and this forward serves only its owner. {advice}")
        request = Request(*forward.to, "forward", self._options, self.context, refusal=refusal)
        client = Client(LocalStream(sock))
        client.lookup = programs.behind_tcp(sock)
        self._tunnels.start(request, client)

    def refuse(self, sock: socket.socket, failure: Failure) -> None:
        self._tunnels.turn_away(failure)
        tcp.reset(sock)
