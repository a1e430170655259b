"""Takes the place of the name server on each socket with which a program asks one.

A UDP socket is connected to one of ours. A resolver checks who has replied, so the calls that would show
our address are made here in its place, and show the server's.
"""

import asyncio
import contextlib
import errno
import os
import socket
import struct
from functools import partial

from jumpd.capture import dns_messages, sockaddr
from jumpd.capture.names import Names
from jumpd.capture.rendezvous import LOOPBACK, as_seen_by
from jumpd.capture.seccomp import Call
from jumpd.core.address import Address
from jumpd.net.tasks import Tasks

MAX_MESSAGE = 65535
# Queries under way. Past this they are dropped, and the resolver asks again.
MAX_QUERIES = 4096
# Longer than any resolver waits.
SERVER_TIMEOUT = 30.0
TCP_IDLE = 120.0
# How often we look for the sockets that their programs have closed.
SWEEP = 0.5
# Name, its size, the buffers, their count, ancillary data, its size, and flags.
_MSGHDR = struct.Struct("PI4xPNPNi")
_FIRST_BUFFER = struct.Struct("PN")


class _Asker:
    """A program's UDP socket, and ours that replies to it."""

    def __init__(self, call: Call, raw: bytes) -> None:
        self.fd, self._path = call.fd, f"/proc/{call.process()[0]}/fd/{call.fd}"
        # The sockaddr that the program has connected to, and that of the server to which each query went.
        self.connected_to: bytes | None = None
        self._servers: dict[bytes, bytes] = {}
        with contextlib.ExitStack() as undo:
            try:
                self.theirs = undo.enter_context(call.borrow())
            except PermissionError:
                self.theirs = undo.enter_context(socket.socket(sockaddr.family(raw), socket.SOCK_DGRAM))
                call.replace(self.theirs, call.flags())
            self.inode = os.fstat(self.theirs.fileno()).st_ino
            if not self.theirs.getsockname()[1]:
                self.theirs.bind(("", 0))
            host, port = self.theirs.getsockname()[:2]
            if host in ("0.0.0.0", "::"):
                host = _source_for(self.theirs, raw)
            # It is connected, so that nobody else can send to it.
            self.ours = undo.enter_context(
                socket.socket(self.theirs.family, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
            )
            self.ours.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 21)
            self.ours.bind((host, 0))
            self.ours.connect((host, port))
            undo.pop_all()

    @property
    def is_open(self) -> bool:
        try:
            return os.stat(self._path).st_ino == self.inode
        except OSError:
            return False

    def reply(self, wire: bytes, server: bytes) -> None:
        self._servers[wire] = server
        if len(self._servers) > MAX_QUERIES:
            del self._servers[next(iter(self._servers))]
        with contextlib.suppress(OSError):
            self.ours.send(wire)

    def receive(self, call: Call, room: int, flags: int) -> tuple[bytes, bytes, int] | None:
        """The next datagram, its sender's sockaddr, and its whole size. With none, the call is answered."""
        try:
            data, sender = self.theirs.recvfrom(MAX_MESSAGE, flags & socket.MSG_PEEK | socket.MSG_DONTWAIT)
        except BlockingIOError:
            # The kernel might find a reply that comes a moment later, and would show our address with it.
            waits = not (flags & socket.MSG_DONTWAIT or call.flags() & os.O_NONBLOCK)
            call.proceed() if waits else call.finish(errno.EAGAIN)
            return None
        server = self._servers.get(data) if sender[:2] == self.ours.getsockname()[:2] else None
        return data[:room], sockaddr.trimmed(server) if server else sockaddr.pack(sender), len(data)


def _source_for(sock: socket.socket, server: bytes) -> str:
    """Programs learn their own address by connecting to a name server, so ours must be on that address."""
    with contextlib.suppress(OSError), socket.socket(sock.family, socket.SOCK_DGRAM) as query:
        query.connect(sockaddr.for_socket(server))
        if not (source := str(query.getsockname()[0])).startswith("fe80"):
            return source
    only_ipv6 = sock.family == socket.AF_INET6 and sock.getsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY)
    return "::1" if only_ipv6 else as_seen_by(sock, LOOPBACK)


