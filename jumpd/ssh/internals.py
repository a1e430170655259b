"""What jumpd needs of asyncssh's private names. pyproject.toml pins the version for it."""

import contextlib
import os
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import asyncssh
from asyncssh import encryption, kex, mac, public_key
from asyncssh.constants import DEFAULT_LANG, MSG_CHANNEL_WINDOW_ADJUST, MSG_IGNORE
from asyncssh.logging import SSHLogger
from asyncssh.packet import Boolean, SSHPacketLogger, String, UInt32

Connection = asyncssh.SSHClientConnection | asyncssh.SSHServerConnection
CERTIFICATE = "-cert-v01@openssh.com"
_AGENT_SUCCESS, _AGENT_EXTENSION = 6, 27


def _log_nothing(*_: object, **__: object) -> None:
    pass


# asyncssh words a log line for each packet and channel before it looks whether anyone wants it.
SSHLogger.log = _log_nothing  # type: ignore[method-assign]
SSHPacketLogger.log_sent_packet = SSHPacketLogger.log_received_packet = _log_nothing  # type: ignore[method-assign]


def supported(kind: str) -> list[str]:
    """The algorithms that asyncssh has, under ssh_config's keyword for them."""
    sources: dict[str, Callable[[], list[bytes]]] = {
        "kexalgorithms": kex.get_kex_algs,
        "ciphers": encryption.get_encryption_algs,
        "macs": mac.get_mac_algs,
        "hostkeyalgorithms": lambda: public_key.get_certificate_algs() + public_key.get_public_key_algs(),
    }
    return [name.decode() for name in sources[kind]()]


def decode_key(blob: bytes) -> asyncssh.SSHKey:
    return public_key.decode_ssh_public_key(blob)


def decode_certificate(blob: bytes) -> tuple[asyncssh.SSHKey, bytes, Sequence[str], Callable[[], None]]:
    """A host certificate's key, its signer, its principals, and a check of its type and dates."""
    certificate: Any = public_key.decode_ssh_certificate(blob)
    return (
        certificate.key,
        certificate.signing_key.public_data,
        certificate.principals,
        lambda: certificate.validate(public_key.CERT_TYPE_HOST, None),
    )


def judge_host_keys(conn: Any, judge: Callable[[bytes], asyncssh.SSHKey]) -> None:
    """Give `judge` the key as it came. The public callbacks can't fall back from a certificate to its key.

    asyncssh still verifies the exchange's signature against the key that `judge` returns.
    """

    def validate(blob: bytes) -> asyncssh.SSHKey:
        conn._server_host_key = key = judge(blob)
        return key

    conn.validate_server_host_key = validate


class Signer(asyncssh.SSHKeyPair):
    """A public key or certificate whose private half is only fetched once a server has accepted it."""

    def __init__(
        self, blob: bytes, algorithms: Sequence[str], sign: Callable[[bytes, str], Awaitable[bytes]]
    ):
        """`algorithms` are the names under which it may be offered, the best first."""
        self._offered_as = {name.replace(CERTIFICATE, _suffix(name)).encode(): name for name in algorithms}
        names = list(self._offered_as)
        super().__init__(names[-1], names[-1], names, names, blob, None)
        self._sign = sign
        self.set_sig_algorithm(names[-1])

    def set_sig_algorithm(self, sig_algorithm: bytes) -> None:
        self.sig_algorithm = sig_algorithm
        self.algorithm = self._offered_as[sig_algorithm].encode()

    async def sign_async(self, data: bytes) -> bytes:
        """A ValueError makes asyncssh go on to the next key."""
        return await self._sign(data, self.sig_algorithm.decode())


def _suffix(name: str) -> str:
    return "@openssh.com" if name.startswith("sk-") else ""


async def bind_to_unknown_host(agent: Any) -> bool:
    """OpenSSH's PROTOCOL.agent: say that this connection is for a new host. False if refused."""
    host, session = asyncssh.generate_private_key("ssh-ed25519"), os.urandom(32)
    fields = (b"session-bind@openssh.com", host.public_data, session, host.sign(session, b"ssh-ed25519"))
    kind, _ = await agent._make_request(_AGENT_EXTENSION, *map(String, fields), Boolean(False))
    return bool(kind == _AGENT_SUCCESS)


def is_open(conn: Any) -> bool:
    return conn._transport is not None


def rekeying(conn: Any) -> bool:
    """Is a key exchange under way? During one, asyncssh queues whatever is sent, without a bound."""
    return not conn._kex_complete


class _Reply:
    """Stands in for the future of a global request, so that a ping needs no task."""

    def __init__(self, conn: Any, answered: Callable[[], None]) -> None:
        self._conn, self._answered = conn, answered

    def cancelled(self) -> bool:
        return False

    def set_result(self, _result: object) -> None:
        # A closing connection fails its requests just as a healthy sshd refuses this one.
        if is_open(self._conn):
            self._answered()


def ping(conn: Any, answered: Callable[[], None]) -> None:
    conn._global_request_waiters.append(_Reply(conn, answered))
    conn._send_global_request(b"keepalive@openssh.com", want_reply=True)


async def open_unknown_channel(conn: Any) -> None:
    """Ask for a type of channel that no server has, which each must refuse (RFC 4254, 5.1)."""
    chan = conn.create_tcp_channel()
    with contextlib.suppress(asyncssh.ChannelOpenError):
        await chan._open(b"keepalive@jumpd.invalid")
        chan.abort()


def disconnect(conn: Any, reason: str) -> None:
    """Leave with a reason. `conn.disconnect` closes the channels first, which reads as a clean end."""
    if is_open(conn):
        conn._send_disconnect(asyncssh.DISC_BY_APPLICATION, reason, DEFAULT_LANG)
        conn.abort()


def take_over_window(chan: Any) -> None:
    """Stop asyncssh from refilling the window by itself, which it does even for a stalled reader."""
    chan._init_recv_window = 0


def grant(chan: Any, count: int) -> None:
    if chan._recv_state == "open":
        chan._recv_window += count
        chan.send_packet(MSG_CHANNEL_WINDOW_ADJUST, UInt32(count))


def closed_by_peer(chan: Any) -> bool:
    """`connection_lost(None)` also comes when the whole connection goes."""
    return bool(chan._recv_state == "closed")


def streamline(conn: Any) -> None:
    """Drop the IGNORE packet that asyncssh sends before each real one. It only protects CBC ciphers."""
    if "cbc" in conn.get_extra_info("send_cipher"):
        return
    send = conn.send_packet

    def send_packet(kind: int, *args: bytes, handler: object = None) -> None:
        if kind != MSG_IGNORE:
            send(kind, *args, handler=handler)

    conn.send_packet = send_packet
