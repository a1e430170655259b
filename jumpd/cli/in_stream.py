"""Gives ssh a reason inside the stream, for when it has discarded the stderr of `jumpd connect`."""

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
    """Only for a stream that has not begun."""
    with contextlib.suppress(OSError):
        if fdpass and stat.S_ISSOCK(os.fstat(1).st_mode):
            _pass_disconnect(reason)
        elif is_stream(0) and banner.is_version(_read(0, banner.VERSION_WITHIN)):
            os.write(1, banner.disconnect_packet(reason))
            _see_off(0)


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
