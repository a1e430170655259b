"""The server's side of SOCKS5 (RFC 1928): CONNECT only, with no login or with a password (RFC 1929)."""

import ipaddress
from collections.abc import Generator

from jumpd.core.address import parse_target
from jumpd.core.causes import Cause
from jumpd.listeners.proxy.handshake import ProxyHandshake, ProxyLogin

VERSION, OLD_VERSION = 5, 4
_NO_LOGIN, _PASSWORD, _NO_METHOD = 0, 2, 0xFF
_CONNECT = 1
_IPV4, _NAME, _IPV6 = 1, 3, 4
_SUCCEEDED, _GENERAL_FAILURE, _NOT_ALLOWED, _NETWORK_UNREACHABLE, _HOST_UNREACHABLE, _REFUSED = range(6)
_BAD_COMMAND, _BAD_ADDRESS_TYPE = 7, 8
_SOCKS4_REJECTED = b"\0\x5b" + bytes(6)

_CODES: dict[str, int] = {
    Cause.NO_ROUTE: _NOT_ALLOWED,
    Cause.DENIED: _NOT_ALLOWED,
    Cause.FORWARD_PROHIBITED: _NOT_ALLOWED,
    Cause.BASTION_UNREACHABLE: _NETWORK_UNREACHABLE,
    Cause.BASTION_SILENT: _NETWORK_UNREACHABLE,
    Cause.BASTION_CLOSED: _NETWORK_UNREACHABLE,
    Cause.TARGET_UNREACHABLE: _HOST_UNREACHABLE,
    Cause.TARGET_REFUSED: _REFUSED,
}

# Yields how many bytes it needs next, and is sent exactly those.
_Reading = Generator[int, bytes, None]


def _reply(code: int) -> bytes:
    """The bound address is all zeros, since a bastion does not tell us its own."""
    return bytes([VERSION, code, 0, _IPV4]) + bytes(6)


def _counted() -> Generator[int, bytes, bytes]:
    [size] = yield 1
    return (yield size)


class Socks(ProxyHandshake):
    """No field is longer than 255 bytes, so a whole handshake is at most 1,032."""

    def __init__(self, credentials: ProxyLogin | None) -> None:
        super().__init__(credentials)
        self._unread, self._unsent = bytearray(), b""
        self._reading = self._read()
        self._needed = next(self._reading)

    def feed(self, data: bytes) -> bytes:
        self._unread += data
        while not (self.target or self.refusal) and len(self._unread) >= self._needed:
            field = bytes(self._unread[: self._needed])
            del self._unread[: self._needed]
            try:
                self._needed = self._reading.send(field)
            except StopIteration:
                self.early = bytes(self._unread)
        reply, self._unsent = self._unsent, b""
        return reply

    def success(self) -> bytes:
        return _reply(_SUCCEEDED)

    def failure(self, cause: str, sentence: str) -> bytes:
        return _reply(_CODES.get(cause, _GENERAL_FAILURE))

    def _refuse(self, cause: Cause, reply: bytes) -> None:
        self.refusal = cause
        self._unsent += reply

    def _read(self) -> _Reading:
        if (yield 1)[0] != VERSION:
            return self._refuse(Cause.BAD_REQUEST, _SOCKS4_REJECTED)
        offered = yield from _counted()
        # With no credentials of our own any password will do, as some clients always send one.
        method = _PASSWORD if self._credentials or _NO_LOGIN not in offered else _NO_LOGIN
        if method not in offered:
            return self._refuse(Cause.DENIED, bytes([VERSION, _NO_METHOD]))
        self._unsent += bytes([VERSION, method])
        if method == _PASSWORD:
            [version] = yield 1
            user = yield from _counted()
            password = yield from _counted()
            if version != 1 or (self._credentials and not self._credentials.admit(user, password)):
                return self._refuse(Cause.DENIED, b"\1\1")
            self._unsent += b"\1\0"
        return (yield from self._read_request())

    def _read_request(self) -> _Reading:
        version, command, _, kind = yield 4
        if version != VERSION:
            return self._refuse(Cause.BAD_REQUEST, _reply(_GENERAL_FAILURE))
        if kind == _NAME:
            host = (yield from _counted()).decode("ascii", "replace")
        elif kind in (_IPV4, _IPV6):
            host = str(ipaddress.ip_address((yield 4 if kind == _IPV4 else 16)))
        else:
            return self._refuse(Cause.BAD_REQUEST, _reply(_BAD_ADDRESS_TYPE))
        port = int.from_bytes((yield 2))
        if command != _CONNECT:
            return self._refuse(Cause.BAD_REQUEST, _reply(_BAD_COMMAND))
        try:
            self.target = parse_target(host, port)
        except ValueError:
            self._refuse(Cause.BAD_REQUEST, _reply(_GENERAL_FAILURE))
