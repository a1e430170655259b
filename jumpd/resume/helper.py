"""What the helper does: it holds each tunnel's connection to its target, and watches it.

This runs on the last hop, under Python 3.6 and later. All that it needs of that machine goes
through a `System`, which `remote.py` supplies.
"""

import abc
import errno
import socket
from selectors import EVENT_READ
from typing import Callable, Dict, Optional, Tuple, Union

from jumpd.core.tcpwatch import TcpSample, TcpWatch
from jumpd.resume.protocol import (
    CLOSE,
    DATA,
    EOF,
    LEASE_MARGIN,
    LONGEST_LOOKUP,
    MAX_STREAMS,
    PING,
    TOO_MANY,
    Announcement,
    Flow,
    Lookup,
    LookupReply,
    Order,
    Parser,
    ProtocolError,
    end,
    read_hello,
    ready,
    stall,
)

# Each direction of a stream may buffer an equal share of the pool, or a quarter of what the streams have
# left unused of the reserve, within these bounds.
POOL, RESERVE = 16 << 20, 20 << 20
LEAST_SHARE, MOST_SHARE = 32 << 10, 4 << 20
UP, DOWN = 0, 1
CHUNK = 256 << 10
IDLE_EXIT = 10.0
LINGER = 300.0
SWEEP = 0.2
# What has arrived is acknowledged within this long, however little it is.
ACK_WITHIN = 2.0


class System(abc.ABC):
    @abc.abstractmethod
    def now(self) -> float: ...

    @abc.abstractmethod
    def watch(self, sock: socket.socket, read: bool, write: bool, handle: Callable[[int], None]) -> None:
        """Call `handle` with selectors' events while the socket is ready for what is asked."""

    @abc.abstractmethod
    def connect(
        self, order: Order, wanted: Callable[[], bool], done: Callable[[Union[socket.socket, str]], None]
    ) -> None:
        """Call `done` later with a non-blocking socket, or with the reason why there is none."""

    @abc.abstractmethod
    def look_up(self, lookup: Lookup, done: Callable[[LookupReply], None]) -> None: ...

    @abc.abstractmethod
    def sample(self, sock: socket.socket) -> Optional[TcpSample]: ...

    @abc.abstractmethod
    def unacknowledged(self, sock: socket.socket) -> Optional[int]: ...

    @abc.abstractmethod
    def send_eof(self, sock: socket.socket) -> None: ...

    @abc.abstractmethod
    def reset(self, sock: socket.socket) -> None: ...

    @abc.abstractmethod
    def close(self, sock: socket.socket) -> None:
        """End a target's connection as a whole stream."""


class Attachment:
    """One connection from jumpd. Whatever is wrong with it ends it alone."""

    def __init__(self, helper: "Helper", sock: socket.socket) -> None:
        self.helper, self.sock = helper, sock
        self.stream: Optional[HeldStream] = None
        self.outbox = bytearray()
        self.parser = Parser()
        helper.attachments[self] = None
        self.flush()

    def handle(self, events: int) -> None:
        try:
            if events & EVENT_READ:
                self._read()
        except BlockingIOError:
            pass
        except ProtocolError as error:
            self.refuse(str(error))
        except OSError:
            self.close()
        if self.stream:
            self.stream.advance()
        elif self.outbox and self in self.helper.attachments:
            self.flush()

    def _read(self) -> None:
        data = self.sock.recv(CHUNK)
        if not data:
            self.close()
        for kind, payload in self.parser.feed(data):
            if self.stream:
                self.stream.take(kind, payload)
            elif self in self.helper.attachments:
                self._hello(kind, payload)

    def _hello(self, kind: int, payload: bytes) -> None:
        helper = self.helper
        hello = read_hello(kind, payload, helper.announcement.secret)
        if hello.lookup:
            helper.lookups += 1
            helper.system.look_up(hello.lookup, self._answer)
            return
        for name in hello.drop:
            if name in helper.streams:
                helper.streams[name].abandon()
        if hello.order and hello.stream not in helper.streams:
            HeldStream(helper, hello.stream, hello.order)
        if hello.stream not in helper.streams:
            raise ProtocolError("no such stream")
        helper.streams[hello.stream].attach(self, hello.attempt, hello.received)

    def _answer(self, answer: LookupReply) -> None:
        """jumpd closes the attachment once it has read this."""
        self.helper.lookups -= 1
        self.helper.used()
        if self in self.helper.attachments:
            self.outbox += answer.encode(self.helper.announcement.proof)
            self.flush()

    def flush(self) -> None:
        try:
            if self.outbox:
                del self.outbox[: self.sock.send(self.outbox)]
        except BlockingIOError:
            pass
        except OSError:
            self.outbox = bytearray()  # Reading finds the end, after whatever jumpd last said.
        self.helper.system.watch(self.sock, True, bool(self.outbox), self.handle)

    def refuse(self, why: str) -> None:
        self.outbox += end("rejected", why)
        self.flush()
        self.close()

    def close(self) -> None:
        if self in self.helper.attachments:
            del self.helper.attachments[self]
            self.helper.system.watch(self.sock, False, False, self.handle)
            self.sock.close()
            stream, self.stream = self.stream, None
            if stream:
                stream.detached()


