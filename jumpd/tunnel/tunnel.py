"""One tunnel, from its request to its record. `core/tunnel_state.py` decides how it ends."""

import asyncio
import contextlib
import itertools
import math
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from random import Random
from typing import Any

from jumpd.core import banner
from jumpd.core.address import Address, as_reached, parse_target
from jumpd.core.admission import LOGIN_TURNS
from jumpd.core.causes import CUTS, Cause, Failure, Outcome, Record
from jumpd.core.liveness import LinkState
from jumpd.core.routes import DIRECT
from jumpd.core.text import printable, span
from jumpd.core.tunnel_state import LINGER, Departure, TunnelLife, TunnelState
from jumpd.links.link import Link
from jumpd.net import sockets
from jumpd.net.clock import Alarm, Clock, timestamp
from jumpd.net.signal import Signal
from jumpd.net.stream import Stream
from jumpd.net.tasks import first
from jumpd.report.log import log, warn_once
from jumpd.report.metrics import Metrics
from jumpd.routing.plan import Plan
from jumpd.targets.monitor import Monitors, Probed, TargetMonitor
from jumpd.targets.replay import Opening
from jumpd.tunnel.connect import Opener
from jumpd.tunnel.connectors import Connection
from jumpd.tunnel.hold_log import HoldLog
from jumpd.tunnel.relay import Relay
from jumpd.tunnel.request import Client, Request

# More bytes than an idle ssh sends in the time that it takes to cut a link.
KEEPALIVES = 1024


