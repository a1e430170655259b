"""The helper's protocol, with no I/O. Both ends run this very code, so it suits Python 3.6.

A tunnel is a stream that outlives its attachments, each a connection to the helper's socket. An
attachment carries frames: a kind, a four-byte length and a payload.

    jumpd                                helper
    HELLO {secret, stream, attempt,
           link, received, open?}   ->
                                    <-   READY (received), or END {reason}
    DATA, EOF, ACK                 <->   DATA, EOF, ACK
                                    <-   END {reason}: the target's side is over
    CLOSE (whole or not)            ->

Each direction numbers its bytes, and EOF takes the number after the last. A sender keeps what is
not acknowledged, and after a new HELLO or READY sends again from where the other side is.
"""

import struct
from typing import List, Tuple

GREETING = b"jumpd-helper 1 "
HELLO, READY, DATA, EOF, ACK, END, CLOSE = range(1, 8)
MAX_PAYLOAD = 128 * 1024
# No window is smaller than twice this, so a sender never waits for an acknowledgement held back.
ACK_AFTER = 16 * 1024

OFFSET = struct.Struct(">Q")
_HEADER = struct.Struct(">BI")
_ACK = struct.Struct(">QQ")


class ProtocolError(Exception):
    pass


def frame(kind: int, payload: bytes = b"") -> bytes:
    return _HEADER.pack(kind, len(payload)) + payload


def beat_interval(patience: float) -> float:
    """Both ends send an ACK this often, so that each can tell when the other is gone."""
    return min(5.0, patience / 5)


class Parser:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> List[Tuple[int, bytes]]:
        buffer = self._buffer
        buffer += data
        frames = []
        while len(buffer) >= _HEADER.size:
            kind, size = _HEADER.unpack_from(buffer)
            if not HELLO <= kind <= CLOSE or size > MAX_PAYLOAD:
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
    def ack_due(self) -> bool:
        news = self.received - self._told_received
        return max(news, self._granted - self._told_granted) >= ACK_AFTER or (self.at_eof and news > 0)

    def ack(self) -> bytes:
        self._told_received, self._told_granted = self.received, self._granted
        return frame(ACK, _ACK.pack(self.received, self._granted))
