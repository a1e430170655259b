"""Many channels over one stream: whose turn it is to send, and how much each may receive.

A channel's data waits in the channel until the stream has room, so that pings and keystrokes never
queue behind megabytes. The channels that wait take turns, and one with a short write goes first.
Subclasses supply the framing.
"""

import asyncio
from abc import abstractmethod

from jumpd.core.causes import Failure
from jumpd.core.windows import WINDOW, RateMeter
from jumpd.net.byte_queue import ByteQueue
from jumpd.net.stream import Stream

TURN = 32 * 1024
# A keystroke with SSH's framing around it, or a short query.
SHORT_WRITE = 512
HIGH_WATER = 256 * 1024
# Window is given back in steps of a sixteenth, and of at most this.
LARGEST_GRANT = 256 * 1024
# How long what has been written gets to leave, once the stream is closed.
GOODBYE = 1.0


class Meter:
    """Watches a multiplexer's traffic, and may hold it back. This one does neither."""

    def arrived(self, count: int) -> None:
        pass

    def may_send(self) -> bool:
        return True

    def sent(self, count: int) -> None:
        pass

    def first_window(self) -> int:
        return WINDOW

    def next_window(self, channel: "Channel", consumed: int) -> int:
        """The channel's reader has taken this much more. The window can shrink by no more than that."""
        return WINDOW

    def closed(self, channel: "Channel") -> None:
        pass


class Multiplexer:
    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.meter = Meter()
        self.channels: dict[Channel, None] = {}
        self.written = 0
        self._short: dict[Channel, None] = {}
        self._bulk: dict[Channel, None] = {}
        self._pumping = False

    def write(self, data: bytes) -> None:
        self.written += len(data)
        self.stream.write(data)

    def _has_room(self) -> bool:
        return not self.stream.full

    def writable(self) -> None:
        if self._pumping:
            return
        self._pumping = True
        try:
            while (waiting := self._short or self._bulk) and self._has_room() and self.meter.may_send():
                channel = next(iter(waiting))
                del waiting[channel]
                self.meter.sent(channel.take_turn(TURN))
        finally:
            self._pumping = False

    def queue(self, channel: "Channel", *, short: bool = False) -> None:
        if not channel.is_closed and channel not in self._short:
            (self._short if short else self._bulk)[channel] = None
            self.writable()

    def first_window(self) -> int:
        return self.meter.first_window()

    def next_window(self, channel: "Channel", consumed: int) -> int:
        return self.meter.next_window(channel, consumed)

    def forget(self, channel: "Channel") -> None:
        for among in (self.channels, self._short, self._bulk):
            among.pop(channel, None)
        self.meter.closed(channel)

    def close_stream(self) -> None:
        self.stream.close()
        asyncio.get_running_loop().call_later(GOODBYE, self.stream.abort)

    def fail_channels(self, failure: Failure | None) -> None:
        for channel in list(self.channels):
            channel.abort(failure)


class Channel(Stream):
    """It may be written to before the peer has confirmed it."""

    def __init__(self, multiplexer: Multiplexer) -> None:
        super().__init__()
        self._multiplexer = multiplexer
        self._queued = ByteQueue()
        self.window = multiplexer.first_window()
        # The meter's notes on this channel.
        self.inflow: RateMeter | None = None
        # The end of what a command has printed there.
        self.stderr = b""
        # Bytes that arrived and whose window we have not given back. Pausing is withholding it.
        self._owed = 0
        self._grant_at = min(self.window // 16, LARGEST_GRANT)
        self._confirmed = self._out_of_window = self._was_full = self._eof_wanted = self._closing = False
        multiplexer.channels[self] = None

    @abstractmethod
    def _send_data(self, pieces: list[memoryview], size: int) -> None:
        """What does not fit the peer's window is kept, and `_out_of_window` is set until it has gone."""

    @abstractmethod
    def _send_eof(self) -> None: ...

    @abstractmethod
    def _send_close(self) -> None: ...

    @abstractmethod
    def _send_grant(self, count: int) -> None: ...

    def _received(self, data: bytes, *, deliver: bool = True) -> None:
        self._owed += len(data)
        if deliver and not (self._closing or self.is_closed):
            self._arrived(data)
        if self._owed >= self._grant_at:
            self._demand_changed()

    def _demand_changed(self) -> None:
        if self._confirmed and self._owed >= self._grant_at and (self._closing or not self._paused):
            window = self._multiplexer.next_window(self, self._owed)
            grant = self._owed + window - self.window
            self.window, self._owed, self._grant_at = window, 0, min(window // 16, LARGEST_GRANT)
            if grant:
                self._send_grant(grant)

    @property
    def full(self) -> bool:
        return self._was_full

    @property
    def unsent(self) -> int:
        return self._queued.size

    def write(self, data: bytes) -> None:
        if self._eof_wanted or self._closing or self.is_closed:
            return
        short = len(data) <= SHORT_WRITE and not self._queued.size
        self._queued.add(data)
        self._multiplexer.queue(self, short=short)
        if self._queued.size >= HIGH_WATER:
            self._was_full = True

    def drop_backlog(self, over: int) -> None:
        if self._queued.size > over:
            self._queued = ByteQueue()

    def write_eof(self) -> None:
        self._eof_wanted = True
        self._multiplexer.queue(self)

    def close(self) -> None:
        """Closed once the peer has closed too, which proves that it got everything."""
        if not self.is_closed:
            self._closing = True
            self._demand_changed()
            self._multiplexer.queue(self)

    def take_turn(self, most: int) -> int:
        if not self._confirmed or self._out_of_window:
            return 0
        if size := min(self._queued.size, most):
            self._send_data(self._queued.take(size), size)
        if self._queued.size or self._out_of_window:
            self._multiplexer.queue(self)
        elif self._closing:
            self._send_close()
        elif self._eof_wanted:
            self._send_eof()
        if self._was_full and self._queued.size < HIGH_WATER // 2:
            self._was_full = False
            self._drained()
        return size

    def _release(self) -> None:
        self._confirmed = False
        self._multiplexer.forget(self)
        self._queued = ByteQueue()
