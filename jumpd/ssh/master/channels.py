"""SSH's channels (RFC 4254) over a master's control socket, in the proxy mode of OpenSSH's PROTOCOL.mux.

Each message is a length, a zero, and then the message as it would be before encryption.
"""

import asyncio
import itertools
import struct
from collections import deque
from collections.abc import Callable

from asyncssh import constants as ssh
from asyncssh.packet import Boolean, PacketDecodeError, SSHPacket, String, UInt32

from jumpd.core.causes import Failure
from jumpd.net.byte_queue import ByteQueue
from jumpd.net.multiplexer import Channel, Multiplexer
from jumpd.net.stream import Stream

KIB, MIB = 1024, 1024 * 1024
# A hello of version 4, and the request for proxy mode.
GREETING = struct.pack("!6I", 8, 1, 4, 8, 0x1000000F, 0)
PROXY_GRANTED = 0x8000000F
MAX_PACKET = 128 * KIB
# The master takes no message of over 256 KiB from us, and sends none that is much larger.
MAX_MESSAGE = 512 * KIB
# What we have not read yet waits in the master, which slows to a crawl as that grows. So the channels that
# are busy share a small total, and an idle one has little.
FIRST_WINDOW, LEAST_WINDOW, LARGEST_WINDOW, ALL_WINDOWS = 128 * KIB, 32 * KIB, 2 * MIB, 4 * MIB
BUSY_FOR = 1.0
PACKETS_PER_TURN = 4

_HEAD = struct.Struct("!IxBI")
_DATA = struct.Struct("!IxBII")


class Refused(Exception):
    def __init__(self, code: int, reason: str) -> None:
        self.code, self.reason = code, reason


class MuxChannel(Channel):
    def __init__(self, transport: "MuxTransport", kind: bytes) -> None:
        super().__init__(transport)
        self._transport, self.kind = transport, kind
        self.opened: asyncio.Future[Refused | None] = asyncio.Future()
        self._peer: int | None = None
        self._room = self._most = 0
        # What did not fit the peer's window.
        self._kept = ByteQueue()
        self._sent_eof = self._sent_close = False
        # Told of the reply to each request, or of None if the channel closed first.
        self._replies: deque[Callable[[bool | None], None]] = deque()

    @property
    def takes_requests(self) -> bool:
        return self._peer is not None and not self._sent_close

    def request(self, name: bytes, replied: Callable[[bool | None], None], *fields: bytes) -> None:
        self._replies.append(replied)
        self._send(ssh.MSG_CHANNEL_REQUEST, String(name), Boolean(True), *fields)

    def _send(self, kind: int, *fields: bytes) -> None:
        if self._peer is not None and not self._sent_close:
            self._transport.send(kind, UInt32(self._peer), *fields)

    # From the peer.

    def got_data(self, data: bytes) -> None:
        self._received(data)

    def got(self, kind: int, packet: SSHPacket) -> None:
        match kind:
            case ssh.MSG_CHANNEL_OPEN_CONFIRMATION:
                self._peer, self._room = packet.get_uint32(), packet.get_uint32()
                self._most, self._confirmed = max(1, min(packet.get_uint32(), MAX_PACKET)), not self.is_closed
                self._settle(None)
                self._send_close() if self.is_closed else self._transport.queue(self)
            case ssh.MSG_CHANNEL_OPEN_FAILURE:
                self._settle(Refused(packet.get_uint32(), packet.get_string().decode("utf-8", "replace")))
                self.abort()
            case ssh.MSG_CHANNEL_WINDOW_ADJUST:
                self._room += packet.get_uint32()
                if self._out_of_window:
                    self._send_kept()
                    self._transport.queue(self)
            case ssh.MSG_CHANNEL_EXTENDED_DATA:
                _, data = packet.get_uint32(), packet.get_string()
                self.stderr = (self.stderr + data)[-500:]
                self._received(data, deliver=False)
            case ssh.MSG_CHANNEL_EOF if not self.is_closed:
                self._ended()
            case ssh.MSG_CHANNEL_CLOSE:
                self._send_close()
                self.abort()
                self.gone()
            case ssh.MSG_CHANNEL_REQUEST if (packet.get_string(), packet.get_boolean())[1]:
                self._send(ssh.MSG_CHANNEL_FAILURE)
            case ssh.MSG_CHANNEL_SUCCESS | ssh.MSG_CHANNEL_FAILURE if self._replies:
                self._replies.popleft()(kind == ssh.MSG_CHANNEL_SUCCESS)

    def _settle(self, refusal: Refused | None) -> None:
        if not self.opened.done():
            self.opened.set_result(refusal)

    def gone(self) -> None:
        """Nothing more will come from the peer."""
        self._sent_close = True
        self._settle(Refused(ssh.OPEN_CONNECT_FAILED, "the connection closed"))
        while self._replies:
            self._replies.popleft()(None)

    # As a Channel.

    def take_turn(self, most: int) -> int:
        """The master encrypts, so what a turn costs us hardly depends on its size."""
        return super().take_turn(most * PACKETS_PER_TURN)

    def _send_data(self, pieces: list[memoryview], size: int) -> None:
        for piece in pieces:
            self._kept.add(piece)
        self._send_kept()

    def _send_kept(self) -> None:
        parts: list[bytes | memoryview] = []
        while size := min(self._kept.size, self._room, self._most):
            self._room -= size
            parts.append(_DATA.pack(_DATA.size - 4 + size, ssh.MSG_CHANNEL_DATA, self._peer, size))
            parts += self._kept.take(size)
        if parts and not self._sent_close:
            self._transport.write(b"".join(parts))
        self._out_of_window = bool(self._kept.size)

    def _send_eof(self) -> None:
        if not self._sent_eof:
            self._sent_eof = True
            self._send(ssh.MSG_CHANNEL_EOF)

    def _send_close(self) -> None:
        self._send(ssh.MSG_CHANNEL_CLOSE)
        self._sent_close = self._peer is not None

    def _send_grant(self, count: int) -> None:
        self._send(ssh.MSG_CHANNEL_WINDOW_ADJUST, UInt32(count))

    @property
    def unsent(self) -> int:
        return self._queued.size + self._kept.size

    def _release(self) -> None:
        super()._release()
        self._kept = ByteQueue()
        self._send_close()