class Lookups:
    def __init__(self, names: Names) -> None:
        self._names, self._tasks, self._loop = names, Tasks(), asyncio.get_running_loop()
        # By the socket's inode. Their numbers are kept too, which tells most other sockets apart at no cost.
        self._askers: dict[int, _Asker] = {}
        self._numbers: set[int] = set()

    # The program's calls.

    def connect(self, call: Call, raw: bytes) -> None:
        asker = self._asker(call) or self._adopt(call, raw)
        asker.theirs.connect(asker.ours.getsockname())
        asker.connected_to = raw
        call.finish()

    def send_to(self, call: Call, raw: bytes) -> None:
        """A resolver that does not connect its socket, as musl's."""
        query = call.read(call.arguments[1], min(call.arguments[2], MAX_MESSAGE))
        self._asked(self._asker(call) or self._adopt(call, raw), query, raw)
        call.return_count(len(query))

    def receive_from(self, call: Call) -> None:
        if not (asker := self._asker(call)):
            call.proceed()
            return
        _, buffer, room, flags, name, name_size = call.arguments
        if not (received := asker.receive(call, room, flags)):
            return
        data, sender, size = received
        call.write((buffer, data))
        call.give(sender, name, name_size)
        call.return_count(size if flags & socket.MSG_TRUNC else len(data))

    def receive_message(self, call: Call) -> None:
        if not (asker := self._asker(call)):
            call.proceed()
            return
        head, flags = call.arguments[1:3]
        name, name_room, buffers, count, control, _, _ = _MSGHDR.unpack(call.read(head, _MSGHDR.size))
        if count != 1:
            call.proceed()
            return
        buffer, room = _FIRST_BUFFER.unpack(call.read(buffers, _FIRST_BUFFER.size))
        if not (received := asker.receive(call, room, flags)):
            return
        data, sender, size = received
        filled = _MSGHDR.pack(name, len(sender), buffers, count, control, 0, socket.MSG_TRUNC * (size > room))
        call.write((buffer, data), (head, filled), *([(name, sender[:name_room])] if name else []))
        call.return_count(size if flags & socket.MSG_TRUNC else len(data))

    def peer_of(self, call: Call) -> bytes | None:
        asker = self._asker(call)
        return sockaddr.trimmed(asker.connected_to) if asker and asker.connected_to else None

    def serve_tcp(self, server: Address, sock: socket.socket) -> None:
        self._tasks.spawn(self._serve_tcp(server, sock))

    # The sockets.

    def _asker(self, call: Call) -> _Asker | None:
        return self._askers.get(call.inode()) if call.fd in self._numbers else None

    def _adopt(self, call: Call, raw: bytes) -> _Asker:
        asker = _Asker(call, raw)
        if old := self._askers.get(asker.inode):  # The program has moved it to another number.
            self._close(old)
        elif not self._askers:
            self._loop.call_later(SWEEP, self._sweep)
        self._askers[asker.inode] = asker
        self._numbers.add(asker.fd)
        self._loop.add_reader(asker.ours, self._read, asker)
        return asker

    def _sweep(self) -> None:
        for asker in [one for one in self._askers.values() if not one.is_open]:
            del self._askers[asker.inode]
            # Another process may have inherited it, and is better off with the real server than with none.
            with contextlib.suppress(OSError):
                if asker.connected_to:
                    asker.theirs.connect(sockaddr.for_socket(asker.connected_to))
            self._close(asker)
        self._numbers = {asker.fd for asker in self._askers.values()}
        if self._askers:
            self._loop.call_later(SWEEP, self._sweep)

    def _close(self, asker: _Asker) -> None:
        self._loop.remove_reader(asker.ours)
        asker.ours.close()
        asker.theirs.close()

    # The queries.

    def _read(self, asker: _Asker) -> None:
        with contextlib.suppress(OSError):
            while asker.connected_to:
                self._asked(asker, asker.ours.recv(MAX_MESSAGE), asker.connected_to)
            asker.ours.recv(MAX_MESSAGE)

    def _asked(self, asker: _Asker, query: bytes, server: bytes) -> None:
        async def answer() -> None:
            if reply := await self._names.answer(query, partial(_ask_by_udp, server), by_udp=True):
                asker.reply(reply, server)

        if len(self._tasks) < MAX_QUERIES:
            self._tasks.spawn(answer())

    async def _serve_tcp(self, server: Address, sock: socket.socket) -> None:
        with sock, contextlib.suppress(OSError, EOFError):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 0, 0))
            reader, writer = await asyncio.open_connection(sock=sock)
            with contextlib.closing(writer):
                while True:
                    async with asyncio.timeout(TCP_IDLE):
                        query = await _read_framed(reader)
                    if reply := await self._names.answer(query, partial(_ask_by_tcp, server), by_udp=False):
                        writer.write(len(reply).to_bytes(2) + reply)
                        await writer.drain()


async def _read_framed(reader: asyncio.StreamReader) -> bytes:
    return await reader.readexactly(int.from_bytes(await reader.readexactly(2)))


async def _ask_by_udp(server: bytes, query: bytes) -> bytes | None:
    """Where the program would have been refused at once, it gets a failure at once."""
    try:
        with socket.socket(sockaddr.family(server), socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as sock:
            sock.connect(sockaddr.for_socket(server))
            sock.send(query)
            async with asyncio.timeout(SERVER_TIMEOUT):
                while True:
                    reply = await asyncio.get_running_loop().sock_recv(sock, MAX_MESSAGE)
                    if reply[:2] == query[:2]:
                        return reply
    except TimeoutError:
        return None
    except OSError:
        return dns_messages.failure(query)


async def _ask_by_tcp(server: Address, query: bytes) -> bytes | None:
    try:
        async with asyncio.timeout(SERVER_TIMEOUT):
            reader, writer = await asyncio.open_connection(*server)
            with contextlib.closing(writer):
                writer.write(len(query).to_bytes(2) + query)
                return await _read_framed(reader)
    except (OSError, EOFError):
        return dns_messages.failure(query)
