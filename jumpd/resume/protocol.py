"""The helper's protocol, with no I/O. Both ends run this very code, so it suits Python 3.6.

A tunnel is a stream that outlives its attachments, each a connection to the helper's socket. An
attachment carries frames: a kind, a four-byte length and a payload.

    jumpd                                helper
                                    <-   once, on stdout: the socket's path, a secret and a proof
    HELLO {secret, stream, attempt,
           received, order, drop}   ->
                                    <-   READY (received, proof), or END {reason}
    DATA, EOF, ACK                 <->   DATA, EOF, ACK
    PING                            ->   which an ACK answers
                                    <-   STALL (seconds): the target is silent, or with zero, is back
                                    <-   END {reason}: the target's side is over
    CLOSE (whole or not)            ->

A HELLO with a `lookup` belongs to no stream. It gets one ANSWER, and the attachment ends.

The secret shows the helper that it is jumpd who calls. The proof shows jumpd that it is the helper
who answers, and not another user who has taken the socket's path since a reboot.

Each direction numbers its bytes, and EOF takes the number after the last. A sender keeps what is
not acknowledged, and after a new HELLO or READY sends again from where the other side is.

A side that has bytes to send again pads its HELLO or READY to their size, up to one jumbo frame. So a
tunnel never counts as resumed on a path that drops its large packets. QUIC checks a new path likewise
(RFC 9000, 8.2).
"""

import hmac
import ipaddress
import json
import os
import re
import struct
from typing import Dict, List, NamedTuple, Optional, Sequence, Tuple

_ANNOUNCEMENT = b"jumpd-helper 1 "
HELLO, READY, DATA, EOF, ACK, END, CLOSE, PING, STALL, ANSWER = range(1, 11)
MAX_PAYLOAD = 128 * 1024
# In hex, a longer DNS reply would not fit a frame.
MAX_REPLY = 48 * 1024
# No window is smaller than twice this, so a sender never waits for an acknowledgement held back.
ACK_AFTER = 16 * 1024
# The helper keeps a stream this much longer than its hold, for jumpd's last try.
LEASE_MARGIN = 15.0
# A stock resolver gives up after this long. A target's name gets it on top of connect_timeout.
LONGEST_LOOKUP = 30.0
# The helper looks this often whether its socket has been removed, and makes it again.
SOCKET_CHECK = 1.0
MAX_PADDING = 9216
MAX_STREAMS = 1000
TOO_MANY = "too many tunnels"
NO_THREAD = "no thread"

_OFFSET = struct.Struct(">Q")
_HEADER = struct.Struct(">BI")
_ACK = struct.Struct(">QQ")


class ProtocolError(Exception):
    pass


def frame(kind: int, payload: bytes = b"") -> bytes:
    return _HEADER.pack(kind, len(payload)) + payload


