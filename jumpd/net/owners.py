"""Who holds a local TCP socket, on Linux. Elsewhere the answer is None."""

import contextlib
import os
import socket
import struct
import sys
from pathlib import Path

from jumpd.core.text import printable

_SOCK_DIAG, _BY_FAMILY, _REQUEST = 4, 20, 1
_LISTENING = "0A"


def peer_uid(sock: socket.socket) -> int | None:
    """The user at the other end of a loopback connection. The kernel finds it in constant time."""
    if sys.platform != "linux":
        return None
    theirs, ours = sock.getpeername(), sock.getsockname()
    hosts = b"".join(socket.inet_pton(sock.family, end[0]).ljust(16, b"\0") for end in (theirs, ours))
    which = struct.pack(">HH", theirs[1], ours[1]) + hosts + bytes(4) + b"\xff" * 8
    query = struct.pack("BBxxI", sock.family, socket.IPPROTO_TCP, 0xFFFFFFFF) + which
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _SOCK_DIAG) as kernel:
        kernel.settimeout(1)
        kernel.send(struct.pack("IHHII", 16 + len(query), _BY_FAMILY, _REQUEST, 0, 0) + query)
        reply = kernel.recv(4096)
    if struct.unpack_from("H", reply, 4)[0] != _BY_FAMILY:
        return None
    uid, inode = struct.unpack_from("II", reply, 80)
    # A socket that its process has closed may read as root's.
    return int(uid) if inode or uid else None


def listener_on(port: int) -> str | None:
    """Words for whoever listens on a port: the process if we may see it, else its user."""
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(OSError):
            for row in map(str.split, Path(table).read_text().splitlines()[1:]):
                if row[3] == _LISTENING and int(row[1].rpartition(":")[2], 16) == port:
                    return _process_with(f"socket:[{row[9]}]") or f"a process of user {row[7]}"
    return None


def _process_with(link: str) -> str | None:
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if any(os.readlink(fd) == link for fd in Path(f"/proc/{pid}/fd").iterdir()):
                return f"{printable(Path(f'/proc/{pid}/comm').read_text().strip())} (pid {pid})"
    return None
