"""Two SSH connections joined in memory, on which to try the fast path."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

import asyncssh

from jumpd.ssh import fast_path


class Recorder(asyncssh.SSHTCPSession[bytes]):
    """One end of a channel, which keeps what it receives."""

    def __init__(self) -> None:
        self.chan: Any = None
        self.received = bytearray()
        self.at_eof = False
        self.ended = asyncio.Event()

    def connection_made(self, chan: Any) -> None:
        self.chan = chan

    def data_received(self, data: bytes, datatype: int | None) -> None:
        self.received += data

    def eof_received(self) -> bool:
        self.at_eof = True
        self.ended.set()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self.ended.set()


class _Server(asyncssh.SSHServer):
    def __init__(self) -> None:
        self.accepted: list[Recorder] = []

    def begin_auth(self, username: str) -> bool:
        return False  # Nobody else can reach it.

    def connection_requested(
        self, dest_host: str, dest_port: int, orig_host: str, orig_port: int
    ) -> Recorder:
        self.accepted.append(Recorder())
        return self.accepted[-1]


class _Wire:
    """One connection's transport. What is written to it arrives in a later turn of the loop."""

    def __init__(self, deliver: Callable[[bytes], None]) -> None:
        self._deliver = deliver

    def write(self, data: bytes) -> None:
        asyncio.get_running_loop().call_soon(self._deliver, data)

    def abort(self) -> None:
        pass

    def get_extra_info(self, name: str, default: object = None) -> object:
        return ("in-memory", 22) if name == "peername" else default


class Pair:
    """A client and a server. What the client reads goes to `on_read`, which is the fast path's `feed`."""

    client: Any
    server: Any

    def __init__(self) -> None:
        self.on_read: Callable[[bytes], None] = self.feed
        self._partial = b""

    def feed(self, data: bytes) -> None:
        self._partial = fast_path.feed(self.client, self._partial + data)

    async def create_server(self, factory: Callable[[str, int], Any], host: str, port: int) -> None:
        """What `asyncssh.listen(tunnel=pair)` calls."""
        self.server = factory(host, port)

    async def create_connection(self, factory: Callable[[], Any], _host: str, _port: int) -> tuple[None, Any]:
        """What `asyncssh.connect(tunnel=pair)` calls."""
        self.client = factory()
        self.client.connection_made(_Wire(self.server.data_received))
        self.server.connection_made(_Wire(lambda data: self.on_read(data)))
        return None, self.client

    async def open_channel(self, **options: Any) -> tuple[Recorder, Recorder]:
        """Its end in the client, and its end in the server."""
        _, near = await self.client.create_connection(Recorder, "nowhere", 1, **options)
        return near, self.server.get_owner().accepted[-1]


@contextlib.asynccontextmanager
async def connected(cipher: str = "aes128-gcm@openssh.com", **options: Any) -> AsyncIterator[Pair]:
    """A pair that has logged in, with no file, agent or network. `options` are asyncssh's, for both ends."""
    pair, key = Pair(), asyncssh.generate_private_key("ssh-ed25519")
    both: dict[str, Any] = {"tunnel": pair, "config": None, "gss_host": None, "x509_trusted_certs": None}
    both |= {"kex_algs": ["curve25519-sha256"], "encryption_algs": [cipher], "compression_algs": None}
    both |= options
    await asyncssh.listen(server_factory=_Server, server_host_keys=[key], **both)
    await asyncssh.connect("in-memory", username="nobody", known_hosts=None, client_keys=None, **both)
    try:
        yield pair
    finally:
        for conn in (pair.client, pair.server):
            conn.abort()
            await conn.wait_closed()
