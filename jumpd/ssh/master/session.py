"""A link's Session on a master."""

import asyncio
import itertools
from collections import deque
from collections.abc import Callable

from asyncssh.packet import String, UInt32

from jumpd.core.address import Address
from jumpd.net.multiplexer import Channel
from jumpd.ssh.algorithms import openssh_release
from jumpd.ssh.hop import Hop
from jumpd.ssh.master.channels import MuxChannel, MuxTransport, Refused
from jumpd.ssh.session import ChannelRefused, refusal

# The master never frees a channel that the server has refused, and exits when it has 16,384.
MAX_REFUSALS = 12_000
_SESSION, _UNKNOWN = b"session", b"keepalive@jumpd.invalid"


class MasterSession:
    """The master passes on no global request, so a ping is a request on a channel, which is refused too.

    A session that runs nothing is kept open for that. Only where there can be none is a ping an open.
    """

    def __init__(self, hop: Hop, transport: MuxTransport, software: str, by_ssh: str) -> None:
        self._hop, self.transport, self.software, self.by_ssh = hop, transport, software, by_ssh
        self.host_key, self.used_ticket = "", False
        self.agent_key: bytes | None = None
        self.on_lost: Callable[[str | None], None] = lambda reason: None
        transport.on_lost = lambda: self.on_lost(None)
        self._pings: deque[tuple[int, Callable[[], None]]] = deque()
        self._numbers = itertools.count()
        self._spare: MuxChannel | None = None
        self._asked_on: MuxChannel | None = None
        self._allows_sessions = True

    @property
    def worn_out(self) -> bool:
        return self.transport.refusals > MAX_REFUSALS

    # Pings.

    def ping(self, answered: Callable[[], None]) -> None:
        self._pings.append((next(self._numbers), answered))
        self._ask()

    def _ask(self) -> None:
        """One reply answers every ping so far, since the server takes messages in order."""
        if not self._pings or self.transport.stream.is_closed:
            return
        number = self._pings[-1][0]

        def replied(reply: bool | None) -> None:
            while reply is not None and self._pings and self._pings[0][0] <= number:
                self._pings.popleft()[1]()
            if reply is None and self._pings and self._pings[0][0] <= number:
                self._ask()

        if channel := self._channel_to_ask():
            channel.request(b"keepalive@openssh.com", replied)
        elif not self._allows_sessions:
            opening = self.transport.open(_UNKNOWN)
            opening.opened.add_done_callback(lambda _: self._refused(opening, replied))
        elif not (self._spare and not self._spare.opened.done()):
            self._spare = self.transport.open(_SESSION)
            self._spare.opened.add_done_callback(self._spare_opened)

    def _channel_to_ask(self) -> MuxChannel | None:
        if not (self._asked_on and self._asked_on.takes_requests):
            # Another make of server may never read the requests on a forward.
            any_kind = openssh_release(self.software) is not None
            channels = (one for one in self.transport.numbered.values() if any_kind or one.kind == _SESSION)
            self._asked_on = next((one for one in channels if one.takes_requests), None)
        return self._asked_on

    def _spare_opened(self, opened: "asyncio.Future[Refused | None]") -> None:
        self._allows_sessions = opened.result() is None
        self._ask()

    def _refused(self, channel: MuxChannel, replied: Callable[[bool | None], None]) -> None:
        channel.abort()
        if not self.transport.stream.is_closed:
            replied(False)

    async def ping_by_channel(self) -> bool:
        channel = self.transport.open(_UNKNOWN)
        await channel.opened
        channel.abort()
        return not self.transport.stream.is_closed

    # Channels.

    async def open_tcp(self, target: Address) -> Channel:
        ends = String(target.host), UInt32(target.port), String("127.0.0.1"), UInt32(0)
        channel = self.transport.open(b"direct-tcpip", *ends)
        if refused := await channel.opened:
            raise refusal(self._hop, self.software, target, refused.code, refused.reason)
        return channel

    async def open_unix(self, path: str) -> Channel:
        channel = self.transport.open(b"direct-streamlocal@openssh.com", String(path), String(""), UInt32(0))
        if await channel.opened:
            raise ChannelRefused
        return channel

    async def execute(self, command: str) -> Channel:
        """The spare session is used, in case the server allows only one."""
        spare, self._spare = self._spare, None
        channel = spare if spare and not spare.is_closed else self.transport.open(_SESSION)
        if not await channel.opened and channel.takes_requests:
            started: asyncio.Future[bool | None] = asyncio.Future()
            channel.request(
                b"exec", lambda reply: None if started.done() else started.set_result(reply), String(command)
            )
            if await started:
                return channel
        channel.abort()
        raise ChannelRefused

    def disconnect(self, reason: str) -> None:
        self.transport.close_stream()
