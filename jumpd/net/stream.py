"""One end of a byte stream: a socket, a pair of pipes, an SSH channel or a helper's stream."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Protocol

from jumpd.core.causes import Failure, Place
from jumpd.core.tcpwatch import TcpSample
from jumpd.net.clock import Clock
from jumpd.net.signal import Signal

# What a stream accepts before anyone reads it: ample for the opening of any protocol.
INBOX_LIMIT = 64 * 1024


class Reader(Protocol):
    """Whoever consumes a stream. The calls come in this order, and `writable` at any time."""

    def data(self, data: bytes) -> None: ...
    def eof(self) -> None: ...
    def closed(self) -> None: ...
    def writable(self) -> None: ...


class TcpCounters(NamedTuple):
    acknowledged: int  # Bytes that the peer has confirmed, since the connection began.
    waiting: int  # Bytes that the kernel has taken and the peer has not confirmed.
    sample: TcpSample
    rtt: float
    delivered: int = 0  # As `acknowledged`, with what other processes have written to the socket.


class Stall(NamedTuple):
    """The stream's target, or a hop on the way, has been silent for `seconds`. It is cut at `patience`."""

    seconds: float
    patience: float
    # None for the target.
    hop: Place | None = None


class TcpPath(Protocol):
    """The kernel's side of a TCP connection that jumpd made."""

    peer_address: str

    async def intercepted(self) -> bool:
        """Does a program on this machine answer in the peer's place?"""

    def counters(self) -> TcpCounters | None:
        """None where the system does not show them."""

    def persist(self, seconds: float) -> None:
        """Keep retransmitting for at least this long."""

    def acknowledge_now(self) -> None: ...

    def moved(self) -> bool:
        """Would a new connection to the peer leave from another address, or not at all?"""


class Stream(ABC):
    """Flow control is by asking: `write` takes everything, and a writer stops while `full` is true.

    `pause` stops asking the peer for more, but what is already under way is still delivered. So no
    byte hides behind a pause when the stream closes, and memory is bounded by the peer's window.

    Until a reader is attached, what arrives waits in `inbox`, where it can be looked at.
    """

    path: TcpPath | None = None
    stall: Stall | None = None
    # Called when `stall` changes, or the state of the link that carries the stream.
    on_news: Callable[[], None] | None = None

    def __init__(self) -> None:
        self.inbox = bytearray()
        self.at_eof = False
        self.is_closed = False
        # Why it closed, unless that was orderly.
        self.failure: Failure | None = None
        # A client's reset is no failure of the tunnel's, but the target should see it.
        self.was_reset = False
        # Called on each arrival and on closing, while no reader is attached.
        self.on_change: Callable[[], None] | None = None
        self.on_close: list[Callable[[], None]] = []
        self._reader: Reader | None = None
        self._paused = False

    def attach(self, reader: Reader) -> None:
        self._reader, self.on_change = reader, None
        early, self.inbox = bytes(self.inbox), bytearray()
        at_eof, is_closed = self.at_eof, self.is_closed
        self.resume()
        if early:
            reader.data(early)
        if at_eof:
            reader.eof()
        if is_closed:
            reader.closed()

    def pause(self) -> None:
        if not self._paused:
            self._paused = True
            self._demand_changed()

    def resume(self) -> None:
        if self._paused:
            self._paused = False
            self._demand_changed()

    async def wait_closed(self) -> None:
        if not self.is_closed:
            closed = asyncio.Event()
            self.on_close.append(closed.set)
            try:
                await closed.wait()
            finally:
                self.on_close.remove(closed.set)

    async def until(self, done: Callable[[], object], seconds: float, clock: Clock) -> bool:
        """Wait for what `inbox` is to hold. False if the stream ends first, or the time does."""
        changed, deadline = Signal(), clock.now() + seconds
        self.on_change = changed.fire
        while not (done() or self.at_eof or self.is_closed) and clock.now() < deadline:
            await clock.wait(changed, until=deadline)
        return bool(done())

    def abort(self, failure: Failure | None = None) -> None:
        """Close now and drop what is unsent. The first outcome stands."""
        if not self.is_closed:
            self._release()
            self._closed(failure)

    def hang_up(self, failure: Failure | None = None) -> None:
        """The peer has gone. Deliver what it wrote before it went, then close."""
        self.abort(failure)

    def cut(self) -> None:
        """Like `close`, but so that the peer can tell the stream from a whole one, if there is a way."""
        self.close()

    def alive(self) -> bool:
        """After EOF: is the peer still there to read?"""
        return not self.is_closed

    @property
    def undelivered(self) -> int:
        """`unsent`, and what the kernel has taken and the peer has not confirmed."""
        return self.unsent

    def drop_backlog(self, over: int) -> None:  # noqa: B027
        """Forget what has not begun to leave, if that is `over` so many bytes. A socket keeps its own."""

    def last_words(self) -> str:
        """A sentence on what the program behind the stream printed on stderr, if there is such a program."""
        return ""

    @abstractmethod
    def write(self, data: bytes) -> None:
        """Queue data. After the stream has closed this does nothing."""

    @abstractmethod
    def write_eof(self) -> None: ...

    @abstractmethod
    def close(self) -> None:
        """Send what is queued, then close. The caller bounds the wait, with `abort`."""

    @property
    @abstractmethod
    def full(self) -> bool: ...

    @property
    @abstractmethod
    def unsent(self) -> int: ...

    @abstractmethod
    def _demand_changed(self) -> None: ...

    @abstractmethod
    def _release(self) -> None: ...

    def tell_news(self) -> None:
        if self.on_news:
            self.on_news()

    def stalled(self, stall: Stall | None) -> None:
        was, self.stall = self.stall, stall
        if (was is None) != (stall is None):
            self.tell_news()

    # For subclasses to report what happens.

    def _arrived(self, data: bytes) -> None:
        if self._reader:
            self._reader.data(data)
            return
        self.inbox += data
        if len(self.inbox) >= INBOX_LIMIT:
            self.pause()
        if self.on_change:
            self.on_change()

    def _ended(self) -> None:
        self.at_eof = True
        if self._reader:
            self._reader.eof()
        elif self.on_change:
            self.on_change()

    def _drained(self) -> None:
        if self._reader:
            self._reader.writable()

    def _closed(self, failure: Failure | None) -> None:
        if self.is_closed:
            return
        self.is_closed, self.failure, self.on_news = True, failure, None
        for callback in list(self.on_close):
            callback()
        # Letting go of the reader frees a finished tunnel at once, with no cycle left to collect.
        reader, self._reader = self._reader, None
        if reader:
            reader.closed()
        elif self.on_change:
            self.on_change()
