"""An SSH connection over any Stream, and its channels as Streams.

asyncssh ignores its transport's back-pressure, so pings and keystrokes would queue behind
megabytes. Here a channel's data waits in the channel until the transport has room, and the channels
that wait take turns.
"""

import asyncio
from collections.abc import Callable
from typing import Any, Protocol

import asyncssh

from jumpd.core.causes import Failure
from jumpd.net.byte_queue import ByteQueue
from jumpd.net.stream import Stream
from jumpd.ssh import fast_path, internals

# Well over OpenSSH's 2 MiB, so that this window is never what limits an SSH stream inside it.
WINDOW = 3 * 1024 * 1024
GRANT = WINDOW // 12
TURN = 32 * 1024
HIGH_WATER = 256 * 1024
# Only replies are written past back-pressure. A peer that asks for this many and reads none is dropped.
MAX_UNSENT = 16 * 1024 * 1024
GOODBYE = 1.0


class Meter(Protocol):
    """Whoever watches the transport's traffic, and may hold data back."""

    def arrived(self, count: int) -> None: ...
    def may_send(self) -> bool: ...
    def sent(self, count: int) -> None: ...


class SshTransport:
    """The reader of a Stream, and the transport of an asyncssh connection."""

    conn: internals.Connection

    def __init__(self, stream: Stream, peer: tuple[str, int] | None = None) -> None:
        self.stream = stream
        self.meter: Meter | None = None
        self.channels: set[ChannelStream] = set()
        self.written = 0
        self._peer = peer
        self._waiting: dict[ChannelStream, None] = {}
        self._pumping = False
        self._partial = b""

    def start(self, conn: internals.Connection) -> None:
        self.conn = conn
        conn.connection_made(self)  # type: ignore[arg-type]
        self.stream.attach(self)

    async def create_connection(
        self, factory: Callable[[], Any], _host: str, _port: int
    ) -> tuple["SshTransport", Any]:
        """What `asyncssh.connect(tunnel=transport)` calls."""
        self.start(factory())
        return self, self.conn

    # As the Stream's reader.

    def data(self, data: bytes) -> None:
        if self.meter:
            self.meter.arrived(len(data))
        self._partial = fast_path.feed(self.conn, self._partial + data)
        self.writable()
        if self.stream.unsent > MAX_UNSENT:
            self.stream.abort()

    def eof(self) -> None:
        self.conn.connection_lost(None)

    closed = eof

    def writable(self) -> None:
        if self._pumping:
            return
        self._pumping = True
        try:
            while self._waiting and self._has_room():
                channel = next(iter(self._waiting))
                del self._waiting[channel]
                count = channel.take_turn()
                if self.meter:
                    self.meter.sent(count)
        finally:
            self._pumping = False

    def _has_room(self) -> bool:
        if self.stream.full or internals.rekeying(self.conn) or not internals.is_open(self.conn):
            return False
        return self.meter is None or self.meter.may_send()

    # As asyncssh's transport.

    def write(self, data: bytes) -> None:
        self.written += len(data)
        self.stream.write(data)

    def abort(self) -> None:
        """asyncssh aborts right after writing its goodbye, so give that a moment to leave."""
        if not self.stream.is_closed:
            self.stream.close()
            asyncio.get_running_loop().call_later(GOODBYE, self.stream.abort)

    def get_extra_info(self, name: str, default: object = None) -> object:
        return self._peer if name == "peername" else default

    # For channels.

    def queue(self, channel: "ChannelStream") -> None:
        if not channel.is_closed:
            self._waiting[channel] = None
            self.writable()

    def forget(self, channel: "ChannelStream") -> None:
        self.channels.discard(channel)
        self._waiting.pop(channel, None)

    def fail_channels(self, failure: Failure | None) -> None:
        for channel in list(self.channels):
            channel.abort(failure)


class ChannelStream(Stream, asyncssh.SSHTCPSession[bytes]):
    """A channel of any kind. It may be written to before the channel is confirmed."""

    def __init__(self, transport: SshTransport) -> None:
        super().__init__()
        self._transport = transport
        self._chan: Any = None
        self._queued = ByteQueue()
        # Bytes that arrived and whose window we have not given back. Pausing is withholding it.
        self._owed = 0
        self._out_of_window = self._was_full = self._eof_wanted = self._closing = False
        self.stderr = b""
        transport.channels.add(self)

    # From asyncssh.

    def connection_made(self, chan: Any) -> None:
        if self.is_closed:
            chan.abort()
            return
        self._chan = chan
        internals.take_over_window(chan)
        chan.set_write_buffer_limits(0, 0)
        self._transport.queue(self)

    def data_received(self, data: bytes, datatype: int | None) -> None:
        self._owed += len(data)
        if datatype is not None:
            self.stderr = (self.stderr + data)[-500:]
        elif not (self._closing or self.is_closed):
            self._guarded(self._arrived, data)
        if self._owed >= GRANT:
            self._demand_changed()

    def eof_received(self) -> bool:
        if not self.is_closed:
            self._guarded(self._ended)
        return True

    def _guarded(self, deliver: Callable[..., None], *args: bytes) -> None:
        """An exception in one channel's callback would close the whole connection."""
        try:
            deliver(*args)
        except Exception as error:
            asyncio.get_running_loop().call_exception_handler(
                {"message": "a channel failed", "exception": error}
            )
            self.abort(Failure.internal(error))

    def connection_lost(self, exc: Exception | None) -> None:
        # When the whole connection is lost, its owner closes us next, and knows the cause.
        if self._chan is not None and internals.closed_by_peer(self._chan):
            self._chan = None
            self.abort()

    def pause_writing(self) -> None:
        self._out_of_window = True

    def resume_writing(self) -> None:
        self._out_of_window = False
        self._transport.queue(self)

    # As a Stream.

    def _demand_changed(self) -> None:
        if self._chan is not None and self._owed >= GRANT and (self._closing or not self._paused):
            owed, self._owed = self._owed, 0
            internals.grant(self._chan, owed)

    @property
    def full(self) -> bool:
        return self._was_full

    @property
    def unsent(self) -> int:
        return self._queued.size + (self._chan.get_write_buffer_size() if self._chan else 0)

    def write(self, data: bytes) -> None:
        if not (self._eof_wanted or self._closing or self.is_closed):
            self._queued.add(data)
            self._transport.queue(self)
            if self._queued.size >= HIGH_WATER:
                self._was_full = True

    def write_eof(self) -> None:
        self._eof_wanted = True
        self._transport.queue(self)

    def close(self) -> None:
        """Closed once the peer has closed too, which proves that it got everything."""
        if not self.is_closed:
            self._closing = True
            self._demand_changed()
            self._transport.queue(self)

    def take_turn(self) -> int:
        chan = self._chan
        if chan is None or self._out_of_window:
            return 0
        size = min(self._queued.size, TURN)
        pieces = self._queued.take(size)
        if size and not chan.is_closing():
            fast_path.send_data(chan, pieces, size)
        if self._queued.size or self._out_of_window:
            self._transport.queue(self)
        elif self._closing:
            chan.close()
        elif self._eof_wanted:
            chan.write_eof()
        if self._was_full and self._queued.size < HIGH_WATER // 2:
            self._was_full = False
            self._drained()
        return size

    def _release(self) -> None:
        self._transport.forget(self)
        self._queued = ByteQueue()
        chan, self._chan = self._chan, None
        if chan is not None:
            chan.abort()
