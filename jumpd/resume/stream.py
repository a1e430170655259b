"""Our end of a tunnel through the helper: a Stream that stays the same while its links come and go."""

import asyncio
import math
from collections.abc import Callable

from jumpd.config.schema import Supervise
from jumpd.core.address import Address
from jumpd.core.causes import STILL_RUNNING, Cause, Failure, connect_failure, target_reset, target_silent
from jumpd.core.text import span
from jumpd.links.link import Link
from jumpd.net.clock import Clock
from jumpd.net.signal import Signal
from jumpd.net.stream import Stall, Stream
from jumpd.resume import protocol
from jumpd.resume.protocol import Announcement, Flow, Hello, Order, Parser, ProtocolError, frame

# A little over OpenSSH's 2 MiB. A stalled tunnel holds this much in each direction.
WINDOW = 2560 * 1024
# What may wait beyond the helper's window before the client is held back.
OVERHANG = 256 * 1024


class Attachment:
    """Reads one channel to the helper. Once it is replaced, it reports to nobody."""

    def __init__(self, stream: "ResumableStream", channel: Stream, link: Link, began: float) -> None:
        self.stream: ResumableStream | None = stream
        self.channel, self.link, self.began = channel, link, began
        self.parser = Parser()
        # The helper has answered our HELLO.
        self.ready = False

    def data(self, data: bytes) -> None:
        if self.stream:
            self.stream.take(self, data)

    def eof(self) -> None:
        self.channel.abort()

    def closed(self) -> None:
        if self.stream:
            self.stream.lose(self)

    def writable(self) -> None:
        if self.stream:
            self.stream.pump()


