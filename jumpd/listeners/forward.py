"""A forwarded local port. It has no login, so by default it serves only its owner."""

import os
import socket
import sys

from jumpd.config.schema import Forward
from jumpd.core.causes import Cause, Failure
from jumpd.net import owners, tcp
from jumpd.net.descriptors import TcpEnd
from jumpd.tunnel.registry import Tunnels
from jumpd.tunnel.request import Choices, Client, Request
from jumpd.upstream.caller import Caller


class ForwardListener:
    def __init__(self, tunnels: Tunnels, forward: Forward, caller: Caller) -> None:
        self._tunnels, self.forward, self._caller = tunnels, forward, caller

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
        choices = Choices(forward.via, dict(forward.options))
        request = Request(*forward.to, "forward", choices, self._caller, refusal=refusal)
        self._tunnels.start(request, Client(TcpEnd(sock)))

    def refuse(self, sock: socket.socket, failure: Failure) -> None:
        self._tunnels.turn_away(failure)
        tcp.reset(sock)
