"""The SSH listener, for `bastion_host` and `ssh -J`. It forwards TCP and nothing else."""

import asyncio
import contextlib
import socket
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any

import asyncssh

from jumpd import __version__
from jumpd.access.authorized_keys import find_guest
from jumpd.access.owner_keys import OwnerKeys
from jumpd.access.principal import GUEST_SHARE, OWNER, Principal
from jumpd.core import banner
from jumpd.core.address import Address
from jumpd.core.causes import Cause, Failure, Record
from jumpd.core.windows import WINDOW
from jumpd.net import programs, sockets
from jumpd.net.descriptors import TcpStream
from jumpd.net.multiplexer import Meter
from jumpd.report.log import warn_once
from jumpd.ssh import internals, keys
from jumpd.ssh.negotiation import Negotiation, full_offer
from jumpd.ssh.transport import ChannelStream, SshTransport
from jumpd.tunnel.request import LAST_BYTES, Client, Request, TunnelOptions
from jumpd.tunnel.scope import Scope

LOGIN_WITHIN = 20.0
MAX_KEYS_OFFERED = 64
MAX_BYTES_BEFORE_LOGIN = 256 * 1024
MAX_REFUSED = 64
VIA = "via="
ONLY_FORWARDS = "jumpd only forwards TCP: use it with ssh -J, -L, -D or -W, or as a bastion_host"
ALLOW = "to allow a key, use `jumpd add-key` or ssh-add, or list it in listen.authorized_keys"
_DENIALS = (Cause.DENIED, Cause.FORWARD_PROHIBITED, Cause.NO_ROUTE)


