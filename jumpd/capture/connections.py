"""The captured TCP sockets: asks the daemon for each one's tunnel, and tells the program how that went."""

import asyncio
import contextlib
import errno
import os
import socket
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from jumpd.capture import daemon, rendezvous, seccomp, sockaddr
from jumpd.capture.rendezvous import Rendezvous
from jumpd.capture.seccomp import Call
from jumpd.core.address import Address
from jumpd.core.causes import Cause
from jumpd.net.tasks import Tasks, Work

# Any other cause means that the way to the target's network is broken: ENETUNREACH.
ERRORS: dict[str, int] = {
    Cause.TARGET_REFUSED: errno.ECONNREFUSED,
    Cause.TARGET_UNREACHABLE: errno.EHOSTUNREACH,
    Cause.DENIED: errno.EACCES,
    Cause.FORWARD_PROHIBITED: errno.EACCES,
    Cause.OVERLOADED: errno.ENOBUFS,
}
# We never learn that a socket has closed, so we forget the oldest. Its `getpeername` then shows loopback.
MAX_REMEMBERED = 16384
SIGNAL_POLL = 0.05
MAX_SEARCHES = 1000


@dataclass(eq=False)
class Captured:
    # The sockaddr that the program gave.
    peer: bytes
    # Set until the open has succeeded or failed.
    opening: Rendezvous | None = None
    # The errno that the program has yet to collect.
    error: int = 0
    # Whether a `connect` has returned EINPROGRESS, and whether one has returned 0. Linux gives each once,
    # and then EALREADY or EISCONN. Before 5.19 a signal can restart a call, whose answer is then lost.
    started: bool = False
    confirmed: bool = False
    # A blocking `connect` that waits for the outcome.
    waiter: Call | None = None

    @property
    def connected(self) -> bool:
        return self.opening.completed if self.opening else not self.error


