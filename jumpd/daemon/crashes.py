"""Keeps this daemon's journal up to date, and moves those of dead daemons into the history."""

import asyncio
import contextlib
import os
import time
from functools import partial

from jumpd.core.causes import STILL_RUNNING, Cause, Outcome, Record
from jumpd.net.tasks import in_own_thread
from jumpd.report import journal
from jumpd.report.history_writer import HistoryWriter
from jumpd.report.log import log, warn_once
from jumpd.report.metrics import Metrics
from jumpd.resume.launcher import Launcher
from jumpd.tunnel.account import record_of
from jumpd.tunnel.registry import Tunnels

# The journal is rewritten no more often than this, and less often as tunnels multiply.
GAP = 0.05


class Crashes:
    def __init__(
        self,
        state: str,
        mode: str,
        tunnels: Tunnels,
        launcher: Launcher,
        history: HistoryWriter,
        metrics: Metrics,
    ) -> None:
        self._state, self._tunnels, self._history, self._metrics = state, tunnels, history, metrics
        self._journal, self._launcher = journal.Journal(state, launcher.name, mode), launcher
        self._is_run = mode == "private"
        self._changed = asyncio.Event()
        self._writing: asyncio.Future[None] | None = None
        tunnels.changed.subscribe(self._changed.set)
        what = f"jumpd (pid {os.getpid()}) crashed or was killed, or this machine went down."
        self._outcome = Outcome(Cause.DAEMON_DIED, f"{what} See its log, and connect again; {STILL_RUNNING}.")

    async def keep_journal(self) -> None:
        while True:
            self._changed.clear()
            records = [record_of(tunnel, self._outcome) for tunnel in self._tunnels if not tunnel.is_over]
            self._writing = asyncio.ensure_future(in_own_thread(partial(self._write, records)))
            await asyncio.shield(self._writing)
            await asyncio.sleep(GAP + len(records) / 1000)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(journal.REFRESH if records else None):
                    await self._changed.wait()

    def _write(self, records: list[Record]) -> None:
        try:
            self._journal.write(records)
        except OSError as error:
            warn_once("journal_not_saved", f"a crash would leave no record of its tunnels: {error.strerror}")

    async def stopped(self) -> None:
        """Call this once `keep_journal` has been cancelled."""
        with contextlib.suppress(OSError):
            async with asyncio.timeout(1):
                if self._writing:
                    await self._writing
                await in_own_thread(self._journal.remove)
                if self._launcher.has_untold:
                    await in_own_thread(partial(journal.note_stopped, self._state, self._launcher.name))

    async def recover(self, after: float = 0.0) -> None:
        """A process that is dying may close its connections a moment before it lets go of its journal."""
        await asyncio.sleep(after)
        self._launcher.dead.extend(await in_own_thread(partial(journal.stopped_daemons, self._state)))
        for path, records in await in_own_thread(self._move_to_history):
            self._launcher.dead.extend(journal.daemon_of(path))
            if self._is_run:
                continue
            log.error("daemon_died", tunnels=[record.id for record in records])
            # A run has reported its private daemon's crash already, so that fires no alert.
            if not path.endswith(".private"):
                self._metrics.crashed.set(time.time())
                for record in records:
                    self._metrics.tunnel_ended(record)

    def _move_to_history(self) -> list[tuple[str, list[Record]]]:
        """A private daemon leaves the journals in place, for a daemon whose metrics can show the crash."""
        found = []
        for path, records in journal.dead_journals(self._state):
            with contextlib.suppress(OSError):  # `why` still reads it where it is.
                if not self._is_run:
                    self._history.save(records)
                    os.unlink(path)
            found.append((path, records))
        return found
