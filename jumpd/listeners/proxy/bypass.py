"""Connections that a run's proxy does not take. They go straight to their hosts, and are not tunnels."""

import asyncio
import socket

from jumpd.core.address import Address
from jumpd.core.causes import Cause, Failure
from jumpd.core.tcpwatch import TcpWatch
from jumpd.net import sockets, tcp
from jumpd.net.clock import Clock
from jumpd.net.descriptors import TcpStream
from jumpd.net.stream import Stream

CONNECT_WITHIN = 30.0
# After one side has closed, how long the other may take to accept the last bytes.
LINGER = 300.0


def _failure(target: Address, error: OSError) -> Failure:
    cause = Cause.TARGET_REFUSED if isinstance(error, ConnectionRefusedError) else Cause.TARGET_UNREACHABLE
    why = f"no answer in {CONNECT_WITHIN:.0f} s" if not error.args else sockets.reason(error)
    advice = "Add it to --proxy if it is behind a bastion."
    return Failure(cause, f"{target} can't be reached from this machine: {why}. {advice}")


async def resolve(target: Address) -> list[sockets.Candidate]:
    try:
        async with asyncio.timeout(CONNECT_WITHIN):
            return await sockets.resolve(target)
    except OSError as error:
        raise _failure(target, error) from None


async def connect(target: Address, candidates: list[sockets.Candidate]) -> TcpStream:
    def prepare(sock: socket.socket) -> None:
        # The client's own keepalive now reaches only as far as us.
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)

    try:
        async with asyncio.timeout(CONNECT_WITHIN):
            return TcpStream(await sockets.connect(candidates, prepare))
    except OSError as error:
        raise _failure(target, error) from None


class _Pump:
    def __init__(self, source: Stream, sink: Stream, closed: asyncio.Event) -> None:
        self._source, self._sink, self._closed = source, sink, closed
        self.count = 0

    def data(self, data: bytes) -> None:
        self.count += len(data)
        self._sink.write(data)
        if self._sink.full:
            self._source.pause()

    def eof(self) -> None:
        self._sink.write_eof()
        if self._sink.at_eof:
            self._closed.set()

    def closed(self) -> None:
        self._closed.set()

    def writable(self) -> None:
        self._sink.resume()


class Bypass:
    """A connection that is not tunnelled. A run waits for its last bytes all the same."""

    def __init__(self, client: Stream, server: TcpStream, dead_after: float, clock: Clock) -> None:
        self._client, self._server, self._closed = client, server, asyncio.Event()
        self._watch, self._clock = TcpWatch(dead_after), clock
        self._up = _Pump(client, server, self._closed)
        self.is_over = self.lost_bytes = self._dismissed = False

    async def run(self) -> None:
        """Copy each way, and pass on a half-close or a reset, until both are closed."""
        client, server = self._client, self._server
        try:
            server.attach(_Pump(server, client, self._closed))
            client.attach(self._up)
            await self._closed.wait()
            self.lost_bytes |= server.was_reset and self.bytes_up > 0 and not self._dismissed
            for stream in (client, server):
                stream.cut() if client.was_reset or server.was_reset else stream.close()
            async with asyncio.timeout(LINGER):
                await client.wait_closed()
                await server.wait_closed()
        except TimeoutError:
            self.lost_bytes |= self.unsent > 0
        finally:
            self.is_over = True
            server.abort()
            client.abort()

    @property
    def bytes_up(self) -> int:
        return self._up.count

    @property
    def unsent(self) -> int:
        return self._server.undelivered

    @property
    def client_finished(self) -> bool:
        return self._client.at_eof

    @property
    def dead(self) -> bool:
        """Nothing watches it while the command runs, but the run must not wait on it for ever."""
        counters = None if self._server.is_closed else tcp.sample(self._server.sock)
        return counters is not None and self._watch.dead(self._clock.now(), counters)

    def dismiss(self) -> None:
        self._dismissed |= not self._client.at_eof
        self._client.hang_up()

    def cut(self) -> None:
        self.lost_bytes = True
        self._server.abort()
        self._client.abort()
