"""Reads a user's certificate, to pair it with its key and to explain a refusal."""

from datetime import UTC, datetime

from asyncssh.packet import PacketDecodeError, SSHPacket

from jumpd.ssh import keys
from jumpd.ssh.internals import CERTIFICATE

_USER_CERTIFICATE = 1
_EARLY = "is not valid until"
_LAST_DATE = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


def certifies(certificate: bytes, key: bytes) -> bool:
    """After its type and a nonce, a certificate repeats the fields that follow its key's type."""
    kind, nonce = keys.fields(certificate, 2)
    body = key[4 + len(keys.kind(key)) :]
    return kind.endswith(CERTIFICATE.encode()) and certificate.startswith(body, 8 + len(kind + nonce))


def _date(seconds: int) -> str:
    return f"{datetime.fromtimestamp(min(seconds, _LAST_DATE), UTC):%Y-%m-%d %H:%M:%S} UTC"


def certificate_flaw(blob: bytes, user: str, now: float) -> str | None:
    """What a server may hold against it. None also for a plain key."""
    kind = keys.kind(blob)
    if not kind.endswith(CERTIFICATE):
        return None
    key_fields = 1 + ("rsa" in kind or "ecdsa" in kind) + 3 * ("dss" in kind) + kind.startswith("sk-")
    packet, principals = SSHPacket(blob), []
    try:
        for _ in range(2 + key_fields):
            packet.get_string()
        _serial, role, _name = packet.get_uint64(), packet.get_uint32(), packet.get_string()
        names = SSHPacket(packet.get_string())
        while names:
            principals.append(names.get_string().decode("utf-8", "replace"))
        start, end = packet.get_uint64(), packet.get_uint64()
    except PacketDecodeError:
        return "is damaged"
    if role != _USER_CERTIFICATE:
        return "is a host's, not a user's"
    if now >= end:
        return f"expired at {_date(end)}"
    if now < start:
        return f"{_EARLY} {_date(start)}"
    if user not in principals:
        return f"is for {', '.join(principals) or 'no principal':.200}, and does not name {user}"
    return None


def is_early(blob: bytes, now: float) -> bool:
    return (certificate_flaw(blob, "", now) or "").startswith(_EARLY)
