"""Which program a client is, on Linux. Elsewhere, and for a process that we may not see, the answer is None.

Only a search of /proc leads from a socket to its process, and a read there blocks while that process is
stuck. So one thread does all the looking, for many clients at a time. psutil can't do this search: it
reads every descriptor and the whole table of sockets each time, which is too slow for a crowd.
"""

import asyncio
import contextlib
import functools
import os
import queue
import socket
import struct
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from jumpd.core.causes import Program
from jumpd.core.text import printable
from jumpd.net import owners

Lookup = asyncio.Future[Program | None]

MAX_WAITING = 8192
# The thread rests this many times as long as it has worked, which keeps it to a fifth of a core.
REST, LEAST_REST = 4, 0.01
# How many of the latest clients' processes are searched before all others.
RECENT = 4
# How far from a process's last socket its next is looked for, before its descriptors are listed.
NEARBY = 8
MAX_ANCESTORS = 8
SHELLS = frozenset({"sh", "ash", "bash", "csh", "dash", "fish", "ksh", "mksh", "tcsh", "zsh"})
_COMM_LENGTH = 15


def behind_tcp(sock: socket.socket) -> Lookup | None:
    """The program at the other end of a TCP connection from this machine."""
    if sys.platform != "linux":
        return None
    try:
        ends = owners.Ends.of(sock)
    except OSError:  # It has been reset already.
        return None
    return _finder().ask(ends) if ends.local else None


def behind_command(sock: socket.socket) -> Lookup | None:
    """The program that started the command at the other end of a Unix socket."""
    if sys.platform != "linux":
        return None
    pid, _, _ = struct.unpack("3i", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return _finder().ask(pid) if pid else None  # It is 0 from outside our PID namespace.


class _Question(NamedTuple):
    about: owners.Ends | int
    answer: Lookup


class _Finder:
    def __init__(self) -> None:
        self._questions: queue.SimpleQueue[_Question] = queue.SimpleQueue()
        self._holders = Holders()
        # Unlike a pool's thread, one that is stuck does not hold up our exit.
        threading.Thread(target=self._work, name="programs", daemon=True).start()

    def ask(self, about: owners.Ends | int) -> Lookup | None:
        if self._questions.qsize() >= MAX_WAITING:
            return None
        answer: Lookup = asyncio.get_running_loop().create_future()
        self._questions.put(_Question(about, answer))
        return answer

    def _work(self) -> None:
        while True:
            batch = [self._questions.get()]
            batch += [self._questions.get() for _ in range(self._questions.qsize())]
            began = time.thread_time()
            inodes = owners.inodes([one.about for one in batch if isinstance(one.about, owners.Ends)])
            holders = self._holders.find(inodes.values())
            named = functools.cache(describe)
            for about, answer in batch:
                pid = starter(about) if isinstance(about, int) else holders.get(inodes.get(about, 0))
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    answer.get_loop().call_soon_threadsafe(answer.set_result, named(pid) if pid else None)
            time.sleep(max(LEAST_REST, REST * (time.thread_time() - began)))


_finder = functools.cache(_Finder)


class Holders:
    """Finds the processes that hold sockets, in constant time for one that goes on opening them."""

    def __init__(self) -> None:
        # The descriptor at which each recent process's last socket was found. The latest is last.
        self._recent: dict[int, int] = {}

    def find(self, inodes: Iterable[int]) -> dict[int, int]:
        """The pid for each inode whose holder can be seen."""
        wanted = {f"socket:[{inode}]": inode for inode in inodes}
        found: dict[int, int] = {}
        for pid, fd in self._places(len(wanted)) if wanted else ():
            if inode := wanted.pop(link := _opened(pid, fd), None):
                found[inode] = opener = _opener(pid, fd, link)
                self._recent.pop(opener, None)
                self._recent[opener] = fd
                if not wanted:
                    break
        self._recent = dict(list(self._recent.items())[-RECENT:])
        return found

    def _places(self, count: int) -> Iterator[tuple[int, int]]:
        """Every pid and descriptor, the likeliest first. The kernel hands out both in rising order."""
        recent = dict(reversed(self._recent.items()))
        for pid, last in recent.items():
            yield from ((pid, fd) for fd in range(last, last + count + NEARBY))
        others = [pid for pid in _numbers("/proc") if pid not in recent and pid != os.getpid()]
        for pid in (*recent, *reversed(others)):
            yield from ((pid, fd) for fd in _numbers(f"/proc/{pid}/fd"))


def _opener(pid: int, fd: int, link: str) -> int:
    """A child holds its parent's sockets too, if only between fork and exec."""
    for _ in range(MAX_ANCESTORS):
        if not (parent := _parent(pid)) or _opened(parent, fd) != link:
            break
        pid = parent
    return pid


def starter(pid: int) -> int | None:
    """The nearest ancestor that is more than a go-between, such as `sh -c`, `timeout` or a wrapper script."""
    try:
        for _ in range(MAX_ANCESTORS):
            parent = _parent(pid)
            if parent <= 1 or not (_shares_stream(parent, pid) or _runs_a_command_line(parent)):
                return parent or None
            pid = parent
    except OSError:
        return None
    return pid


def _parent(pid: int) -> int:
    """0 if it can't be told. The name, which comes before it in the line, may hold any character."""
    try:
        return int(Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[1])
    except (OSError, IndexError):
        return 0


def _shares_stream(parent: int, child: int) -> bool:
    """A process that was given the same pipe as its child is not the one who talks over it."""
    streams = ((fd, _opened(child, fd)) for fd in (0, 1))
    return any(its.startswith(("pipe:", "socket:")) and its == _opened(parent, fd) for fd, its in streams)


def _runs_a_command_line(pid: int) -> bool:
    program, *arguments = _arguments(pid)
    return os.path.basename(program) in SHELLS and "-c" in arguments[:2]


def describe(pid: int) -> Program | None:
    try:
        name = os.fsdecode(Path(f"/proc/{pid}/comm").read_bytes()).removesuffix("\n")
        # The kernel keeps only the start of a long name. A script's own comes after its interpreter's.
        if len(name) == _COMM_LENGTH:
            whole = map(os.path.basename, _arguments(pid)[:3])
            name = next((one for one in whole if one.startswith(name)), name)
    except OSError:
        return None
    return Program(pid=pid, name=printable(name, 64))


def _arguments(pid: int) -> list[str]:
    with open(f"/proc/{pid}/cmdline", "rb") as file:
        return os.fsdecode(file.read(4096)).split("\0")


def _opened(pid: int, fd: int) -> str:
    try:
        return os.readlink(f"/proc/{pid}/fd/{fd}")
    except OSError:
        return ""


def _numbers(folder: str) -> list[int]:
    try:
        return sorted(int(name) for name in os.listdir(folder) if name.isdigit())
    except OSError:
        return []
