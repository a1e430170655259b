"""The daemon's side of a captured connection. The supervisor sends each over the control socket."""

import asyncio
import socket

from jumpd.capture import rendezvous
from jumpd.core.causes import Program, Record
from jumpd.core.text import printable
from jumpd.listeners.peer import Peer
from jumpd.net import sockets
from jumpd.net.descriptors import TcpStream
from jumpd.tunnel.request import Client, Request
from jumpd.tunnel.scope import Scope


async def serve(scope: Scope, peer: Peer) -> None:
    if len(peer.descriptors) < 2:  # The kernel drops those that we have no room for.
        scope.turn_away(failure := sockets.out_of_descriptors())
        peer.say("failed", cause=failure.cause)
        return
    ours, reservation = (socket.socket(fileno=fd) for fd in peer.descriptors)
    peer.descriptors = []
    client, fields = _Captured(peer, ours, reservation), peer.request
    program = Program(pid=int(fields["pid"]), name=printable(fields["name"], 64))
    request = Request(
        fields["host"],
        fields["port"],
        "capture",
        program=program,
        or_direct=True,
        address=fields["address"] or None,
    )
    scope.start(request, client)
    await client.settled.wait()


class _Captured(Client):
    stderr_hidden = False

    def __init__(self, peer: Peer, ours: socket.socket, reservation: socket.socket) -> None:
        super().__init__(TcpStream(ours))
        self._peer, self._ours, self._reservation = peer, ours, reservation
        self.settled = asyncio.Event()
        peer.on_close.append(self._given_up)

    def _given_up(self) -> None:
        if not self.settled.is_set():
            self.stream.abort()

    def opened(self) -> None:
        try:
            rendezvous.complete(self._ours, self._reservation)
        except OSError:  # The program has given up.
            self.stream.abort()
        else:
            self._peer.say("open")
            self.settled.set()

    async def conclude(self, record: Record) -> None:
        with self._reservation:
            if not self.settled.is_set():
                # The supervisor has a copy of the socket, and resets it once it knows which errno to give.
                self._peer.say("failed", cause=record.cause)
                self.settled.set()
                self.stream.abort()
            await super().conclude(record)
