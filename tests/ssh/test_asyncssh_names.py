"""The installed asyncssh has every undocumented name that jumpd/ssh uses.

Python would let us set an attribute that asyncssh no longer reads, or replace a method that it no longer
calls, and one of those is the check of host keys.
"""

import ast
import importlib.util
import re
import tomllib
from pathlib import Path
from types import CodeType

import asyncssh
import pytest

ROOT = Path(__file__).parents[2]
# Under the module or class of asyncssh whose own code must use them.
NAMES = {
    "agent.SSHAgentClient": "_make_request",
    "channel.SSHChannel": (
        "_accept_data _conn _init_recv_window _open _recv_state _recv_window _send_buf _send_chan "
        "_send_pktsize _send_state _send_window send_packet"
    ),
    "connection.SSHClientConnection": (
        "_process_hostkeys_00_at_openssh_dot_com_global_request _server_host_key validate_server_host_key"
    ),
    "connection.SSHConnection": (
        "_auth_complete _auth_final _channels _client_version _compressor _decompressor _enc_algs "
        "_global_request_waiters _inpbuf _kex_algs _kex_complete _make_global_request _max_recv_pktlen "
        "_packet _pktlen _recv_encryption _recv_handler _recv_pkthdr _recv_seq _rekey_bytes "
        "_rekey_bytes_sent _rekey_seconds _rekey_time _report_global_response _send _send_disconnect "
        "_send_encryption _send_global_request _send_kexinit _send_seq _send_version _session_id _sig_algs "
        "_transport process_packet send_packet"
    ),
    "crypto.cipher.GCMCipher": "_iv verify_and_decrypt",
    "encryption": "GCMEncryption get_encryption_algs",
    "encryption.GCMEncryption": "_cipher encrypt_packet",
    "kex": "get_kex_algs",
    "logging": "SSHLogger",
    "logging.SSHLogger": "log",
    "mac": "get_mac_algs",
    "packet": "Boolean PacketDecodeError SSHPacket SSHPacketLogger String UInt32",
    "packet.SSHPacketLogger": "log_received_packet log_sent_packet",
    "public_key": (
        "CERT_TYPE_HOST decode_ssh_certificate decode_ssh_public_key get_certificate_algs get_public_key_algs"
    ),
}


def undocumented_names(source):
    """What this code may be using of asyncssh, beyond what `asyncssh` itself exports.

    That is any private attribute of another object, any attribute that it sets on a connection, a
    channel or an import, and whatever it takes from a submodule other than the RFCs' constants.
    """
    nodes = list(ast.walk(ast.parse(source)))
    imported, modules = set(), set()
    for node in nodes:
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "asyncssh":
            for alias in node.names:
                imported.add(local := alias.asname or alias.name)
                if node.module == "asyncssh" and alias.name not in [*asyncssh.__all__, "constants"]:
                    modules.add(local)
                elif node.module not in ("asyncssh", "asyncssh.constants"):
                    yield alias.name
    for node in nodes:
        if isinstance(node, ast.Attribute):
            owner, name, is_set = ast.unparse(node.value), node.attr, isinstance(node.ctx, ast.Store)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr", "setattr"):
            if not isinstance(node.args[1], ast.Constant):
                continue
            owner, name, is_set = ast.unparse(node.args[0]), node.args[1].value, True
        else:
            continue
        private = (
            re.fullmatch(r"_[^_]\w*", name) and name != "_replace" and owner not in ("self", "cls", "super()")
        )
        theirs = owner in imported or re.search(r"^asyncssh\b|(\b|_)(conn|chan)$", owner)
        in_submodule = owner in modules or re.fullmatch(r"asyncssh\.(?!constants)[a-z_.]+", owner)
        if private or in_submodule or (is_set and theirs):
            yield name


def names_used_by(owner):
    """Read from compiled code: a class does not list what its methods set, and may show our own patches."""
    module, _, last = owner.rpartition(".")
    is_class = last[0].isupper()
    spec = importlib.util.find_spec(f"asyncssh.{module if is_class else owner}")
    code = spec.loader.get_code(spec.name)
    if not is_class:
        return set(code.co_names)
    return {name for body in inner(code) if body.co_name == last for name in names_within(body)}


def inner(code):
    return [constant for constant in code.co_consts if isinstance(constant, CodeType)]


def names_within(code):
    return set(code.co_names).union(*map(names_within, inner(code)))


def test_the_scan_sees_each_way_of_reaching_in():
    source = """
from asyncssh import kex, SSHKey
from asyncssh.packet import a
from asyncssh.constants import MSG_IGNORE
thing._b, kex.c, asyncssh.mac.d, self._conn._e, getattr(thing, "_f", None)
conn.g = self._chan.h = SSHKey.i = self._mine = facts.mine = conn.close()
"""
    assert set(undocumented_names(source)) == {"a", "_b", "c", "d", "_e", "_f", "g", "h", "i"}


def test_the_table_holds_every_name_that_the_package_uses_and_no_stale_one():
    sources = [path.read_text() for path in ROOT.glob("jumpd/ssh/**/*.py")]
    used = {name for source in sources for name in undocumented_names(source)}
    listed = {name for names in NAMES.values() for name in names.split()}
    assert used - listed == set(), "add these to NAMES"
    assert {name for name in listed - used if f".{name}(" not in "".join(sources)} == set()


@pytest.mark.parametrize("owner", NAMES)
def test_the_installed_asyncssh_uses_each_name(owner):
    assert set(NAMES[owner].split()) - names_used_by(owner) == set()


def test_the_version_under_test_is_the_pinned_one():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert f"asyncssh[bcrypt]=={asyncssh.__version__}" in dependencies
