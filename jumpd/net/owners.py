"""Who holds a local TCP socket. Linux tells anyone. Elsewhere a user can list only their own sockets."""

import contextlib
import functools
import os
import socket
import struct
import sys
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

from jumpd.core.address import Address
from jumpd.core.text import printable

_SOCK_DIAG, _BY_FAMILY, _REQUEST, _CGROUP_ID = 4, 20, 1, 21
_NOBODY = 65534
_SLICE = "/sys/fs/cgroup/user.slice/user-{}.slice"
_LISTENING = "0A"
_NOWHERE = Address("", 0)
# The families for which sock_diag has found a socket. There, one that it does not find has closed.
_answered: set[int] = set()


class Ends(NamedTuple):
    """What names a TCP connection to the kernel. Unlike the socket, it is safe to give to a thread."""

    family: int
    theirs: Address
    ours: Address

    @classmethod
    def of(cls, sock: socket.socket) -> "Ends":
        return cls(sock.family, Address(*sock.getpeername()[:2]), Address(*sock.getsockname()[:2]))

    @property
    def local(self) -> bool:
        return self.theirs.loopback or self.theirs.host == self.ours.host


class _Socket(NamedTuple):
    uid: int
    inode: int
    # None once its end has been acknowledged, when the kernel keeps nothing of whose it was.
    cgroup: int | None = None


class Holder(NamedTuple):
    """What the kernel still knows of whose a socket is. It may be neither."""

    uid: int | None = None
    cgroup: int | None = None


def holder(sock: socket.socket) -> Holder:
    """Of the other end of a loopback connection."""
    if sys.platform != "linux":
        return Holder()
    try:
        ends = Ends.of(sock)
    except OSError:  # It has been reset already.
        return Holder()
    if not (found := _peers([ends]).get(ends)):
        return Holder()
    # Before Linux 6.17, a socket that its process has closed reads as root's, whoever made it.
    if found.inode or found.uid or (found.cgroup and _closed_keeps_uid()):
        return Holder(found.uid)
    return Holder(cgroup=found.cgroup)


@functools.cache
def _closed_keeps_uid() -> bool:
    """Tried with a socket that is not root's."""
    with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", 0)) as server:
        with socket.create_connection(server.getsockname(), 1) as client:
            if not os.geteuid():
                os.fchown(client.fileno(), _NOBODY, -1)
            ends = Ends(socket.AF_INET, Address(*client.getsockname()), Address(*server.getsockname()))
            client.send(b"\0")
        return _ask_kernel(ends).uid == (os.geteuid() or _NOBODY)
    return False


def is_own_cgroup(cgroup: int) -> bool:
    """Is it in this user's systemd slice, with no process of a third user's? Call this off the loop."""
    for folder, _, _ in os.walk(_SLICE.format(os.geteuid())):
        with contextlib.suppress(OSError):
            if os.stat(folder).st_ino == cgroup:  # A control group's id is its inode.
                return all(map(_is_trusted, Path(folder, "cgroup.procs").read_text().split()))
    return False


def _is_trusted(pid: str) -> bool:
    """A program that `sudo -u` starts stays in the slice."""
    with contextlib.suppress(psutil.Error):  # It has ended, or is hidden from us, as root's may be.
        return psutil.Process(int(pid)).uids().effective in (0, os.geteuid())
    return True


def is_own(ends: Ends) -> bool:
    """Does a process of this user hold the other end? This is slow, so call it off the loop."""
    return any((near, far) == (ends.theirs, ends.ours) for _, near, far in _own_sockets())


def answered_here(ends: Ends) -> bool:
    """Does a connection that we made, and still hold, end on this machine, as an intercepted one does?

    False if that can't be told. This is slow, so call it off the loop.
    """
    try:
        # A socket in TIME_WAIT is left from an earlier connection that had the same port.
        live = (one for one in psutil.net_connections("tcp") if one.status != psutil.CONN_TIME_WAIT)
        return _plain(ends.ours) in (_plain(one.raddr) for one in live)
    except psutil.AccessDenied:  # macOS lists them all for root alone.
        return _plain(ends.ours) in (far for _, _, far in _own_sockets())
    except OSError:
        return False


def _own_sockets() -> Iterator[tuple[list[str], Address, Address]]:
    """The arguments of the process and the two ends, for this user's TCP sockets, newest process first."""
    for pid in reversed(psutil.pids()):
        with contextlib.suppress(psutil.Error, OSError):
            process = psutil.Process(pid)
            if process.uids().effective == os.geteuid() and (found := process.net_connections("tcp")):
                words = process.cmdline()
                yield from ((words, _plain(one.laddr), _plain(one.raddr)) for one in found)


def _plain(end: tuple[str, int] | tuple[()]) -> Address:
    return Address(end[0].removeprefix("::ffff:").partition("%")[0], end[1]) if end else _NOWHERE


