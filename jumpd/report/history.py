"""How tunnels ended: a JSON object to a line, in two files of bounded size that daemons share."""

import dataclasses
import fcntl
import json
import os
from collections import deque

from jumpd.core.causes import Record

VERSION = 1
MAX_FILE = 1 << 20
MAX_UNSAVED = 1000

_TYPES = {field.name: field.type for field in dataclasses.fields(Record)}


def _file(state: str) -> str:
    return os.path.join(state, "history.jsonl")


def _line(record: Record) -> str:
    return json.dumps({"version": VERSION} | {name: getattr(record, name) for name in _TYPES}) + "\n"


class History:
    def __init__(self, state: str) -> None:
        self._path = _file(state)
        # What waits for `save`, or a full disk would not take. `why` asks the daemon for these.
        self.unsaved: deque[Record] = deque(maxlen=MAX_UNSAVED)

    def save(self) -> None:
        """Raises OSError when the disk fails, and keeps the records for the next time."""
        if not self.unsaved:
            return
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600)
        try:
            size = os.fstat(descriptor).st_size
            torn = size and os.pread(descriptor, 1, size - 1) != b"\n"
            data = (("\n" if torn else "") + "".join(map(_line, self.unsaved))).encode()
            if os.write(descriptor, data) < len(data):
                raise OSError(0, "the disk is full")
            self.unsaved.clear()
            if size > MAX_FILE:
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


def parse(line: str | bytes) -> Record | None:
    """None for a torn line. Fields that a later version added are passed over."""
    try:
        fields = {key: value for key, value in json.loads(line).items() if key in _TYPES}
        record = Record(**fields)
    except (ValueError, TypeError, AttributeError, RecursionError):
        return None
    fits = (isinstance(value, str if _TYPES[key] is str else (int, float)) for key, value in fields.items())
    return record if all(fits) else None


def read(state: str) -> list[Record]:
    """Oldest first."""
    records: list[Record] = []
    for path in (_file(state) + ".1", _file(state)):
        try:
            with open(path, "rb") as file:
                records += filter(None, map(parse, file.read(4 * MAX_FILE).splitlines()))
        except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
            continue
    return records
