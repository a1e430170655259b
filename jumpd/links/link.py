"""One supervised SSH connection to one hop. An inner hop's link is a channel of its parent's."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import asyncssh

from jumpd.config.schema import Supervise
from jumpd.core.address import Address, as_ip
from jumpd.core.causes import STILL_RUNNING, Cause, Failure, Unanswered
from jumpd.core.liveness import Liveness
from jumpd.core.text import span
from jumpd.net import tcp
from jumpd.net.clock import Clock
from jumpd.net.descriptors import TcpStream
from jumpd.net.stream import Stream
from jumpd.net.tasks import Tasks
from jumpd.report.log import log
from jumpd.ssh import internals
from jumpd.ssh.hop import Chain, chain_name
from jumpd.ssh.proxy_command import ProxyStream
from jumpd.ssh.transport import WINDOW, ChannelStream, SshTransport

# Each channel costs the bastion's sshd a descriptor, of 1,024 by default.
MAX_CHANNELS = 900
_SILENCE = ("no route to host", "timed out", "is unreachable", "host is down")


@dataclass(slots=True)
class _User:
    patience: float
    on_suspect: Callable[[], None] | None
    is_tunnel: bool


class Link:
    def __init__(
        self,
        chain: Chain,
        parent: "Link | None",
        transport: SshTransport,
        clock: Clock,
        tasks: Tasks,
        settings: Supervise,
    ) -> None:
        assert isinstance(transport.conn, asyncssh.SSHClientConnection)
        self.chain, self.hop, self.parent = chain, chain[-1], parent
        self._transport, self._conn, self._clock, self._tasks = transport, transport.conn, clock, tasks
        self.born = self.used_at = clock.now()
        self.life = Liveness(self.born, settings.ping_interval)
        self.failure: Failure | None = None
        self.on_close: list[Callable[[], None]] = []
        # Tunnels that have chosen this link and are not open yet.
        self.claims = 0
        self._dead_after = self._socket_patience = settings.dead_after
        self._users: dict[Stream, _User] = {}
        self._stalls = clock.stalls
        self._was_suspect = self._reachable = False
        self._sock = transport.stream.sock if isinstance(transport.stream, TcpStream) else None
        transport.meter = self
        clock.subscribe(self._tick)
        self.ping()

    # State.

    @property
    def suspect(self) -> bool:
        return self.life.suspect(self._now())

    @property
    def late(self) -> bool:
        return self.life.late(self._now())

    @property
    def resolving(self) -> bool:
        """Its silence may only be a slow name lookup, which would stall a fresh link just as well."""
        return self._reachable and self.life.resolving(self._now())

    @property
    def full(self) -> bool:
        return len(self._transport.channels) + self.claims >= MAX_CHANNELS

    @property
    def busy(self) -> bool:
        return bool(self._users or self.claims)

    @property
    def tunnels(self) -> int:
        return sum(user.is_tunnel for user in self._users.values())

    def _now(self) -> float:
        now = self._clock.now()
        if self._stalls != self._clock.stalls:
            self._stalls = self._clock.stalls
            self.life.woke(now)
        return now

    def guard(
        self,
        stream: Stream,
        settings: Supervise | None,
        patience: float = math.inf,
        on_suspect: Callable[[], None] | None = None,
    ) -> None:
        """Cut `end` when this link has been silent for `patience`. An inner link has no settings."""
        if stream.is_closed:
            return
        self._users[stream] = _User(patience, on_suspect, settings is not None)
        stream.on_close.append(lambda: self._release(stream))
        if settings:
            self.expect(settings, patience)

    def expect(self, settings: Supervise, patience: float) -> None:
        """Ping often enough, and keep the socket long enough, for the most demanding user."""
        self.life.interval = min(self.life.interval, settings.ping_interval)
        if self.parent:
            self.parent.expect(settings, patience)
        elif self._sock and patience > self._socket_patience and not self._transport.stream.is_closed:
            self._socket_patience = patience
            tcp.retry_promptly(self._sock, patience)

    def _release(self, stream: Stream) -> None:
        del self._users[stream]
        self.used_at = self._clock.now()

    # Supervision.

    def ping(self) -> None:
        if self.failure is None and internals.is_open(self._conn):
            self.life.ping_sent(self._clock.now(), self._transport.written)
            internals.ping(self._conn, self._answered)

    def _answered(self) -> None:
        self.life.ping_answered(self._clock.now())

    def arrived(self, count: int) -> None:
        self.life.data_arrived(self._clock.now())
        if self._sock and count < 1 << 14 and not self._transport.stream.is_closed:
            # sshd leaves Nagle on, so its next small write waits for this acknowledgement.
            tcp.set_option(self._sock, "TCP_QUICKACK", 1)

    def may_send(self) -> bool:
        return self.life.may_send()

    def sent(self, count: int) -> None:
        if self.life.payload_sent(count):
            self.ping()

    def _tick(self, _now: float) -> None:
        now = self._now()
        self._read_acknowledgements(now)
        if self.life.ping_due(now):
            self.ping()
        if (suspect := self.life.suspect(now)) != self._was_suspect:
            self._was_suspect = suspect
            log.info("link_suspect" if suspect else "link_recovered", link=chain_name(self.chain))
        # No patience is shorter than this, so a healthy link never walks through its tunnels.
        if suspect or self.life.silence(now) >= 2 * self.life.interval:
            self._judge(suspect)

    def _read_acknowledgements(self, now: float) -> None:
        stream = self._transport.stream
        waiting = (
            tcp.unacknowledged(stream.sock)
            if isinstance(stream, TcpStream) and not stream.is_closed
            else None
        )
        if waiting is None:
            self._reachable = True
            return
        assert isinstance(stream, TcpStream)
        self.life.acknowledged(now, stream.written - waiting)
        sample = tcp.sample(stream.sock)
        self._reachable = not (sample and sample.unanswered)

    def _judge(self, suspect: bool) -> None:
        verdicts: dict[float, Failure | None] = {}
        for stream, user in list(self._users.items()):
            if user.patience not in verdicts:
                verdicts[user.patience] = self.blame(user.patience)
            if verdict := verdicts[user.patience]:
                stream.abort(verdict)
            elif suspect and user.on_suspect:
                user.on_suspect()
        if not self._users and (verdict := self.blame(self._dead_after)):
            self.close(verdict)

    def blame(self, patience: float) -> Failure | None:
        """The first hop on the way that has been silent for `patience`, if there is one."""
        if self.failure:
            return self.failure
        if self.parent and (verdict := self.parent.blame(patience)):
            return verdict
        now = self._now()
        proven = self.parent.life.proven_until if self.parent else None
        if not self.life.dead(now, patience, reachable=self._reachable, way_proven_until=proven):
            return None
        advice = f"Check that host and its network beyond {self.parent.hop.name}" if self.parent else ""
        return Failure(
            Cause.TARGET_SILENT if self.hop.is_target else Cause.BASTION_SILENT,
            f"{self.hop} has not answered for {span(self.life.silence(now))}. "
            f"{advice or 'Check your network or VPN'}; {STILL_RUNNING}.",
        )

    def lost(self, error: Exception | None) -> None:
        """The connection ended under us."""
        stream = self._transport.stream
        if isinstance(error, Failure):
            self.close(error)
        elif stream.failure:
            self.close(stream.failure)
        else:
            how = "closed the link"
            if isinstance(error, asyncssh.DisconnectError) and not isinstance(error, asyncssh.ConnectionLost):
                how = f"ended the link ({error.reason:.200})"
            said = f" {stream.last_words()}" if isinstance(stream, ProxyStream) else ""
            cause = Cause.TARGET_RESET if self.hop.is_target else Cause.BASTION_CLOSED
            self.close(Failure(cause, f"{self.hop} {how}. It may have restarted; {STILL_RUNNING}.{said}"))

    def close(self, failure: Failure, *, politely: bool = False) -> None:
        if self.failure:
            return
        self.failure = failure
        self._clock.unsubscribe(self._tick)
        for callback in self.on_close:
            callback()
        self._transport.fail_channels(failure)
        if politely:
            internals.disconnect(self._conn, "jumpd no longer needs this link")
        else:
            self._transport.stream.abort()

    # Channels.

    async def open_tcp(self, target: Address) -> Stream:
        if not as_ip(target.host):
            self.life.lookup_sent(self._now())
        try:
            return await self._open(
                lambda stream: self._conn.create_connection(lambda: stream, *target, window=WINDOW)
            )
        except asyncssh.ChannelOpenError as error:
            raise self._refusal(target, error) from None

    async def open_unix(self, path: str) -> Stream:
        """Raises ChannelOpenError if the hop refuses."""
        return await self._open(
            lambda stream: self._conn.create_unix_connection(lambda: stream, path, window=WINDOW)  # type: ignore[arg-type,return-value]
        )

    async def execute(self, command: str) -> ChannelStream:
        """Raises ChannelOpenError if the hop refuses."""
        return await self._open(
            lambda stream: self._conn.create_session(
                lambda: stream,  # type: ignore[arg-type,return-value]
                command,
                encoding=None,
                request_pty=False,
            ),
            _CommandStream,
        )

    async def _open(
        self, start: Callable[[ChannelStream], Awaitable[object]], kind: type[ChannelStream] = ChannelStream
    ) -> ChannelStream:
        """asyncssh leaks a channel whose open is cancelled, so the open always runs to its end."""
        if self.failure:
            raise self.failure
        stream = kind(self._transport)

        async def attempt() -> asyncssh.Error | None:
            # This runs once the open is written, so its reply proves that the hop has seen the open.
            asyncio.get_running_loop().call_soon(self.ping)
            try:
                await start(stream)
            except asyncssh.Error as error:
                return error
            return None

        try:
            error = await asyncio.shield(self._tasks.spawn(attempt()))
            if error and not internals.is_open(self._conn):
                await self._conn.wait_closed()
            if failure := self.failure:
                raise failure
            if error:
                raise error
        except BaseException:
            stream.abort()
            raise
        return stream

    def _refusal(self, target: Address, error: asyncssh.ChannelOpenError) -> Failure:
        reason = f"{error.reason:.200}"
        if error.code == asyncssh.OPEN_ADMINISTRATIVELY_PROHIBITED:
            advice = "Check its AllowTcpForwarding and PermitOpen, and your key's options."
            return Failure(
                Cause.FORWARD_PROHIBITED, f"{self.hop} does not allow forwarding to {target}. {advice}"
            )
        if error.code == asyncssh.OPEN_RESOURCE_SHORTAGE or "too many open files" in reason.lower():
            return Failure(
                Cause.OVERLOADED, f"{self.hop} is out of resources ({reason}). Open fewer tunnels."
            )
        return connect_failure(target, reason, str(self.hop))


class _CommandStream(ChannelStream, asyncssh.SSHClientSession[bytes]):
    pass


def connect_failure(target: Address, reason: str, origin: str) -> Failure:
    """The cause for a failed connect, from the words that its errno has on Linux and macOS alike."""
    if "refused" in reason.lower():
        advice = "Check the port, or use --wait if the host is still booting."
        return Failure(
            Cause.TARGET_REFUSED, f"{target} refused a connection from {origin}. {advice}", retryable=True
        )
    kind = Unanswered if any(words in reason.lower() for words in _SILENCE) else Failure
    advice = "Check the address and any firewall, or use --wait if the host is still booting."
    what = f"{target} can't be reached from {origin}: {reason or 'no reason given'}."
    return kind(Cause.TARGET_UNREACHABLE, f"{what} {advice}", retryable=True)
