"""The program that runs on the last hop: Python 3.6 and later, and the standard library alone.

It listens on a Unix socket in a private folder, holds each tunnel's TCP connection, and watches
it. It removes the folder and exits once it has no tunnel left.
"""

import contextlib
import errno
import hmac
import json
import os
import resource
import selectors
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from typing import Any, Callable, Dict, List, Optional, Set, Tuple, Union

from jumpd.core.tcpwatch import TcpWatch
from jumpd.net.tcp import keep_alive, reset, sample, unacknowledged
from jumpd.resume.protocol import (
    CLOSE,
    DATA,
    END,
    GREETING,
    HELLO,
    OFFSET,
    READY,
    Flow,
    Parser,
    ProtocolError,
    beat_interval,
    frame,
)

MAX_STREAMS = 1000
# Each direction of a stream may buffer an equal share of the pool, within these bounds.
POOL = 16 << 20
LEAST_SHARE, MOST_SHARE = 32 << 10, 4 << 20
CHUNK = 256 << 10
HELLO_WITHIN = 30.0
IDLE_EXIT = 10.0
LINGER = 300.0
LEASE_MARGIN = 1.0
SWEEP = 0.2


class Attachment:
    """One connection from jumpd. Whatever is wrong with it ends it alone."""

    def __init__(self, server: "Server", sock: socket.socket) -> None:
        self.server, self.sock = server, sock
        self.stream: Optional[Stream] = None
        self.outbox = bytearray()
        self.opened = time.monotonic()
        self.link = ""
        self._parser = Parser()
        server.attachments.add(self)
        self.flush()

    def ready(self, events: int) -> None:
        try:
            if events & selectors.EVENT_READ:
                self._read()
        except BlockingIOError:
            pass
        except ProtocolError as error:
            self.refuse(str(error))
        except OSError:
            self.close()
        if self.stream:
            self.stream.advance()

    def _read(self) -> None:
        data = self.sock.recv(CHUNK)
        if not data:
            self.close()
        elif self.stream:
            self.stream.heard = self.server.heard[self.link] = time.monotonic()
        for kind, payload in self._parser.feed(data):
            if self.stream:
                self.stream.take(kind, payload)
            elif self in self.server.attachments:
                self._greet(kind, payload)

    def _greet(self, kind: int, payload: bytes) -> None:
        try:
            hello = json.loads(payload.decode())
            if kind != HELLO or not hmac.compare_digest(hello["secret"], self.server.secret):
                raise ProtocolError("a wrong secret")
            name, self.link = str(hello["stream"]), str(hello.get("link"))
            if "open" in hello and name not in self.server.streams:
                Stream(self.server, name, hello["open"])
            if name not in self.server.streams:
                raise ProtocolError("no such stream")
            self.server.streams[name].attach(self, int(hello["attempt"]), int(hello["received"]))
        except (ValueError, KeyError, TypeError, OverflowError, RuntimeError):
            raise ProtocolError("a malformed greeting") from None

    def flush(self) -> None:
        try:
            if self.outbox:
                del self.outbox[: self.sock.send(self.outbox)]
        except BlockingIOError:
            pass
        except OSError:
            self.outbox = bytearray()  # Reading finds the end, after whatever jumpd last said.
        self.server.watch(self.sock, True, bool(self.outbox), self.ready)

    def refuse(self, why: str) -> None:
        self.outbox += frame(END, json.dumps({"reason": "rejected", "detail": why}).encode())
        self.flush()
        self.close()

    def close(self) -> None:
        if self in self.server.attachments:
            self.server.attachments.remove(self)
            self.server.watch(self.sock, False, False, self.ready)
            self.sock.close()
            stream, self.stream = self.stream, None
            if stream:
                stream.detached()


