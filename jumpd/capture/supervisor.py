"""Decides what becomes of each call that the filter reports. It never waits while it does."""

import errno
import functools
import os
import socket
from collections.abc import Callable
from typing import TYPE_CHECKING

from jumpd.capture import resolvers, sockaddr
from jumpd.capture.addresses import Meaning
from jumpd.capture.connections import Connections
from jumpd.capture.orders import Orders
from jumpd.capture.seccomp import Abi, Call
from jumpd.core.address import Address
from jumpd.net import sockets

if TYPE_CHECKING:
    from jumpd.capture.lookups import Lookups

DNS_PORT = 53
MAX_WARNINGS = 20
_DATAGRAMS = ("UDP", "UDPv6")
_STREAMS = {
    "TCP": socket.AF_INET,
    "MPTCP": socket.AF_INET,
    "TCPv6": socket.AF_INET6,
    "MPTCPv6": socket.AF_INET6,
}


class Supervisor:
    def __init__(self, abi: Abi, orders: Orders, tell: Callable[[str], None]) -> None:
        self._abi, self._selection, self._own_ports, self._tell = (
            abi,
            orders.selection,
            orders.own_ports,
            tell,
        )
        self._takes = functools.lru_cache(4096)(orders.selection.takes)
        self._connections = Connections(orders.control_path, self._warn)
        self._warned: set[str] = set()
        self._meanings: dict[str, Meaning] = {}
        self._lookups: Lookups | None = None
        self._handlers = {
            abi.connect: self._connect,
            abi.getsockopt: self._connections.get_error,
            abi.getpeername: self._get_peer,
        }
        if orders.selection.has_names:
            from jumpd.capture import lookups, names  # Late, since dnspython is slow to load.

            answers = names.Names(orders)
            self._meanings, self._lookups = answers.addresses.meanings, lookups.Lookups(answers)
            self._handlers[abi.sendto] = self._send_to
            self._handlers[abi.recvfrom] = self._lookups.receive_from
            self._handlers[abi.recvmsg] = self._lookups.receive_message

    def handle(self, call: Call) -> None:
        try:
            self._handlers[call.number](call)
        except OSError as error:
            # Nothing to read yet, a bad descriptor or pointer, or a thread that has died.
            if error.errno in sockets.EXHAUSTED and call.number == self._abi.connect:
                call.finish(errno.ENOBUFS)
            else:
                call.proceed()
        except BaseException:
            call.finish(errno.EIO)
            raise

    def _connect(self, call: Call) -> None:
        size = call.arguments[2] & 0xFFFFFFFF
        try:
            raw = call.read(call.arguments[1], min(size, 28))
        except PermissionError:
            if size in sockaddr.SIZES.values():
                self._warn(
                    f"{call.process()[1]} has made its memory unreadable, so its connections are not captured"
                )
            raise
        address = sockaddr.parse(raw)
        if address is None or size > sockaddr.LARGEST or not address.port or address in self._own_ports:
            if sockaddr.family(raw) == socket.AF_UNSPEC:
                self._connections.forget(call, even_if_open=True)
            call.finish(errno.ECONNREFUSED) if self._asks_resolved(call, raw) else call.proceed()
            return
        target, chosen, taken = self._way_to(address)
        lookups = self._lookups if address.port == DNS_PORT else None
        # In a network namespace of its own, the same address may be another host.
        if not (taken or target != address or lookups) or not call.shares_our_network():
            self._connections.forget(call)
            call.proceed()
            return
        protocol = call.protocol()
        is_stream = _STREAMS.get(protocol) == sockaddr.family(raw)
        if lookups and protocol in _DATAGRAMS:
            lookups.connect(call, raw)
        elif lookups and is_stream and address.host in resolvers.name_servers():
            self._connections.connect_to_us(call, raw, functools.partial(lookups.serve_tcp, address))
        elif not (is_stream and (taken or target != address)):
            call.proceed()
        else:
            # From here on a failure must fail the call: the kernel would take it another way.
            try:
                if target is None:
                    call.finish(errno.EHOSTUNREACH)
                elif taken:
                    self._connections.connect(call, target, raw, chosen)
                else:
                    self._connections.connect_elsewhere(call, target, raw)
            except OSError as error:
                call.finish(errno.ENOBUFS if error.errno in sockets.EXHAUSTED else error.errno or errno.EIO)
                if error.errno in sockets.EXHAUSTED:
                    self._warn(f"capture failed a connection: {os.strerror(error.errno)}; raise `ulimit -n`")

    def _way_to(self, address: Address) -> tuple[Address | None, str | None, bool]:
        """The host that this address stands for, its real address if known, and whether it is taken."""
        if (meaning := self._meanings.get(address.host)) is None:
            return address, None, self._takes(address)
        named = Address(meaning.name, address.port)
        if meaning.claim.taken and self._takes(named):
            return named, meaning.there, True
        host = meaning.here or meaning.there
        taken = host and self._takes(Address(host, address.port)) and not self._selection.excepts(named)
        return Address(host, address.port) if host and (taken or meaning.here) else None, None, bool(taken)

    def _asks_resolved(self, call: Call, raw: bytes) -> bool:
        """We can't see into systemd-resolved. Refused there, glibc asks it again by DNS."""
        wanted = resolvers.RESOLVED_SOCKET
        if not (self._lookups and sockaddr.family(raw) == socket.AF_UNIX and raw[2:] == wanted[:26]):
            return False
        return (
            call.read(call.arguments[1] + 2, len(wanted) + 1) == wanted + b"\0"
            and resolvers.falls_back_to_dns()
        )

    def _send_to(self, call: Call) -> None:
        address = sockaddr.parse(raw := call.read(call.arguments[4], call.arguments[5] & 0xFF))
        to_server = address is not None and address.port == DNS_PORT and call.protocol() in _DATAGRAMS
        if self._lookups and to_server and call.shares_our_network():
            self._lookups.send_to(call, raw)
        else:
            call.proceed()

    def _get_peer(self, call: Call) -> None:
        if self._lookups and (server := self._lookups.peer_of(call)):
            call.give(server, *call.arguments[1:3])
            call.finish()
        else:
            self._connections.get_peer(call)

    def _warn(self, text: str) -> None:
        if text not in self._warned and len(self._warned) < MAX_WARNINGS:
            self._warned.add(text)
            self._tell(text)
