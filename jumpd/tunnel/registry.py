"""All of a daemon's tunnels. Each record goes from here to the log, the metrics and the history."""

import asyncio
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from jumpd.core.causes import Cause, Failure, Record
from jumpd.net.descriptors import DescriptorStream
from jumpd.net.tasks import Tasks
from jumpd.report.history import History
from jumpd.report.log import log, warn_once
from jumpd.tunnel.request import Client, Request
from jumpd.tunnel.services import Services
from jumpd.tunnel.tunnel import Tunnel

SWEEP = 1.0
BATCH = 100
# Ended tunnels that may be waiting for their clients to read a reason. Past this, clients get none.
MAX_PARTING = 256


class Tunnels:
    def __init__(self, services: Services, history: History) -> None:
        self.services, self.history = services, history
        self.tasks = Tasks()
        self.watchers: list[Callable[[Record], None]] = []
        # Set once the daemon takes no new tunnels.
        self.refusal: Failure | None = None
        self.used_at = self._swept = services.clock.now()
        self._open: dict[Tunnel, None] = {}
        self._bytes_up = self._bytes_down = 0
        services.clock.subscribe(self._tick)

    def __len__(self) -> int:
        return len(self._open)

    def start(self, request: Request, client: Client) -> None:
        limit = self.services.config().limits.tunnels
        if self.refusal:
            request = replace(request, refusal=self.refusal)
        elif len(self._open) >= limit:
            what = f"jumpd is at its limit of {limit} tunnels. Close some, or raise limits.tunnels."
            request = replace(request, refusal=Failure(Cause.OVERLOADED, what))
        tunnel = Tunnel(self.services, request, client)
        self._open[tunnel] = None
        self.tasks.spawn(tunnel.run(partial(self._publish, tunnel)))

    def turn_away(self, failure: Failure) -> None:
        """Count a client that was refused before it could name a target."""
        self.services.pool.around.metrics.ended.labels(failure.cause).inc()
        warn_once("client_turned_away", failure.message)

    def _publish(self, tunnel: Tunnel, record: Record) -> None:
        del self._open[tunnel]
        if len(self.tasks) - len(self._open) > MAX_PARTING:
            tunnel.client.stderr_hidden = False
        self.used_at = self.services.clock.now()
        self._bytes_up += record.bytes_up
        self._bytes_down += record.bytes_down
        self.services.pool.around.metrics.ended.labels(record.cause).inc()
        (log.info if record.ordinary else log.warning)(
            "tunnel_ended",
            tunnel=record.id,
            target=record.target,
            route=record.route,
            cause=record.cause,
            message=record.message,
            seconds=record.duration_seconds,
            bytes_up=record.bytes_up,
            bytes_down=record.bytes_down,
        )
        # When a link dies, its tunnels end in one turn of the loop, and share their writes.
        self.history.unsaved.append(record)
        if len(self.history.unsaved) >= BATCH:
            self._save()
        else:
            asyncio.get_running_loop().call_soon(self._save)
        for watcher in self.watchers:
            watcher(record)

    def _save(self) -> None:
        try:
            self.history.save()
        except OSError as error:
            warn_once("history_not_saved", f"the history can't be written: {error.strerror}")

    def _tick(self, now: float) -> None:
        """EOF does not say whether a client has half closed or died. Its other descriptor does."""
        if now - self._swept >= SWEEP:
            self._swept = now
            for end in [tunnel.client.stream for tunnel in self._open if tunnel.client.stream.at_eof]:
                if isinstance(end, DescriptorStream) and not end.alive():
                    end.hang_up()

    def dismiss_all(self, outcome: Failure) -> None:
        for tunnel in list(self._open):
            tunnel.dismiss(outcome)

    def end_all(self, outcome: Failure) -> None:
        for tunnel in self._open:
            tunnel.end(outcome)

    def describe(self) -> dict[str, Any]:
        return {
            "tunnels": [tunnel.describe() for tunnel in self._open],
            "bytes_up": self._bytes_up + sum(tunnel.bytes_up for tunnel in self._open),
            "bytes_down": self._bytes_down + sum(tunnel.bytes_down for tunnel in self._open),
        }
