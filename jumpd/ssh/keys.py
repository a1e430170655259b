"""Keys as files and lines hold them. A public key is handled as its blob, its form on the wire."""

import base64
import binascii
import contextlib
import hashlib
import os
import re
import subprocess
import tempfile
from dataclasses import dataclass, field

import asyncssh
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from jumpd.config.files import read_text

MAX_KEY_FILE = 64 * 1024

_PRIVATE = re.compile(r"-----BEGIN ([A-Z ]*)PRIVATE KEY-----(.*?)-----END \1PRIVATE KEY-----", re.DOTALL)
_AGENT_ONLY = ("sk-", "ssh-mldsa", "ssh-xmss")
_OPENSSH_MAGIC = b"openssh-key-v1\0"


def fields(data: bytes, count: int) -> list[bytes]:
    """The first `count` length-prefixed strings."""
    found = []
    for _ in range(count):
        end = 4 + int.from_bytes(data[:4])
        found.append(data[4:end])
        data = data[end:]
    return found


def kind(blob: bytes) -> str:
    return fields(blob, 1)[0].decode("ascii", "replace")


def fingerprint(blob: bytes) -> str:
    return "SHA256:" + base64.b64encode(hashlib.sha256(blob).digest()).decode().rstrip("=")


def public_line(blob: bytes) -> str:
    return f"{kind(blob)} {base64.b64encode(blob).decode()}"


def parse_public(text: str) -> bytes:
    """The blob from `TYPE BASE64 [comment]`."""
    words = text.split(None, 2)
    with contextlib.suppress(binascii.Error, ValueError):
        if len(words) >= 2 and kind(blob := base64.b64decode(words[1], validate=True)) == words[0]:
            return blob
    raise ValueError("it holds no valid public key")


def _parse_public_file(text: str) -> bytes:
    return parse_public(re.sub(r"(?m)^[ \t]*#.*", "", text))


def rsa_bits(blob: bytes) -> int | None:
    """None for a key of another type."""
    return int.from_bytes(fields(blob, 3)[2]).bit_length() if kind(blob) == "ssh-rsa" else None


def read_public(path: str) -> bytes | None:
    try:
        return _parse_public_file(read_text(path, MAX_KEY_FILE))
    except (OSError, ValueError):
        return None


@dataclass(frozen=True)
class KeyFile:
    """As much of a key as can be had without asking anyone."""

    public: bytes | None
    private: asyncssh.SSHKey | None = field(default=None, repr=False)
    encrypted: str | None = field(default=None, repr=False)
    public_only: bool = False

    def unlock(self, passphrase: str) -> asyncssh.SSHKey | None:
        assert self.encrypted is not None
        with contextlib.suppress(ValueError):
            return _load(self.encrypted, passphrase)
        with contextlib.suppress(ValueError, OSError, subprocess.SubprocessError):
            if "OPENSSH PRIVATE" not in self.encrypted:
                return _load(_decrypt_with_openssl(self.encrypted, passphrase))
        return None


def _load(pem: str, passphrase: str | None = None) -> asyncssh.SSHKey:
    # The check that is skipped takes a third of a second, to guard against a hostile key file.
    key = asyncssh.import_private_key(pem, passphrase, unsafe_skip_rsa_key_validation=True)
    if key.algorithm.startswith(b"ecdsa-sha2-nistp"):
        # asyncssh keeps the file's own public point, which may be compressed or left out. SSH needs it whole.
        whole = key.pyca_key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())  # type: ignore[union-attr]
        return asyncssh.import_private_key(whole)
    return key


def _decrypt_with_openssl(pem: str, passphrase: str) -> str:
    """ssh leaves PEM files to OpenSSL, which has more ways to lock one than asyncssh, such as scrypt."""
    command, both = ["openssl", "pkey", "-passin", "stdin"], f"{passphrase}\n{pem}"
    return subprocess.run(
        command, input=both, capture_output=True, text=True, timeout=10, check=True, start_new_session=True
    ).stdout


def parse_private(text: str) -> KeyFile:
    """Raises ValueError with the reason. A public key is accepted, since an agent may hold the rest."""
    if "PuTTY-User-Key-File" in text[:100]:
        raise ValueError("it is a PuTTY key; convert it with `puttygen FILE -O private-openssh -o NEW`")
    found = _PRIVATE.search(text.replace("\\n", "\n"))
    if not found:
        with contextlib.suppress(ValueError):
            return KeyFile(_parse_public_file(text), public_only=True)
        raise ValueError("it is not a private key in OpenSSH or PEM form")
    # Editors and YAML leave indentation and trailing spaces.
    pem = "\n".join(line.strip() for line in found[0].splitlines()) + "\n"
    public = None
    encrypted = "ENCRYPTED" in pem
    try:
        if found[1] == "OPENSSH ":
            body = base64.b64decode(found[2]).removeprefix(_OPENSSH_MAGIC)
            header = fields(body, 3)
            public = fields(body[sum(map(len, header)) + 16 :], 1)[0]
            encrypted = header[0] != b"none"
            # Only an agent can sign with a hardware key, or with one of a type that asyncssh lacks.
            if public and kind(public).startswith(_AGENT_ONLY):
                return KeyFile(public)
        if encrypted:
            return KeyFile(public, encrypted=pem)
        key = _load(pem)
    except ValueError:
        raise ValueError(
            "it is damaged, or of a type that jumpd lacks; if ssh takes it, give it to an agent with ssh-add"
        ) from None
    return KeyFile(key.public_data, key)


def read_private(path: str) -> KeyFile:
    key = parse_private(read_text(path, MAX_KEY_FILE))
    # An encrypted PEM file hides its public half too.
    return key if key.public else KeyFile(read_public(path + ".pub"), encrypted=key.encrypted)


def generate() -> asyncssh.SSHKey:
    return asyncssh.generate_private_key("ssh-ed25519", comment="jumpd")


def own_key(path: str, if_missing: asyncssh.SSHKey | None = None) -> asyncssh.SSHKey:
    """One of jumpd's own keys, made on first use. If two daemons race, both end up with the same."""
    if not os.path.exists(path):
        with tempfile.NamedTemporaryFile(dir=os.path.dirname(path)) as draft:
            draft.write((if_missing or generate()).export_private_key())
            draft.flush()
            os.fsync(draft.fileno())
            with contextlib.suppress(FileExistsError):
                os.link(draft.name, path)
    with contextlib.suppress(ValueError):
        if key := read_private(path).private:
            if not os.path.exists(path + ".pub"):
                key.write_public_key(path + ".pub")
            return key
    raise OSError(f"{path} is not a usable key; restore it, or move it away to have a new one made")
