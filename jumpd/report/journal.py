"""The tunnels that a daemon has open, on disk, so that its death leaves a record of each.

A daemon keeps its journal locked, and removes it when it stops. So one that is not locked shows a death.
"""

import contextlib
import dataclasses
import fcntl
import glob
import os
import re
import time
from collections.abc import Iterator

from jumpd.core.causes import Record
from jumpd.net.clock import timestamp
from jumpd.report import history

# A journal with tunnels in it is written at least this often, which dates a death.
REFRESH = 60.0
MAX_STOPPED = 16


class Journal:
    """Its methods block on the disk, and raise OSError."""

    def __init__(self, state: str, daemon: str, mode: str) -> None:
        self._path = os.path.join(state, f"open-{daemon}.{mode}")
        self._fd: int | None = None

    def write(self, records: list[Record]) -> None:
        os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
        draft = os.path.join(os.path.dirname(self._path), "." + os.path.basename(self._path))
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write("".join(map(history.line, records)))
            file.flush()
            os.replace(draft, self._path)
            old, self._fd = self._fd, os.dup(file.fileno())
        if old is not None:
            os.close(old)

    def remove(self) -> None:
        os.unlink(self._path)


def dead_journals(state: str) -> Iterator[tuple[str, list[Record]]]:
    """The path and the records of each. It stays locked until the next is asked for."""
    for path in glob.glob(os.path.join(glob.escape(state), "open-*")):
        with contextlib.suppress(OSError), open(path, "rb+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(info := os.fstat(file.fileno()), os.stat(path)):
                died = timestamp(min(time.time(), info.st_mtime + REFRESH))
                records = list(filter(None, map(history.parse, file)))
                # A tunnel may have ended after the journal was last written.
                ended = {record.id for record in history.read(state)} if records else set()
                yield (
                    path,
                    [dataclasses.replace(one, ended_at=died) for one in records if one.id not in ended],
                )


def daemon_of(path: str) -> list[str]:
    """The name of the daemon whose journal this is, unless the file has been renamed."""
    return re.findall(r"^open-([0-9a-f]{8})\.", os.path.basename(path))


def abandoned(state: str) -> list[Record]:
    return [record for _, records in dead_journals(state) for record in records]


def note_stopped(state: str, daemon: str) -> None:
    """For a daemon that stops before its helpers have heard that their tunnels are over."""
    os.close(os.open(os.path.join(state, f"stopped-{daemon}"), os.O_WRONLY | os.O_CREAT, 0o600))


def stopped_daemons(state: str) -> list[str]:
    """The latest of those. The others are forgotten."""
    paths = glob.glob(os.path.join(glob.escape(state), "stopped-" + "[0-9a-f]" * 8))
    with contextlib.suppress(OSError):  # Another daemon is forgetting them too.
        paths.sort(key=os.path.getmtime)
        for path in paths[:-MAX_STOPPED]:
            os.unlink(path)
    return [path[-8:] for path in paths[-MAX_STOPPED:]]
