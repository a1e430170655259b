"""The SSH listener, for `bastion_host` and `ssh -J`. It forwards TCP and nothing else."""

import asyncio
import contextlib
import socket
from collections import deque
from collections.abc import Callable
from typing import Any

import asyncssh

from jumpd import __version__
from jumpd.access.authorized_keys import Guest, find_guest
from jumpd.access.owner_keys import OwnerKeys
from jumpd.core import banner
from jumpd.core.causes import Cause, Failure, Record
from jumpd.net.descriptors import TcpStream
from jumpd.report.log import warn_once
from jumpd.ssh import internals, keys
from jumpd.ssh.transport import WINDOW, ChannelStream, SshTransport
from jumpd.tunnel.registry import Tunnels
from jumpd.tunnel.request import LAST_BYTES, Client, Request, TunnelOptions

LOGIN_WITHIN = 20.0
MAX_KEYS_OFFERED = 64
MAX_BYTES_BEFORE_LOGIN = 256 * 1024
MAX_REFUSED = 64
VIA = "via="
ONLY_FORWARDS = "jumpd only forwards TCP: use it with ssh -J, -L, -D or -W, or as a bastion_host"
_DENIALS = (Cause.DENIED, Cause.FORWARD_PROHIBITED, Cause.NO_ROUTE)


class SshListener:
    def __init__(self, tunnels: Tunnels, owner: OwnerKeys) -> None:
        self.tunnels, self.owner = tunnels, owner
        self.strangers: dict[_Connection, None] = {}
        self.connections: set[_Connection] = set()
        self._refused: deque[socket.socket] = deque()

    async def prepare(self, host_key: asyncssh.SSHKey) -> None:
        await asyncssh.listen(
            tunnel=self,
            server_factory=lambda: self._arriving,
            # Exactly one: Terraform can't match a host that has several.
            server_host_keys=[host_key],
            server_version=f"jumpd_{__version__}",
            kex_algs=[name for name in internals.supported("kexalgorithms") if _cheap_and_sound(name)],
            # The client's order decides, and OpenSSH's would pick a slower cipher if one were offered.
            encryption_algs=["aes128-gcm@openssh.com", "aes256-gcm@openssh.com"],
            compression_algs=None,
            login_timeout=LOGIN_WITHIN,
            password_auth=False,
            kbdint_auth=False,
            host_based_auth=False,
            gss_host=None,
            config=None,
            x509_trusted_certs=None,
        )

    async def create_server(self, factory: Callable[..., Any], _host: str, _port: int) -> "SshListener":
        """What `asyncssh.listen(tunnel=self)` calls. The sockets stay ours."""
        self._new_connection = factory
        return self

    def serve(self, sock: socket.socket) -> None:
        limits = self.tunnels.services.config().limits
        if len(self.strangers) >= limits.unauthenticated:
            what = f"{limits.unauthenticated} clients are logging in to jumpd already. Try again shortly."
        elif len(self.connections) >= limits.tunnels + limits.unauthenticated:
            what = (
                f"jumpd has {len(self.connections)} SSH clients already. Close some, or raise limits.tunnels."
            )
        else:
            peer = sock.getpeername()[:2]
            transport = SshTransport(TcpStream(sock), peer)
            self._arriving = _Connection(self, transport, peer[0])
            transport.start(self._new_connection("", 0))
            return
        self.refuse(sock, Failure(Cause.OVERLOADED, what))
        self._refused.append(sock)
        asyncio.get_running_loop().call_later(banner.DISCONNECT_LINGER, sock.close)
        if len(self._refused) > MAX_REFUSED:
            self._refused.popleft().close()

    def refuse(self, sock: socket.socket, failure: Failure) -> None:
        self.tunnels.turn_away(failure)
        with contextlib.suppress(OSError):
            sock.send(banner.disconnect_packet(f"jumpd: [{failure.cause}] {failure.message}"))
            sock.recv(1 << 16)  # Closing on unread input would reset the connection.

    def close(self) -> None:
        for connection in list(self.connections):
            internals.disconnect(connection.transport.conn, "jumpd is stopping")


def _cheap_and_sound(kex: str) -> bool:
    """A stranger chooses the exchange, so none may cost us much."""
    return (
        kex.startswith(("curve25519", "mlkem", "ecdh-sha2-nistp")) or kex == "diffie-hellman-group14-sha256"
    )