class Stream:
    """One tunnel's connection to its target."""

    def __init__(self, server: "Server", name: str, order: Dict[str, Any]) -> None:
        if len(server.streams) >= MAX_STREAMS:
            raise ProtocolError("too many tunnels")
        self.server, self.name = server, name
        self.hold, self.dead_after = float(order["hold"]), float(order["dead_after"])
        # With no host the target is this machine, at the address by which jumpd came in.
        host = str(order["host"] or [*os.environ.get("SSH_CONNECTION", "").split()[2:], "localhost"][0])
        arguments = ((host, int(order["port"])), float(order["timeout"]))
        self.sock: Optional[socket.socket] = None
        self.attachment: Optional[Attachment] = None
        self.flow = Flow()
        self.to_target = bytearray()
        self.outcome: Optional[Tuple[str, str]] = None
        self.watch = TcpWatch(self.dead_after)
        self.attempt = -1
        self.heard = self.beat_at = self.look_at = time.monotonic()
        self.beat = beat_interval(self.hold or self.dead_after)
        self.greeted = self.told_outcome = self.shut = self.unwritable = False
        self.closed_at: Optional[float] = None
        threading.Thread(target=self._connect, args=arguments, daemon=True).start()
        server.streams[name] = self

    def _connect(self, address: Tuple[str, int], timeout: float) -> None:
        """In a thread, because a name lookup blocks."""
        try:
            result: Union[socket.socket, str] = socket.create_connection(address, timeout)
        except (OSError, ValueError, OverflowError) as error:
            result = getattr(error, "strerror", None) or str(error)
        self.server.hand_over(lambda: self._connected(result))

    def _connected(self, result: Union[socket.socket, str]) -> None:
        if isinstance(result, str):
            self.outcome = ("unconnected", result)
        elif self.server.streams.get(self.name) is not self:
            result.close()
        else:
            self.sock = result
            result.setblocking(False)
            result.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            keep_alive(result, self.dead_after)
        self.advance()

    # From jumpd.

    def attach(self, attachment: Attachment, attempt: int, received: int) -> None:
        # A greeting that was delayed on an abandoned link must not evict its successor.
        if attempt <= self.attempt or self.closed_at:
            raise ProtocolError("a stale attachment")
        self.flow.rewind(received)
        old, self.attachment, self.attempt = self.attachment, attachment, attempt
        if old:
            old.stream = None
            old.close()
        attachment.stream = self
        self.greeted = self.told_outcome = False
        self.heard = time.monotonic()

    def take(self, kind: int, payload: bytes) -> None:
        if kind == CLOSE:
            self._close(whole=payload == b"whole")
            return
        self.flow.receive(kind, payload)
        if kind == DATA and not self.unwritable:
            self.to_target += payload

    def detached(self) -> None:
        self.attachment = None
        if not self.hold and not self.closed_at:
            self._close(whole=False)

    def _close(self, whole: bool) -> None:
        self.closed_at = time.monotonic()
        if self.attachment:
            self.attachment.close()
        if whole and self.sock:
            self.advance()
        else:
            self.drop()

    def drop(self, gently: bool = False) -> None:
        self.server.streams.pop(self.name, None)
        self._hang_up(gently)

    def _hang_up(self, gently: bool) -> None:
        sock, self.sock = self.sock, None
        self.to_target, self.unwritable = bytearray(), True
        if sock:
            self.server.watch(sock, False, False, self._target_ready)
            if gently:
                sock.close()
            else:
                reset(sock)

    # The target.

    def _room(self) -> int:
        if self.flow.finished:
            return 0
        return CHUNK if self.closed_at else min(self.flow.credit, self.server.share() - self.flow.kept, CHUNK)

    def _target_ready(self, events: int) -> None:
        if events & selectors.EVENT_READ and self.sock and self._room() > 0:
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
            if self.flow.at_eof and not (self.to_target or self.shut or self.unwritable):
                self.shut = True
                sock.shutdown(socket.SHUT_WR)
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
        if self.sock:
            self._feed_target(self.sock)
        if self.sock and self.unwritable and self.flow.finished:
            self.outcome = self.outcome or ("closed", "")
            self._hang_up(gently=True)
        if self.attachment and (self.sock or self.outcome):
            self._feed_jumpd(self.attachment)
        if self.sock:
            self.server.watch(self.sock, self._room() > 0, bool(self.to_target), self._target_ready)

    def _feed_jumpd(self, attachment: Attachment) -> None:
        flow = self.flow
        # The window starts small, so that a crowd of quiet tunnels commits little memory.
        flow.grant(min(self.server.share(), 2 * LEAST_SHARE + 4 * flow.received) - len(self.to_target))
        if not self.greeted and not (self.outcome and self.outcome[0] == "unconnected"):
            self.greeted = True
            attachment.outbox += frame(READY, OFFSET.pack(flow.received)) + flow.ack()
        attachment.flush()
        while not attachment.outbox:
            attachment.outbox += (flow.ack() if self.greeted and flow.ack_due else b"") + flow.next_frame()
            if self.outcome and not self.sock and flow.all_sent and not self.told_outcome:
                self.told_outcome = True
                reason, detail = self.outcome
                attachment.outbox += frame(END, json.dumps({"reason": reason, "detail": detail}).encode())
            if not attachment.outbox:
                break
            attachment.flush()

    def sweep(self, now: float) -> None:
        if self.closed_at:
            sent = not self.sock or not (self.to_target or unacknowledged(self.sock))
            if sent or now - self.closed_at > LINGER:
                self.drop(gently=sent)
                return
        elif self.hold:
            lease = self.hold
            if self.attachment:
                # jumpd waits at least `dead_after` for a link that stands. On a crowded one a stream's
                # turn can be long in coming, so its neighbours' bytes count too.
                lease = max(self.hold, self.dead_after)
                self.heard = max(self.heard, self.server.heard.get(self.attachment.link, 0))
            if now - self.heard > lease + self.beat + LEASE_MARGIN:
                self._close(whole=False)
                return
        if self.sock and now >= self.look_at:
            counters = sample(self.sock)
            if counters and self.watch.dead(now, counters):
                self._broke(OSError(errno.ETIMEDOUT, ""))
                self.advance()
            self.look_at = now + self.watch.next_look
        if self.attachment and self.greeted and now >= self.beat_at and not self.attachment.outbox:
            self.beat_at = now + self.beat
            self.attachment.outbox += self.flow.ack()
            self.advance()


