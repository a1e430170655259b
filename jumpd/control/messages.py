"""The control socket's messages: a four-byte length, then `key=value` fields joined by NUL.

It is not JSON because importing json would add a third to the start-up of `jumpd connect`. A
request names an `op`, and each reply a `kind`.

A command and a daemon must be of one version, except for the requests in ANY_VERSION. Those are how one
version replaces another, so their fields may be added to and never changed.
"""

import _socket
import os
import stat
import sys

ANY_VERSION = frozenset({"hello", "stop", "restart", "hand_over", "report"})
# Of the requests above, this release knows only `stop`. See `first_release.py`.
FIRST_RELEASE = "0.1.0"
MAX_REQUEST = 1 << 20
MAX_REPLY = 64 << 20
# The daemon says something this often until a tunnel is open, so silence means that it hangs.
HEARTBEAT = 2.0

Message = dict[str, str]


def encode(message: Message) -> bytes:
    fields = (f"{key}={value}".replace("\0", "\\x00") for key, value in message.items())
    body = "\0".join(fields).encode("utf-8", "surrogateescape")
    return len(body).to_bytes(4) + body


def take(buffer: bytearray, limit: int) -> Message | None:
    """Remove and return the first whole message, if there is one."""
    if len(buffer) < 4:
        return None
    end = 4 + int.from_bytes(buffer[:4])
    if end > limit:
        raise ValueError(f"a control message is over the limit of {limit} bytes")
    if len(buffer) < end:
        return None
    fields = buffer[4:end].decode("utf-8", "surrogateescape").split("\0")
    del buffer[:end]
    return {key: value for key, _, value in (field.partition("=") for field in fields)}


def is_stream(fd: int) -> bool:
    """Only these may be handed over: the daemon can't wait on a file, and must not touch a terminal."""
    mode = os.fstat(fd).st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)


def peer_uid(sock: _socket.socket) -> int:
    if sys.platform == "linux":
        credentials = sock.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
    else:
        credentials = sock.getsockopt(0, 1, 76)  # SOL_LOCAL, LOCAL_PEERCRED: a struct xucred.
    return int.from_bytes(credentials[4:8], sys.byteorder)


def peer_pid(sock: _socket.socket) -> int:
    if sys.platform == "linux":
        credentials = sock.getsockopt(_socket.SOL_SOCKET, _socket.SO_PEERCRED, 12)
    else:
        credentials = sock.getsockopt(0, 2, 4)  # SOL_LOCAL, LOCAL_PEERPID
    return int.from_bytes(credentials[:4], sys.byteorder)
