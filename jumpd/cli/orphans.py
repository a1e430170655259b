"""The processes that a run's command leaves in its process group. They can be seen only on Linux."""

import contextlib
import os
import time
from collections.abc import Collection, Iterator

from jumpd.control.client import say
from jumpd.core.text import printable, span

# How long a command's forks get to start.
FORKED_WITHIN, BLIND_PAUSE = 0.25, 0.02
# Terraform finishes the resources that are under way before it saves its state.
CLEAN_UP_WITHIN = 300.0
QUIET_FOR = 2.0


def await_forks(run_socket: str) -> None:
    """What a shell starts with a last `&` may not be running yet."""
    until = time.monotonic() + FORKED_WITHIN
    time.sleep(BLIND_PAUSE)
    while time.monotonic() < until and any(_statuses(run_socket)):
        time.sleep(0.01)


def await_clean_up(run_socket: str, signals: Collection[int]) -> None:
    """A wrapper such as `sh` or `make` dies of a signal at once, while Terraform is still handling it."""
    began = time.monotonic()

    def handles_one(status: dict[str, str]) -> bool:
        return any(int(status.get("SigCgt", "0"), 16) >> (number - 1) & 1 for number in signals)

    def still_stopping(seconds: float) -> dict[str, str] | None:
        while found := next(filter(handles_one, _statuses(run_socket)), None):
            if time.monotonic() >= began + seconds:
                break
            time.sleep(0.05)
        return found

    if status := still_stopping(QUIET_FOR):
        who = f"{printable(status['Name'])} (pid {status['Pid']})"
        say(f"jumpd: waiting up to {span(CLEAN_UP_WITHIN)} for {who} to stop; another signal ends the run")
        still_stopping(CLEAN_UP_WITHIN)


def _statuses(run_socket: str) -> Iterator[dict[str, str]]:
    """The fields of /proc/PID/status, for each of those processes."""
    for pid in os.listdir("/proc") if os.path.isdir("/proc") else []:
        with contextlib.suppress(OSError):
            in_group = pid.isdigit() and os.getpgid(int(pid)) == os.getpgrp()
            if in_group and run_socket in _read(pid, "environ"):
                fields = (line.partition(":") for line in _read(pid, "status").split("\n"))
                yield {name: value.strip() for name, _, value in fields}


def _read(pid: str, name: str) -> str:
    with open(f"/proc/{pid}/{name}", "rb") as file:
        return os.fsdecode(file.read())
