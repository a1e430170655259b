"""One tunnel, from its request to its record. `core/tunnel_state.py` decides how it ends."""

import asyncio
import contextlib
import itertools
import math
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from jumpd.core import banner
from jumpd.core.address import Address, as_reached, parse_target
from jumpd.core.admission import LOGIN_TURNS
from jumpd.core.causes import CUTS, ORDINARY, Cause, Failure, Outage, Outcome, Place, Record
from jumpd.core.dial_budget import Need
from jumpd.core.liveness import LinkState
from jumpd.core.patience import Patience, Trouble
from jumpd.core.retries import Retries
from jumpd.core.text import printable, span
from jumpd.core.tunnel_state import LINGER, Departure, TunnelLife, TunnelState
from jumpd.links.link import Link
from jumpd.net import sockets
from jumpd.net.clock import Alarm, timestamp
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
from jumpd.tunnel.hold import Hold
from jumpd.tunnel.hold_log import HoldLog
from jumpd.tunnel.redial import Holder
from jumpd.tunnel.relay import Relay
from jumpd.tunnel.request import Client, Request

# More bytes than an idle ssh sends in the time that it takes to cut a link.
KEEPALIVES = 1024
# Plain ssh loses a longer backlog too, since the server's next window adjustment resets its closed socket.
SSH_BACKLOG = 128 * 1024
# A target that hangs up this soon after a resume had done so during the hold.
JUST_RESUMED = 2.0


class Services(NamedTuple):
    """What all tunnels work with."""

    opener: Opener
    holder: Holder
    monitors: Monitors
    hold_log: HoldLog
    metrics: Metrics


