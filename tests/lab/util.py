"""Small things that the lab and its users share."""

import os
import pwd
import random
import socket
import subprocess
import time
from collections import deque
from pathlib import Path

from cryptography.hazmat.primitives.asymmetric import ed25519, rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

USER = pwd.getpwuid(os.geteuid()).pw_name

# Below the kernel's ephemeral range, so that no outgoing connection takes a port before its server binds.
_PORTS = range(23000, 32000)
_claims = deque()
_MAX_CLAIMS = 128


def wait_for(predicate, timeout=10, what=""):
    """Poll until `predicate()` is truthy, and return that value."""
    began = asked = time.monotonic()
    pause = 0.002
    while not (value := predicate()):
        now = time.monotonic()
        if now > began + timeout:
            raise AssertionError(f"waited {timeout} s for {what or predicate}")
        # A predicate that starts a program is asked less often as the wait goes on.
        time.sleep(max(pause, min(0.25, 10 * (now - asked), (now - began) / 10)))
        pause, asked = min(pause * 1.5, 0.05), time.monotonic()
    return value


def free_port():
    """A loopback port that nothing uses and that no other test process will be given.

    The claim is an abstract Unix socket named after the port: atomic, and gone when this process is.
    """
    while True:
        port = random.SystemRandom().choice(_PORTS)  # a seeded test must not make workers agree
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0jumpd-lab-port-{port}")
            with socket.socket() as probe:
                probe.bind(("127.0.0.1", port))
        except OSError:
            claim.close()
            continue
        _claims.append(claim.detach())
        if len(_claims) > _MAX_CLAIMS:
            os.close(_claims.popleft())
        return port


def receive(sock, count):
    data = bytearray()
    while len(data) < count and (more := sock.recv(min(count - len(data), 1 << 20))):
        data += more
    return bytes(data)


def read_all(sock):
    """Everything up to EOF."""
    return b"".join(iter(lambda: sock.recv(1 << 18), b""))


class Key:
    """A key pair on disk."""

    def __init__(self, path):
        self.path = Path(path)
        self.pub_path = Path(f"{path}.pub")
        self.private = self.path.read_text()
        self.pub = self.pub_path.read_text().strip()


def keygen(path, type="ed25519", passphrase=""):
    """Make a key pair, replacing any at `path`."""
    Path(path).unlink(missing_ok=True)
    if type in ("ed25519", "rsa") and not passphrase:  # ssh-keygen takes far longer.
        key = rsa.generate_private_key(65537, 2048) if type == "rsa" else ed25519.Ed25519PrivateKey.generate()
        Path(path).touch(0o600)
        Path(path).write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption()))
        Path(f"{path}.pub").write_bytes(
            key.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH) + b"\n"
        )
        return Key(path)
    subprocess.run(
        ["ssh-keygen", "-q", "-a", "1", "-t", type, "-N", passphrase, "-C", "", "-f", path], check=True
    )
    return Key(path)


class Endpoint:
    """Somewhere to log in: `user` at `address` and `port`, served on `host`."""

    user = USER
    host_keys = ()

    @property
    def hop(self):
        return f"{self.user}@{self.address}:{self.port}"

    @property
    def known_hosts(self):
        """The known_hosts lines that match it now."""
        name = self.address if self.port == 22 else f"[{self.address}]:{self.port}"
        return "".join(f"{name} {key.pub}\n" for key in self.host_keys)
