"""The daemon's control sockets. Each comes with a lock, which even `kill -9` releases."""

import contextlib
import os
import socket
import stat
from collections.abc import Iterable

from jumpd.control import paths
from jumpd.control.errors import CommandError
from jumpd.control.launch import open_lock, try_lock

BACKLOG = 4096


class ControlSockets:
    def __init__(self, places: list[str]) -> None:
        """A place that can't be used is left out while another remains: anyone can take a name in /tmp."""
        self.places: list[str] = []
        self.listening: dict[str, socket.socket] = {}
        self._locks: dict[str, int] = {}
        problems = []
        for path in places:
            try:
                paths.prepare_socket_folder(path)
                os.close(open_lock(path + ".lock"))
                if os.path.lexists(path) and not stat.S_ISSOCK(os.lstat(path).st_mode):
                    raise OSError(f"{path} is a file of another kind; set JUMPD_SOCKET to a free path")
                self.places.append(path)
            except OSError as error:
                problems.append(error)
        if not self.places:
            raise CommandError(f"can't make the control socket: {problems[0]}")
        self.path = self.places[0]

    @property
    def descriptors(self) -> list[int]:
        """For the next daemon: each socket, and then its lock."""
        return [fd for path, sock in self.listening.items() for fd in (sock.fileno(), self._locks[path])]

    def inherit(self, descriptors: Iterable[int]) -> None:
        """A lock belongs to the open file, so it stays held as it passes from one daemon to the next."""
        each = iter(descriptors)
        for fd, lock in zip(each, each, strict=True):
            sock = socket.socket(fileno=fd)
            path = sock.getsockname()
            if _is_file(lock, path + ".lock") and os.path.exists(path):
                sock.listen(BACKLOG)  # Clients learn the daemon's pid from whoever called this last.
                self.listening[path], self._locks[path] = sock, lock
            else:
                sock.close()
                os.close(lock)

    def lock(self) -> bool:
        """All daemons take the locks in the same order, so no two can each hold what the other waits for."""
        for path in self.places:
            if path not in self._locks:
                if not try_lock(lock := open_lock(path + ".lock")):
                    os.close(lock)
                    return False
                self._locks[path] = lock
        return True

    def listen(self) -> None:
        for path in self.places:
            if path not in self.listening:
                sock = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
                try:
                    with contextlib.suppress(FileNotFoundError):
                        os.unlink(path)
                    sock.bind(path)
                    os.chmod(path, 0o600)
                except OSError as error:
                    raise CommandError(f"can't listen on {path}: {error}") from None
                sock.listen(BACKLOG)
                self.listening[path] = sock

    def touch(self) -> None:
        """Cleaners of /tmp spare what is in use."""
        for path in self.listening:
            with contextlib.suppress(OSError):
                os.utime(path)
                os.utime(path + ".lock")

    def leave(self, *, passed_on: bool = False) -> None:
        for path, sock in self.listening.items():
            if not passed_on and _is_file(self._locks[path], path + ".lock"):
                with contextlib.suppress(OSError):
                    os.unlink(path)
            sock.close()
        for lock in self._locks.values():
            os.close(lock)
        self.listening, self._locks = {}, {}


def _is_file(fd: int, path: str) -> bool:
    """False once the folder has been removed, after which the name may be another daemon's."""
    try:
        return os.path.samestat(os.fstat(fd), os.stat(path))
    except OSError:
        return False