def inodes(connections: list[Ends]) -> dict[Ends, int]:
    """The inode of the socket at the other end of each connection, while a process has it open."""
    return {ends: found.inode for ends, found in _peers(connections).items() if found.inode}


def _peers(connections: list[Ends]) -> dict[Ends, _Socket]:
    found, missed = {}, {}
    for ends in connections:
        try:
            found[ends] = _ask_kernel(ends)
            _answered.add(ends.family)
        except OSError as error:
            if isinstance(error, FileNotFoundError) and ends.family in _answered:
                continue
            missed[_as_in_table(ends.family, *ends.theirs), _as_in_table(ends.family, *ends.ours)] = ends
    # gVisor and WSL 1 have no sock_diag(7). Their table of sockets is slower, and may be empty.
    for row in _table() if missed else ():
        if (row[1], row[2]) in missed and row[9] != "0":
            found[missed[row[1], row[2]]] = _Socket(int(row[7]), int(row[9]))
    return found


def can_tell_users() -> bool:
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname(), 1),
        server.accept()[0] as accepted,
    ):
        return holder(accepted).uid is not None


def _packed(family: int, host: str) -> bytes:
    return socket.inet_pton(family, host.partition("%")[0])


def _as_in_table(family: int, host: str, port: int) -> str:
    words = struct.iter_unpack("I", _packed(family, host))
    return "".join(f"{word:08X}" for (word,) in words) + f":{port:04X}"


def _table() -> Iterator[list[str]]:
    for table in ("/proc/net/tcp", "/proc/net/tcp6"):
        with contextlib.suppress(OSError):
            yield from map(str.split, Path(table).read_text().splitlines()[1:])


def _ask_kernel(ends: Ends) -> _Socket:
    """The kernel finds the socket in constant time."""
    family, theirs, ours = ends
    hosts = b"".join(_packed(family, end.host).ljust(16, b"\0") for end in (theirs, ours))
    which = struct.pack(">HH", theirs.port, ours.port) + hosts + bytes(4) + b"\xff" * 8
    query = struct.pack("BBxxI", family, socket.IPPROTO_TCP, 0xFFFFFFFF) + which
    with socket.socket(socket.AF_NETLINK, socket.SOCK_DGRAM, _SOCK_DIAG) as kernel:
        kernel.settimeout(1)
        kernel.send(struct.pack("IHHII", 16 + len(query), _BY_FAMILY, _REQUEST, 0, 0) + query)
        reply = kernel.recv(4096)
    if struct.unpack_from("H", reply, 4)[0] != _BY_FAMILY:
        raise FileNotFoundError("the kernel did not find the socket")
    at, cgroup = 88, None
    while at + 4 <= len(reply):
        size, kind = struct.unpack_from("HH", reply, at)
        cgroup = struct.unpack_from("Q", reply, at + 4)[0] if kind == _CGROUP_ID else cgroup
        at += max(4, size + -size % 4)
    uid, inode = struct.unpack_from("II", reply, 80)
    return _Socket(uid, inode, cgroup)


def _listening(port: int) -> list[list[str]]:
    return [row for row in _table() if row[3] == _LISTENING and int(row[1].rpartition(":")[2], 16) == port]


def listener_on(port: int) -> str | None:
    """Words for whoever listens on a port: the process if we may see it, else its user."""
    for row in _listening(port):
        for pid in _holders(row[9]):
            with contextlib.suppress(OSError):
                return f"{printable(Path(f'/proc/{pid}/comm').read_text().strip())} (pid {pid})"
        return f"a process of user {row[7]}"
    return None


def jumpd_listens_on(port: int, other_than: Collection[str] = ()) -> bool:
    """Is it a port of any jumpd that this user runs? A process that can't be seen is taken for one.

    Listeners at the addresses in `other_than` don't count.
    """
    if sys.platform != "linux":
        return any(
            _is_jumpd(words) and near.port == port and far == _NOWHERE and near.host not in other_than
            for words, near, far in _own_sockets()
        )
    skipped = {_as_in_table(socket.AF_INET6 if ":" in at else socket.AF_INET, at, port) for at in other_than}
    for row in _listening(port):
        if int(row[7]) != os.geteuid() or row[1] in skipped:
            continue
        try:
            words = os.fsdecode(Path(f"/proc/{next(_holders(row[9]))}/cmdline").read_bytes()).split("\0")
        except (OSError, StopIteration):
            return True
        if _is_jumpd(words):
            return True
    return False


def _is_jumpd(arguments: list[str]) -> bool:
    return any(os.path.basename(word).startswith("jumpd") for word in arguments[:6])


def _holders(inode: str) -> Iterator[str]:
    """The processes that have a socket open. psutil takes several times as long among many sockets."""
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            for fd in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(OSError):
                    if os.readlink(f"/proc/{pid}/fd/{fd}") == f"socket:[{inode}]":
                        yield pid
                        break
