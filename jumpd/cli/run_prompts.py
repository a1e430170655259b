"""Asks a bastion's questions while a run's command has the terminal.

Two readers of one terminal each get some of what is typed, and a code must never reach the command. So
whichever of its processes could read there is stopped until the question is over.
"""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Iterator

from jumpd.control import askpass
from jumpd.control.client import ControlConnection, has_terminal, say
from jumpd.control.errors import Closed, CommandError, Stalled
from jumpd.control.messages import Message


def answer(session: ControlConnection, command: int, prompt: Message) -> None:
    """`command` is the process id of the run's command."""
    try:
        if askpass.program(has_terminal=has_terminal()):
            session.answer(prompt)
        elif has_terminal():
            with _readers_stopped(command):
                session.answer(prompt | {"text": "\njumpd: " + prompt["text"]})
        else:  # The run is in the background now, or its command has given the terminal to a job.
            decline(session)
    except (Closed, Stalled):
        raise
    except CommandError as error:
        say(f"jumpd: {error}")
        decline(session)


def decline(session: ControlConnection) -> None:
    """Answer any open question with nothing, so that the daemon withdraws it."""
    session.send({"number": "any"})


@contextlib.contextmanager
def _readers_stopped(command: int) -> Iterator[None]:
    """Stop the terminal's other readers. A separate shell continues them, even if we are killed."""
    stopped: set[int] = set()
    script = 'pids=; while read more; do pids="$pids $more"; done; kill -CONT $pids 2>/dev/null'
    with subprocess.Popen(["/bin/sh", "-c", script], stdin=subprocess.PIPE, start_new_session=True) as shell:
        while readers := _readers(command) - stopped:  # One may fork before the signal reaches it.
            stopped |= readers
            assert shell.stdin is not None
            os.write(shell.stdin.fileno(), " ".join(map(str, readers)).encode() + b"\n")
            for pid in readers:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGSTOP)
        yield


def _readers(command: int) -> set[int]:
    import psutil  # Late, since most runs ask nothing.

    try:
        family = {command, *(one.pid for one in psutil.Process(command).children(recursive=True))}
    except psutil.Error:
        family = set()
    if sys.platform != "linux":  # Only Linux shows another process's descriptors.
        return family
    terminal = psutil.Process().terminal()
    # ssh's master has left the family, and reads the terminal for each of its sessions.
    masters = (
        one.pid for one in psutil.process_iter(["cmdline"]) if "[mux]" in " ".join(one.info["cmdline"] or ())
    )
    # A pager has a pipe on stdin, and opens the terminal again.
    inputs = ((pid, path) for pid in family for fd, path in _files(pid).items() if fd not in ("1", "2"))
    readers = {pid for pid, path in inputs if path in (terminal, "/dev/tty")}
    return readers | {pid for pid in masters if terminal in _files(pid).values()}


def _files(pid: int) -> dict[str, str]:
    files = {}
    with contextlib.suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                files[fd] = os.readlink(f"/proc/{pid}/fd/{fd}")
    return files
