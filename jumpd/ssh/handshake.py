"""Reaches into asyncssh's handshake, chiefly to see what a peer says, which asyncssh keeps to itself."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from asyncssh import constants
from asyncssh.packet import PacketDecodeError, SSHPacket

# These say nothing of a login's progress, and a peer could send them for ever.
_CHATTER = (constants.MSG_IGNORE, constants.MSG_UNIMPLEMENTED, constants.MSG_DEBUG)
_NOT_ALGORITHMS = ("ext-info-", "kex-strict-")


@dataclass(frozen=True)
class Proposal:
    """The algorithms of a KEXINIT (RFC 4253, 7.1), under ssh_config's keywords for them."""

    kexalgorithms: tuple[str, ...]
    hostkeyalgorithms: tuple[str, ...]
    ciphers: tuple[str, ...]
    macs: tuple[str, ...]
    compression: tuple[str, ...]


def _names(packet: SSHPacket) -> tuple[str, ...]:
    return tuple(name.decode("ascii", "replace") for name in packet.get_namelist())


def _proposal(packet: SSHPacket) -> Proposal:
    packet.get_bytes(16)  # The cookie.
    kex, host_keys, ciphers, _, macs, _, compression = (_names(packet) for _ in range(7))
    kex = tuple(name for name in kex if not name.startswith(_NOT_ALGORITHMS))
    return Proposal(kex, host_keys, ciphers, macs, compression)


def skip_version(conn: Any, version: bytes) -> None:
    """Our version line has been sent already. asyncssh still needs it for the exchange hash."""
    conn._client_version = version
    conn._send_version = lambda: None


def allow_signatures(conn: Any, names: Sequence[bytes]) -> None:
    """asyncssh would pass over a key of a type that it lacks, though an agent can sign with it."""
    conn._sig_algs = [*conn._sig_algs, *names]


class Handshake:
    """Reads along with asyncssh on one connection, until `stop`."""

    def __init__(self) -> None:
        self.proposal: Proposal | None = None
        # The server's server-sig-algs (RFC 8308), if it sent any.
        self.signature_algorithms: tuple[str, ...] | None = None
        # The ways to log in that the server last offered.
        self.methods: tuple[str, ...] | None = None
        # The reason in the peer's disconnect message, if it sent one.
        self.goodbye: str | None = None
        self.on_proposal: Callable[[Proposal], None] = lambda proposal: None
        self.on_progress: Callable[[], None] = lambda: None
        # Called on USERAUTH_FAILURE. True is partial success: the server accepted that method and wants
        # another.
        self.on_not_yet: Callable[[bool], None] = lambda partial_success: None

    def watch(self, conn: Any) -> None:
        process = conn.process_packet

        def process_packet(kind: int, number: int, packet: SSHPacket) -> object:
            # asyncssh finds the same damage, and ends the connection.
            with contextlib.suppress(PacketDecodeError):
                self._read(kind, SSHPacket(packet.get_remaining_payload()))
            return process(kind, number, packet)

        conn.process_packet = process_packet

    @staticmethod
    def stop(conn: Any) -> None:
        vars(conn).pop("process_packet", None)

    def _read(self, kind: int, packet: SSHPacket) -> None:
        if kind == constants.MSG_DISCONNECT:
            packet.get_uint32()
            self.goodbye = packet.get_string().decode("utf-8", "replace")
        elif kind not in (*_CHATTER, constants.MSG_USERAUTH_BANNER):
            self.on_progress()
        if kind == constants.MSG_KEXINIT:
            self.proposal = _proposal(packet)
            self.on_proposal(self.proposal)
        elif kind == constants.MSG_EXT_INFO:
            for _ in range(packet.get_uint32()):
                if packet.get_string() == b"server-sig-algs":
                    self.signature_algorithms = _names(packet)
                else:
                    packet.get_string()
        elif kind == constants.MSG_USERAUTH_FAILURE:
            self.methods = _names(packet)
            self.on_not_yet(packet.get_boolean())
