"""Faults on loopback, with no root.

The kernel still acknowledges what a silent proxy is sent, so its silence is that of a frozen peer. For
lost packets, use a network.
"""

import asyncio
import socket
import struct
import threading
import time
from contextlib import suppress

from .util import Endpoint

CHUNK = 1 << 18


class Proxy(Endpoint):
    def __init__(self, host, upstream):
        self.host, self.address, self.port = host, host.address, None
        self.connections = 0
        self._upstream = upstream
        self._to = upstream if isinstance(upstream, tuple) else (upstream.address, upstream.port)
        assert self._to[0].startswith("127."), "a proxy leads only to loopback"
        self._flowing = asyncio.Event()
        self._listener = None
        self._relays = set()
        self._bytes_per_second = None
        self._busy_until = {"up": 0, "down": 0}
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        self.restore()

    @property
    def host_keys(self):
        return getattr(self._upstream, "host_keys", ())

    def silence(self):
        """Hold every byte and lose none. New connections are accepted, and hear nothing."""
        self._call(self._flowing.clear)

    def refuse(self):
        """Refuse new connections. Open ones go on."""
        self._call(self._stop_listening)

    def restore(self):
        """End `silence` and `refuse`. A limit stays."""
        self._call(self._listen)
        self._call(self._flowing.set)

    def reset(self):
        """Send a RST to both ends of every open connection."""
        asyncio.run_coroutine_threadsafe(self._cancel_relays(), self._loop).result()

    def limit(self, bits_per_second):
        """Limit each direction, over all connections together. None lifts it."""
        self._bytes_per_second = bits_per_second and bits_per_second / 8

    def close(self):
        self.refuse()
        self.reset()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    def _call(self, function):
        """Run in the loop and wait, so that a fault is in force when its method returns."""

        async def call():
            function()

        asyncio.run_coroutine_threadsafe(call(), self._loop).result()

    def _listen(self):
        if not self._listener:
            self._listener = self.host.listen(self.port)
            self._listener.setblocking(False)
            self.port = self._listener.getsockname()[1]
            self._loop.add_reader(self._listener, self._accept)

    def _stop_listening(self):
        if self._listener:
            self._loop.remove_reader(self._listener)
            self._listener.close()
            self._listener = None

    def _accept(self):
        with suppress(BlockingIOError, ConnectionError):
            relay = self._loop.create_task(self._relay(self._listener.accept()[0]))
            self.connections += 1
            self._relays.add(relay)
            relay.add_done_callback(self._relays.discard)

    async def _cancel_relays(self):
        for relay in self._relays:
            relay.cancel()
        await asyncio.gather(*self._relays, return_exceptions=True)

    async def _relay(self, client):
        with client, socket.socket() as server:
            for sock in client, server:
                sock.setblocking(False)
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            try:
                await self._flowing.wait()
                await self._loop.sock_connect(server, self._to)
                async with asyncio.TaskGroup() as pumps:
                    pumps.create_task(self._pump(client, server, "up"))
                    pumps.create_task(self._pump(server, client, "down"))
            except* (OSError, asyncio.CancelledError):
                for sock in client, server:  # closing with no linger sends a RST
                    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    async def _pump(self, source, sink, direction):
        try:
            while data := await self._loop.sock_recv(source, self._chunk_size()):
                await asyncio.sleep(self._time_to_send(len(data), direction))  # at 0, others get a turn
                await self._flowing.wait()
                await self._loop.sock_sendall(sink, data)
        finally:
            if not asyncio.current_task().cancelling():
                await self._flowing.wait()  # silence hides an EOF or a reset too
        sink.shutdown(socket.SHUT_WR)

    def _chunk_size(self):
        rate = self._bytes_per_second
        return min(CHUNK, max(512, int(rate / 50))) if rate else CHUNK

    def _time_to_send(self, size, direction):
        if not (rate := self._bytes_per_second):
            return 0
        now = time.monotonic()
        self._busy_until[direction] = max(now, self._busy_until[direction]) + size / rate
        return self._busy_until[direction] - now
