"""A slow name server on a namespace host's own loopback."""

import socket
import struct
import threading
from contextlib import suppress

_A_RECORD = b"\0\1"


class SlowDns:
    """Answers from `names` ({name: IPv4 address}) after `delay` seconds. Both may be changed as it runs."""

    def __init__(self, host, names, delay):
        self.names, self.delay = names, delay
        self._closed = threading.Event()
        self._sock = host.socket(type=socket.SOCK_DGRAM)
        self._sock.bind(("127.0.0.1", 53))
        host.set_resolv_conf("nameserver 127.0.0.1\noptions timeout:30 attempts:1\n")
        threading.Thread(target=self._serve, daemon=True).start()

    def _serve(self):
        with suppress(OSError):
            while (request := self._sock.recvfrom(512))[0]:
                threading.Thread(target=self._answer, args=request, daemon=True).start()

    def _answer(self, query, client):
        if self._closed.wait(self.delay):
            return
        labels, at = [], 12
        while size := query[at]:
            labels.append(query[at + 1 : at + 1 + size].decode())
            at += 1 + size
        address = self.names.get(".".join(labels))
        record = b""
        if address and query[at + 1 : at + 3] == _A_RECORD:
            record = struct.pack("!HHHIH", 0xC00C, 1, 1, 0, 4) + socket.inet_aton(address)
        flags = 0x8180 if address else 0x8183  # an answer, or no such name
        header = query[:2] + struct.pack("!5H", flags, 1, bool(record), 0, 0)
        with suppress(OSError):
            self._sock.sendto(header + query[12 : at + 5] + record, client)

    def close(self):
        self._closed.set()
        with suppress(OSError):
            self._sock.shutdown(socket.SHUT_RDWR)  # wakes the reader, though UDP reports an error
        self._sock.close()
