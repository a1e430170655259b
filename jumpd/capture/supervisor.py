"""Decides what becomes of each call that the filter reports. It never waits while it does."""

import asyncio
import errno
import functools
import os
import socket
from collections.abc import Callable, Collection

from jumpd.capture import sockaddr
from jumpd.capture.connections import Connections
from jumpd.capture.lookups import DNS_PORT, Lookups
from jumpd.capture.names import Names
from jumpd.capture.resolvers import SearchList
from jumpd.capture.seccomp import Abi, Call
from jumpd.core.address import Address
from jumpd.core.causes import Failure
from jumpd.core.selection import Selection
from jumpd.net import sockets

# Less than the 5 s that resolvers give a name server.
LOOK_UP_WITHIN = 3.0
MAX_WARNINGS = 20
_STREAMS = {
    "TCP": socket.AF_INET,
    "MPTCP": socket.AF_INET,
    "TCPv6": socket.AF_INET6,
    "MPTCPv6": socket.AF_INET6,
}


async def _look_up(name: str) -> list[tuple[int, str]] | None:
    try:
        async with asyncio.timeout(LOOK_UP_WITHIN):
            return [(family, where[0]) for family, where in await sockets.resolve(Address(name, 0))]
    except socket.gaierror:
        return []
    except (OSError, Failure):
        return None


class Supervisor:
    def __init__(
        self,
        abi: Abi,
        selection: Selection,
        control_path: str,
        own_ports: Collection[Address],
        tell: Callable[[str], None],
    ) -> None:
        self._abi, self._selection, self._own_ports, self._tell = abi, selection, own_ports, tell
        self._takes = functools.lru_cache(4096)(selection.takes)
        self._names = Names(selection, SearchList.of_this_machine(), _look_up)
        self._lookups = Lookups(self._names) if selection.has_names else None
        self._connections = Connections(control_path, self._warn)
        self._warned: set[str] = set()

    def handle(self, call: Call) -> None:
        try:
            if call.number == self._abi.connect:
                self._connect(call)
            elif call.number == self._abi.getsockopt:
                self._connections.get_error(call)
            else:
                self._connections.get_peer(call)
        except OSError as error:
            # A bad descriptor or pointer, which the kernel will report, or a thread that has died.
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
            call.proceed()
            return
        stand_in = self._names.stand_ins.get(address.host)
        target = Address(stand_in.name, address.port) if stand_in else address
        if stand_in and stand_in.real and not (self._takes(target) or self._selection.excepts(target)):
            target = Address(stand_in.real, address.port)
        taken, lookup = self._takes(target), address.port == DNS_PORT and self._lookups
        # In a network namespace of its own, the same address may be another host.
        if not (taken or stand_in or lookup) or not call.shares_our_network():
            self._connections.forget(call)
            call.proceed()
            return
        protocol = call.protocol()
        if self._lookups and lookup and protocol in ("UDP", "UDPv6"):
            self._lookups.connect(call, address, raw)
        elif _STREAMS.get(protocol) != sockaddr.family(raw) or not (taken or stand_in):
            call.proceed()
        else:
            # From here on a failure must fail the call: the kernel would take it another way.
            try:
                if taken:
                    self._connections.connect(call, target, raw)
                elif stand_in and stand_in.real:
                    self._connections.connect_elsewhere(call, Address(stand_in.real, address.port), raw)
                else:
                    call.finish(errno.EHOSTUNREACH)
            except OSError as error:
                call.finish(errno.ENOBUFS if error.errno in sockets.EXHAUSTED else error.errno or errno.EIO)
                if error.errno in sockets.EXHAUSTED:
                    self._warn(f"capture failed a connection: {os.strerror(error.errno)}; raise `ulimit -n`")

    def _warn(self, text: str) -> None:
        if text not in self._warned and len(self._warned) < MAX_WARNINGS:
            self._warned.add(text)
            self._tell(text)
