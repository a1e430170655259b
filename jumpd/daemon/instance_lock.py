"""The right to be the daemon on a control socket: a lock, which even `kill -9` releases."""

import contextlib
import os
import socket
import stat
import time

from jumpd.control import paths
from jumpd.control.client import CommandError, NotRunning, Session
from jumpd.control.launch import open_lock, try_lock

TAKE_WITHIN = 10.0


class InstanceLock:
    def __init__(self, path: str, *, take_over: bool) -> None:
        """With `take_over`, a daemon that was started on demand is asked to step down."""
        self.path = path
        # What that daemon was asked to forward, as JSON.
        self.inherited = "[]"
        try:
            paths.prepare_socket_folder(path)
            self._lock: int | None = open_lock(path + ".lock")
        except OSError as error:
            raise CommandError(f"can't make the control socket: {error}") from None
        deadline = time.monotonic() + TAKE_WITHIN
        while not try_lock(self._lock):
            if time.monotonic() > deadline:
                raise CommandError(f"another daemon holds {path} and does not answer; end that process")
            with contextlib.suppress(NotRunning), contextlib.closing(Session(None, path=path)) as other:
                if not take_over:
                    raise CommandError(f"a daemon is already running on {path}")
                other.request("step_down", {"config": ""})
                self.inherited = other.receive()["forwards"]
            time.sleep(0.02)

    def listen(self) -> socket.socket:
        sock = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
        try:
            if os.path.lexists(self.path) and not stat.S_ISSOCK(os.lstat(self.path).st_mode):
                raise OSError("a file of another kind is there; set JUMPD_SOCKET to a free path")
            with contextlib.suppress(FileNotFoundError):
                os.unlink(self.path)
            sock.bind(self.path)
            os.chmod(self.path, 0o600)
        except OSError as error:
            self._unlock()
            raise CommandError(f"can't listen on {self.path}: {error}") from None
        sock.listen(4096)
        return sock

    def leave(self) -> None:
        if self._lock is not None:
            with contextlib.suppress(OSError):
                if stat.S_ISSOCK(os.lstat(self.path).st_mode):
                    os.unlink(self.path)
        self._unlock()

    def _unlock(self) -> None:
        if self._lock is not None:
            os.close(self._lock)
            self._lock = None
