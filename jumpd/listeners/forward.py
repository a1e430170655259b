"""A forwarded local port. It has no login, so by default it serves only its owner."""

import os
import socket
import sys

from jumpd.config.schema import Forward
from jumpd.core.causes import Cause, Failure
from jumpd.net import owners, tcp
from jumpd.net.descriptors import TcpStream
from jumpd.ssh.context import DialContext
from jumpd.tunnel.registry import Tunnels
from jumpd.tunnel.request import Client, Request, TunnelOptions


class ForwardListener:
    def __init__(self, tunnels: Tunnels, forward: Forward, context: DialContext | None) -> None:
        self._tunnels, self.forward, self.context = tunnels, forward, context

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
        options = TunnelOptions(forward.via, dict(forward.options))
        request = Request(*forward.to, "forward", options, self.context, refusal=refusal)
        self._tunnels.start(request, Client(TcpStream(sock)))

    def refuse(self, sock: socket.socket, failure: Failure) -> None:
        self._tunnels.turn_away(failure)
        tcp.reset(sock)
