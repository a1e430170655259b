"""Checks at start that the installed asyncssh still has the undocumented names that this package uses.

Python would let us set an attribute that asyncssh no longer reads, or replace a method that it no longer
calls, and one of those is the check of host keys. So a missing name stops the daemon. A name that only
the fast path needs just turns that off.

tests/test_compatibility.py reads the package's source, and fails if a name is missing from these tables.
"""

import asyncio
import functools
import importlib.util
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import Any

import asyncssh

from jumpd.control.errors import CommandError

# Under the module or class of asyncssh whose own code must use them.
REQUIRED = {
    "channel.SSHChannel": "_init_recv_window _open _recv_state _recv_window send_packet",
    "connection.SSHClientConnection": (
        "_process_hostkeys_00_at_openssh_dot_com_global_request _server_host_key validate_server_host_key"
    ),
    "connection.SSHConnection": (
        "_global_request_waiters _kex_complete _send_disconnect _send_global_request _transport "
        "process_packet send_packet _client_version _send_version _sig_algs _make_global_request "
        "_report_global_response _session_id _send_kexinit _kex_algs _enc_algs"
    ),
    "encryption": "get_encryption_algs",
    "kex": "get_kex_algs",
    "logging": "SSHLogger",
    "logging.SSHLogger": "log",
    "mac": "get_mac_algs",
    "packet": "PacketDecodeError SSHPacket SSHPacketLogger String UInt32",
    "packet.SSHPacketLogger": "log_received_packet log_sent_packet",
    "public_key": (
        "CERT_TYPE_HOST decode_ssh_certificate decode_ssh_public_key get_certificate_algs get_public_key_algs"
    ),
}
FAST_PATH = {
    "channel.SSHChannel": "_accept_data _conn _send_buf _send_chan _send_pktsize _send_state _send_window",
    "connection.SSHConnection": (
        "_auth_complete _auth_final _channels _compressor _decompressor _inpbuf _max_recv_pktlen _packet "
        "_pktlen _recv_encryption _recv_handler _recv_pkthdr _recv_seq _rekey_bytes _rekey_bytes_sent "
        "_rekey_seconds _rekey_time _send _send_encryption _send_seq"
    ),
    "crypto.cipher.GCMCipher": "_iv verify_and_decrypt",
    "encryption": "GCMEncryption",
    "encryption.GCMEncryption": "_cipher encrypt_packet",
}
_ADVICE = "reinstall jumpd, which brings the asyncssh that it needs"


def check() -> None:
    """Call this before the rest of the package is imported, and with no event loop running."""
    theirs = f"asyncssh {asyncssh.__version__}"
    try:
        lacking, lacking_for_speed = _missing(REQUIRED), _missing(FAST_PATH)
    finally:
        _module_code.cache_clear()
    if lacking:
        # Status 2 tells a service manager that a restart will not help.
        raise CommandError(f"{theirs} lacks {lacking}, so jumpd can't use it safely; {_ADVICE}", 2)

    from jumpd.ssh import fast_path

    if problem := f"lacks {lacking_for_speed}" if lacking_for_speed else _self_test():
        fast_path.off_because = f"{theirs} {problem}, so bulk data will be slower; {_ADVICE}"


def _self_test() -> str | None:
    from jumpd.ssh.self_test import fast_path_agrees

    async def quietly() -> bool:
        asyncio.get_running_loop().set_exception_handler(lambda *_: None)  # The outcome says enough.
        return await fast_path_agrees()

    try:
        return None if asyncio.run(quietly()) else "fails the test of jumpd's packet code"
    except Exception as error:
        return f"fails the test of jumpd's packet code ({error!r:.200})"


def _missing(table: Mapping[str, str]) -> str:
    lacking = []
    for owner, names in table.items():
        used = _names_used_by(owner)
        lacking += [f"{owner}.{name}" for name in names.split() if name not in used]
    return ", ".join(lacking)


def _names_used_by(owner: str) -> set[str]:
    """Read from compiled code: a class does not list what its methods set, and may show our own patches."""
    module, _, last = owner.rpartition(".")
    is_class = last[0].isupper()
    if (code := _module_code(module if is_class else owner)) is None:
        return set()
    if not is_class:
        return set(code.co_names)
    return {name for body in _inner(code) if body.co_name == last for name in _names_within(body)}


@functools.cache
def _module_code(module: str) -> CodeType | None:
    try:
        spec: Any = importlib.util.find_spec(f"asyncssh.{module}")
    except ImportError:
        return None
    return spec.loader.get_code(spec.name) if spec else None


def _inner(code: CodeType) -> list[CodeType]:
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def _names_within(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in _inner(code):
        yield from _names_within(inner)