class ResumableStream(Stream):
    def __init__(
        self, name: str, helper: Announcement, link: Link, target: Address, settings: Supervise, clock: Clock
    ) -> None:
        super().__init__()
        self.name, self._helper, self._target, self._clock = name, helper, target, clock
        # The link that last carried the stream.
        self.link, self.settings = link, settings
        self.attachment: Attachment | None = None
        # The helper has connected to the target, so from here on the stream can be resumed.
        self.established = False
        # When the helper last sent anything.
        self.heard = -math.inf
        # Since when the client writes no more.
        self.finished_at = math.inf
        # Fires when it is attached, detached or closed.
        self.changed = Signal()
        self.on_close.append(self.changed.fire)
        self.changed.subscribe(self.tell_news)
        # Called if the stream has closed and the helper may not have heard of it.
        self.on_untold: Callable[[], None] = lambda: None
        self._detached_at = math.inf
        self._flow = Flow()
        self._attempts = 0
        self._loop = asyncio.get_running_loop()
        self._pump_due = self._closing = self._cutting = self._was_full = self._whole = False

    @property
    def attached(self) -> bool:
        return self.attachment is not None and self.attachment.ready

    def attach_to(self, channel: Stream, link: Link) -> None:
        """Go on over this channel. The first one has the helper connect to the target."""
        # The old one is dropped first, so that no byte arrives after we have said how many we have.
        if old := self._detach():
            old.abort()
        self.attachment = attachment = Attachment(self, channel, link, self._clock.now())
        self._attempts += 1
        order, settings = None, self.settings
        if self._attempts == 1:
            patience = settings.target_patience
            host = "" if link.hop.is_target else self._target.host
            order = Order(
                host,
                self._target.port,
                settings.resume,
                settings.dead_after,
                settings.connect_timeout,
                patience,
            )
        hello = Hello(self.name, self._attempts, self._flow.received, order)
        channel.write(hello.encode(self._helper.secret, self._flow.kept))
        link.carry(channel, settings, held=bool(settings.resume), news=self.tell_news)
        channel.attach(attachment)
        self.changed.fire()

    def _detach(self) -> Stream | None:
        attachment, self.attachment = self.attachment, None
        if attachment is None:
            return None
        attachment.stream = None
        return attachment.channel

    # From the attachment.

    def lose(self, attachment: Attachment) -> None:
        self._detach()
        self._detached_at = min(self._detached_at, self._clock.real() - attachment.link.real_silence)
        failure = attachment.channel.failure or self.helper_failure("closed the tunnel unasked")
        if self.established and self.settings.resume and failure.cause not in (Cause.CLOSED, Cause.SHUTDOWN):
            self.changed.fire()
        else:
            self.abort(failure)

    def take(self, attachment: Attachment, data: bytes) -> None:
        self.heard = self._clock.now()
        try:
            for kind, payload in attachment.parser.feed(data):
                if not attachment.stream:
                    return
                if kind == protocol.END:
                    self._ended_there(*protocol.read_end(payload), proven=attachment.ready)
                elif attachment.ready:
                    self._receive(kind, payload)
                else:
                    self._flow.rewind(protocol.read_ready(kind, payload, self._helper.proof))
                    attachment.ready, self.link, self.established = True, attachment.link, True
                    self.stall, self._detached_at = None, math.inf
                    self.acknowledge()
                    self.changed.fire()
        except ProtocolError as error:
            self.abort(self.helper_failure(f"broke the protocol ({error})"))
        self._demand_changed()

    def _receive(self, kind: int, payload: bytes) -> None:
        if kind == protocol.STALL:
            seconds = protocol.read_stall(payload)
            self.stalled(Stall(seconds, self.settings.target_patience) if seconds else None)
            return
        self._flow.receive(kind, payload)
        if kind == protocol.DATA and not self._closing:
            self._arrived(payload)
        elif kind == protocol.EOF:
            self._ended()

    def _ended_there(self, reason: str, detail: str, *, proven: bool) -> None:
        """Until the helper has given its proof, it is not believed that the stream ended whole."""
        hop, target = self.link.hop, self._target
        if reason == "closed" and proven:
            self._whole = True
            self.abort()
        elif detail == protocol.NO_THREAD:
            what = f"The helper on {hop} can't start a thread; check that account's limit on processes."
            self.abort(Failure(Cause.OVERLOADED, what))
        elif reason == "unconnected":
            self.abort(connect_failure(target, detail, str(hop)))
        elif reason == "reset":
            self.abort(target_reset(f"{target} reset the connection from {hop}."))
        elif reason == "silent":
            what = f"{target} has not answered {hop} for {span(self.settings.target_patience)}."
            what = f"{hop} has lost {target}: {detail}." if detail else what
            self.abort(target_silent(what, self.settings.target_setting))
        elif detail == protocol.TOO_MANY:
            self.abort(Failure(Cause.OVERLOADED, f"The helper on {hop} is full.", "Open fewer tunnels."))
        else:
            self.abort(self.gone(f"no longer holds this tunnel ({detail})"))

    def gone(self, what: str, advice: str = "") -> Failure:
        """The helper does not have the stream. After a long sleep, that is because its hold has run out."""
        away = max(self._clock.real() - self._detached_at, self.link.real_silence)
        if self.established and away - protocol.LEASE_MARGIN > self.settings.resume > 0:
            what = f"{self.link.hop} was away for {span(away)}, and its helper has let the tunnel go."
            return Failure(Cause.RESUME_FAILED, what, f"Raise `resume`; {STILL_RUNNING}.")
        return self.helper_failure(what).adding(advice)

    def helper_failure(self, what: str) -> Failure:
        return Failure(
            Cause.RESUME_FAILED, f"The helper on {self.link.hop} {what}.", f"Start again; {STILL_RUNNING}."
        )

    # To the helper.

    @property
    def owes_acknowledgement(self) -> bool:
        return self._flow.unreported > 0

    def acknowledge(self, *, ping: bool = False) -> bool:
        """False if there is no channel, or if other frames still wait in it."""
        if not (self.attachment and self.attachment.ready) or self.attachment.channel.unsent:
            return False
        self._grant()
        self.attachment.channel.write(self._flow.ack() + frame(protocol.PING) * ping)
        return True

    def _grant(self) -> None:
        if self._closing or not self._paused:
            self._flow.grant(WINDOW)

    def _demand_changed(self) -> None:
        # Once a turn of the loop, so that one acknowledgement covers many packets.
        if not self._pump_due:
            self._pump_due = True
            self._loop.call_soon(self.pump)

    def pump(self) -> None:
        self._pump_due = False
        if not (self.attachment and self.attachment.ready):
            return
        channel, flow = self.attachment.channel, self._flow
        self._grant()
        if flow.ack_due:
            channel.write(flow.ack())
        while not (channel.full or channel.is_closed) and (data := flow.next_frame()):
            channel.write(data)
        if self._closing and (flow.all_sent if self._cutting else flow.all_acked):
            self._whole = not self._cutting
            self.abort()
        elif self._was_full and not self._over():
            self._was_full = False
            self._drained()

    # As a Stream.

    def _over(self) -> bool:
        return self._flow.credit < -OVERHANG or self._flow.kept > WINDOW + OVERHANG

    @property
    def full(self) -> bool:
        return self._was_full

    @property
    def unsent(self) -> int:
        return 0 if self._flow.all_sent else self._flow.kept

    def drop_backlog(self, over: int) -> None:
        self._flow.drop_backlog(over)

    def write(self, data: bytes) -> None:
        if not (self._flow.finished or self._closing or self.is_closed):
            self._flow.send(data)
            self._was_full |= self._over()
            self._demand_changed()

    def write_eof(self) -> None:
        self._flow.finish()
        self.finished_at = min(self.finished_at, self._clock.now())
        self._demand_changed()

    def close(self) -> None:
        self._closing = True
        self.write_eof()

    def cut(self) -> None:
        """No EOF is sent, and the helper resets its connection to the target."""
        self._closing = self._cutting = True
        self.finished_at = min(self.finished_at, self._clock.now())
        self._demand_changed()

    def _release(self) -> None:
        self._flow.forget()  # A cut tunnel may wait minutes for the cycle collector.
        link = self.attachment.link if self.attachment else None
        untold, self.on_untold = self.on_untold, lambda: None
        if self._attempts and (link is None or link.failure or link.late):
            untold()
        self.changed.unsubscribe(self.tell_news)
        if link and (channel := self._detach()):
            channel.on_close.append(lambda: untold() if channel.failure else None)
            link.let_go(channel)
            channel.write(frame(protocol.CLOSE, b"whole" if self._whole else b""))
            channel.close()
            self._loop.call_later(self.settings.connect_timeout, channel.abort)
