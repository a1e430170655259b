"""A proxy client's connection. It carries bytes as they are, unless the client made a plain HTTP request."""

import asyncio

import h11

from jumpd.listeners.proxy.http import Exchange, error_response
from jumpd.net.descriptors import TcpStream


class ProxyStream(TcpStream):
    exchange: Exchange | None = None
    # The response stopped short, so any close must be a reset.
    _truncated = False

    def reply(self, data: bytes) -> None:
        """Send bytes of the proxy's own."""
        if data:
            super().write(data)

    def turn_away(self, reply: bytes) -> None:
        self.exchange = self.on_change = None
        self.reply(reply)
        self.close()

    def _arrived(self, data: bytes) -> None:
        if self.exchange:
            try:
                data = self.exchange.from_client(data)
            except h11.ProtocolError:
                self.was_reset = True
                self.abort()
                return
        if data:
            super()._arrived(data)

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
            if exchange.answered:
                self._truncated = True
                # Not from here: whoever is writing does not expect to be called back.
                asyncio.get_running_loop().call_soon(self.close)
                return False
            self.exchange = None
            self.reply(
                error_response(502, "jumpd: the target did not answer in HTTP/1; check the URL's port")
            )
        if not self.exchange or exchange.finished:
            super().write_eof()
        return True
