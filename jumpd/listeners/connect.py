"""The daemon's side of `jumpd connect`."""

import asyncio
import fcntl
import os

from jumpd.control.client import CommandError
from jumpd.control.messages import is_stream
from jumpd.core.causes import STILL_RUNNING, Cause, Outcome, Record
from jumpd.core.text import printable
from jumpd.listeners.peer import Peer
from jumpd.net import sockets
from jumpd.net.descriptors import DescriptorStream
from jumpd.routing.own_way import OwnWay
from jumpd.ssh.keyring import Keyring
from jumpd.tunnel.adopt import Adopter, LeftToSsh
from jumpd.tunnel.registry import Tunnels
from jumpd.tunnel.request import Client, Request


class ConnectListener:
    def __init__(self, tunnels: Tunnels, keyring: Keyring, adopter: Adopter) -> None:
        self._tunnels, self._keyring, self._adopter = tunnels, keyring, adopter

    async def serve(self, peer: Peer) -> None:
        options, context = peer.options(), peer.context()
        if len(peer.descriptors) < 2:  # The kernel drops those that we have no room for.
            self._tunnels.turn_away(failure := sockets.out_of_descriptors())
            raise failure
        source, sink = peer.descriptors
        modes = [fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE for fd in (source, sink)]
        if not (is_stream(source) and is_stream(sink)) or modes[0] == os.O_WRONLY or modes[1] == os.O_RDONLY:
            raise CommandError("stdin must be a pipe or socket to read, and stdout one to write", 2)
        self._keyring.note_agent(context)
        host, port = peer.request.get("host", ""), peer.request.get("port", "")
        request = Request(host, port, "connect", options, context)
        if bad := self._tunnels.bad_config:
            if "may_leave" not in peer.request:
                raise CommandError(bad.message, 2)
            peer.say("left", text=bad.message)
            return
        if "port_assumed" in peer.request:
            await self._adopter.resolver.check_assumed_port(host, context)
        if "adopt" in peer.request:
            try:
                request = await self._adopter.adopt(request, OwnWay.read(peer.request, context.env))
            except LeftToSsh as reason:
                peer.say("left", text=printable(str(reason), 2000))
                return
        if peer.is_closed:  # Its descriptors have gone with it.
            return
        peer.descriptors = []
        client = _Connect(peer, DescriptorStream(source, sink))
        self._tunnels.start(request, client)
        await client.done.wait()


class _Connect(Client):
    """`jumpd connect` keeps copies of the descriptors, so its client sees EOF only after the cause."""

    stream: DescriptorStream

    def __init__(self, peer: Peer, stream: DescriptorStream) -> None:
        super().__init__(stream)
        self._peer, self.lookup = peer, peer.starter()
        self._leaves_when_open = "fdpass" in peer.request
        self.stderr_hidden = "muffled" in peer.request
        self.done = asyncio.Event()
        self.tell_person = peer.tell_person
        stream.on_eof_written = lambda: peer.say("eof")
        peer.on_close.append(stream.hang_up)

    def opened(self) -> None:
        if self._leaves_when_open:
            self.stderr_hidden = True
            self._peer.on_close.remove(self.stream.hang_up)
        self._peer.stop_pulse()
        self._peer.say("open")

    def broke_off(self) -> Outcome | None:
        what = "The daemon was stopped or stalled for over a minute, so `jumpd connect` ended the stream"
        return Outcome(Cause.DAEMON_DIED, f"{what}; {STILL_RUNNING}.") if self._peer.gave_up else None

    def notice(self, text: str, *, event: str = "") -> None:
        if event != "progress" or "progress" in self._peer.request:
            self._peer.say("notice", text=printable(text, 2000), event=event)

    async def conclude(self, record: Record) -> None:
        await super().conclude(record)
        status = 0 if record.ordinary else 2 if record.cause == Cause.BAD_REQUEST else 1
        self._peer.say("end", status=status, text="" if record.ordinary else record.sentence())
        self.done.set()