class MuxTransport(Multiplexer):
    """The reader of the control socket."""

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self._partial, self._numbers = b"", itertools.count()
        # Each channel until the peer has closed it, which may be after we have.
        self.numbered: dict[int, MuxChannel] = {}
        self.refusals = 0
        self.on_lost: Callable[[], None] = lambda: None
        self._busy, self._were_busy, self._counted_at = set[int](), 0, 0.0

    def send(self, kind: int, *fields: bytes) -> None:
        self.write(String(b"".join((bytes((0, kind)), *fields))))

    def open(self, kind: bytes, *fields: bytes) -> MuxChannel:
        channel, number = MuxChannel(self, kind), next(self._numbers) & 0x7FFFFFFF
        if self.stream.is_closed:
            channel.abort()
            channel.gone()
        else:
            self.numbered[number] = channel
            self.send(
                ssh.MSG_CHANNEL_OPEN,
                String(kind),
                *map(UInt32, (number, channel.window, MAX_PACKET)),
                *fields,
            )
        return channel

    def first_window(self) -> int:
        return FIRST_WINDOW

    def next_window(self, channel: Channel, consumed: int) -> int:
        if (now := asyncio.get_running_loop().time()) - self._counted_at > BUSY_FOR:
            self._busy, self._were_busy, self._counted_at = set(), len(self._busy), now
        self._busy.add(id(channel))
        share = ALL_WINDOWS // max(len(self._busy), self._were_busy)
        return max(min(share, LARGEST_WINDOW), LEAST_WINDOW, channel.window - consumed)

    # As the Stream's reader.

    def data(self, data: bytes) -> None:
        self.meter.arrived(len(data))
        data, at = self._partial + data, 0
        try:
            while len(data) - at >= _HEAD.size and not self.stream.is_closed:
                size, kind, number = _HEAD.unpack_from(data, at)
                if size > MAX_MESSAGE:
                    raise PacketDecodeError("a message is too long")
                if (end := at + 4 + size) > len(data):
                    break
                channel = self.numbered[number]
                if kind == ssh.MSG_CHANNEL_DATA:
                    channel.got_data(data[at + _DATA.size : end])
                else:
                    if kind in (ssh.MSG_CHANNEL_CLOSE, ssh.MSG_CHANNEL_OPEN_FAILURE):
                        del self.numbered[number]
                        self.refusals += kind == ssh.MSG_CHANNEL_OPEN_FAILURE
                    channel.got(kind, SSHPacket(data[at + _HEAD.size : end]))
                at = end
        except (PacketDecodeError, KeyError):
            self.stream.abort()
        except Exception as error:
            self.stream.abort(Failure.internal(error))
            raise
        self._partial = data[at:]
        self.writable()

    def eof(self) -> None:
        self.stream.abort()

    def closed(self) -> None:
        self.on_lost()  # The link hears first, and gives each channel the true cause.
        while self.numbered:
            self.numbered.popitem()[1].gone()
