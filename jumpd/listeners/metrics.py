"""`/metrics` and `/healthz`. They are served on the loop, so an answer also proves that it runs."""

import asyncio
import contextlib
import socket

from jumpd.core.causes import Failure
from jumpd.net.descriptors import TcpStream
from jumpd.report.metrics import Metrics

MAX_REQUEST = 8192
MAX_CLIENTS = 64
DEADLINE = 5.0


class MetricsListener:
    def __init__(self, metrics: Metrics) -> None:
        self._metrics = metrics
        self._clients: dict[TcpStream, asyncio.TimerHandle] = {}

    def serve(self, sock: socket.socket) -> None:
        if len(self._clients) >= MAX_CLIENTS:
            next(iter(self._clients)).abort()  # The oldest, so that idlers can't lock a scraper out.
        stream = TcpStream(sock)
        self._clients[stream] = asyncio.get_running_loop().call_later(DEADLINE, stream.abort)
        stream.on_close.append(lambda: self._clients.pop(stream).cancel())
        stream.on_change = lambda: self._consider(stream)

    @property
    def busy(self) -> bool:
        return bool(self._clients)

    def refuse(self, sock: socket.socket, failure: Failure) -> None:
        with contextlib.suppress(OSError):
            sock.send(b"HTTP/1.1 503 Service Unavailable\r\nContent-Length: 0\r\n\r\n")

    def _consider(self, stream: TcpStream) -> None:
        if len(stream.inbox) > MAX_REQUEST:
            stream.abort()
        elif b"\r\n\r\n" in stream.inbox or b"\n\n" in stream.inbox:
            stream.on_change = None
            stream.write(self._answer(bytes(stream.inbox)))
            stream.close()
        elif stream.at_eof:
            stream.abort()

    def _answer(self, request: bytes) -> bytes:
        method = path = b""
        with contextlib.suppress(ValueError):
            method, path, _ = request.split(None, 2)
        path = path.partition(b"?")[0]
        if method not in (b"GET", b"HEAD"):
            status, body = "405 Method Not Allowed", b"use GET\n"
        elif path == b"/metrics":
            status, body = "200 OK", self._metrics.render()
        elif path == b"/healthz":
            status, body = "200 OK", b"ok\n"
        else:
            status, body = "404 Not Found", b"try /metrics or /healthz\n"
        head = (
            f"HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n"
            f"Content-Length: {len(body)}\r\nConnection: close\r\n\r\n"
        )
        return head.encode() + (b"" if method == b"HEAD" else body)
