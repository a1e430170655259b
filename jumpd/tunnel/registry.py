"""All of a daemon's tunnels. Each record goes from here to the log, the metrics and the history."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import Any

from jumpd.access.principal import GUEST_SHARE
from jumpd.config.schema import Config
from jumpd.core.address import Address
from jumpd.core.causes import Cause, Failure, Outcome, Record
from jumpd.net.clock import Alarm, timestamp
from jumpd.net.signal import Signal
from jumpd.net.tasks import Tasks, Work
from jumpd.report.log import log, warn_once
from jumpd.report.metrics import Metrics
from jumpd.routing.plan import Plan
from jumpd.targets.monitor import Monitors
from jumpd.tunnel.account import record_of, row_of
from jumpd.tunnel.connect import Opener
from jumpd.tunnel.hold_log import HoldLog
from jumpd.tunnel.redial import Holder
from jumpd.tunnel.request import Client, Request
from jumpd.tunnel.tunnel import Services, Tunnel

SWEEP = 1.0
NO_TARGET = "(no target)"
# Ended tunnels that may be waiting for their clients to read a reason. Past this, clients get none.
MAX_PARTING = 256


class Tunnels:
    def __init__(
        self,
        config: Callable[[], Config],
        opener: Opener,
        holder: Holder,
        save: Callable[[Record], Work[None]],
        metrics: Metrics,
    ) -> None:
        clock, rng = holder.clock, holder.rng
        self.config, self.clock, self.resolver = config, clock, holder.resolver
        self._save, self.metrics, self._rng = save, metrics, rng
        self._services = Services(opener, holder, Monitors(clock, metrics), HoldLog(clock), metrics)
        self.tasks = Tasks()
        self.watchers: list[Callable[[Record], None]] = []
        # Fires when the last tunnel has ended.
        self.emptied = Signal()
        # Fires when one is asked for, opens or ends.
        self.changed = Signal()
        # Set once the daemon takes no new tunnels.
        self.refusal: Failure | None = None
        self.used_at = clock.real()
        self._open: dict[Tunnel, None] = {}
        self._guests = self._bytes_up = self._bytes_down = 0
        self._sweep_alarm = Alarm(clock, self._sweep)

    def __len__(self) -> int:
        return len(self._open)

    def __iter__(self) -> Iterator[Tunnel]:
        return iter(list(self._open))

    def start(
        self,
        request: Request,
        client: Client,
        plan_for: Callable[[Request, Address], Plan],
        ended: Callable[[Tunnel, Record], None],
    ) -> Tunnel:
        tunnel = Tunnel(request, client, self._services)
        self._open[tunnel], tunnel.on_open = None, self.changed.fire
        self.changed.fire()
        self._guests += request.principal.guest
        self._sweep_alarm.set_by(self.clock.now() + SWEEP)
        self.tasks.spawn(self._run(tunnel, plan_for, ended))
        return tunnel

    async def _run(
        self,
        tunnel: Tunnel,
        plan_for: Callable[[Request, Address], Plan],
        ended: Callable[[Tunnel, Record], None],
    ) -> None:
        record = record_of(tunnel, await tunnel.run(plan_for))
        record = replace(record, client=record.client or await tunnel.client.identified())
        del self._open[tunnel]
        ended(tunnel, record)
        await self._publish(tunnel, record)
        await tunnel.conclude(record)

    def why_refuse(self, request: Request) -> Failure | None:
        return self.refusal or self._over_limit(request)

    def _over_limit(self, request: Request) -> Failure | None:
        limit = self.config().limits.tunnels
        if len(self._open) >= limit:
            return Failure(
                Cause.OVERLOADED,
                f"jumpd is at its limit of {limit} tunnels. Close some, or raise limits.tunnels.",
            )
        if request.principal.guest and self._guests >= (share := int(limit * GUEST_SHARE)):
            what = f"Guests have their share of {share} tunnels open."
            return Failure(
                Cause.OVERLOADED, f"{what} Close some, or ask jumpd's owner to raise limits.tunnels."
            )
        return None

    def turn_away(self, failure: Failure) -> Record | None:
        """Count a client that was refused before it could name a target. A repeat gets no record."""
        if not warn_once("client_turned_away", failure.message):
            self.metrics.ended.labels(failure.cause).inc()
            return None
        name = self._rng.randbytes(4).hex()
        record = Record(name, NO_TARGET, "", failure.cause.value, failure.message, timestamp(), 0, 0)
        self.metrics.tunnel_ended(record)
        for watcher in self.watchers:
            watcher(record)
        self.tasks.spawn(self._save(record))
        return record

    async def _publish(self, tunnel: Tunnel, record: Record) -> None:
        self.changed.fire()
        self._guests -= tunnel.request.principal.guest
        if len(self.tasks) - len(self._open) > MAX_PARTING:
            tunnel.client.stderr_hidden = False
        self.used_at = self.clock.real()
        self._bytes_up += record.bytes_up
        self._bytes_down += record.bytes_down
        self.metrics.tunnel_ended(record)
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
        for watcher in self.watchers:
            watcher(record)
        if not self._open:
            self._sweep_alarm.cancel()
            self.emptied.fire()
        await self._save(record)

    def _sweep(self) -> None:
        """EOF does not say whether a client has half closed or died. Its other descriptor does, if asked."""
        self._sweep_alarm.set(self.clock.now() + SWEEP)
        for stream in [tunnel.client.stream for tunnel in self._open if tunnel.client.stream.at_eof]:
            if not stream.alive():
                stream.hang_up()

    def end_all(self, outcome: Outcome) -> None:
        for tunnel in self:
            tunnel.end(outcome)

    def describe(self, among: Iterable[Tunnel] | None = None) -> dict[str, Any]:
        return {
            "tunnels": [row_of(tunnel) for tunnel in among or self._open if not tunnel.is_over],
            "bytes_up": self._bytes_up + sum(tunnel.bytes_up for tunnel in self._open),
            "bytes_down": self._bytes_down + sum(tunnel.bytes_down for tunnel in self._open),
        }