class Server:
    def __init__(self, path: str) -> None:
        self.secret = os.urandom(16).hex()
        self.streams: Dict[str, Stream] = {}
        self.attachments: Set[Attachment] = set()
        # When each of jumpd's links last brought anything.
        self.heard: Dict[str, float] = {}
        self._selector = selectors.DefaultSelector()
        self._handed: List[Callable[[], None]] = []
        self._linked = True
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(path)
        self._listener.listen(MAX_STREAMS)
        self._listener.setblocking(False)
        self._woken, self._waker = socket.socketpair()
        self.watch(self._listener, True, False, self._accept)
        self.watch(self._woken, True, False, self._wake)
        self.watch(0, True, False, self._stdin_ready)

    def share(self) -> int:
        return max(LEAST_SHARE, min(MOST_SHARE, POOL // max(1, len(self.streams))))

    def watch(
        self, what: Union[socket.socket, int], read: bool, write: bool, ready: Callable[[int], None]
    ) -> None:
        events = read * selectors.EVENT_READ | write * selectors.EVENT_WRITE
        known = self._selector.get_map().get(what)
        if known and not events:
            self._selector.unregister(what)
        elif known and known.events != events:
            self._selector.modify(what, events, ready)
        elif events and not known:
            self._selector.register(what, events, ready)

    def hand_over(self, work: Callable[[], None]) -> None:
        """Have the main thread do something."""
        self._handed.append(work)
        self._waker.send(b".")

    def _wake(self, _events: int) -> None:
        self._woken.recv(4096)
        while self._handed:
            self._handed.pop(0)()

    def _accept(self, _events: int) -> None:
        try:
            sock = self._listener.accept()[0]
        except OSError:
            time.sleep(0.01)  # Out of descriptors: don't spin.
            return
        sock.setblocking(False)
        attachment = Attachment(self, sock)
        if len(self.attachments) > 2 * MAX_STREAMS:
            attachment.refuse("too many tunnels")

    def _stdin_ready(self, _events: int) -> None:
        with contextlib.suppress(OSError):
            if os.read(0, 4096):
                return
        self._linked = False
        self.watch(0, False, False, self._stdin_ready)

    def run(self) -> None:
        used = swept = time.monotonic()
        while self.streams or (self._linked and time.monotonic() - used < IDLE_EXIT):
            for key, events in self._selector.select(SWEEP):
                # An earlier event of this round may have closed it, and its number may be in use again.
                current = self._selector.get_map().get(key.fd)
                if current and current.fileobj is key.fileobj:
                    key.data(events)
            now = time.monotonic()
            if self.streams:
                used = now
            if now - swept >= SWEEP:
                swept = now
                for stream in list(self.streams.values()):
                    stream.sweep(now)
                self.heard.clear()
                for attachment in list(self.attachments):
                    if not attachment.stream and now - attachment.opened > HELLO_WITHIN:
                        attachment.close()


def main() -> None:
    os.umask(0o077)
    os.chdir("/")
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
    with contextlib.suppress(ValueError, OSError):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (4096 if hard < 0 else min(4096, hard), hard))
    bytes(2 << 20)  # Freeing this stops glibc from shrinking and regrowing the heap at each large read.
    threading.stack_size(512 << 10)
    short = len(tempfile.gettempdir()) < 70  # A socket's path is limited to about 100 bytes.
    folder = tempfile.mkdtemp(prefix="jumpd-", dir=None if short else "/tmp")
    server = None
    try:
        path = os.path.join(folder, "socket")
        server = Server(path)
        # The shell's start-up files may have left a line unfinished.
        os.write(1, b"\n" + GREETING + json.dumps({"path": path, "secret": server.secret}).encode() + b"\n")
        server.run()
    finally:
        for stream in list(server.streams.values()) if server else []:
            stream.drop()
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
