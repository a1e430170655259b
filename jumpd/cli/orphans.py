"""The processes that a run's command leaves in our process group or its own. Only Linux shows them."""

import contextlib
import os
import signal
import time
from collections.abc import Collection, Iterator

from jumpd.cli.child import Child
from jumpd.control.client import say
from jumpd.core.text import printable, span

# How long a command's forks get to start.
FORKED_WITHIN, BLIND_PAUSE = 0.25, 0.02
# Terraform finishes the resources that are under way before it saves its state.
CLEAN_UP_WITHIN = 300.0
QUIET_FOR = 2.0
# The status of `timeout`, once it has signalled the process group that it leads.
TIMED_OUT = 124


def await_forks(run_socket: str) -> None:
    """What a shell starts with a last `&` may not be running yet."""
    until = time.monotonic() + FORKED_WITHIN
    time.sleep(BLIND_PAUSE)
    while time.monotonic() < until and any(_left_in({os.getpgrp()}, run_socket)):
        time.sleep(0.01)


def await_clean_up(run_socket: str, command: Child, status: int) -> None:
    """A wrapper such as `sh` or `make` dies of a signal at once, while Terraform is still handling it."""
    if status and command.stopped_by:
        groups, signals = {os.getpgrp(), command.pid}, command.stopped_by
    elif status == TIMED_OUT:
        groups, signals = {command.pid}, {signal.SIGTERM}
    else:
        return
    began = time.monotonic()

    def handles_one(process: dict[str, str]) -> bool:
        return any(int(process.get("SigCgt", "0"), 16) >> (number - 1) & 1 for number in signals)

    def still_stopping(seconds: float) -> dict[str, str] | None:
        while found := next(filter(handles_one, _left_in(groups, run_socket)), None):
            if time.monotonic() >= began + seconds:
                break
            time.sleep(0.05)
        return found

    if process := still_stopping(QUIET_FOR):
        who = f"{printable(process['Name'])} (pid {process['Pid']})"
        say(f"jumpd: waiting up to {span(CLEAN_UP_WITHIN)} for {who} to stop; another signal ends the run")
        still_stopping(CLEAN_UP_WITHIN)


def _left_in(groups: Collection[int], run_socket: str) -> Iterator[dict[str, str]]:
    """The fields of /proc/PID/status, for each of the run's processes in those groups."""
    for pid in os.listdir("/proc") if os.path.isdir("/proc") else []:
        with contextlib.suppress(OSError):
            if pid.isdigit() and os.getpgid(int(pid)) in groups and run_socket in _read(pid, "environ"):
                fields = (line.partition(":") for line in _read(pid, "status").split("\n"))
                yield {name: value.strip() for name, _, value in fields}


def _read(pid: str, name: str) -> str:
    with open(f"/proc/{pid}/{name}", "rb") as file:
        return os.fsdecode(file.read())
