"""One tunnel's life, from its request to its record. The first cause wins."""

import asyncio
import contextlib
import itertools
import secrets
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from jumpd.core import banner
from jumpd.core.address import parse_target
from jumpd.core.causes import Cause, Failure, Record
from jumpd.core.liveness import SUSPECT_MARGIN
from jumpd.core.text import printable, span
from jumpd.links.link import Link
from jumpd.net import sockets
from jumpd.net.tasks import first
from jumpd.report.log import log, warn_once
from jumpd.resume.session import Resumer
from jumpd.resume.stream import HelperStream
from jumpd.targets.monitor import Sentry
from jumpd.tunnel.last_leg import Opened
from jumpd.tunnel.opener import Opener
from jumpd.tunnel.relay import Relay
from jumpd.tunnel.replay import Handshake
from jumpd.tunnel.request import Client, Request, make_plan
from jumpd.tunnel.services import Services

# How long a target that has stopped reading may keep the last bytes of a client that has left.
LINGER = 300.0


class Tunnel:
    def __init__(self, services: Services, request: Request, client: Client) -> None:
        self.id = secrets.token_hex(4)
        self.client = client
        self._services, self._clock, self._request = services, services.clock, request
        self._target = printable(f"{request.host}:{request.port}", 100)
        self._route = printable(request.choices.via or "", 100)
        self._began = self._clock.now()
        self._outcome: asyncio.Future[Failure] = asyncio.Future()
        self._opened: Opened | None = None
        self._relay: Relay | None = None
        self._sentry: Sentry | None = None
        self._resumer: Resumer | None = None
        self._silent_for = 0.0
        # The ordinary cause that stands if what the client wrote before it left gets through.
        self._parting: Failure | None = None
        client.stream.on_close.append(self._client_closed)

    # The end.

    def end(self, outcome: Failure) -> None:
        if not self._outcome.done():
            self._outcome.set_result(outcome)

    def dismiss(self, outcome: Failure) -> None:
        """End without blame, as if the client had left, once what it has written is under way."""
        client = self.client.stream
        if not client.is_closed and not (self._opened and self._opened.stream.unsent):
            self._parting = outcome
            client.hang_up()

    def _client_closed(self) -> None:
        opened, link = self._opened, self._link
        silence = link.life.silence(self._clock.now()) if link and link.suspect else 0.0
        self._parting = self._parting or self._ordinary()
        if self.client.stream.failure or opened is None or opened.stream.is_closed:
            self.end(self.client.stream.failure or (opened and opened.stream.failure) or self._parting)
        elif link and silence >= SUSPECT_MARGIN and not opened.stream.at_eof:
            self._silent_for = round(silence, 1)
            what = f"The client left while {link.hop} had not answered for {span(silence)}."
            self.end(
                Failure(Cause.CLIENT_GONE, f"{what} Its last bytes may not have arrived; check your network.")
            )
        else:
            # Only the upstream's close shows that the client's last bytes arrived, so that decides.
            what = f"{self._target} did not take the client's last bytes within {span(LINGER)}."
            stuck = Failure(Cause.TARGET_SILENT, f"{what} Check the program there.")
            timer = asyncio.get_running_loop().call_later(LINGER, opened.stream.abort, stuck)
            self._outcome.add_done_callback(lambda _: timer.cancel())

    def _upstream_closed(self) -> None:
        assert self._opened is not None
        if outcome := self._opened.stream.failure or (
            self._parting if self.client.stream.is_closed else None
        ):
            self.end(outcome)

    def _ordinary(self) -> Failure:
        if self._opened is None:
            return Failure(Cause.CLIENT_GONE, "The client left before the tunnel was open.")
        if self._opened.stream.at_eof or self._opened.stream.is_closed or self.client.stream.at_eof:
            return Failure(Cause.FINISHED, "The stream closed.")
        return Failure(Cause.CLIENT_GONE, "The client left.")

    async def run(self, publish: Callable[[Record], None]) -> None:
        try:
            await first(self._begin(), self._interrupted())
        except Failure as failure:
            self.end(failure)
        except Exception as error:
            if isinstance(error, OSError) and error.errno in sockets.EXHAUSTED:
                self.end(sockets.out_of_descriptors())
            else:
                log.error("tunnel_crashed", tunnel=self.id, exc_info=error)
                self.end(Failure.internal(error))
        record = self._record(await self._outcome)
        publish(record)
        upstream = self._opened.stream if self._opened else None
        if upstream and not (record.ordinary and self._relay and self.client.stream.is_closed):
            upstream.abort(self._outcome.result())
        if self.client.stderr_hidden and not record.ordinary and not record.bytes_down:
            await self._tell_in_stream(record)
        await self.client.conclude(record)
        if upstream and not upstream.is_closed:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LINGER):
                    await upstream.wait_closed()
            upstream.abort()

    async def _interrupted(self) -> None:
        await asyncio.shield(self._outcome)

    async def _tell_in_stream(self, record: Record) -> None:
        end, clock = self.client.stream, self._clock

        def over(deadline: float) -> bool:
            return end.at_eof or end.is_closed or clock.now() > deadline

        await clock.until(lambda: end.inbox or over(self._began + banner.VERSION_WITHIN))
        if banner.is_version(end.inbox):
            end.write(banner.disconnect_packet(record.sentence()))
            end.write_eof()
            told = clock.now()
            await clock.until(lambda: over(told + banner.DISCONNECT_LINGER))

    def _record(self, outcome: Failure) -> Record:
        return Record(
            id=self.id,
            target=self._target,
            route=self._route,
            cause=outcome.cause.value,
            message=outcome.message,
            ended_at=datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z"),
            bytes_up=self.bytes_up,
            bytes_down=self.bytes_down,
            duration_seconds=round(self._clock.now() - self._began, 3),
            resumes=self._resumer.count if self._resumer else 0,
            silent_seconds=self._silent_for,
        )

    # The beginning.

    async def _begin(self) -> None:
        request, services, client = self._request, self._services, self.client
        try:
            target = parse_target(request.host, request.port)
        except ValueError as error:
            raise Failure(Cause.BAD_REQUEST, f"Bad target: {error}.") from None
        self._target = str(target)
        if request.refusal:
            raise request.refusal
        plan = make_plan(services.config(), services.defaults, target, request.choices, request.guest)
        self._route, self._settings = plan.label, plan.settings
        opener = Opener(services, plan, target, request.context)

        async def connect() -> Opened:
            self._opened = None
            if client.stream.is_closed:
                raise self._ordinary()
            self._opened = opened = await opener.open(lambda text: client.notice(text, progress=True))
            self._equip(opened)
            return opened

        opened = await connect()
        services.pool.around.metrics.open_duration.observe(self._clock.now() - self._began)
        log.info(
            "tunnel_opened", tunnel=self.id, target=self._target, route=self._route, source=request.source
        )
        client.opened()
        sent = await Handshake(
            client.stream, self._clock, plan.settings.connect_timeout, opener.wait_until
        ).run(opened, connect)
        assert self._opened is not None
        self._start_relay(self._opened, sent)

    def _equip(self, opened: Opened) -> None:
        if opened.no_helper and warn_once("helper_unavailable", opened.no_helper):
            self.client.notice(opened.no_helper)
        if isinstance(opened.stream, HelperStream) and self._settings.resume:
            pool, context = self._services.pool, self._request.context
            self._resumer = Resumer(
                opened.stream, pool, opened.ways_back, context, self._settings, self._report
            )

    def _report(self, event: str, text: str) -> None:
        log.info(f"tunnel_{event}", tunnel=self.id, target=self._target, message=text)
        self.client.notice(f"{self._target}: {text}")

    def _start_relay(self, opened: Opened, already_up: int) -> None:
        upstream, approach = opened.stream, opened.approach
        self._sentry = sentry = self._services.sentries.join(approach, upstream)
        self._relay = relay = Relay(self.client.stream, upstream, sentry)

        turns = itertools.count(1)

        def turn(data: bytes) -> bool:
            if not relay.down.count:
                if not banner.is_banner(data):
                    approach.login_ended(upstream)
                    return False
                approach.greeted()
                if opened.link and self._settings.probe and not isinstance(upstream, HelperStream):
                    sentry.protect(upstream, self.client.stream, opened.link, self._settings.dead_after)
            return approach.login_turn(upstream, next(turns))

        if upstream.is_closed:
            self._upstream_closed()
        upstream.on_close.append(self._upstream_closed)
        relay.start(already_up, turn)

    # For `status`.

    @property
    def _link(self) -> Link | None:
        return self._opened.current_link if self._opened else None

    @property
    def bytes_up(self) -> int:
        return self._relay.up.count if self._relay else 0

    @property
    def bytes_down(self) -> int:
        return self._relay.down.count if self._relay else 0

    def _guard(self) -> str:
        opened = self._opened
        if opened is None:
            return "none"
        if isinstance(opened.stream, HelperStream):
            return "helper"
        if opened.link is None:
            return "tcp"
        return "probe" if self._sentry and self._sentry.guards(opened.stream) else "none"

    def describe(self) -> dict[str, Any]:
        left = self._resumer.time_left if self._resumer else None
        return {
            "id": self.id,
            "target": self._target,
            "route": self._route,
            "guard": self._guard(),
            "state": "opening" if self._opened is None else "open" if left is None else "held",
            "source": self._request.source,
            "age_seconds": round(self._clock.now() - self._began, 3),
            "bytes_up": self.bytes_up,
            "bytes_down": self.bytes_down,
            "hold_left_seconds": None if left is None else round(left, 1),
            "note": printable(self._opened.no_helper, 1000)
            if self._opened and self._opened.no_helper
            else None,
        }
