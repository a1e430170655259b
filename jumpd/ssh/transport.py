"""An asyncssh connection over any Stream, and its channels as Streams.

asyncssh ignores its transport's back-pressure and refills windows by itself, so the multiplexer
decides on both, and asyncssh only frames and encrypts.
"""

import asyncio
from collections.abc import Callable
from typing import Any

import asyncssh

from jumpd.core.causes import Failure
from jumpd.net.multiplexer import Channel, Multiplexer
from jumpd.net.stream import Stream
from jumpd.ssh import fast_path, internals

# Only replies are written past back-pressure. A peer that asks for this many and reads none is dropped.
MAX_UNSENT = 16 * 1024 * 1024
# A handshake that waits for a person has written two or three packets.
MAX_WITHHELD = 64


class SshTransport(Multiplexer):
    """The reader of a Stream, and the transport of an asyncssh connection."""

    conn: internals.Connection

    def __init__(self, stream: Stream, peer: tuple[str, int] | None = None) -> None:
        super().__init__(stream)
        self._peer = peer
        self._partial = b""
        self._withheld: list[bytes] | None = None

    @property
    def corked(self) -> bool:
        return self._withheld is not None

    def cork(self) -> None:
        """Keep what asyncssh writes from the peer, until `uncork`."""
        self._withheld = []

    def uncork(self) -> None:
        withheld, self._withheld = self._withheld, None
        self.write(b"".join(withheld or ()))

    def write(self, data: bytes) -> None:
        if self._withheld is None:
            self.written += len(data)
            self.stream.write(data)
        elif len(self._withheld) < MAX_WITHHELD:
            self._withheld.append(data)
        else:
            self.stream.abort()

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

    def _has_room(self) -> bool:
        return not (self.stream.full or internals.rekeying(self.conn)) and internals.is_open(self.conn)

    # As the Stream's reader.

    def data(self, data: bytes) -> None:
        self.meter.arrived(len(data))
        self._partial = fast_path.feed(self.conn, self._partial + data)
        self.writable()
        if self.stream.unsent > MAX_UNSENT:
            self.stream.abort()

    def eof(self) -> None:
        self.conn.connection_lost(None)

    closed = eof

    # As asyncssh's transport.

    def abort(self) -> None:
        """asyncssh aborts right after writing its goodbye, so give that a moment to leave."""
        if not self.stream.is_closed:
            self.close_stream()

    def get_extra_info(self, name: str, default: object = None) -> object:
        return self._peer if name == "peername" else default


class ChannelStream(Channel, asyncssh.SSHTCPSession[bytes]):
    """An SSH channel of any kind. Open it with its own `window`."""

    _chan: Any = None

    # From asyncssh.

    def connection_made(self, chan: Any) -> None:
        if self.is_closed:
            chan.abort()
            return
        self._chan, self._confirmed = chan, True
        internals.take_over_window(chan)
        chan.set_write_buffer_limits(0, 0)
        self._multiplexer.queue(self)

    def data_received(self, data: bytes, datatype: int | None) -> None:
        if datatype is not None:
            self.stderr = (self.stderr + data)[-500:]
        try:
            self._received(data, deliver=datatype is None)
        except Exception as error:
            self._crashed(error)

    def eof_received(self) -> bool:
        try:
            if not self.is_closed:
                self._ended()
        except Exception as error:
            self._crashed(error)
        return True

    def _crashed(self, error: Exception) -> None:
        """An exception that left one channel's callback would close the whole connection."""
        asyncio.get_running_loop().call_exception_handler({"message": "a channel failed", "exception": error})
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
        self._multiplexer.queue(self)

    # As a Channel.

    def _send_data(self, pieces: list[memoryview], size: int) -> None:
        if not self._chan.is_closing():
            fast_path.send_data(self._chan, pieces, size)

    def _send_eof(self) -> None:
        self._chan.write_eof()

    def _send_close(self) -> None:
        self._chan.close()

    def _send_grant(self, count: int) -> None:
        internals.grant(self._chan, count)

    @property
    def unsent(self) -> int:
        return self._queued.size + (self._chan.get_write_buffer_size() if self._chan else 0)

    def _release(self) -> None:
        super()._release()
        chan, self._chan = self._chan, None
        if chan is not None:
            chan.abort()
