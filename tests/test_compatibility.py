"""The check of asyncssh at start: its tables are complete, and it notices a changed asyncssh."""

import ast
import re
import shutil
import sys
from pathlib import Path

import asyncssh
import pytest

from jumpd.ssh import compatibility, fast_path
from tests.lab import wait_for
from tests.scenes import echo_tunnel, route

PACKAGE = Path(compatibility.__file__).parent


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
        private = re.fullmatch(r"_[^_]\w*", name) and owner not in ("self", "cls", "super()")
        theirs = owner in imported or re.search(r"^asyncssh\b|(\b|_)(conn|chan)$", owner)
        in_submodule = owner in modules or re.fullmatch(r"asyncssh\.(?!constants)[a-z_.]+", owner)
        if private or in_submodule or (is_set and theirs):
            yield name


def listed(table):
    return {name for names in table.values() for name in names.split()}


def test_the_scan_sees_each_way_of_reaching_in():
    source = """
from asyncssh import kex, SSHKey
from asyncssh.packet import a
from asyncssh.constants import MSG_IGNORE
thing._b, kex.c, asyncssh.mac.d, self._conn._e, getattr(thing, "_f", None)
conn.g = self._chan.h = SSHKey.i = self._mine = facts.mine = conn.close()
"""
    assert set(undocumented_names(source)) == {"a", "_b", "c", "d", "_e", "_f", "g", "h", "i"}


def test_the_tables_hold_every_name_that_the_package_uses_and_no_stale_one():
    used = {path.name: set(undocumented_names(path.read_text())) for path in PACKAGE.rglob("*.py")}
    everywhere, for_speed = set().union(*used.values()), used.pop("fast_path.py")
    required, optional = listed(compatibility.REQUIRED), listed(compatibility.FAST_PATH)
    unlisted = {file: names - required for file, names in used.items() if names - required}
    assert unlisted == {}, "add these to REQUIRED in jumpd/ssh/compatibility.py"
    assert for_speed - required - optional == set()
    text = "".join(path.read_text() for path in PACKAGE.rglob("*.py") if path.name != "compatibility.py")
    assert {name for name in (required | optional) - everywhere if f".{name}(" not in text} == set()


def test_the_installed_asyncssh_passes(monkeypatch):
    monkeypatch.setattr(fast_path, "off_because", None)
    compatibility.check()
    assert fast_path.off_because is None


def altered_asyncssh(lab, changes):
    """Variables under which Python imports a copy of asyncssh with these texts replaced."""
    copy = shutil.copytree(Path(asyncssh.__file__).parent, lab.folder("site") / "asyncssh")
    for old, new in changes.items():
        changed = [path for path in copy.rglob("*.py") if old in path.read_text()]
        assert changed, old
        for path in changed:
            path.write_text(path.read_text().replace(old, new))
    return {"PYTHONPATH": copy.parent}


CHECK = """
import asyncio
from jumpd.control.errors import CommandError
from jumpd.ssh import compatibility
try:
    compatibility.check()
except CommandError as error:
    exit(print(error))
from jumpd.ssh import fast_path, self_test
print(fast_path.off_because, "- data flows:", asyncio.run(self_test.fast_path_agrees()))
"""


# Every name is still there, and one has another meaning.
RENUMBERED = {
    "self._send_chan": "self._peers_number",
    "self._send_buf_len = 0": "self._send_buf_len, self._send_chan = 0, 77",
}


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"validate_server_host_key": "check_key"}, r"lacks \S+\.validate_server_host_key, .* safely"),
        ({"SSHPacketLogger": "PacketLogger"}, r"lacks .*packet\.SSHPacketLogger, .* safely"),
        ({"_inpbuf": "_input"}, r"lacks \S+\._inpbuf, .* slower.* data flows: True"),
        (RENUMBERED, "fails the test.* slower.* data flows: True"),
    ],
    ids=["the check of host keys", "an import", "a name of the fast path", "a meaning"],
)
def test_a_changed_asyncssh_is_refused_or_used_without_the_fast_path(lab, changes, said):
    done = lab.local.run([sys.executable, "-c", CHECK], env=altered_asyncssh(lab, changes), check=True)
    assert re.search(said, done.stdout), done.stdout


def test_the_daemon_makes_the_check_before_it_starts(lab):
    env = altered_asyncssh(lab, {"SSHPacketLogger": "PacketLogger"})
    done = lab.jumpd(start=False, env=env).run("serve")
    assert done.returncode == 2 and "lacks" in done.stderr and "reinstall jumpd" in done.stderr


def test_without_the_fast_path_tunnels_work_and_the_log_says_why(lab):
    jumpd = lab.jumpd(route(lab.sshd()), env=altered_asyncssh(lab, {"_inpbuf": "_input"}))
    echo_tunnel(lab, jumpd)
    assert "_inpbuf" in wait_for(lambda: jumpd.events("fast_path_off"))[0]["message"]
