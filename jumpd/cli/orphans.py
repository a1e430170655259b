"""The processes that a run's command leaves in our session or its own. Only Linux shows them."""

import contextlib
import os
import time
from collections.abc import Collection, Iterator

from jumpd.cli.child import Child

# How long a command's forks get to start, or to die of the signal that ended it.
SETTLED_WITHIN, BLIND_PAUSE = 0.25, 0.02
# The status of `timeout`, once it has signalled its command.
TIMED_OUT = 124
MAX_ORPHANS = 64


def await_forks(run_socket: str) -> None:
    """What a shell starts with a last `&` may not be running yet."""
    time.sleep(BLIND_PAUSE)
    _settled({os.getsid(0)}, run_socket)


def still_stopping(run_socket: str, command: Child, status: int) -> list[str]:
    """A wrapper such as `sh` or `make` dies of a signal at once, while Terraform has its state to save."""
    was_stopped = status < 0 or status == TIMED_OUT or (status and command.was_interrupted)
    left = _settled({os.getsid(0), command.pid}, run_socket) if was_stopped else []
    return [pid for pid in left if not _is_connect(pid)][:MAX_ORPHANS]


def _is_connect(pid: str) -> bool:
    """An ssh that dies in an outage leaves its `jumpd connect`, which lasts for as long as the run does."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cmdline", "rb") as file:
        return b"jumpd\0connect\0" in file.read()
    return False


def _settled(sessions: Collection[int], run_socket: str) -> list[str]:
    until = time.monotonic() + SETTLED_WITHIN
    while (pids := list(_left_in(sessions, run_socket))) and time.monotonic() < until:
        time.sleep(0.01)
    return pids


def _left_in(sessions: Collection[int], run_socket: str) -> Iterator[str]:
    for pid in os.listdir("/proc") if os.path.isdir("/proc") else []:
        with contextlib.suppress(OSError):
            if pid.isdigit() and os.getsid(int(pid)) in sessions:
                with open(f"/proc/{pid}/environ", "rb") as file:
                    if os.fsencode(run_socket) in file.read():
                        yield pid
