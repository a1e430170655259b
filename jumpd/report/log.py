"""The log: readable on a terminal, JSON otherwise."""

import logging
import os
import queue
import threading
import time
import warnings
from collections.abc import MutableMapping
from typing import Any

import structlog

from jumpd.core.text import printable

MAX_QUEUED = 20_000
BATCH = 100
# Waking the thread for each line would cost more than the line.
GATHER = 0.01
MAX_FILE = 4 << 20
REPEAT_AFTER = 600.0

log: structlog.typing.FilteringBoundLogger = structlog.get_logger()
_warned: dict[str, float] = {}


class _Writer:
    """Writes from a thread, so that a full pipe or a paused terminal can't stall a tunnel."""

    def __init__(self, path: str | None) -> None:
        self._path = path
        self._lines: queue.Queue[str] = queue.Queue(MAX_QUEUED)
        self._dropped = 0
        self._reopen()
        threading.Thread(target=self._drain, daemon=True).start()

    def _reopen(self) -> None:
        # Stray output of libraries belongs in the same file.
        if self._path:
            os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
            descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
            os.dup2(descriptor, 2)
            os.close(descriptor)

    def info(self, line: str) -> None:
        try:
            self._lines.put_nowait(line)
        except queue.Full:
            self._dropped += 1

    debug = warning = error = critical = info

    def _drain(self) -> None:
        while True:
            lines = [self._lines.get()]
            while len(lines) < BATCH and not self._lines.empty():
                lines.append(self._lines.get())
            data = "".join(line + "\n" for line in lines).encode("utf-8", "replace")
            try:
                if self._path and not os.fstat(2).st_nlink:  # Someone has deleted it.
                    self._reopen()
                while data:
                    data = data[os.write(2, data) :]
                if self._path and os.fstat(2).st_size > MAX_FILE:
                    if os.path.exists(self._path) and os.path.getsize(self._path) > MAX_FILE:
                        os.replace(self._path, self._path + ".1")
                    self._reopen()
            except OSError:
                pass  # A full disk or a closed pipe: there is nowhere left to say so.
            if self._dropped and self._lines.empty():
                dropped, self._dropped = self._dropped, 0
                log.warning("log_lines_dropped", count=dropped)
            for _ in lines:
                self._lines.task_done()
            time.sleep(GATHER * (len(lines) < BATCH))

    def flush(self) -> None:
        deadline = time.monotonic() + 1
        while self._lines.unfinished_tasks and time.monotonic() < deadline:
            time.sleep(0.005)


def _escape(_logger: object, _level: str, event: MutableMapping[str, Any]) -> MutableMapping[str, Any]:
    for key, value in event.items():
        if isinstance(value, str) and key != "exception":
            event[key] = printable(value, 2000)
    return event


def configure(path: str | None = None) -> _Writer:
    """Log to stderr, or to a file that is rotated. Flush the result before exiting."""
    writer = _Writer(path)
    renderer: structlog.typing.Processor
    if os.isatty(2):
        plain = structlog.dev.plain_traceback
        renderer = structlog.dev.ConsoleRenderer(
            colors=not os.environ.get("NO_COLOR"), exception_formatter=plain
        )
    else:
        renderer = structlog.processors.JSONRenderer()
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso"),
            structlog.processors.format_exc_info,
            _escape,
            renderer,
        ],
        logger_factory=lambda *_: writer,
        cache_logger_on_first_use=True,
    )
    logging.disable()
    warnings.simplefilter("ignore")
    return writer


def warn_once(event: str, message: str) -> bool:
    """Log a warning unless the same one was logged lately. True if it was logged."""
    now = time.monotonic()
    if message in _warned and now - _warned[message] < REPEAT_AFTER:
        return False
    if len(_warned) > 1000:
        _warned.clear()
    _warned[message] = now
    log.warning(event, message=message)
    return True
