"""Linux's struct sockaddr_in and struct sockaddr_in6."""

import socket
import struct
from typing import Any

from jumpd.core.address import Address

SIZES = {socket.AF_INET: 16, socket.AF_INET6: 28}
# The kernel refuses more than a struct sockaddr_storage.
LARGEST = 128
_MAPPED = bytes(10) + b"\xff\xff"


def family(raw: bytes) -> int:
    return int.from_bytes(raw[:2], "little")


def parse(raw: bytes) -> Address | None:
    """None for any other family. A mapped address, which Java uses for IPv4, comes back as IPv4."""
    port = int.from_bytes(raw[2:4])
    if family(raw) == socket.AF_INET and len(raw) >= 16:
        return Address(socket.inet_ntoa(raw[4:8]), port)
    if family(raw) == socket.AF_INET6 and len(raw) >= 24:
        if raw[8:20] == _MAPPED:
            return Address(socket.inet_ntoa(raw[20:24]), port)
        return Address(socket.inet_ntop(socket.AF_INET6, raw[8:24]), port)
    return None


def scope(raw: bytes) -> int:
    """The interface of a link-local IPv6 address."""
    return int(struct.unpack_from("I", raw, 24)[0]) if len(raw) >= 28 else 0


def trimmed(raw: bytes) -> bytes:
    """The sockaddr at its family's exact size, as `getpeername` returns it."""
    size = SIZES[socket.AddressFamily(family(raw))]
    return raw[:size].ljust(size, b"\0")


def for_socket(raw: bytes) -> tuple[Any, ...]:
    """The sockaddr as the tuple that Python's sockets take."""
    port = int.from_bytes(raw[2:4])
    if family(raw) == socket.AF_INET:
        return socket.inet_ntoa(raw[4:8]), port
    return socket.inet_ntop(socket.AF_INET6, raw[8:24]), port, 0, scope(raw)


def pack(address: tuple[Any, ...]) -> bytes:
    """The sockaddr for a tuple that Python's sockets give."""
    host, port = address[0].partition("%")[0], address[1].to_bytes(2)
    if len(address) == 2:
        return trimmed(struct.pack("H", socket.AF_INET) + port + socket.inet_aton(host))
    packed = socket.inet_pton(socket.AF_INET6, host)
    return struct.pack("H2sI16sI", socket.AF_INET6, port, 0, packed, address[3])