class SshListener:
    def __init__(self, scope: Scope, owner: OwnerKeys) -> None:
        self.scope, self.owner = scope, owner
        self.strangers: dict[_Connection, None] = {}
        self.connections: set[_Connection] = set()
        self.guests: set[_Connection] = set()
        self._refused: deque[socket.socket] = deque()

    async def prepare(self, host_key: asyncssh.SSHKey) -> None:
        self.offer = full_offer(tuple(name.decode() for name in host_key.sig_algorithms))
        await asyncssh.listen(
            tunnel=self,
            server_factory=lambda: self._arriving,
            # Exactly one: Terraform can't match a host that has several.
            server_host_keys=[host_key],
            server_version=f"jumpd_{__version__}",
            kex_algs=self.offer.kexalgorithms,
            encryption_algs=self.offer.ciphers,
            mac_algs=self.offer.macs,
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
        limits = self.scope.config().limits
        peer = sock.getpeername()[:2]
        # Until it has logged in, a client from another machine counts as a guest.
        remote = 0 if Address(*peer).loopback else sum(not one.local for one in self.strangers) + 1
        if len(self.strangers) >= limits.unauthenticated or remote > limits.unauthenticated * GUEST_SHARE:
            what = f"{len(self.strangers)} clients are logging in to jumpd already. "
            what += "Try again, or raise limits.unauthenticated."
        elif len(self.connections) >= limits.tunnels + limits.unauthenticated:
            what = (
                f"jumpd has {len(self.connections)} SSH clients already. Close some, or raise limits.tunnels."
            )
        else:
            transport = SshTransport(TcpStream(sock), peer)
            self._arriving = _Connection(self, transport, peer[0])
            self._arriving.lookup = programs.behind_tcp(sock)
            transport.start(self._new_connection("", 0))
            return
        self.refuse(sock, Failure(Cause.OVERLOADED, what))
        self._refused.append(sock)
        asyncio.get_running_loop().call_later(banner.DISCONNECT_LINGER, sock.close)
        if len(self._refused) > MAX_REFUSED:
            self._refused.popleft().close()

    def refuse(self, sock: socket.socket, failure: Failure) -> None:
        self.scope.turn_away(failure)
        with contextlib.suppress(OSError):
            sock.send(banner.disconnect_packet(f"jumpd: [{failure.cause}] {failure.message}"))
            sock.recv(1 << 16)  # Closing on unread input would reset the connection.

    def close(self) -> None:
        for connection in list(self.connections):
            internals.disconnect(connection.transport.conn, "jumpd is stopping")


class _StrangersMeter(Meter):
    def __init__(self, transport: SshTransport) -> None:
        self._transport, self._bytes = transport, 0

    def arrived(self, count: int) -> None:
        self._bytes += count
        if self._bytes > MAX_BYTES_BEFORE_LOGIN:
            internals.disconnect(self._transport.conn, "too much data before the login")


class _Connection(asyncssh.SSHServer):
    """One client's connection."""

    def __init__(self, listener: SshListener, transport: SshTransport, peer: str) -> None:
        self._listener, self.transport, self._peer = listener, transport, peer
        self._config = listener.scope.config
        self._candidate: tuple[str, Principal] | None = None
        self._refused: dict[bytes, str | None] = {}
        self._in_agents: set[bytes] | None = None
        self._checks = 0
        self._context = listener.scope.context.anew()
        self._wants_in = False
        self.local = Address(peer, 0).loopback
        self.tunnels: set[_Channel] = set()
        self.lookup: programs.Lookup | None = None
        listener.connections.add(self)
        listener.strangers[self] = None
        transport.meter = _StrangersMeter(transport)

    # The login.

    def connection_made(self, conn: asyncssh.SSHServerConnection) -> None:
        self._negotiation = Negotiation(conn, self._listener.offer)

    def begin_auth(self, username: str) -> bool:
        self._wants_in = True
        return True

    def public_key_auth_supported(self) -> bool:
        return True

    async def validate_public_key(self, username: str, key: asyncssh.SSHKey) -> bool:
        """This also runs for keys that are only asked about, so it decides nothing by itself."""
        return await self._consider(username, key, self._principal_of)

    async def validate_ca_key(self, username: str, key: asyncssh.SSHKey) -> bool:
        """The only certificates that count are those that jumpd's own keys have signed."""

        async def owner(blob: bytes) -> Principal | None:
            return OWNER if await self._listener.owner.is_own(blob) else None

        return await self._consider(username, key, owner)

    async def _consider(
        self, username: str, key: asyncssh.SSHKey, identify: Callable[[bytes], Awaitable[Principal | None]]
    ) -> bool:
        self._checks += 1
        if self._checks > MAX_KEYS_OFFERED:
            internals.disconnect(self.transport.conn, "too many keys offered")
            return False
        try:
            principal = await identify(key.public_data)
        except OSError as error:
            if error.errno not in sockets.EXHAUSTED:
                raise
            return self._turn_away(sockets.out_of_descriptors())
        if principal is None:
            return False
        # asyncssh verifies the signature and completes the login with no await after this.
        self._candidate = username, principal
        return True

    async def _principal_of(self, blob: bytes) -> Principal | None:
        owner = self._listener.owner
        if await owner.has(blob):
            return OWNER
        if self._in_agents is None:
            self._in_agents = await owner.in_agents()
        if blob in self._in_agents:
            return OWNER
        found = await asyncio.to_thread(find_guest, self._config().listen.authorized_keys, blob, self._peer)
        if isinstance(found, Principal):
            return found
        if found is None and await owner.opens_a_bastion(blob):
            return OWNER
        self._refused[blob] = found
        return None

    def _turn_away(self, failure: Failure) -> bool:
        self._listener.scope.turn_away(failure)
        internals.disconnect(self.transport.conn, f"jumpd: [{failure.cause}] {failure.message}")
        return False

    def auth_completed(self) -> None:
        assert self._candidate is not None
        listener = self._listener
        self._name, self._principal = self._candidate
        listener.strangers.pop(self, None)
        self.transport.meter = Meter()
        internals.streamline(self.transport.conn)
        if self._principal.guest:
            listener.guests.add(self)
            if len(listener.guests) > (share := int(self._config().limits.tunnels * GUEST_SHARE)):
                what = f"Guests have their share of {share} connections open. Close some."
                self._turn_away(Failure(Cause.OVERLOADED, what))

    def connection_lost(self, exc: Exception | None) -> None:
        self._listener.connections.discard(self)
        self._listener.guests.discard(self)
        if self in self._listener.strangers:
            del self._listener.strangers[self]
            if failure := self._negotiation.failure():
                warn_once("negotiation_failed", f"a client at {self._peer} could not connect: {failure}")
            for blob, why in self._refused.items():
                warn_once(
                    "key_refused", f"refused {keys.fingerprint(blob)} from {self._peer}: {why or ALLOW}"
                )
            if self._wants_in and not self._candidate:
                self._listener.scope.login_refused(self._refusal())
        self.transport.fail_channels(None)

    def _refusal(self) -> Failure:
        offered = ", ".join(map(keys.fingerprint, list(self._refused)[:3])) or "no key"
        why = next(filter(None, self._refused.values()), ALLOW)
        what = f"jumpd's SSH listener refused a client at {self._peer}, which offered {offered}"
        return Failure(Cause.DENIED, f"{what}: {why}.")

    # Requests.

    def connection_requested(self, dest_host: str, dest_port: int, orig_host: str, orig_port: int) -> Any:
        via = self._name[len(VIA) :] if self._name.startswith(VIA) else None
        allow_via, refusal = self._config().listen.allow_via, None
        if via is not None and allow_via != "all" and (self._principal.guest or allow_via == "none"):
            refusal = Failure(
                Cause.DENIED, "This key may not choose a route. Log in without via=, or set allow_via."
            )
        assert isinstance(self.transport.conn, asyncssh.SSHServerConnection)
        channel = _Channel(self)
        chan = self.transport.conn.create_tcp_channel(window=WINDOW)
        request = Request(
            dest_host, dest_port, "ssh", TunnelOptions(via), self._context, self._principal, refusal
        )
        self._listener.scope.start(request, channel)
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
        self._connection, self.lookup = connection, connection.lookup
        # Confirmed only when the target has accepted. Terraform takes a close after that for a bad key.
        self.confirmation: asyncio.Future[object] = asyncio.Future()
        connection.tunnels.add(self)
        if "dropbear" in connection.transport.conn.get_extra_info("client_version", ""):
            self.stream.on_close.append(self._wake_client)

    def _wake_client(self) -> None:
        """If a close comes while dbclient still has data to write, it exits only at the next packet."""
        if internals.is_open(conn := self._connection.transport.conn):
            internals.ping(conn, lambda: None)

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
