"""Appends records to the history, from a thread, so that a disk that hangs can't stall a tunnel."""

import asyncio
import fcntl
import itertools
import os
from collections import deque
from functools import partial

from jumpd.core.causes import Record
from jumpd.net.tasks import in_own_thread
from jumpd.report import history
from jumpd.report.log import warn_once

# More than can end at once, when a link with every tunnel on it dies.
MAX_UNSAVED = 5000
BATCH = 250
SAVED_WITHIN = 0.1
# While tunnels keep ending, their records are written this often, since each write costs a thread.
GATHER = 0.03


class HistoryWriter:
    def __init__(self, state: str) -> None:
        self._path = history.file_in(state)
        # What is not on disk yet, or a full disk would not take. `why` asks the daemon for these.
        self.unsaved: deque[Record] = deque(maxlen=MAX_UNSAVED)
        self._writing: asyncio.Task[None] | None = None
        self._stuck = False

    async def add(self, record: Record) -> None:
        """On a working disk the record is saved when this returns, even if the daemon is then killed."""
        self.unsaved.append(record)
        if self._writing is None:
            self._writing = asyncio.create_task(self._write_all())
        if not self._stuck:
            await self.flush(SAVED_WITHIN)

    async def flush(self, timeout: float) -> None:
        if self._writing:
            self._stuck = bool((await asyncio.wait([self._writing], timeout=timeout))[1])

    async def _write_all(self) -> None:
        try:
            while batch := list(itertools.islice(self.unsaved, BATCH)):
                await in_own_thread(partial(self.save, batch))
                saved = set(map(id, batch))
                while self.unsaved and id(self.unsaved[0]) in saved:
                    self.unsaved.popleft()
                await asyncio.sleep(GATHER * (0 < len(self.unsaved) < BATCH))
        except OSError as error:
            warn_once("history_not_saved", f"the history can't be written: {error.strerror}")
        finally:
            self._writing, self._stuck = None, False

    def save(self, records: list[Record]) -> None:
        """Raises OSError when the disk fails."""
        os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        try:
            size = os.fstat(descriptor).st_size
            torn = size and os.pread(descriptor, 1, size - 1) != b"\n"
            data = (("\n" if torn else "") + "".join(map(history.line, records))).encode()
            if os.write(descriptor, data) < len(data):
                raise OSError(0, "the disk is full")
            if size > history.MAX_FILE:
                self._rotate(descriptor)
        finally:
            os.close(descriptor)

    def _rotate(self, descriptor: int) -> None:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(descriptor), os.stat(self._path)):
                os.replace(self._path, self._path + ".1")
        except (BlockingIOError, FileNotFoundError):
            return  # Another daemon is rotating it.
