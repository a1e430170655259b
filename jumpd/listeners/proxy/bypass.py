"""Connections that a run's proxy does not take. They go straight to their hosts, and are not tunnels."""

import asyncio
import socket

from jumpd.core.address import Address
from jumpd.core.causes import Cause, Failure
from jumpd.net import sockets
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


async def connect(target: Address, candidates: list[sockets.Candidate]) -> Stream:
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

    def data(self, data: bytes) -> None:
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


async def splice(client: Stream, server: Stream) -> None:
    """Copy each way, and pass on a half-close or a reset, until both are closed."""
    closed = asyncio.Event()
    try:
        server.attach(_Pump(server, client, closed))
        client.attach(_Pump(client, server, closed))
        await closed.wait()
        for stream in (client, server):
            stream.cut() if client.was_reset or server.was_reset else stream.close()
        async with asyncio.timeout(LINGER):
            await client.wait_closed()
            await server.wait_closed()
    except TimeoutError:
        pass
    finally:
        # The daemon may be ending. The kernel still delivers what a client that has finished has written.
        server.close() if client.at_eof and not server.unsent else server.abort()
        client.abort()
