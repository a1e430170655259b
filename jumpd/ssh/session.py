"""A logged-in SSH connection, as a link sees it."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Protocol

import asyncssh

from jumpd.core.address import Address, as_ip
from jumpd.core.causes import Cause, Failure, connect_failure
from jumpd.net.multiplexer import Channel, Multiplexer
from jumpd.ssh import internals
from jumpd.ssh.algorithms import openssh_release
from jumpd.ssh.hop import Hop
from jumpd.ssh.login_failure import quoted
from jumpd.ssh.transport import ChannelStream, SshTransport


class ChannelRefused(Exception):
    """The hop would not run the command or connect to the socket."""


class Session(Protocol):
    """An open must not be cancelled: asyncssh would leak the channel if its confirmation came later."""

    # Its fingerprint.
    host_key: str
    # The key with which an agent signed the login, if one did.
    agent_key: bytes | None
    # The login was made with a Kerberos ticket.
    used_ticket: bool
    # Why ssh made the login, if it did.
    by_ssh: str
    # The server's version line.
    software: str
    # Told once, when the connection ends, of the reason that the hop gave, if any.
    on_lost: Callable[[str | None], None]

    @property
    def transport(self) -> Multiplexer: ...

    @property
    def worn_out(self) -> bool:
        """It should take no new tunnels."""

    def ping(self, answered: Callable[[], None]) -> None:
        """Send a keepalive."""

    async def ping_by_channel(self) -> bool:
        """For servers that ignore keepalives. True once the hop has answered."""

    async def open_tcp(self, target: Address) -> Channel:
        """Raises Failure."""

    async def open_unix(self, path: str) -> Channel:
        """Raises ChannelRefused."""

    async def execute(self, command: str) -> Channel:
        """Raises ChannelRefused."""

    def disconnect(self, reason: str) -> None: ...


class SshSession:
    used_ticket, by_ssh, worn_out = False, "", False

    def __init__(self, hop: Hop, transport: SshTransport, host_key: str, agent_key: bytes | None) -> None:
        assert isinstance(transport.conn, asyncssh.SSHClientConnection)
        self._hop, self._conn = hop, transport.conn
        self.transport, self.host_key, self.agent_key = transport, host_key, agent_key
        self.software: str = self._conn.get_extra_info("server_version", "")
        self.on_lost: Callable[[str | None], None] = lambda reason: None

    def lost(self, error: Exception | None) -> None:
        if isinstance(error, Failure):
            self.transport.stream.abort(error)
        said = isinstance(error, asyncssh.DisconnectError) and not isinstance(error, asyncssh.ConnectionLost)
        self.on_lost(getattr(error, "reason", None) if said else None)

    def ping(self, answered: Callable[[], None]) -> None:
        if internals.is_open(self._conn):
            internals.ping(self._conn, answered)

    async def ping_by_channel(self) -> bool:
        if internals.is_open(self._conn):
            await internals.open_unknown_channel(self._conn)
        return internals.is_open(self._conn)

    def disconnect(self, reason: str) -> None:
        internals.disconnect(self._conn, reason)

    async def open_tcp(self, target: Address) -> Channel:
        stream = ChannelStream(self.transport)
        opening = self._conn.create_connection(lambda: stream, *target, window=stream.window)
        if error := await self._open(stream, opening):
            raise refusal(self._hop, self.software, target, error.code, error.reason)
        return stream

    async def open_unix(self, path: str) -> Channel:
        stream = _UnixStream(self.transport)
        if await self._open(
            stream, self._conn.create_unix_connection(lambda: stream, path, window=stream.window)
        ):
            raise ChannelRefused
        return stream

    async def execute(self, command: str) -> Channel:
        stream = _CommandStream(self.transport)
        opening = self._conn.create_session(
            lambda: stream, command, encoding=None, request_pty=False, window=stream.window
        )
        if await self._open(stream, opening):
            raise ChannelRefused
        return stream

    async def _open(self, stream: ChannelStream, opening: Awaitable[object]) -> asyncssh.Error | None:
        try:
            await opening
        except asyncssh.Error as error:
            stream.abort()
            if not internals.is_open(self._conn):
                # The link hears of the loss first, so that it can give the true cause in place of this one.
                await asyncio.shield(self._conn.wait_closed())
            return error
        return None


def refusal(hop: Hop, software: str, target: Address, code: int, reason: str) -> Failure:
    """The cause for a forward that the hop would not open."""
    reason = f"{reason:.200}"
    if code == asyncssh.OPEN_ADMINISTRATIVELY_PROHIBITED:
        advice = "Check its AllowTcpForwarding and PermitOpen, and your key's or certificate's options."
        # Before 7.5, sshd gave this code for a name that it could not resolve too.
        if (openssh_release(software) or (7, 5)) < (7, 5) and not as_ip(target.host):
            what = f"{target} can't be reached from {hop}, which can't resolve it, or does not allow it."
            advice = f"Its sshd is too old to say which. Check the name. {advice}"
            return Failure(Cause.TARGET_UNREACHABLE, f"{what} {advice}", retryable=True)
        said = "" if reason in ("", "open failed") else f" It said {quoted(reason)}."
        what = f"{hop} does not allow forwarding to {target}."
        return Failure(Cause.FORWARD_PROHIBITED, f"{what} {advice}{said}")
    if code == asyncssh.OPEN_UNKNOWN_CHANNEL_TYPE:
        what = f"{hop} can't forward TCP at all: it said {quoted(reason)}."
        return Failure(Cause.FORWARD_PROHIBITED, f"{what} Reach the target through another host.")
    if code == asyncssh.OPEN_RESOURCE_SHORTAGE or "too many open files" in reason.lower():
        return Failure(Cause.OVERLOADED, f"{hop} is out of resources ({reason}). Open fewer tunnels.")
    return connect_failure(target, reason, str(hop))


class _UnixStream(ChannelStream, asyncssh.SSHUNIXSession[bytes]):
    pass


class _CommandStream(ChannelStream, asyncssh.SSHClientSession[bytes]):
    pass
