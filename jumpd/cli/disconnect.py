"""Reaches ssh inside the stream, for when it has discarded our stderr, or would not see us exit."""

import _socket
import contextlib
import os
import select
import stat
import time

from jumpd.control.client import rights
from jumpd.control.messages import is_stream
from jumpd.core import banner


def tell(reason: str, *, fdpass: bool) -> None:
    """Give an SSH client the reason in a disconnect message. Call this only before any bytes have passed."""
    with contextlib.suppress(OSError):
        if fdpass and stat.S_ISSOCK(os.fstat(1).st_mode):
            _pass_disconnect(reason)
        elif is_stream(0) and banner.is_version(_read(0, banner.VERSION_WITHIN)):
            os.write(1, banner.disconnect_packet(reason))
            _see_off(0)


def break_off(source: int, sink: int) -> None:
    """End the client's stream, though a stalled daemon holds copies of our descriptors.

    A socket can be shut down for all of its holders. A pipe can't, but only ssh's are ever handed over,
    and ssh leaves at a packet that is not authentic.
    """
    for fd in (source, sink):
        if stat.S_ISSOCK(os.fstat(fd).st_mode):
            with contextlib.suppress(OSError):
                _socket.socket(fileno=os.dup(fd)).shutdown(_socket.SHUT_RDWR)
    if sink == 1 and stat.S_ISFIFO(os.fstat(sink).st_mode):
        deadline = time.monotonic() + banner.DISCONNECT_LINGER
        with contextlib.suppress(OSError):
            while (left := deadline - time.monotonic()) > 0 and select.select([], [sink], [], left)[1]:
                os.write(sink, b"\xff" * select.PIPE_BUF)


def _pass_disconnect(reason: str) -> None:
    """ssh starts on the socket only after we have exited, so a child keeps our end open."""
    for_ssh, ours = _socket.socketpair()
    ours.send(banner.disconnect_packet(reason))
    if os.fork() == 0:
        try:
            os.closerange(0, 3)
            for_ssh.close()
            _see_off(ours.fileno())
        finally:
            os._exit(0)
    _socket.socket(fileno=os.dup(1)).sendmsg([b"\0"], rights((for_ssh.fileno(),)))


def _see_off(fd: int) -> None:
    deadline = time.monotonic() + banner.DISCONNECT_LINGER
    while (left := deadline - time.monotonic()) > 0 and _read(fd, left):
        pass


def _read(fd: int, within: float) -> bytes:
    return os.read(fd, 1 << 16) if select.select([fd], [], [], within)[0] else b""
