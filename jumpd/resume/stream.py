"""Our end of a tunnel through the helper: an End that stays the same while its links come and go."""

import asyncio
import json
import secrets
from collections.abc import Callable
from typing import Any

from jumpd.config.schema import Supervise
from jumpd.core.address import Address
from jumpd.core.causes import STILL_RUNNING, Cause, Failure
from jumpd.core.text import span
from jumpd.links.link import Link, connect_failure
from jumpd.net.clock import Clock
from jumpd.net.stream import Stream
from jumpd.resume import protocol
from jumpd.resume.launcher import Helper
from jumpd.resume.protocol import Flow, Parser, ProtocolError, frame

# A little over OpenSSH's 2 MiB. A stalled tunnel holds this much in each direction.
WINDOW = 2560 * 1024
# What may wait beyond the helper's window before the client is held back.
OVERHANG = 256 * 1024


class _Attachment:
    """Reads one channel to the helper. Once it is replaced, it reports to nobody."""

    def __init__(self, stream: "HelperStream", channel: Stream, link: Link, began: float) -> None:
        self.stream: HelperStream | None = stream
        self.channel, self.link, self.began = channel, link, began
        self.parser = Parser()
        self.ready = False
        self.settled = asyncio.Event()

    def data(self, data: bytes) -> None:
        if self.stream:
            self.stream.take(self, data)

    def eof(self) -> None:
        self.channel.abort()

    def closed(self) -> None:
        self.settled.set()
        if self.stream:
            self.stream.lose(self)

    def writable(self) -> None:
        if self.stream:
            self.stream.pump()


