"""A proxy client's connection. It carries bytes as they are, unless the client made a plain HTTP request."""

import asyncio
import socket
from collections.abc import Callable

import h11

from jumpd.listeners.proxy.http import Exchange, error_response
from jumpd.net.descriptors import TcpStream

# Requests that a client sends before it has the last response.
MAX_PIPELINED = 1024 * 1024


class ProxyStream(TcpStream):
    exchange: Exchange | None = None
    # Takes the connection over when the client asks for another target, with what is unread and unsent.
    on_elsewhere: Callable[[socket.socket, bytes, bytes], None]
    # The response stopped short, so any close must be a reset.
    _truncated = False
    # The last response has gone, so a further request must not reach the target.
    _ignoring = False

    def reply(self, data: bytes) -> None:
        """Send bytes of the proxy's own."""
        if data:
            super().write(data)

    def turn_away(self, reply: bytes) -> None:
        self.exchange = self.on_change = None
        self.reply(reply)
        self.close()

    def take_unread(self, data: bytes) -> None:
        self._arrived(data)

    def _arrived(self, data: bytes) -> None:
        if self._ignoring and not self.exchange:
            return
        if exchange := self.exchange:
            try:
                data = exchange.from_client(data)
            except h11.ProtocolError:
                exchange = None
            if not exchange or exchange.waiting > MAX_PIPELINED:
                self.was_reset = True
                self.abort()
                return
        if data:
            super()._arrived(data)
        if exchange and exchange.elsewhere is not None and not self.is_closed:
            self._hand_over(exchange.elsewhere)

    def _hand_over(self, unread: bytes) -> None:
        """Give the socket to a new handshake. The present target sees a client that has closed."""
        self.flush()
        unsent, sock, self.exchange = bytes(self._backlog), self.sock.dup(), None
        self._unwatch()
        self.sock.close()
        self._eof_wanted = self._eof_written = self.at_eof = True
        self._closed(None)
        self.on_elsewhere(sock, unread, unsent)

    def _next_turn(self) -> None:
        if not self.is_closed:
            self._arrived(b"")

    def write(self, data: bytes) -> None:
        if not self.exchange:
            super().write(data)
        elif data:
            self._pass_response(self.exchange, data)

    def write_eof(self) -> None:
        if not self.exchange or self._pass_response(self.exchange, b""):
            super().write_eof()

    def close(self) -> None:
        truncated, self._truncated = self._truncated, False
        self.cut() if truncated else super().close()

    def _pass_response(self, exchange: Exchange, data: bytes) -> bool:
        try:
            self.reply(exchange.from_target(data))
        except h11.ProtocolError:
            if exchange.mid_response:
                self._truncated = True
                # Close on the loop's next turn, since the writer does not expect a callback.
                asyncio.get_running_loop().call_soon(self.close)
                return False
            self.exchange = None
            # A client asks again by itself if a connection that it has used before just closes.
            if exchange.owes_response and (data or not exchange.reused):
                sentence = "jumpd: the target gave no HTTP/1 answer; check that server, and the URL's port"
                self.reply(error_response(502, sentence))
        if not self.exchange or exchange.finished:
            self._ignoring = True
            super().write_eof()
        elif exchange.waiting and not exchange.mid_response:
            asyncio.get_running_loop().call_soon(self._next_turn)
        return True