class HeldStream:
    """One tunnel's connection to its target."""

    def __init__(self, helper: "Helper", name: str, order: Order) -> None:
        if len(helper.streams) >= MAX_STREAMS:
            raise ProtocolError(TOO_MANY)
        self.helper, self.system, self.name = helper, helper.system, name
        self.hold = order.hold
        self.sock: Optional[socket.socket] = None
        self.attachment: Optional[Attachment] = None
        self.flow = Flow()
        self.to_target = bytearray()
        # What it has drawn on the reserve, in each direction.
        self.drawn = [0, 0]
        self.outcome: Optional[Tuple[str, str]] = None
        self.watch = TcpWatch(order.dead_after, order.patience)
        self.attempt = -1
        # `due` is when `sweep` next has anything to do.
        self.detached_at = self.look_at = self.due = self.system.now()
        self.told_ready = self.told_outcome = self.told_stall = self.shut = self.unwritable = False
        # jumpd takes the acknowledgement of its EOF for delivery, so that waits until `to_target` is empty.
        self.eof_waiting = False
        self.closed_at: Optional[float] = None
        # The order's timeout is for each address. A name lookup can't be given one, so the sweep bounds both.
        self.connect_by = self.due + order.timeout + LONGEST_LOOKUP
        # The connect begins in `advance`, once it is known that no CLOSE came along with the order.
        self.order: Optional[Order] = order
        helper.streams[name] = self

    def _wanted(self) -> bool:
        return not self.outcome and self.helper.streams.get(self.name) is self

    def _connected(self, result: Union[socket.socket, str]) -> None:
        if isinstance(result, str):
            self.outcome = self.outcome or ("unconnected", result)
        elif not self._wanted():
            self.system.close(result)
        else:
            self.sock = result
            self._wake()
        self.advance()

    # From jumpd.

    def attach(self, attachment: Attachment, attempt: int, received: int) -> None:
        # A HELLO that was delayed on an abandoned link must not evict its successor.
        if attempt <= self.attempt or self.closed_at:
            raise ProtocolError("a stale attachment")
        self.flow.rewind(received)
        old, self.attachment, self.attempt = self.attachment, attachment, attempt
        if old:
            old.stream = None
            old.close()
        attachment.stream = self
        self.told_ready = self.told_outcome = self.told_stall = self.eof_waiting = False
        self._wake()

    def take(self, kind: int, payload: bytes) -> None:
        if kind == CLOSE:
            self._close(whole=payload == b"whole")
        elif kind == PING:
            if self.attachment and self.told_ready and not self.attachment.outbox:
                self.attachment.outbox += self.flow.ack()
        elif kind == EOF and self.to_target and not self.flow.at_eof:
            self.eof_waiting = True
        else:
            self.flow.receive(kind, payload)
            if kind == DATA and not self.unwritable:
                self.to_target += payload

    def detached(self) -> None:
        """The hold begins only now. While sshd keeps the link, jumpd may merely be asleep."""
        self.attachment, self.detached_at = None, self.system.now()
        self._wake()
        if not self.hold:
            self.abandon()

    def abandon(self) -> None:
        """An upload that has arrived whole is still delivered, as sshd would deliver it."""
        if not self.closed_at:
            self._close(whole=self.flow.at_eof or self.eof_waiting)

    def _close(self, whole: bool) -> None:
        self.closed_at = self.system.now()
        self._wake()
        if self.attachment:
            self.attachment.close()
        if self.sock:
            self.advance()
        if not (whole and self.sock):
            self.drop()

    def drop(self, gently: bool = False) -> None:
        self._account(0, 0)
        self.helper.stream_ended(self.name)
        self._hang_up(gently)

    def _hang_up(self, gently: bool) -> None:
        sock, self.sock = self.sock, None
        self.to_target, self.unwritable = bytearray(), True
        if sock:
            self.helper.system.watch(sock, False, False, self._target_ready)
            if gently:
                self.system.close(sock)
            else:
                self.system.reset(sock)

    # The target.

    def _room(self) -> int:
        if self.flow.finished:
            return 0
        return (
            CHUNK
            if self.closed_at
            else min(self.flow.credit, self.helper.share(DOWN) - self.flow.kept, CHUNK)
        )

    def _target_ready(self, events: int) -> None:
        if events & EVENT_READ and self.sock and self._room() > 0:
            try:
                data = self.sock.recv(self._room())
            except BlockingIOError:
                return
            except OSError as error:
                self._broke(error)
            else:
                if data and not self.closed_at:
                    self.flow.send(data)
                elif not data and self.outcome:
                    self._hang_up(gently=False)
                elif not data:
                    self.flow.finish()
        self.advance()

    def _broke(self, error: OSError) -> None:
        reason = "reset" if error.errno == errno.ECONNRESET else "silent"
        self.outcome = self.outcome or (reason, error.strerror or "")
        self._hang_up(gently=False)

    def _feed_target(self, sock: socket.socket) -> None:
        try:
            if self.to_target:
                del self.to_target[: sock.send(self.to_target)]
            if self.eof_waiting and not (self.to_target or self.unwritable or self.flow.at_eof):
                self.flow.receive(EOF, b"")
            if self.flow.at_eof and not (self.to_target or self.shut or self.unwritable):
                self.shut = True
                self.system.send_eof(sock)
        except BlockingIOError:
            pass
        except OSError as error:
            # What it said before it went is still there to read.
            self.to_target, self.unwritable = bytearray(), True
            if error.errno == errno.ECONNRESET and not self.flow.finished:
                self.outcome = ("reset", error.strerror or "")
            elif error.errno not in (errno.EPIPE, errno.ENOTCONN, errno.ECONNRESET):
                self._broke(error)

    def advance(self) -> None:
        """Move whatever can move, and say what to wait for."""
        order, self.order = self.order, None
        if order:
            self.system.connect(order, self._wanted, self._connected)
        if self.sock:
            self._feed_target(self.sock)
        if self.sock and self.unwritable and self.flow.finished:
            self.outcome = self.outcome or ("closed", "")
            self._hang_up(gently=True)
        if self.attachment and (self.sock or self.outcome):
            self._feed_jumpd(self.attachment)
        if self.helper.streams.get(self.name) is self:
            self._account(self.flow.promised + len(self.to_target), self.flow.kept)
        if self.sock:
            self.helper.system.watch(self.sock, self._room() > 0, bool(self.to_target), self._target_ready)

    def _account(self, *buffered: int) -> None:
        for direction, size in enumerate(buffered):
            drawn = max(0, size - LEAST_SHARE)
            self.helper.reserve[direction] += self.drawn[direction] - drawn
            self.drawn[direction] = drawn

    def _feed_jumpd(self, attachment: Attachment) -> None:
        flow = self.flow
        # The window starts small, so that a crowd of quiet tunnels commits little memory.
        needed = max(min(self.helper.equal_share(), 2 * LEAST_SHARE), 4 * flow.received)
        flow.grant(min(self.helper.share(UP), needed) - len(self.to_target))
        if not self.told_ready and not (self.outcome and self.outcome[0] == "unconnected"):
            self.told_ready = True
            attachment.outbox += ready(flow.received, self.helper.announcement.proof, flow.kept) + flow.ack()
        attachment.flush()
        while not attachment.outbox:
            # An answer takes the acknowledgement along. Sent later, into an outage, it would back TCP off.
            data = flow.next_frame()
            due = flow.ack_due or (data and flow.unreported)
            attachment.outbox += (flow.ack() if self.told_ready and due else b"") + data
            if self.outcome and not self.sock and flow.all_sent and not self.told_outcome:
                self.told_outcome = True
                attachment.outbox += end(*self.outcome)
            if not attachment.outbox:
                break
            attachment.flush()

    def _wake(self) -> None:
        self.due = 0.0
        self.helper.sweep_soon()

    def sweep(self, now: float) -> None:
        attachment, self.due = self.attachment, now + SWEEP
        if self.closed_at:
            sent = not self.sock or not (self.to_target or self.system.unacknowledged(self.sock))
            if sent or now - self.closed_at > LINGER:
                self.drop(gently=not self.to_target)
                return
        else:
            self.due = now + ACK_WITHIN if attachment else self.detached_at + self.hold + LEASE_MARGIN
            if now >= self.due:
                self.abandon()
                return
        if not (self.sock or self.outcome):
            self.due = min(self.due, self.connect_by)
            if now >= self.connect_by:
                self._connected("timed out, or its name's lookup did")
        if self.sock and now >= self.look_at:
            counters = self.system.sample(self.sock)
            if counters and self.watch.dead(now, counters):
                self._broke(OSError(errno.ETIMEDOUT, ""))
                self.advance()
            self.look_at = now + self.watch.next_look
        if self.sock:
            self.due = min(self.due, self.look_at)
        if attachment and attachment is self.attachment and self.told_ready and not attachment.outbox:
            if self.told_stall != bool(self.watch.silence):
                self.told_stall = not self.told_stall
                attachment.outbox += stall(self.watch.silence)
            # On a crowded slow link a frame can take long to arrive, and jumpd's ping waits behind it.
            if self.flow.unreported or attachment.parser.mid_frame:
                attachment.outbox += self.flow.ack()
            if attachment.outbox:
                self.advance()