class _Connection(asyncssh.SSHServer):
    """One client's connection."""

    def __init__(self, listener: SshListener, transport: SshTransport, peer: str) -> None:
        self._listener, self.transport, self._peer = listener, transport, peer
        self._config = listener.tunnels.services.config
        self._candidate: tuple[str, Guest | None] | None = None
        self._refused: dict[bytes, str | None] = {}
        self._in_agents: set[bytes] | None = None
        self._checks = self._bytes = 0
        self.tunnels: set[_Channel] = set()
        listener.connections.add(self)
        listener.strangers[self] = None
        transport.meter = self

    # As the transport's meter, until the login.

    def arrived(self, count: int) -> None:
        self._bytes += count
        if self._bytes > MAX_BYTES_BEFORE_LOGIN:
            internals.disconnect(self.transport.conn, "too much data before the login")

    def may_send(self) -> bool:
        return True

    def sent(self, count: int) -> None:
        pass

    # The login.

    def public_key_auth_supported(self) -> bool:
        return True

    async def validate_public_key(self, username: str, key: asyncssh.SSHKey) -> bool:
        """This also runs for keys that are only asked about, so it decides nothing by itself."""
        self._checks += 1
        if self._checks > MAX_KEYS_OFFERED:
            internals.disconnect(self.transport.conn, "too many keys offered")
            return False
        blob, owner, guest = key.public_data, self._listener.owner, None
        if not await owner.has(blob):
            if self._in_agents is None:
                self._in_agents = await owner.in_agents()
            if blob not in self._in_agents:
                found = await asyncio.to_thread(
                    find_guest, self._config().listen.authorized_keys, blob, self._peer
                )
                if not isinstance(found, Guest):
                    self._refused[blob] = found
                    return False
                guest = found
        # asyncssh verifies the signature and completes the login with no await after this.
        self._candidate = username, guest
        return True

    def auth_completed(self) -> None:
        assert self._candidate is not None
        self._name, self._guest = self._candidate
        self._listener.strangers.pop(self, None)
        self.transport.meter = None
        internals.streamline(self.transport.conn)

    def connection_lost(self, exc: Exception | None) -> None:
        self._listener.connections.discard(self)
        if self in self._listener.strangers:
            del self._listener.strangers[self]
            for blob, why in self._refused.items():
                why = (
                    why or "to allow it, use `jumpd add-key` or ssh-add, or list it in listen.authorized_keys"
                )
                warn_once("key_refused", f"refused {keys.fingerprint(blob)} from {self._peer}: {why}")
        self.transport.fail_channels(None)

    # Requests.

    def connection_requested(self, dest_host: str, dest_port: int, orig_host: str, orig_port: int) -> Any:
        via = self._name[len(VIA) :] if self._name.startswith(VIA) else None
        allow_via, guest, refusal = self._config().listen.allow_via, self._guest, None
        if via is not None and allow_via != "all" and (guest or allow_via == "none"):
            refusal = Failure(
                Cause.DENIED, "This key may not choose a route. Log in without via=, or set allow_via."
            )
        elif guest and not guest.may_reach(dest_host, dest_port):
            refusal = Failure(
                Cause.DENIED, "This key's options in authorized_keys rule that out. Ask jumpd's owner."
            )
        assert isinstance(self.transport.conn, asyncssh.SSHServerConnection)
        chan = self.transport.conn.create_tcp_channel(window=WINDOW)
        channel = _Channel(self)
        request = Request(
            dest_host, dest_port, "ssh", TunnelOptions(via), guest=guest is not None, refusal=refusal
        )
        self._listener.tunnels.start(request, channel)
        return chan, channel.confirmation

    def session_requested(self) -> Any:
        raise asyncssh.ChannelOpenError(asyncssh.OPEN_ADMINISTRATIVELY_PROHIBITED, ONLY_FORWARDS)

    def unix_connection_requested(self, dest_path: str) -> Any:
        return self.session_requested()

    def server_requested(self, *_where: object) -> bool:
        # A refusal of this request has no room for a reason, but a disconnect has.
        if self.tunnels:
            self.transport.conn.send_debug(ONLY_FORWARDS, always_display=True)
        else:
            internals.disconnect(self.transport.conn, ONLY_FORWARDS)
        return False

    def unix_server_requested(self, listen_path: str) -> bool:
        return self.server_requested()


class _Channel(Client):
    stderr_hidden = False

    def __init__(self, connection: _Connection) -> None:
        super().__init__(ChannelStream(connection.transport))
        self._connection = connection
        # Confirmed only when the target has accepted. Terraform takes a close after that for a bad key.
        self.confirmation: asyncio.Future[object] = asyncio.Future()
        connection.tunnels.add(self)

    def opened(self) -> None:
        self.stderr_hidden = True
        if not self.confirmation.done():
            self.confirmation.set_result(self.stream)

    async def conclude(self, record: Record) -> None:
        connection = self._connection
        connection.tunnels.discard(self)
        if not self.confirmation.done():
            code = (
                asyncssh.OPEN_ADMINISTRATIVELY_PROHIBITED
                if record.cause in _DENIALS
                else asyncssh.OPEN_CONNECT_FAILED
            )
            self.confirmation.set_exception(asyncssh.ChannelOpenError(code, record.sentence()))
            self.stream.abort()
        elif record.ordinary or connection.tunnels:
            await super().conclude(record)
        else:
            await self._hand_over_last_bytes()
            if not connection.tunnels:
                internals.disconnect(connection.transport.conn, record.sentence())
            self.stream.abort()

    async def _hand_over_last_bytes(self) -> None:
        """ssh exits on a disconnect without writing out what came with it, so let that land first."""
        conn = self._connection.transport.conn
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(LAST_BYTES):
                while self.stream.unsent:
                    await asyncio.sleep(0.01)
                for _ in range(2):
                    answered = asyncio.Event()
                    if internals.is_open(conn):
                        internals.ping(conn, answered.set)
                        await answered.wait()