class Tunnel:
    def __init__(self, request: Request, client: Client, services: Services) -> None:
        self._services, self._clock = services, (clock := services.holder.clock)
        self.id = services.holder.rng.randbytes(4).hex()
        self.request, self.client, self.life, self._patience = request, client, TunnelLife(), Patience()
        self._target = printable(f"{request.host}:{request.port}", 100)
        self._route = printable(request.options.via or "", 100)
        self._bastion = ""
        self._run = request.context.run.pid if request.context and request.context.run else None
        self._began = request.began or clock.real()
        self._ended = asyncio.Event()
        self.plan: Plan | None = None
        self.connection: Connection | None = None
        self._relay: Relay | None = None
        self._monitor: TargetMonitor | None = None
        self._linger: Alarm | None = None
        self._unsent, self._dismissed = 0, False
        # Its client was OpenSSH's ssh, which waits for the server's word on what it wants delivered.
        self.ssh_exited = False
        # What it waits for while it opens, and a hint on how it ended.
        self._waits_for: Failure | None = None
        self._hint = ""
        self.on_open: Callable[[], None] = lambda: None
        # Until the target has spoken: what to blame if the client gives up.
        self._unanswered: Callable[[], Failure | None] | None = None
        client.stream.on_close.append(self._client_closed)

    async def run(
        self, plan_for: Callable[[Request, Address], Plan], publish: Callable[[Record], Awaitable[None]]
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
        if hop := self.life.outcome.hop:
            self._patience.blame(hop, self._clock.real() if self.connection else self._began)
        record = self.record(self.client.broke_off() or self.life.outcome)
        upstream = self.connection.stream if self.connection else None
        if upstream and not (record.ordinary and self._relay and self.client.stream.is_closed):
            upstream.abort(Failure(Cause(record.cause), record.message))
        record = replace(record, client=record.client or await self.client.identified())
        await publish(record)
        if self.client.stderr_hidden and not record.ordinary and not record.bytes_down:
            await self._send_disconnect(record)
        await self.client.conclude(record)
        if upstream and not upstream.is_closed:
            with contextlib.suppress(TimeoutError):
                async with self._clock.timeout(LINGER):
                    await upstream.wait_closed()
            upstream.abort()

    # The beginning.

    async def _open(self, plan_for: Callable[[Request, Address], Plan]) -> None:
        self._read_target()
        if self.request.refusal:
            raise self.request.refusal
        if self.client.admit:
            await self.client.admit()
        if self.request.follow:
            self.request = await self.request.follow(self.request)
        target = self._read_target()
        replan = partial(plan_for, self.request, target)
        plan = self.plan = replan()
        target = Address(self.request.address or target.host, target.port)
        self._route, settings = plan.label, plan.settings
        retries = Retries(self._clock.now(), settings.wait, settings.open_patience)
        waiting = partial(self._waiting, retries)

        async def connect(need: Need) -> Connection:
            if self.client.stream.is_closed:
                raise Failure(Cause.CLIENT_GONE, "The client left before the tunnel was open.")
            attempt = replace(plan, need=need)
            connection = await self._services.opener.connect(attempt, target, retries, waiting)
            self.connection = connection
            self.life.opened()
            self._bastion, self._waits_for = connection.label, None
            self._patience.cleared(self._clock.real())
            Hold(self._services.holder, self._patience, connection, plan, replan, self._report)
            return connection

        connection = await connect(Need.ASKED)
        self._services.metrics.tunnel_opened(self._bastion, self._clock.real() - self._began)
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
        rng = self._services.holder.rng
        opening = Opening(self.client.stream, settings.connect_timeout, retries, waiting, self._clock, rng)
        self._unanswered = partial(opening.unanswered, target, self._link)

        async def send(connection: Connection) -> int | None:
            try:
                return await opening.send(connection.stream, connection.gate, self._link)
            except Failure as failure:
                helper, stream = connection.helper, connection.resumable
                raise (helper and stream and helper.blame(stream)) or failure from None

        while (sent := await send(connection)) is None:
            self.connection = None
            self.life.reopening()
            connection = await connect(Need.RETRY)
        if self._waits_for and self._patience.state is Trouble.CARRIED:
            self._patience.cleared(self._clock.real())
        self._unanswered = self._waits_for = None
        self._start_relay(plan, connection, sent)

    def _read_target(self) -> Address:
        try:
            target = as_reached(parse_target(self.request.host, self.request.port))
        except ValueError as error:
            raise Failure(Cause.BAD_REQUEST, f"Bad target: {error}.") from None
        self._target = str(target)
        return target

    def _waiting(self, retries: Retries, failure: Failure) -> None:
        """`wait` was asked for, so it is only progress. An outage is news."""
        news = failure.outage and retries.patience > retries.wait
        if news or (failure.hop and failure.outage):
            place = failure.hop or Place(self._target, self._bastion)
            self._patience.blame(place, self._clock.real() if self._patience.outages else self._began)
        if not (self._waits_for and self._waits_for.cause is failure.cause):
            left = span(max(0.0, retries.deadline(failure) - self._clock.now()))
            text = f"waiting up to {left}: {failure.evidence.rstrip('.')}"
            self.client.notice(text, event="waiting" if news else "progress")
        self._waits_for = failure

    def _tell_of_way(self, connection: Connection) -> None:
        for note in connection.passed_over:
            log.warning("way_passed_over", tunnel=self.id, target=self._target, message=note)
            self.client.notice(note)
        if connection.no_helper and warn_once("helper_unavailable", connection.no_helper):
            self.client.notice(connection.no_helper)

    def _start_relay(self, plan: Plan, connection: Connection, already_up: int) -> None:
        upstream, gate, client = connection.stream, connection.gate, self.client.stream
        self._monitor = monitor = self._services.monitors.join(gate, upstream)
        self._relay = relay = Relay(client, upstream, monitor)
        turns = itertools.count(1)

        def turn(data: bytes) -> bool:
            """Follow the target's side of the conversation, for as long as it may be an SSH login."""
            now, number = self._clock.now(), next(turns)
            is_ssh = number > 1 or banner.is_banner(data)
            if is_ssh and number == 1:
                gate.admission.banner_seen(now)
                if connection.guard == "none" and connection.link and plan.settings.probe:
                    probed = Probed(client, connection.link, plan.settings, self.client.tell_person)
                    self._services.monitors.probe_for(monitor, upstream, probed)
            logging_in = is_ssh and number < LOGIN_TURNS and not upstream.is_closed
            gate.admission.login_moved(now, upstream) if logging_in else gate.login_ended(upstream)
            return logging_in

        upstream.on_close.append(self._upstream_closed)
        if upstream.is_closed:
            self._upstream_closed()
        relay.down.on_eof, relay.up.on_eof = self._target_hung_up, self._let_go
        relay.start(already_up, turn)

    def _let_go(self) -> None:
        if self.connection and (link := self.connection.carrier):
            link.let_go(self.connection.stream)
        self._note_ssh_exit()
        # What an ssh leaves queued, as after Ctrl-C, would only keep the line and the remote command busy.
        if self.connection and self.ssh_exited:
            self.connection.stream.drop_backlog(SSH_BACKLOG)

    def _note_ssh_exit(self) -> None:
        """An ssh never half closes, so the end of its stream is its exit, unless jumpd caused it."""
        if not (self.is_over or self._dismissed):
            self.ssh_exited = self._from_openssh

    def _target_hung_up(self) -> None:
        """sshd leaves the hanging up to its client, unless it has given that client up."""
        patience, connection = self._patience, self.connection
        if (
            patience.resumes
            and connection
            and connection.gate.admission.speaks_ssh
            and not self.client_finished
        ):
            ended = patience.outages[-1].ended
            if ended is None or self._clock.real() - ended < JUST_RESUMED:
                advice = "If its sshd has ClientAliveInterval, raise ClientAliveCountMax there."
                self._hint = f"{self._target} hung up during the hold. {advice}"
                self.client.notice(self._hint)

    def _report(self, event: str, text: str) -> None:
        if event == "resumed":
            self._services.metrics.resumes.labels("resumed").inc()
            if self._linger:
                self._linger.set(self._clock.now() + LINGER)
        self._services.hold_log.write(event, self.id, self._target, text)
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
                self._dismissed = True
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
        return self._patience.held and self.delivering

    @property
    def client_finished(self) -> bool:
        return self.client.stream.at_eof

    @property
    def may_hold_more(self) -> bool:
        """An ssh that lives on and has sent in bulk may be quiet only because its server's window is full."""
        return self._from_openssh and not self.ssh_exited and self.bytes_up > SSH_BACKLOG

    @property
    def _from_openssh(self) -> bool:
        return self._relay is not None and banner.is_openssh(self._relay.up.head)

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
        self._note_ssh_exit()
        # A link that has closed is not silent, whether or not a ping was under way at that moment.
        closed = link and link.failure and link.failure.cause in (Cause.BASTION_CLOSED, Cause.TARGET_RESET)
        silent = link and link.state is LinkState.SUSPECT and not closed
        silence = link.life.silence(self._clock.now()) if link and silent else 0.0
        finished = upstream is not None and (upstream.at_eof or upstream.is_closed)
        hop, obstacle = str(link.hop) if link else "", self._waits_for.evidence if self._waits_for else ""
        self.life.client_closed(Departure(client.at_eof, finished, hop, silence, obstacle))
        if upstream and upstream.is_closed:
            self.life.upstream_closed(None)
        elif upstream and self.life.state is TunnelState.CLOSING:
            self._let_go()
            self._unsent = upstream.unsent
            self._linger = Alarm(self._clock, lambda: self._stuck(upstream))
            self._linger.set(self._clock.now() + LINGER)
        self._check_ended()

    def _stuck(self, upstream: Stream) -> None:
        moved, self._unsent = upstream.unsent < self._unsent, upstream.unsent
        if self._linger and (moved or self._patience.held):  # A hold has its own deadline.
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

    async def _send_disconnect(self, record: Record) -> None:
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
        real = self._clock.real()
        no_helper = self.connection.no_helper if self.connection and outcome.cause in CUTS else None
        return Record(
            id=self.id,
            target=self._target,
            route=self._route,
            cause=outcome.cause.value,
            message=printable((outcome.cause in ORDINARY and self._hint) or outcome.message, 2000),
            ended_at=timestamp(),
            bytes_up=self.bytes_up,
            bytes_down=self.bytes_down,
            duration_seconds=round(real - self._began, 3),
            resumes=self._patience.resumes,
            silent_seconds=self.life.silent_for,
            held_seconds=round(self._patience.time_held(real), 3),
            bastion=self._bastion,
            advice=self._hint or no_helper or "",
            client=self.request.program or self.client.program,
            outages=self.outages,
            alias=self.request.alias,
            run=self._run,
        )

    @property
    def outages(self) -> list[Outage]:
        epoch = time.time() - self._clock.real()
        return [
            Outage(
                hop=printable(one.place.name),
                bastion=one.place.bastion,
                began_at=timestamp(epoch + one.began),
                ended_at=None if one.ended is None else timestamp(epoch + one.ended),
            )
            for one in self._patience.outages
        ]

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
        held = self._patience.held and self.life.state is TunnelState.OPEN
        notes = [*connection.passed_over, connection.no_helper] if connection else []
        notes += [f"waiting: {self._waits_for.evidence}"] if self._waits_for else []
        return {
            "id": self.id,
            "target": self._target,
            "alias": self.request.alias,
            "run": self._run,
            "route": self._route,
            "bastion": self._bastion,
            "guard": "probe" if probed else connection.guard if connection else "none",
            "state": "held" if held else self.life.state.value,
            "source": self.request.source,
            "client": self.request.program or self.client.program,
            "age_seconds": round(real - self._began, 3),
            "bytes_up": self.bytes_up,
            "bytes_down": self.bytes_down,
            "held_seconds": round(self._patience.time_held(real), 3),
            "hold_left_seconds": round(max(0.0, self._patience.deadline - self._clock.now()), 1)
            if held
            else None,
            "outages": self.outages,
            "note": printable("; ".join(filter(None, notes)), 2000) or None,
        }
