"""Tells a signal that was sent to `jumpd run` alone from one that its command has had too.

A terminal signals a whole process group, and systemd or a CI runner may signal each process of a job.
The receiver can't see that, so an idle shell waits beside the command, and reports each signal that it gets.
"""

import contextlib
import os
import signal
import socket
import string
import time
from collections.abc import Collection

# Whoever signals a job's processes one by one has got through them in this time.
SWEEP = 0.5
_POLL = 0.005


class Witness:
    def __init__(self, signals: Collection[signal.Signals]) -> None:
        self._letters = dict(zip(signals, string.ascii_lowercase, strict=False))
        self._heard: set[str] = set()
        self._start()

    def _start(self) -> None:
        traps = (f"trap 'echo {one}' {number.name[3:]}" for number, one in self._letters.items())
        # The `echo` ends the loop once we have gone.
        script = "; ".join([*traps, "while echo; do read _; done"])
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        self._pid = 0
        streams = [*((os.POSIX_SPAWN_DUP2, theirs.fileno(), fd) for fd in (0, 1)), (os.POSIX_SPAWN_CLOSE, 2)]
        with theirs, contextlib.suppress(OSError):  # A container may have no shell.
            self._pid = os.posix_spawn(
                "/bin/sh",
                ["sh", "-c", script],
                {},
                file_actions=streams,
                setsigmask=(),
                setsigdef=self._letters,
            )

    def _listen(self) -> set[str]:
        with contextlib.suppress(BlockingIOError):
            self._heard.update(self._socket.recv(4096).decode("latin-1"))
        return self._heard

    def has_had(self, number: signal.Signals) -> bool:
        """Has it had that signal too, since it was last asked? A no takes SWEEP."""
        if not self._pid:  # At a terminal, a SIGINT is most likely a typed one.
            return number is signal.SIGINT and os.isatty(0)
        letter, until = self._letters[number], time.monotonic() + SWEEP
        try:
            while letter not in self._listen() and time.monotonic() < until:
                with contextlib.suppress(BlockingIOError):
                    self._socket.send(b"\n")  # A shell may put a trap off until its `read` returns.
                time.sleep(_POLL)
        except OSError:  # It was killed, perhaps by this signal before it had set its traps.
            if self.close() == -number:
                self._heard.add(letter)
            self._start()
        has_had = letter in self._heard
        self._heard.discard(letter)
        return has_had

    def close(self) -> int:
        """Returns its exit status, or minus the fatal signal."""
        with self._socket:
            if not self._pid:
                return 0
            os.kill(self._pid, signal.SIGKILL)
            return os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
