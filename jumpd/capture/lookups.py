"""Sees the queries of a UDP socket that a resolver connects to its name server.

The socket is connected to one of ours in the server's place. We answer for a name that is taken. At
any other query we connect the socket to the real server after all, and send the query from it, so the
reply, or the lack of one, is the server's own.
"""

import asyncio
import contextlib
import errno
import socket
from typing import Any

import dns.exception
import dns.flags
import dns.message
import dns.opcode
import dns.rcode
import dns.rdataclass
import dns.rdatatype
import dns.rrset

from jumpd.capture import sockaddr
from jumpd.capture.names import Names
from jumpd.capture.rendezvous import LOOPBACK, as_seen_by
from jumpd.capture.seccomp import Call
from jumpd.core.address import Address
from jumpd.net.tasks import Tasks

DNS_PORT = 53
# Past this many, the oldest goes back to its real server.
MAX_SOCKETS = 256
# A resolver sends its first query at once, and each further one as soon as it has a reply.
IDLE = 5.0
# Time for a query that was being sent just as the socket went back to the real server.
STRAGGLERS = 0.1
TTL = 60


class Lookups:
    def __init__(self, names: Names) -> None:
        self._names = names
        self._tasks = Tasks()
        self._serving: dict[asyncio.Task[None], None] = {}

    def connect(self, call: Call, server: Address, raw: bytes) -> None:
        with contextlib.ExitStack() as undo:
            try:
                theirs, borrowed = call.borrow(), True
            except PermissionError:
                theirs, borrowed = socket.socket(sockaddr.family(raw), socket.SOCK_DGRAM), False
            undo.enter_context(theirs)
            real: tuple[Any, ...] = (as_seen_by(theirs, server.host), server.port)
            if theirs.family == socket.AF_INET6:
                real += (0, sockaddr.scope(raw))
            ours = undo.enter_context(_pair(theirs, real, server))
            if not borrowed:
                call.replace(theirs, call.flags())
            undo.pop_all()
        call.finish()
        task = self._tasks.spawn(self._serve(theirs, ours, real))
        self._serving[task] = None
        task.add_done_callback(self._serving.pop)
        if len(self._serving) > MAX_SOCKETS:
            next(iter(self._serving)).cancel()

    async def _serve(self, theirs: socket.socket, ours: socket.socket, real: tuple[Any, ...]) -> None:
        loop, patience = asyncio.get_running_loop(), IDLE
        # The A and the AAAA query for a name share one decision, which may have needed a slow look-up.
        decided: dict[str, str | None] = {}
        with theirs, ours:
            try:
                while True:
                    async with asyncio.timeout(patience):
                        query = await loop.sock_recv(ours, 4096)
                    if reply := await self._reply(query, decided):
                        ours.send(reply)
                    elif _pass_on(theirs, real, query):
                        patience = STRAGGLERS
                    elif refusal := _failure(query):
                        ours.send(refusal)
            except OSError:  # The time is up, or the program has shut its socket down.
                pass
            finally:
                with contextlib.suppress(OSError):
                    if theirs.getpeername() == ours.getsockname():  # The program may have moved it since.
                        theirs.connect(real)

    async def _reply(self, wire: bytes, decided: dict[str, str | None]) -> bytes | None:
        query = _parse(wire)
        if query is None or query.opcode() != dns.opcode.QUERY or len(query.question) != 1:
            return None
        [question] = query.question
        if question.rdclass != dns.rdataclass.IN or question.rdtype not in (
            dns.rdatatype.A,
            dns.rdatatype.AAAA,
        ):
            return None
        if (name := question.name.to_text(omit_final_dot=True).lower()) not in decided:
            decided.clear()
            decided[name] = await self._names.address_for(name)
        if (address := decided[name]) is None:
            return None
        reply = dns.message.make_response(query, recursion_available=True)
        reply.flags |= dns.flags.AA
        # With an IPv6 address too, a program would race the two and open each tunnel twice.
        if question.rdtype == dns.rdatatype.A:
            reply.answer.append(dns.rrset.from_text(question.name, TTL, "IN", "A", address))
        return reply.to_wire()


def _pair(theirs: socket.socket, real: tuple[Any, ...], server: Address) -> socket.socket:
    """A socket that is connected to `theirs` and back, so that nobody else can send to either.

    Connecting to the real server first fixes a source address that can reach it later.
    """
    if theirs.connect_ex(real):
        theirs.connect((as_seen_by(theirs, LOOPBACK), DNS_PORT))
    source = theirs.getsockname()
    # c-ares checks that a reply comes from the server's address, which on loopback we can use.
    host = real[0] if server.loopback else source[0]
    ours = socket.socket(theirs.family, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
    try:
        ours.bind((host, 0, *source[2:]))
        ours.connect(source)
        theirs.connect(ours.getsockname())
    except OSError:
        ours.close()
        raise
    return ours


def _pass_on(theirs: socket.socket, real: tuple[Any, ...], query: bytes) -> bool:
    """False if there is no route to the server."""
    if theirs.connect_ex(real):
        return False
    # An error here is the ICMP refusal of an earlier query. Sending again draws one for the program.
    for _ in range(2):
        try:
            theirs.send(query, socket.MSG_DONTWAIT)
        except OSError as error:
            if error.errno == errno.ECONNREFUSED:
                continue
        break
    return True


def _parse(wire: bytes) -> dns.message.Message | None:
    try:
        message = dns.message.from_wire(wire)
    except (dns.exception.DNSException, ValueError):
        return None
    return None if message.flags & dns.flags.QR else message


def _failure(wire: bytes) -> bytes | None:
    if (query := _parse(wire)) is None:
        return None
    reply = dns.message.make_response(query, recursion_available=True)
    reply.set_rcode(dns.rcode.SERVFAIL)
    return reply.to_wire()