class Tunnel:
    def __init__(
        self,
        request: Request,
        client: Client,
        opener: Opener,
        monitors: Monitors,
        hold_log: HoldLog,
        metrics: Metrics,
        clock: Clock,
        rng: Random,
    ) -> None:
        self.id = rng.randbytes(4).hex()
        self.request, self.client, self.life = request, client, TunnelLife()
        self._opener, self._monitors, self._hold_log = opener, monitors, hold_log
        self._metrics, self._clock, self._rng = metrics, clock, rng
        self._target = printable(f"{request.host}:{request.port}", 100)
        self._route = printable(request.options.via or "", 100)
        self._bastion = ""
        self._began = clock.real()
        self._ended = asyncio.Event()
        self.plan: Plan | None = None
        self.connection: Connection | None = None
        self._relay: Relay | None = None
        self._monitor: TargetMonitor | None = None
        self._linger: Alarm | None = None
        self._unsent = 0
        self.on_open: Callable[[], None] = lambda: None
        # Until the target has spoken: what to blame if the client gives up.
        self._unanswered: Callable[[], Failure | None] | None = None
        client.stream.on_close.append(self._client_closed)

    async def run(
        self, plan_for: Callable[[Address], Plan], publish: Callable[[Record], Awaitable[None]]
    ) -> None:
        try:
            await first(self._open(plan_for), self._until_ended())
        except Failure as failure:
            self.end(failure.outcome)
        except Exception as error:
            if isinstance(error, OSError) and error.errno in sockets.EXHAUSTED:
                self.end(sockets.out_of_descriptors().outcome)
            else:
                log.error("tunnel_crashed", tunnel=self.id, exc_info=error)
                self.end(Failure.internal(error).outcome)
        await self._until_ended()
        assert self.life.outcome is not None
        record = self.record(self.life.outcome)
        upstream = self.connection.stream if self.connection else None
        if upstream and not (record.ordinary and self._relay and self.client.stream.is_closed):
            upstream.abort(Failure(Cause(record.cause), record.message))
        record = replace(record, client=record.client or await self.client.identified())
        await publish(record)
        if self.client.stderr_hidden and not record.ordinary and not record.bytes_down:
            await self._tell_in_stream(record)
        await self.client.conclude(record)
        if upstream and not upstream.is_closed:
            with contextlib.suppress(TimeoutError):
                async with self._clock.timeout(LINGER):
                    await upstream.wait_closed()
            upstream.abort()

    # The beginning.

    async def _open(self, plan_for: Callable[[Address], Plan]) -> None:
        try:
            target = as_reached(parse_target(self.request.host, self.request.port))
        except ValueError as error:
            raise Failure(Cause.BAD_REQUEST, f"Bad target: {error}.") from None
        self._target = str(target)
        if self.request.refusal:
            raise self.request.refusal
        if self.client.admit:
            await self.client.admit()
        plan = self.plan = plan_for(target)
        self._route, deadline = plan.label, self._clock.now() + plan.settings.wait
        connection = await self._connect(plan, target, deadline)
        self._metrics.tunnel_opened(self._bastion, self._clock.real() - self._began)
        log.info(
            "tunnel_opened",
            tunnel=self.id,
            target=self._target,
            route=self._route,
            source=self.request.source,
        )
        self._tell_of_way(connection)
        self.on_open()
        self.client.opened()
        opening = Opening(self.client.stream, plan.settings.connect_timeout, deadline, self._clock, self._rng)
        self._unanswered = partial(opening.unanswered, target, self._link)
        while (sent := await opening.send(connection.stream, connection.gate, self._link)) is None:
            self.connection = None
            self.life.reopening()
            connection = await self._connect(plan, target, deadline)
        self._unanswered = None
        self._start_relay(plan, connection, sent)

    async def _connect(self, plan: Plan, target: Address, deadline: float) -> Connection:
        if self.client.stream.is_closed:
            raise Failure(Cause.CLIENT_GONE, "The client left before the tunnel was open.")
        connection = self.connection = await self._opener.connect(
            plan, target, deadline, lambda text: self.client.notice(text, event="progress")
        )
        self.life.opened()
        self._bastion = connection.bastion.hop.bastion if connection.bastion else DIRECT
        if connection.hold:
            connection.hold.report = self._report
        return connection

    def _tell_of_way(self, connection: Connection) -> None:
        for note in connection.passed_over:
            log.warning("way_passed_over", tunnel=self.id, target=self._target, message=note)
            self.client.notice(note)
        if connection.no_helper and warn_once("helper_unavailable", connection.no_helper):
            self.client.notice(connection.no_helper)

    def _start_relay(self, plan: Plan, connection: Connection, already_up: int) -> None:
        upstream, gate, client = connection.stream, connection.gate, self.client.stream
        self._monitor = monitor = self._monitors.join(gate, upstream)
        self._relay = relay = Relay(client, upstream, monitor)
        turns = itertools.count(1)

        def turn(data: bytes) -> bool:
            """Follow the target's side of the conversation, for as long as it may be an SSH login."""
            now, number = self._clock.now(), next(turns)
            is_ssh = number > 1 or banner.is_banner(data)
            if is_ssh and number == 1:
                gate.admission.banner_seen(now)
                if connection.guard == "none" and connection.link and plan.settings.probe:
                    probed = Probed(
                        client, connection.link, plan.settings.dead_after, self.client.tell_person
                    )
                    self._monitors.probe_for(monitor, upstream, probed)
            logging_in = is_ssh and number < LOGIN_TURNS and not upstream.is_closed
            gate.admission.login_moved(now, upstream) if logging_in else gate.login_ended(upstream)
            return logging_in

        upstream.on_close.append(self._upstream_closed)
        if upstream.is_closed:
            self._upstream_closed()
        relay.start(already_up, turn)

    def _report(self, event: str, text: str) -> None:
        hold = self.connection.hold if self.connection else None
        if event == "held" and hold and hold.since is not None:
            self.life.held(hold.since)
        elif event == "resumed":
            self.life.resumed(self._clock.real())
            self._metrics.resumes.labels("resumed").inc()
            if self._linger:
                self._linger.set(self._clock.now() + LINGER)
        self._hold_log.write(event, self.id, self._target, text)
        self.client.notice(f"{self._target}: {text}", event=event)

    # The end.

    def end(self, outcome: Outcome) -> None:
        self.life.end(outcome)
        self._check_ended()

    def dismiss(self, outcome: Outcome) -> None:
        """End without blame, as if the client had left. What it has written is still delivered."""
        client = self.client.stream
        if not client.is_closed:
            if not client.at_eof:
                self.life.dismissed(outcome)
            client.hang_up()

    @property
    def is_over(self) -> bool:
        return self.life.outcome is not None

    @property
    def lost_bytes(self) -> bool:
        """It has ended in a way that may have left some of the client's bytes behind."""
        cut = self.life.outcome is not None and self.life.outcome.cause in CUTS
        return self.bytes_up > 0 and (cut or self.life.silent_for > 0)

    @property
    def held(self) -> bool:
        """It has bytes to deliver once it is resumed, and the hold has a deadline of its own."""
        hold = self.connection and self.connection.hold
        return bool(hold and hold.since is not None and self.delivering)

    @property
    def client_finished(self) -> bool:
        return self.client.stream.at_eof

    @property
    def unsent(self) -> int:
        return self.connection.stream.undelivered if self.connection else 0

    @property
    def delivering(self) -> bool:
        """Some of what the client wrote has yet to leave, or has left on a link that is in doubt."""
        if self.connection is None or self.connection.stream.is_closed:
            return False
        return self.unsent > 0 or (self.link_in_doubt and self.client_finished and self.confirmed < math.inf)

    @property
    def link_in_doubt(self) -> bool:
        link = self._link()
        return link is not None and (link.late or link.failure is not None)

    @property
    def confirmed(self) -> float:
        """The bastion has all that left before this moment. A live client's keepalives are no loss."""
        link, negligible = self._link(), 0 if self.client_finished else KEEPALIVES
        return link.life.proven_until if link and link.life.in_flight > negligible else math.inf

    def _client_closed(self) -> None:
        client, link, connection = self.client.stream, self._link(), self.connection
        upstream = connection.stream if connection else None
        if (
            failure := client.failure
            or (upstream and upstream.failure)
            or (self._unanswered and self._unanswered())
        ):
            self.life.end(failure.outcome)
        # A link that has closed is not silent, whether or not a ping was under way at that moment.
        closed = link and link.failure and link.failure.cause in (Cause.BASTION_CLOSED, Cause.TARGET_RESET)
        silent = link and link.state is LinkState.SUSPECT and not closed
        silence = link.life.silence(self._clock.now()) if link and silent else 0.0
        finished = upstream is not None and (upstream.at_eof or upstream.is_closed)
        self.life.client_closed(Departure(client.at_eof, finished, str(link.hop) if link else "", silence))
        if upstream and upstream.is_closed:
            self.life.upstream_closed(None)
        elif upstream and self.life.state is TunnelState.CLOSING:
            self._unsent = upstream.unsent
            self._linger = Alarm(self._clock, lambda: self._stuck(upstream))
            self._linger.set(self._clock.now() + LINGER)
        self._check_ended()

    def _stuck(self, upstream: Stream) -> None:
        hold = self.connection.hold if self.connection else None
        moved, self._unsent = upstream.unsent < self._unsent, upstream.unsent
        if self._linger and (moved or (hold and hold.since is not None)):  # A hold has its own deadline.
            self._linger.set(self._clock.now() + LINGER)
            return
        what = f"{self._target} did not take the client's last bytes within {span(LINGER)}."
        upstream.abort(Failure(Cause.TARGET_SILENT, f"{what} Check the program there."))

    def _upstream_closed(self) -> None:
        assert self.connection is not None
        failure = self.connection.stream.failure
        self.life.upstream_closed(failure.outcome if failure else None)
        self._check_ended()

    def _check_ended(self) -> None:
        if self.life.state is TunnelState.ENDED:
            self._ended.set()
            if self._linger:
                self._linger.cancel()

    async def _until_ended(self) -> None:
        await self._ended.wait()

    async def _tell_in_stream(self, record: Record) -> None:
        """ssh prints the reason in a DISCONNECT even when it has discarded our stderr."""
        stream, clock, changed = self.client.stream, self._clock, Signal()
        stream.on_change = changed.fire

        async def wait(done: Callable[[], object], seconds: float) -> None:
            deadline = clock.now() + seconds
            while not (done() or stream.at_eof or stream.is_closed) and clock.now() < deadline:
                await clock.wait(changed, until=deadline)

        await wait(lambda: stream.inbox, banner.VERSION_WITHIN - record.duration_seconds)
        if banner.is_version(stream.inbox):
            stream.write(banner.disconnect_packet(record.sentence()))
            stream.write_eof()
            await wait(lambda: False, banner.DISCONNECT_LINGER)

    def record(self, outcome: Outcome) -> Record:
        """The record that it would leave if it ended now."""
        real, link = self._clock.real(), self._link()
        no_helper = self.connection.no_helper if self.connection and outcome.cause in CUTS else None
        return Record(
            id=self.id,
            target=self._target,
            route=self._route,
            cause=outcome.cause.value,
            message=printable(outcome.message, 2000),
            ended_at=timestamp(),
            bytes_up=self.bytes_up,
            bytes_down=self.bytes_down,
            duration_seconds=round(real - self._began, 3),
            resumes=self.life.resumes,
            silent_seconds=self.life.silent_for,
            held_seconds=round(self.life.time_held(real), 3),
            bastion=self._bastion,
            advice=no_helper or (link and link.advice) or "",
            client=self.request.program or self.client.program,
        )

    # For `status`.

    def _link(self) -> Link | None:
        return self.connection.link if self.connection else None

    @property
    def bytes_up(self) -> int:
        return self._relay.up.count if self._relay else 0

    @property
    def bytes_down(self) -> int:
        return self._relay.down.count if self._relay else 0

    def describe(self) -> dict[str, Any]:
        connection, real = self.connection, self._clock.real()
        probed = connection and self._monitor and self._monitor.guards(connection.stream)
        hold = connection.hold if connection and self.life.state is TunnelState.HELD else None
        notes = [*connection.passed_over, connection.no_helper] if connection else []
        return {
            "id": self.id,
            "target": self._target,
            "route": self._route,
            "bastion": self._bastion,
            "guard": "probe" if probed else connection.guard if connection else "none",
            "state": self.life.state.value,
            "source": self.request.source,
            "client": self.request.program or self.client.program,
            "age_seconds": round(real - self._began, 3),
            "bytes_up": self.bytes_up,
            "bytes_down": self.bytes_down,
            "held_seconds": round(self.life.time_held(real), 3),
            "hold_left_seconds": round(max(0.0, hold.time_left(real)), 1) if hold else None,
            "note": printable("; ".join(filter(None, notes)), 2000) or None,
        }
