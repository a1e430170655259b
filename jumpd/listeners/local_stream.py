"""A local program's TCP connection, which is reset even if the daemon is killed."""

import contextlib
import socket
import struct

from jumpd.net.descriptors import TcpStream


class LocalStream(TcpStream):
    """The kernel ends a dead process's sockets with a FIN, which would make half a download look whole."""

    def __init__(self, sock: socket.socket) -> None:
        super().__init__(sock)
        self._reset_on_exit(True)

    def _part(self) -> None:
        self._reset_on_exit(self._cut)
        super()._part()

    def _reset_on_exit(self, wanted: bool) -> None:
        with contextlib.suppress(OSError):
            self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", wanted, 0))
