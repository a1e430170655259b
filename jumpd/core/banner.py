"""What can be read from the unencrypted start of an SSH stream."""

import struct

# What sshd writes before it drops a connection past MaxStartups. Up to 8.1 it writes nothing.
_MAXSTARTUPS_DROPS = (b"Exceeded MaxStartups", b"Not allowed at this time")
_DISCONNECT, _BY_APPLICATION = 1, 11
# How long a client gets to show that it speaks SSH, and so can be sent a DISCONNECT.
VERSION_WITHIN = 0.3
# ssh writes its version, looks through known_hosts and writes again before it reads a DISCONNECT. A close
# before then shows as a broken pipe, so the sender stays until ssh has left, or for this long.
DISCONNECT_LINGER = 5.0


def is_version(data: bytes | bytearray) -> bool:
    return data.startswith(b"SSH-")


def is_banner(data: bytes | bytearray) -> bool:
    """A server may send other lines before its version."""
    return is_version(data) or b"\nSSH-2.0-" in data[:8192]


def awaits_results(version: bytes) -> bool:
    """ssh, Terraform and Packer wait for the server's word on all that they want delivered."""
    return version.startswith((b"SSH-2.0-OpenSSH", b"SSH-2.0-Go\r"))


def is_maxstartups_drop(data: bytes | bytearray) -> bool:
    return data.startswith(_MAXSTARTUPS_DROPS)


def disconnect_packet(reason: str) -> bytes:
    """A version line and a DISCONNECT, which ssh prints even when it discards our stderr."""
    text = reason.encode("ascii", "replace")
    payload = struct.pack(">BII", _DISCONNECT, _BY_APPLICATION, len(text)) + text + bytes(4)
    padding = 4 + -(len(payload) + 9) % 8
    header = struct.pack(">IB", 1 + len(payload) + padding, padding)
    return b"SSH-2.0-jumpd\r\n" + header + payload + bytes(padding)