class Helper:
    def __init__(self, system: System, announcement: Announcement) -> None:
        self.system, self.announcement = system, announcement
        self.streams: Dict[str, HeldStream] = {}
        self.attachments: Dict[Attachment, None] = {}
        # False once the link that started the helper has closed.
        self.linked = True
        # How many lookups are under way.
        self.lookups = 0
        self.reserve = [RESERVE, RESERVE]
        self.sweep_at = self._used_at = system.now()

    def equal_share(self) -> int:
        return max(LEAST_SHARE, POOL // max(1, len(self.streams)))

    def share(self, direction: int) -> int:
        return min(MOST_SHARE, max(self.equal_share(), self.reserve[direction] // 4))

    def accept(self, sock: socket.socket) -> None:
        attachment = Attachment(self, sock)
        if len(self.attachments) > 2 * MAX_STREAMS:
            attachment.refuse(TOO_MANY)

    def sweep_soon(self) -> None:
        self.sweep_at = min(self.sweep_at, self.system.now() + SWEEP)

    def sweep(self) -> None:
        """Act on the timers that are due. Call this at `sweep_at`."""
        now = self.system.now()
        due = now + IDLE_EXIT / 2
        for stream in list(self.streams.values()):
            self._used_at = now
            if now >= stream.due:
                stream.sweep(now)
            due = min(due, stream.due)
        self.sweep_at = max(due, now + SWEEP)

    def stream_ended(self, name: str) -> None:
        self.streams.pop(name, None)
        self.used()

    def used(self) -> None:
        self._used_at = self.system.now()

    @property
    def needed(self) -> bool:
        in_use = self.lookups > 0 or self.system.now() - self._used_at < IDLE_EXIT
        return bool(self.streams) or (self.linked and in_use)
