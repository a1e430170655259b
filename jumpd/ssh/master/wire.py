"""The master's two connections: jumpd's stream to the server, and the control socket."""

import contextlib
import os
import socket
from collections.abc import Callable

from jumpd.net.descriptors import DescriptorStream, TcpStream
from jumpd.net.stream import Stream, TcpCounters, TcpPath
from jumpd.ssh.login_failure import quoted
from jumpd.ssh.master.process import Master

# The master reads all that we send at once, so a large buffer delays no keystroke, and saves many wake-ups.
SEND_BUFFER = 2 * 1024 * 1024


def descriptor_for(carrier: Stream) -> int:
    """A new descriptor on which ssh reaches the server. A socket that is still unread is lent as it is."""
    if isinstance(carrier, TcpStream) and not carrier.inbox:
        return os.dup(carrier.sock.fileno())
    ours, theirs = (sock.detach() for sock in socket.socketpair())
    near = DescriptorStream(ours, ours)
    near.attach(_Copier(near, carrier))
    carrier.attach(_Copier(carrier, near))
    return theirs


class _Copier:
    def __init__(self, source: Stream, sink: Stream) -> None:
        self._source, self._sink = source, sink

    def data(self, data: bytes) -> None:
        self._sink.write(data)
        if self._sink.full:
            self._source.pause()

    def eof(self) -> None:
        self._sink.write_eof()

    def closed(self) -> None:
        self._sink.close()

    def writable(self) -> None:
        self._sink.resume()


class MasterStream(DescriptorStream):
    """The master's control socket, as the link's stream. Closing it ends the master and its connection."""

    def __init__(self, sock: socket.socket, master: Master, carrier: Stream | None) -> None:
        # Linux caps the size in silence, and macOS refuses one that is over its cap.
        with contextlib.suppress(OSError):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, SEND_BUFFER)
        fd = sock.detach()
        super().__init__(fd, fd)
        self._master, self._carrier = master, carrier
        self.on_close.append(master.end)
        if carrier:
            self.path = carrier.path and _Path(carrier.path, lambda: self.written)
            self.on_close.append(self._let_go)
            carrier.on_close.append(self._carrier_closed)

    def _let_go(self) -> None:
        self.path = None
        if self._carrier:
            self._carrier.abort()

    def _carrier_closed(self) -> None:
        """After an orderly close, ssh still has data to pass on, and then ends by itself."""
        if self._carrier and self._carrier.failure:
            self.abort(self._carrier.failure)

    @property
    def unsent(self) -> int:
        return super().unsent + (self._carrier.unsent if self._carrier else 0)

    def last_words(self) -> str:
        self._master.catch_up()
        return f"ssh said {quoted(self._master.complaints[-1])}." if self._master.complaints else ""


class _Path:
    """The kernel counts ssh's encrypted bytes, and the link counts its own, so they are matched up here."""

    def __init__(self, path: TcpPath, written: Callable[[], int]) -> None:
        self._path, self._written, self.peer_address = path, written, path.peer_address
        self._acknowledged = self._delivered = 0

    def counters(self) -> TcpCounters | None:
        if (counters := self._path.counters()) is None:
            return None
        news, self._delivered = counters.delivered - self._delivered, counters.delivered
        self._acknowledged = (
            min(self._written(), self._acknowledged + news) if counters.waiting else self._written()
        )
        return counters._replace(acknowledged=self._acknowledged)

    async def intercepted(self) -> bool:
        return await self._path.intercepted()

    def persist(self, seconds: float) -> None:
        self._path.persist(seconds)

    def acknowledge_now(self) -> None:
        self._path.acknowledge_now()

    def moved(self) -> bool:
        return self._path.moved()
