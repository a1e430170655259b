"""Tells a signal that was sent to `jumpd run` alone from one that its command has had too.

A terminal signals a whole process group, and systemd or a CI runner may signal each process of a job.
The receiver can't see that, so an idle shell waits beside the command, and dies of any such signal.
"""

import os
import signal
import time
from collections.abc import Collection

# Whoever signals a job's processes one by one has got through them in this time.
SWEEP = 0.25
# SIGQUIT would leave a core dump.
_SCRIPT = f"trap 'exit {signal.SIGQUIT:d}' QUIT; read _"


class Witness:
    def __init__(self, signals: Collection[int]) -> None:
        """Raises OSError if there is no shell."""
        theirs, self._pipe = os.pipe()
        streams = [(os.POSIX_SPAWN_DUP2, theirs, 0), (os.POSIX_SPAWN_CLOSE, 1), (os.POSIX_SPAWN_CLOSE, 2)]
        try:
            self._pid = os.posix_spawn(
                "/bin/sh", ["sh", "-c", _SCRIPT], {}, file_actions=streams, setsigmask=(), setsigdef=signals
            )
        except OSError:
            os.close(self._pipe)
            raise
        finally:
            os.close(theirs)

    def end(self, within: float = 0.0) -> int:
        """The signal that has ended it by then, or else SIGKILL."""
        until = time.monotonic() + within
        with open(self._pipe, "wb"):
            while not (ended := os.waitpid(self._pid, os.WNOHANG))[0]:
                if time.monotonic() >= until:
                    os.kill(self._pid, signal.SIGKILL)
                    ended = os.waitpid(self._pid, 0)
                    break
                time.sleep(0.002)
        return abs(os.waitstatus_to_exitcode(ended[1]))