def _padding(backlog: int) -> str:
    """It is random, since SSH may compress."""
    return os.urandom(min(backlog, MAX_PADDING) // 2).hex()


class Announcement(NamedTuple):
    """What the helper prints once it is listening."""

    path: str
    secret: str
    proof: str
    # How many streams its descriptors allow.
    room: int = MAX_STREAMS
    # Its host's name and address. They outlast a reboot, and tell the hosts behind a load balancer apart.
    machine: str = ""

    def encode(self) -> bytes:
        # The shell's start-up files may have left a line unfinished.
        return b"\n" + _ANNOUNCEMENT + json.dumps(self._asdict()).encode() + b"\n"


def find_announcement(output: bytes) -> Optional[Announcement]:
    found = re.search(b"\n" + _ANNOUNCEMENT + b"(.*)\n", output)
    if not found:
        return None
    try:
        said = json.loads(found[1].decode())
        path, secret, proof, machine = (str(said[key]) for key in ("path", "secret", "proof", "machine"))
        return Announcement(path, secret, proof, int(said["room"]), machine)
    except (ValueError, KeyError, TypeError, OverflowError):
        raise ProtocolError("a garbled announcement") from None


class Order(NamedTuple):
    """A new stream. With no host, the target is the helper's own machine."""

    host: str
    port: int
    hold: float
    dead_after: float
    timeout: float
    patience: float


class Lookup(NamedTuple):
    """A DNS query in hex for the host's name server, and a name, if any, to look up as its programs do."""

    query: str
    name: str


class LookupReply(NamedTuple):
    # In hex, and empty if no name server replied.
    reply: str
    addresses: List[str]
    # The host's programs can't find the name.
    missing: bool

    def encode(self, proof: str) -> bytes:
        return frame(ANSWER, json.dumps(dict(self._asdict(), proof=proof)).encode())


def read_answer(kind: int, payload: bytes, proof: str) -> LookupReply:
    try:
        said = json.loads(payload.decode())
        if kind != ANSWER or not hmac.compare_digest(said["proof"], proof):
            raise ProtocolError("another program is on its socket")
        addresses = [str(ipaddress.ip_address(one)) for one in said["addresses"]]
        return LookupReply(bytes.fromhex(said["reply"]).hex(), addresses, bool(said["missing"]))
    except (ValueError, KeyError, TypeError, RuntimeError):
        raise ProtocolError("a malformed answer") from None


class Hello(NamedTuple):
    stream: str
    attempt: int
    received: int
    order: Optional[Order] = None
    # Streams that jumpd gave up while it could not say so.
    drop: Sequence[str] = ()
    lookup: Optional[Lookup] = None

    def encode(self, secret: str, backlog: int = 0) -> bytes:
        fields: Dict[str, object] = dict(
            self._asdict(), secret=secret, order=self.order and self.order._asdict(), pad=_padding(backlog)
        )
        return frame(HELLO, json.dumps(fields).encode())


def read_hello(kind: int, payload: bytes, secret: str) -> Hello:
    try:
        said = json.loads(payload.decode())
        if kind != HELLO or not hmac.compare_digest(said["secret"], secret):
            raise ProtocolError("a wrong secret")
        order, new = None, said.get("order")
        if new is not None:
            times = (float(new[key]) for key in Order._fields[2:])
            order = Order(str(new["host"]), int(new["port"]), *times)
        drop = [str(name) for name in said.get("drop", ())]
        lookup = Lookup(*map(str, said["lookup"])) if said.get("lookup") else None
        return Hello(str(said["stream"]), int(said["attempt"]), int(said["received"]), order, drop, lookup)
    except (ValueError, KeyError, TypeError, OverflowError, RuntimeError):
        raise ProtocolError("a malformed greeting") from None


def ready(received: int, proof: str, backlog: int = 0) -> bytes:
    return frame(READY, _OFFSET.pack(received) + (proof + _padding(backlog)).encode())


def read_ready(kind: int, payload: bytes, proof: str) -> int:
    """How much the helper has received."""
    if kind != READY or len(payload) < _OFFSET.size:
        raise ProtocolError("a frame out of place")
    if not hmac.compare_digest(payload[_OFFSET.size : _OFFSET.size + len(proof)], proof.encode()):
        raise ProtocolError("another program is on its socket")
    return int(_OFFSET.unpack_from(payload)[0])


def stall(seconds: float) -> bytes:
    return frame(STALL, _OFFSET.pack(int(seconds * 1000)))


def read_stall(payload: bytes) -> float:
    if len(payload) != _OFFSET.size:
        raise ProtocolError("a frame out of place")
    return min(float(_OFFSET.unpack(payload)[0]) / 1000, 86400.0)


def end(reason: str, detail: str) -> bytes:
    """The reason is closed, reset, silent, unconnected or rejected."""
    return frame(END, json.dumps({"reason": reason, "detail": detail}).encode())


def read_end(payload: bytes) -> Tuple[str, str]:
    try:
        said = json.loads(payload.decode())
        return str(said["reason"]), str(said["detail"])[:200]
    except (ValueError, KeyError, TypeError, RuntimeError):
        raise ProtocolError("a malformed end") from None


class Parser:
    def __init__(self) -> None:
        self._buffer = bytearray()

    @property
    def mid_frame(self) -> bool:
        return bool(self._buffer)

    def feed(self, data: bytes) -> List[Tuple[int, bytes]]:
        buffer = self._buffer
        buffer += data
        frames = []
        while len(buffer) >= _HEADER.size:
            kind, size = _HEADER.unpack_from(buffer)
            if not HELLO <= kind <= ANSWER or size > MAX_PAYLOAD:
                raise ProtocolError("a malformed frame")
            end = _HEADER.size + size
            if len(buffer) < end:
                break
            frames.append((kind, bytes(memoryview(buffer)[_HEADER.size : end])))
            del buffer[:end]
        return frames


class Flow:
    """One end's account of both directions."""

    def __init__(self) -> None:
        # Outbound: `_kept` holds everything from offset `_acked` on.
        self._kept = bytearray()
        self._acked = self._sent = self._most_sent = self._total = self._limit = 0
        self.finished = False
        # Inbound.
        self.received = 0
        self.at_eof = False
        self._granted = self._told_received = self._told_granted = 0

    # Outbound.

    def send(self, data: bytes) -> None:
        self._kept += data
        self._total += len(data)

    def finish(self) -> None:
        self.finished = True

    def drop_backlog(self, over: int) -> None:
        if self._total - self._most_sent > over:
            del self._kept[self._most_sent - self._acked :]
            self._total = self._most_sent

    def forget(self) -> None:
        """The stream is over, so nothing will be sent again."""
        self._kept = bytearray()

    @property
    def kept(self) -> int:
        return len(self._kept)

    @property
    def credit(self) -> int:
        """How much more the peer has room for."""
        return self._limit - self._total

    @property
    def all_sent(self) -> bool:
        return self._sent == self._total + self.finished

    @property
    def all_acked(self) -> bool:
        return self._acked == self._total + self.finished

    def next_frame(self) -> bytes:
        """The next DATA or EOF that may be sent, or nothing."""
        size = min(min(self._total, self._limit) - self._sent, MAX_PAYLOAD)
        if size > 0:
            start = self._sent - self._acked
            result = _HEADER.pack(DATA, size) + memoryview(self._kept)[start : start + size]
        elif self.finished and self._sent == self._total:
            result, size = frame(EOF), 1
        else:
            return b""
        self._sent += size
        self._most_sent = max(self._most_sent, self._sent)
        return result

    def _confirm(self, offset: int, most: int) -> None:
        if not self._acked <= offset <= most:
            raise ProtocolError("an impossible offset")
        del self._kept[: offset - self._acked]
        self._acked = offset

    def rewind(self, peer_received: int) -> None:
        """A new attachment begins. If the offset is impossible, nothing changes."""
        self._confirm(peer_received, self._most_sent)
        self._sent = peer_received

    # Inbound.

    def receive(self, kind: int, payload: bytes) -> None:
        """Account for a DATA, EOF or ACK. The caller passes the data or the EOF on."""
        if kind == ACK and len(payload) == _ACK.size:
            offset, limit = _ACK.unpack(payload)
            self._confirm(offset, self._sent)
            self._limit = max(self._limit, limit)
        elif kind == DATA and not self.at_eof and self.received + len(payload) <= self._granted:
            self.received += len(payload)
        elif kind == EOF and not self.at_eof:
            self.received += 1
            self.at_eof = True
        else:
            raise ProtocolError("a frame out of place")

    def grant(self, room: int) -> None:
        """Let the peer send `room` more than has arrived. What was granted can't be taken back."""
        self._granted = max(self._granted, self.received + room)

    @property
    def promised(self) -> int:
        """How much more the peer may send."""
        return self._granted - self.received

    @property
    def unreported(self) -> int:
        return self.received - self._told_received

    @property
    def ack_due(self) -> bool:
        news = self.unreported
        return max(news, self._granted - self._told_granted) >= ACK_AFTER or (self.at_eof and news > 0)

    def ack(self) -> bytes:
        self._told_received, self._told_granted = self.received, self._granted
        return frame(ACK, _ACK.pack(self.received, self._granted))
