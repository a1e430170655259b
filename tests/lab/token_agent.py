"""An agent with a hardware key, played in software as OpenSSH's PROTOCOL.u2f describes it."""

import base64
import socket
import struct
import threading
from contextlib import suppress
from hashlib import sha256

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

_TYPE, _APPLICATION = b"sk-ssh-ed25519@openssh.com", b"ssh:"
_LIST, _SIGN, _FAILED, _LISTED, _SIGNED = 11, 13, b"\x05", b"\x0c", b"\x0e"
_USER_PRESENT = 1


def _strings(*values):
    return b"".join(struct.pack("!I", len(value)) + value for value in values)


class TokenAgent:
    def __init__(self, lab):
        self._key = Ed25519PrivateKey.generate()
        self._blob = _strings(_TYPE, self._key.public_key().public_bytes_raw(), _APPLICATION)
        self.pub = f"{_TYPE.decode()} {base64.b64encode(self._blob).decode()}"
        self.touches = 0
        self.path = lab.folder("token") / "sock"
        self._listener = lab.local.socket(socket.AF_UNIX)
        self._listener.bind(str(self.path))
        self._listener.listen()
        threading.Thread(target=self._serve, daemon=True).start()
        lab._own(self)

    def _serve(self):
        with suppress(OSError):
            while True:
                with self._listener.accept()[0] as sock, sock.makefile("rb") as requests:
                    while size := requests.read(4):
                        sock.sendall(_strings(self._answer(requests.read(int.from_bytes(size)))))

    def _answer(self, request):
        if request[0] == _LIST:
            return _LISTED + struct.pack("!I", 1) + _strings(self._blob, b"token")
        if request[0] != _SIGN:
            return _FAILED
        self.touches += 1
        data = request[1 + 4 + len(self._blob) + 4 : -4]  # between the key and the flags
        presence = struct.pack("!BI", _USER_PRESENT, self.touches)
        signature = self._key.sign(sha256(_APPLICATION).digest() + presence + sha256(data).digest())
        return _SIGNED + _strings(_strings(_TYPE, signature) + presence)

    def close(self):
        self._listener.shutdown(socket.SHUT_RDWR)
