"""Reads, writes and closes that never wait, on a descriptor that other processes hold too.

O_NONBLOCK belongs to the open file, which every copy of a passed descriptor shares. Any holder may clear
it at any time, and the daemon's next read or write would then stop every tunnel. So nothing here counts
on a shared flag:

- On Linux, each call on a socket carries MSG_DONTWAIT.
- On Linux, a pipe is opened again through /proc, which gives an open file that is ours alone.
- Any other call runs under an alarm, which sets the flag again if the call is found waiting.

One wait is left. Linux locks a pipe for the whole of a splice(2) between it and a socket, so a
client that sleeps in one holds up whoever else touches that pipe.
"""

import contextlib
import fcntl
import os
import signal
import socket
import stat
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")
Pieces = Sequence[bytes | bytearray]

# The longest that one call can hold up the loop. A call that does not wait takes far less.
ALARM = 0.005
_DONTWAIT = int(socket.MSG_DONTWAIT)


class Descriptor:
    """One that nobody else holds. A call that would wait raises BlockingIOError."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        os.set_blocking(fd, False)

    def read(self, size: int) -> bytes:
        return os.read(self.fd, size)

    def write(self, pieces: Pieces) -> int:
        return os.writev(self.fd, pieces)


class _Borrowed(socket.socket):
    """A socket object that leaves its descriptor open."""

    def __del__(self) -> None:
        self.detach()


class _SharedSocket(Descriptor):
    def __init__(self, fd: int) -> None:
        super().__init__(fd)
        self._sock = _Borrowed(fileno=fd)

    def read(self, size: int) -> bytes:
        return self._sock.recv(size, _DONTWAIT)

    def write(self, pieces: Pieces) -> int:
        return self._sock.sendmsg(pieces, (), _DONTWAIT)


class _Alarmed(Descriptor):
    """Python runs the alarm's handler and then repeats the interrupted call, which now fails at once."""

    def read(self, size: int) -> bytes:
        return _under_alarm(self._set_flag, os.read, self.fd, size)

    def write(self, pieces: Pieces) -> int:
        self._set_flag()  # A write that the alarm cuts short succeeds, and the next must not wait again.
        return _under_alarm(self._set_flag, os.writev, self.fd, pieces)

    def _set_flag(self) -> None:
        os.set_blocking(self.fd, False)


def shared(fd: int) -> Descriptor:
    """For a pipe or socket that others may hold. It keeps its number."""
    if sys.platform == "linux":
        if stat.S_ISSOCK(os.fstat(fd).st_mode):
            return _SharedSocket(fd)
        if _reopen(fd):
            return Descriptor(fd)
    return _Alarmed(fd)


def _reopen(fd: int) -> bool:
    """Fails for another user's pipe, and with no /proc or no descriptor to spare."""
    path = f"/proc/self/fd/{fd}"
    try:
        # A named pipe that is opened after its writer has left never polls as ended.
        if not os.readlink(path).startswith("pipe:"):
            return False
        own = os.open(path, fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE | os.O_NONBLOCK)
    except OSError:
        return False
    os.dup2(own, fd, inheritable=False)
    os.close(own)
    return True


def close_shared(fd: int) -> None:
    """Under SO_LINGER, the last close of a socket waits for its peer, whatever O_NONBLOCK says.

    A signal ends that wait, and the kernel goes on sending by itself.
    """
    if not _lingers(fd):
        os.close(fd)
        return
    # BSD kernels return EWOULDBLOCK from a close that did not linger.
    with contextlib.suppress(BlockingIOError):
        _under_alarm(lambda: None, os.close, fd)


def _lingers(fd: int) -> bool:
    """Could a close of this descriptor linger? Linux ignores SO_LINGER on a Unix socket."""
    if not stat.S_ISSOCK(os.fstat(fd).st_mode):
        return False
    return sys.platform != "linux" or _Borrowed(fileno=fd).family != socket.AF_UNIX


def _under_alarm(on_alarm: Callable[[], None], call: Callable[..., T], *arguments: Any) -> T:
    global _on_alarm
    if signal.getsignal(signal.SIGALRM) is not _ring:
        signal.signal(signal.SIGALRM, _ring)
    _on_alarm = on_alarm
    signal.setitimer(signal.ITIMER_REAL, ALARM, ALARM)
    try:
        return call(*arguments)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        _on_alarm = None


_on_alarm: Callable[[], None] | None = None


def _ring(*_: object) -> None:
    if _on_alarm:
        _on_alarm()
