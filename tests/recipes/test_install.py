"""What ships: installed outside the checkout, by a user who is not root."""

import os
import shutil
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

from tests.lab import echo, need, tools
from tests.lab.site import NOBODY, ROOT, as_nobody

UNIT = (ROOT / "deploy/systemd/jumpd.service").read_text()
# The lab starts from an empty environment, and pip must still reach its index.
FOR_PIP = {
    name: value
    for name, value in os.environ.items()
    if name.upper().startswith(("PIP_", "SSL_CERT_")) or name.upper().endswith(("_PROXY", "_CA_BUNDLE"))
}


class User:
    """Someone who is not root, with an empty home and a copy of the source."""

    def __init__(self, lab, home):
        self.lab, self.home, self.source = lab, home, home / "source"
        self._identity = as_nobody() if os.geteuid() == 0 else {}
        for name in ("jumpd", "deploy"):
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(ROOT / name, self.source / name, symlinks=True, ignore=ignore)
        for name in ("pyproject.toml", "README.md", ".gitignore"):
            shutil.copy(ROOT / name, self.source)
        if self._identity:
            for path in (home, *home.rglob("*")):
                os.lchown(path, NOBODY, NOBODY)

    def run(self, *argv, check=True):
        unset = dict.fromkeys(name for name in self.lab.local.env if name.startswith(("XDG_", "PYTHON")))
        env = unset | FOR_PIP | {"HOME": self.home, "TMPDIR": self.home, "PATH": os.defpath}
        return self.lab.local.run(argv, env=env, cwd=self.home, timeout=300, check=check, **self._identity)

    def make_venv(self):
        """The Python that runs the tests may be in a folder that only root can enter."""
        for python in (os.path.realpath(sys.executable), "/usr/bin/python3", "/usr/local/bin/python3"):
            fit = "import ensurepip, sys; sys.exit(sys.version_info < (3, 11))"
            if self.run(python, "-c", fit, check=False).returncode == 0:
                self.run(python, "-m", "venv", "venv")
                return self.home / "venv/bin"
        return tools.skip("no Python 3.11 that any user can run: run `apt-get install python3-venv`")


@pytest.fixture
def user(lab):
    with tempfile.TemporaryDirectory(prefix="user", dir="/tmp") as home:
        yield User(lab, Path(home))


def test_the_wheel_holds_every_template_as_a_real_file(lab):
    argv = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", lab.dir, ROOT]
    lab.local.run(argv, env=FOR_PIP, timeout=300, check=True)
    [path] = lab.dir.glob("jumpd-*.whl")
    with zipfile.ZipFile(path) as wheel:
        for template in (ROOT / "jumpd/cli/templates").iterdir():
            assert wheel.read(f"jumpd/cli/templates/{template.name}") == template.read_bytes()
        assert wheel.read("jumpd/cli/templates/jumpd.service").decode() == UNIT


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git URL"])
def test_the_demo_and_capture_work_for_an_ordinary_user_who_installed_from(user, origin):
    programs = user.make_venv()
    if origin == "wheel":
        user.run(programs / "pip", "wheel", "--no-deps", user.source)
        [requirement] = user.home.glob("jumpd-*.whl")
    else:
        git = [need("git"), "-C", user.source, "-c", "user.name=Test", "-c", "user.email=test@example.com"]
        for command in (["init"], ["add", "."], ["commit", "-m", "Import"]):
            user.run(*git, *command)
        requirement = f"git+file://{user.source}"
    user.run(programs / "pip", "install", "--no-compile", requirement)
    shutil.rmtree(user.source)

    assert user.run("id", "-u").stdout != "0\n"
    shown = user.run(programs / "jumpd", "demo").stdout
    assert "cut [bastion_silent]" in shown
    assert "without jumpd:  still hanging" in shown
    assert "exit status 0, and each of its 16 lines arrived once" in shown
    assert f"\nExecStart={programs}/jumpd serve\n" in user.run(programs / "jumpd", "setup", "systemd").stdout
    assert user.run(programs / "python", "-m", "jumpd", "--version").stdout.startswith("jumpd ")

    server = user.lab.server(echo)
    talk = (
        f"import socket; s = socket.create_connection(('127.0.0.1', {server.port}));"
        " s.send(b'ping'); print(s.recv(4).decode())"
    )
    capture = ["run", "--capture", f"127.0.0.1:{server.port}", "--"]
    done = user.run(programs / "jumpd", *capture, programs / "python", "-c", talk)
    assert done.stdout == "ping\n" and "1 tunnel, no network fault seen" in done.stderr
