"""A loopback TCP handshake that stays half done until we know how the tunnel's open has gone.

The program's socket really is connecting, so the kernel gives poll, epoll, timeouts and early writes
their usual meaning. A listener would not do: it completes a handshake before `accept`, and a SYN that
it drops comes again only after a second. So the two sockets connect to each other, in TCP's
simultaneous open (RFC 9293, section 3.5).

    holding    Our socket has seen the program's SYN. What it sends has a TTL of 1, and the program's
               socket ignores that (IP_MINTTL). If the program gives up, our next SYN-ACK draws a reset.
    refuse     We send a reset with a full TTL, which the program reads as ECONNREFUSED.
    complete   We start again with a full TTL. Our SYN crosses the program's, and both are connected.

Nothing ever accepts a connection, and we hold both ports, so no other user can take either side.
"""

import contextlib
import errno
import os
import socket
import struct
from collections.abc import Iterator

from jumpd.capture import seccomp

LOOPBACK = "127.0.0.1"
_IP_MINTTL, _IP_BIND_ADDRESS_NO_PORT, _TCP_FASTOPEN_CONNECT = 21, 24, 30
_IGNORED_TTL, _FULL_TTL = 1, 64
# The most that Linux allows, about four hours' worth. The tunnel's own deadline comes first.
_SYN_RETRIES = 127
SYN_SENT, SYN_RECEIVED, CLOSED = 2, 3, 7


def tcp_state(sock: socket.socket) -> int:
    return sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0]


def as_seen_by(sock: socket.socket, host: str) -> str:
    """An IPv6 socket reaches IPv4 through mapped addresses, also where the machine has no ::1."""
    return f"::ffff:{host}" if sock.family == socket.AF_INET6 and ":" not in host else host


def start_connecting(sock: socket.socket, host: str, port: int) -> None:
    """Never waits, and leaves the socket's blocking mode, which the program shares, as it was."""
    blocking = os.get_blocking(sock.fileno())
    os.set_blocking(sock.fileno(), False)
    error = sock.connect_ex((as_seen_by(sock, host), port))
    os.set_blocking(sock.fileno(), blocking)
    if error not in (0, errno.EINPROGRESS):
        raise OSError(error, os.strerror(error))


def _swallow_syns(sock: socket.socket) -> None:
    """A listener that ignores what we send, where a closed port would answer with a reset."""
    sock.setsockopt(socket.IPPROTO_IP, _IP_MINTTL, 255)
    sock.listen(1)


@contextlib.contextmanager
def _sharing_port(holder: socket.socket, other: socket.socket) -> Iterator[None]:
    """Bind `other` where `holder` is. SO_REUSEPORT lets in only sockets of the same user."""
    before = holder.getsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT)
    host, port = holder.getsockname()[:2]
    for sock in (holder, other):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    try:
        other.bind(("" if host == "::" else host.removeprefix("::ffff:"), port))
        yield
    finally:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, before)


def _dial(ours: socket.socket, reservation: socket.socket) -> None:
    host, port = reservation.getsockname()
    start_connecting(ours, LOOPBACK if host == "0.0.0.0" else host, port)


class Rendezvous:
    """Starts `theirs` connecting, and keeps no hold on it."""

    def __init__(self, theirs: socket.socket) -> None:
        with contextlib.ExitStack() as sockets:
            self.ours = ours = sockets.enter_context(socket.socket())
            # Keeps the program's port from other users, should the program close its socket.
            self.reservation = sockets.enter_context(socket.socket())
            # Swallows a repeated SYN in the instant when `complete` has disconnected our socket.
            guard = sockets.enter_context(socket.socket())

            guard.bind((LOOPBACK, 0))
            with _sharing_port(guard, ours):
                _swallow_syns(guard)
            ours.setsockopt(socket.IPPROTO_IP, socket.IP_TTL, _IGNORED_TTL)
            ours.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

            theirs.setsockopt(socket.IPPROTO_IP, _IP_MINTTL, _IGNORED_TTL + 1)
            seccomp.disconnect(theirs)  # An earlier attempt on this socket may have left an error.
            with contextlib.suppress(OSError):  # It would put the SYN off until the first write.
                theirs.setsockopt(socket.IPPROTO_TCP, _TCP_FASTOPEN_CONNECT, 0)
            theirs.setsockopt(socket.IPPROTO_IP, _IP_BIND_ADDRESS_NO_PORT, 0)  # We need its port now.
            with contextlib.suppress(OSError):  # Both fail if the program has bound the socket itself.
                if theirs.family == socket.AF_INET6:
                    theirs.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
                theirs.bind(("", 0))
            # Our first SYN leaves before the program's socket is connecting.
            with _sharing_port(theirs, self.reservation):
                _swallow_syns(self.reservation)

            for sock in (ours, theirs):
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_SYNCNT, _SYN_RETRIES)
            _dial(ours, self.reservation)
            start_connecting(theirs, *guard.getsockname())
            self.reservation.shutdown(socket.SHUT_RDWR)
            self._sockets = sockets.pop_all()

    @property
    def completed(self) -> bool:
        return tcp_state(self.ours) not in (SYN_SENT, SYN_RECEIVED, CLOSED)

    def refuse(self) -> None:
        self.ours.setsockopt(socket.IPPROTO_IP, socket.IP_TTL, _FULL_TTL)
        seccomp.disconnect(self.ours)
        self.close()

    def close(self) -> None:
        self._sockets.close()


def complete(ours: socket.socket, reservation: socket.socket) -> None:
    """The daemon calls this on its copies of the two sockets."""
    seccomp.disconnect(ours)
    ours.setsockopt(socket.IPPROTO_IP, socket.IP_TTL, _FULL_TTL)
    _dial(ours, reservation)
