"""The daemon's resets that wait for a path to return. If it exits first, a small process takes them over."""

import asyncio
import contextlib
import socket
import subprocess
import sys
import time

from jumpd.control.interpreter import python
from jumpd.net import tcp

SWEEP = 0.5

_resets = tcp.Resets()


def reset_when_reachable(sock: socket.socket) -> None:
    def sweep() -> None:
        _resets.sweep(time.monotonic())
        if _resets.waiting:
            asyncio.get_running_loop().call_later(SWEEP, sweep)

    idle = not _resets.waiting
    _resets.add(sock, time.monotonic())
    if idle and _resets.waiting:
        asyncio.get_running_loop().call_later(SWEEP, sweep)


def hand_on() -> None:
    if descriptors := [sock.fileno() for sock in _resets.waiting]:
        with contextlib.suppress(OSError):
            subprocess.Popen(
                [*python(), "-m", __name__, *map(str, descriptors)],
                pass_fds=descriptors,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                cwd="/",
                start_new_session=True,
            )


if __name__ == "__main__":
    for number in sys.argv[1:]:
        _resets.waiting[socket.socket(fileno=int(number))] = time.monotonic() + tcp.TELL_WITHIN
    while _resets.waiting:
        time.sleep(SWEEP)
        _resets.sweep(time.monotonic())