class Connections:
    def __init__(self, control_path: str, warn: Callable[[str], None]) -> None:
        self._control_path, self._warn = control_path, warn
        self._tasks = Tasks()
        # By the socket's inode.
        self._sockets: dict[int, Captured] = {}
        self._searches: dict[int, int] = {}
        self._sent_elsewhere: deque[int] = deque(maxlen=1024)

    # The program's calls.

    def connect(self, call: Call, target: Address, raw: bytes, address: str | None = None) -> None:
        """Make a tunnel. `address` is the one of the target's that the program has chosen."""

        async def tunnel(opening: Rendezvous, pid: int, name: str) -> int:
            request = {"host": target.host, "port": str(target.port), "pid": str(pid), "name": name}
            descriptors = opening.ours.fileno(), opening.reservation.fileno()
            reply = await daemon.ask(
                self._control_path, "capture", request | {"address": address or ""}, descriptors
            )
            return 0 if reply["kind"] == "open" else ERRORS.get(reply.get("cause", ""), errno.ENETUNREACH)

        self._capture(call, raw, tunnel)

    def connect_to_us(self, call: Call, raw: bytes, serve: Callable[[socket.socket], None]) -> None:
        """Hand the other end to `serve`, in the place of the server that the program has dialled."""

        async def meet(opening: Rendezvous, _pid: int, _name: str) -> int:
            rendezvous.complete(opening.ours, opening.reservation)
            serve(opening.ours.dup())
            return 0

        self._capture(call, raw, meet)

    def _capture(self, call: Call, raw: bytes, open_way: Callable[[Rendezvous, int, str], Work[int]]) -> None:
        """`open_way` gives 0 once it has completed the handshake, or else the errno for the program."""
        if known := self._sockets.get(inode := call.inode()):
            self._connect_again(call, inode, known)
            return
        pid, name = call.process()
        flags = call.flags()
        opening, inode, has_timeout = self._hold(call, sockaddr.family(raw), flags, name)
        self._sockets[inode] = captured = Captured(sockaddr.trimmed(raw), opening)
        if len(self._sockets) > MAX_REMEMBERED:
            del self._sockets[next(iter(self._sockets))]
        self._tasks.spawn(self._open(inode, captured, opening, open_way(opening, pid, name)))
        if flags & os.O_NONBLOCK:
            captured.started = call.finish(errno.EINPROGRESS)
        elif has_timeout:
            call.proceed()
        else:
            self._wait(call, captured)

    def connect_elsewhere(self, call: Call, real: Address, raw: bytes) -> None:
        """Connect a socket to the real address behind a stand-in. That is no tunnel.

        Once a socket is connecting, the kernel goes on with that and ignores the address in the call.
        """
        flags = call.flags()
        try:
            sock, borrowed = call.borrow(), True
        except PermissionError:
            sock, borrowed = socket.socket(sockaddr.family(raw)), False
        with sock:
            # Let a repeated `connect` reach the kernel, or we would replace our own replacement socket.
            if call.inode() in self._sent_elsewhere or rendezvous.tcp_state(sock) != rendezvous.CLOSED:
                call.proceed()
                return
            rendezvous.start_connecting(sock, *real)
            if not borrowed:
                call.replace(sock, flags)
                self._sent_elsewhere.append(call.inode())
        if flags & os.O_NONBLOCK:
            call.finish(errno.EINPROGRESS)
        else:
            call.proceed()

    def get_error(self, call: Call) -> None:
        """A reset can only say ECONNREFUSED, so the true errno is put in its place."""
        if self._sockets and (captured := self._sockets.get(inode := call.inode())) and captured.error:
            call.give(captured.error.to_bytes(4, "little"), *call.arguments[3:5])
            if call.finish():
                del self._sockets[inode]
        else:
            call.proceed()

    def get_peer(self, call: Call) -> None:
        captured = self._sockets.get(call.inode()) if self._sockets else None
        if captured and captured.connected:
            call.give(captured.peer, *call.arguments[1:3])
            call.finish()
        else:
            call.proceed()

    def forget(self, call: Call, *, even_if_open: bool = False) -> None:
        """The program is disconnecting a socket, or using one whose tunnel failed for something else."""
        captured = self._sockets.get(inode := call.inode()) if self._sockets else None
        if captured and (captured.error or even_if_open):
            del self._sockets[inode]

    def _connect_again(self, call: Call, inode: int, captured: Captured) -> None:
        if captured.error:
            self._fail(call, inode, captured)
        elif captured.connected:
            captured.confirmed |= call.finish(errno.EISCONN if captured.confirmed else 0)
        elif call.flags() & os.O_NONBLOCK:
            captured.started |= call.finish(errno.EALREADY if captured.started else errno.EINPROGRESS)
        else:
            self._wait(call, captured)

    def _fail(self, call: Call, inode: int, captured: Captured) -> None:
        """A `connect` that returns its error leaves the socket as good as new."""
        with contextlib.suppress(OSError):
            try:
                with call.borrow() as sock:
                    seccomp.disconnect(sock)
                    sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            except PermissionError:
                with socket.socket(sockaddr.family(captured.peer)) as sock:
                    call.replace(sock, call.flags())
        if call.finish(captured.error):
            self._sockets.pop(inode, None)

    def _wait(self, call: Call, captured: Captured) -> None:
        """Keep a blocking `connect`, so that it can fail with the true errno.

        A signal can't interrupt a call that we keep, so we let the kernel have it then. The socket is
        connecting already, and the kernel waits for that handshake and ignores the address.
        """

        def look() -> None:
            if captured.waiter is call:
                with contextlib.suppress(OSError):
                    if not call.has_signal():
                        loop.call_later(SIGNAL_POLL, look)
                        return
                captured.waiter = None
                call.proceed()

        if captured.waiter:
            captured.waiter.proceed()
        captured.waiter, loop = call, asyncio.get_running_loop()
        loop.call_later(SIGNAL_POLL, look)

    # The program's socket.

    def _hold(self, call: Call, family: int, flags: int, name: str) -> tuple[Rendezvous, int, bool]:
        """The rendezvous, the inode of the socket that is in it, and whether that has a send timeout."""
        state = rendezvous.CLOSED
        with contextlib.suppress(OSError), call.borrow() as sock:
            on_device = sock.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16)
            if (state := rendezvous.tcp_state(sock)) == rendezvous.CLOSED and not on_device:
                has_timeout = any(sock.getsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, 16))
                return Rendezvous(sock), os.fstat(sock.fileno()).st_ino, has_timeout
        if state != rendezvous.CLOSED:
            raise OSError(errno.EALREADY if state == rendezvous.SYN_SENT else errno.EISCONN, "in use")
        # We may not borrow it, or it is of a kind that can't meet us: MPTCP, or bound to a device.
        if self._may_be_in_epoll(call):
            self._warn(
                f"{name} put a socket in an epoll set before connecting it, and capture had to replace "
                "that socket, so it may wait for ever; allow pidfd_getfd here, or use --proxy"
            )
        with socket.socket(family) as sock:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            opening = Rendezvous(sock)
            try:
                call.replace(sock, flags)
            except OSError:
                opening.close()
                raise
            return opening, os.fstat(sock.fileno()).st_ino, False

    def _may_be_in_epoll(self, call: Call) -> bool:
        """The search is through all of a program's descriptors, so each program is searched only so often."""
        self._searches[pid] = searches = self._searches.get(pid := call.process()[0], 0) + 1
        if len(self._searches) > MAX_REMEMBERED:
            del self._searches[next(iter(self._searches))]
        return searches <= MAX_SEARCHES and call.in_epoll()

    # The daemon.

    async def _open(self, inode: int, captured: Captured, opening: Rendezvous, way: Work[int]) -> None:
        try:
            error = await way
        except OSError:  # The daemon has gone, or hangs.
            error = errno.ENETUNREACH
        captured.opening, captured.error = None, error
        if error:
            opening.refuse()
        else:
            opening.close()
        waiter, captured.waiter = captured.waiter, None
        if waiter:
            self._connect_again(waiter, inode, captured)