class HelperStream(Stream):
    def __init__(
        self, helper: Helper, link: Link, target: Address, settings: Supervise, clock: Clock
    ) -> None:
        super().__init__()
        self._helper, self._target, self._settings, self._clock = helper, target, settings, clock
        # The link that last carried the stream.
        self.link = link
        self.path = helper.path
        # Turning `resume` on must never cut a tunnel sooner than leaving it off would.
        self.patience = max(settings.resume, settings.dead_after)
        # Set by whoever resumes the stream. They get the link's failure, or None if it is only suspect.
        self.on_trouble: Callable[[Failure | None], None] | None = None
        self._name = secrets.token_hex(8)
        self._flow = Flow()
        self._attachment: _Attachment | None = None
        self._attempts = 0
        self._loop = asyncio.get_running_loop()
        self._beat: asyncio.TimerHandle | None = None
        self._pump_due = self._closing = self._was_full = self._whole = False

    @property
    def attached(self) -> bool:
        return self._attachment is not None and self._attachment.ready

    @property
    def answer_due(self) -> bool:
        """We have greeted the helper, and neither it nor that link has been silent for `dead_after`.

        On a crowded link the answer queues behind other tunnels' data, which is no outage.
        """
        attachment, dead_after = self._attachment, self._settings.dead_after
        if attachment is None or attachment.ready or attachment.link.blame(dead_after):
            return False
        return attachment.link.life.proven_until - max(attachment.began, self._helper.heard) < dead_after

    async def open(self, channel: Stream) -> None:
        """Have the helper connect to the target."""
        settings = self._settings
        order = {
            "host": "" if self.link.hop.is_target else self._target.host,
            "port": self._target.port,
            "hold": settings.resume,
            "dead_after": settings.dead_after,
            "timeout": settings.connect_timeout,
        }
        try:
            await self.attach_to(channel, self.link, open=order)
            if self.failure and not self._flow.received:
                raise self.failure
        except BaseException:
            self.abort()
            raise
        self._keep_time()

    async def attach_to(self, channel: Stream, link: Link, **more: Any) -> None:
        """Go on over this channel. Returns when the helper has answered or the channel has closed."""
        # The old one is dropped first, so that no byte arrives after we have said how many we have.
        if old := self._detach():
            old.abort()
        self._attachment = attachment = _Attachment(self, channel, link, self._clock.now())
        self._attempts += 1
        hello = {
            "secret": self._helper.secret,
            "stream": self._name,
            "attempt": self._attempts,
            "link": link.born,
        }
        channel.write(
            frame(protocol.HELLO, json.dumps(hello | {"received": self._flow.received} | more).encode())
        )
        link.guard(channel, self._settings, self.patience, self._suspected)
        channel.attach(attachment)
        await attachment.settled.wait()

    def _detach(self) -> Stream | None:
        attachment, self._attachment = self._attachment, None
        if attachment is None:
            return None
        attachment.stream = None
        attachment.settled.set()
        return attachment.channel

    def _suspected(self) -> None:
        if self.on_trouble and self.attached:
            self.on_trouble(None)

    # From the attachment.

    def lose(self, attachment: _Attachment) -> None:
        self._detach()
        failure = attachment.channel.failure or self._helper_failure("closed the tunnel unasked")
        if self.on_trouble:
            self.on_trouble(failure)
        else:
            self.abort(failure)

    def take(self, attachment: _Attachment, data: bytes) -> None:
        self._helper.heard = self._clock.now()
        try:
            for kind, payload in attachment.parser.feed(data):
                if not attachment.stream:
                    return
                if kind == protocol.END:
                    self._told(json.loads(payload))
                elif attachment.ready:
                    self._receive(kind, payload)
                elif kind == protocol.READY and len(payload) == protocol.OFFSET.size:
                    self._flow.rewind(*protocol.OFFSET.unpack(payload))
                    attachment.ready, self.link = True, attachment.link
                    attachment.settled.set()
                    self._acknowledge()
                else:
                    raise ProtocolError("a frame out of place")
        except (ProtocolError, ValueError, KeyError, TypeError) as error:
            self.abort(self._helper_failure(f"broke the protocol ({error})"))
        self._demand_changed()

    def _receive(self, kind: int, payload: bytes) -> None:
        self._flow.receive(kind, payload)
        if kind == protocol.DATA and not self._closing:
            self._arrived(payload)
        elif kind == protocol.EOF:
            self._ended()

    def _told(self, end: dict[str, str]) -> None:
        reason, detail, hop = end["reason"], f"{end['detail']:.200}", self.link.hop
        if reason == "closed":
            self._whole = True
            self.abort()
        elif reason == "unconnected":
            self.abort(connect_failure(self._target, detail, str(hop)))
        elif reason == "reset":
            what = f"{self._target} reset the connection from {hop}."
            self.abort(
                Failure(Cause.TARGET_RESET, f"{what} It may have rebooted; check the command's state.")
            )
        elif reason == "silent":
            what = f"{self._target} has not answered {hop} for {span(self._settings.dead_after)}."
            self.abort(
                Failure(Cause.TARGET_SILENT, f"{what} Check that host and its network; {STILL_RUNNING}.")
            )
        elif detail == "too many tunnels":
            self.abort(Failure(Cause.OVERLOADED, f"The helper on {hop} is full. Open fewer tunnels."))
        else:
            self.abort(self._helper_failure(f"no longer holds this tunnel ({detail})"))

    def _helper_failure(self, what: str) -> Failure:
        return Failure(
            Cause.RESUME_FAILED, f"The helper on {self.link.hop} {what}. Start again; {STILL_RUNNING}."
        )

    # To the helper.

    def _acknowledge(self) -> None:
        if self._attachment and self._attachment.ready:
            self._grant()
            self._attachment.channel.write(self._flow.ack())

    def _grant(self) -> None:
        if self._closing or not self._paused:
            self._flow.grant(WINDOW)

    def _keep_time(self) -> None:
        if self.is_closed:
            return
        interval = protocol.beat_interval(self._settings.resume or self._settings.dead_after)
        self._beat = self._loop.call_later(interval, self._keep_time)
        life = self.link.life
        if self._attachment is None or not self._attachment.ready:
            return
        if self.link.late or life.silence(self._clock.now()) > 2 * life.interval:
            self._helper.heard = self._clock.now()  # The link's trouble is not the helper's.
        if life.proven_until - self._helper.heard > self._settings.dead_after + interval:
            self.abort(self._helper_failure("has stopped answering"))
        elif not self._attachment.channel.unsent:
            self._acknowledge()

    def _demand_changed(self) -> None:
        # Once a turn of the loop, so that one acknowledgement covers many packets.
        if not self._pump_due:
            self._pump_due = True
            self._loop.call_soon(self.pump)

    def pump(self) -> None:
        self._pump_due = False
        if not (self._attachment and self._attachment.ready):
            return
        channel, flow = self._attachment.channel, self._flow
        self._grant()
        if flow.ack_due:
            channel.write(flow.ack())
        while not (channel.full or channel.is_closed) and (data := flow.next_frame()):
            channel.write(data)
        if self._closing and flow.all_acked:
            self._whole = True
            self.abort()
        elif self._was_full and not self._over():
            self._was_full = False
            self._drained()

    # As an End.

    def _over(self) -> bool:
        return self._flow.credit < -OVERHANG or self._flow.kept > WINDOW + OVERHANG

    @property
    def full(self) -> bool:
        return self._was_full

    @property
    def unsent(self) -> int:
        return 0 if self._flow.all_sent else self._flow.kept

    def write(self, data: bytes) -> None:
        if not (self._flow.finished or self.is_closed):
            self._flow.send(data)
            self._was_full |= self._over()
            self._demand_changed()

    def write_eof(self) -> None:
        self._flow.finish()
        self._demand_changed()

    def close(self) -> None:
        self._closing = True
        self.write_eof()

    def _release(self) -> None:
        if self._beat:
            self._beat.cancel()
        self.on_trouble = None
        self._flow.forget()  # A cut tunnel may wait minutes for the cycle collector.
        if channel := self._detach():
            channel.write(frame(protocol.CLOSE, b"whole" if self._whole else b""))
            channel.close()
            self._loop.call_later(self._settings.connect_timeout, channel.abort)
