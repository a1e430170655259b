"""A TCP server inside the test process, to stand as a target."""

import socket
import threading
from contextlib import suppress

from .util import receive


def echo(sock):
    while data := sock.recv(1 << 18):
        sock.sendall(data)


def echoes(sock):
    sock.sendall(b"ping")
    return receive(sock, 4) == b"ping"


class Server:
    """Calls `handler(sock)` in a thread for each connection, and closes the socket when it returns."""

    def __init__(self, handler, host, port, address):
        self.host = host
        self.accepted = 0
        self._handler = handler
        self._open = set()
        self._listener = host.listen(port, address)
        self.address, self.port = self._listener.getsockname()[:2]
        self._acceptor = threading.Thread(target=self._accept, daemon=True)
        self._acceptor.start()

    def _accept(self):
        with suppress(OSError):
            while True:
                sock, _ = self._listener.accept()
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self.accepted += 1
                self._open.add(sock)
                threading.Thread(target=self._handle, args=[sock], daemon=True).start()

    def _handle(self, sock):
        with sock, suppress(OSError):  # tests cut connections on purpose
            self._handler(sock)
        self._open.discard(sock)

    def close(self):
        _wake(self._listener)
        self._acceptor.join()
        self._listener.close()
        for sock in list(self._open):
            _wake(sock)


def _wake(sock):
    """Closing a socket would leave a thread blocked on it."""
    with suppress(OSError):
        sock.shutdown(socket.SHUT_RDWR)
