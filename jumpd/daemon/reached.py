"""Keeps the ways that have worked in the state folder, since `resume` waits only for such a bastion."""

import contextlib
import os
from functools import partial

from jumpd.links.pool import MAX_GROUPS, Pool
from jumpd.net.tasks import Tasks, in_own_thread


class Reached:
    """Daemons share the file. Losing a line only makes a new tunnel fail sooner in the next outage."""

    def __init__(self, state: str, pool: Pool, tasks: Tasks) -> None:
        self._path, self._pool, self._tasks = os.path.join(state, "reached"), pool, tasks
        lines: list[str] = []
        with contextlib.suppress(OSError), open(self._path, errors="replace") as file:
            lines = file.read().split()
        pool.inherit(lines[-MAX_GROUPS:])
        self._saved, self._lines = set(pool.worked), len(lines)
        pool.news.subscribe(self._save_new)

    def _save_new(self) -> None:
        worked = self._pool.worked
        if new := [way for way in worked if way not in self._saved]:
            full = self._lines + len(new) > 2 * MAX_GROUPS
            self._saved, self._lines = set(worked), len(worked) if full else self._lines + len(new)
            self._tasks.spawn(in_own_thread(partial(self._write, worked if full else new, afresh=full)))

    def _write(self, ways: list[str], *, afresh: bool) -> None:
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(self._path), 0o700, exist_ok=True)
            with open(self._path, "w" if afresh else "a", opener=partial(os.open, mode=0o600)) as file:
                file.write("".join(f"{way}\n" for way in ways))
