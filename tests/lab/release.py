"""The released jumpd, installed from the repository's history beside the current one.

    jumpd = lab.jumpd(start=False)
    jumpd.program = released()    # the released commands, and any daemon that they start

`JUMPD_LAB_RELEASED=1 pytest ...` makes the whole lab run it, which shows whether a test fails on the
release. A test that imports from `jumpd` still gets the current code.
"""

import fcntl
import functools
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

from .tools import need

COMMIT = "df7c241"
CURRENT = str(Path(sys.executable).with_name("jumpd"))
_REPOSITORY = Path(__file__).resolve().parents[2]


@functools.cache
def released(commit=COMMIT):
    """The path of the released `jumpd`. The first call in a virtual environment installs it there."""
    prefix = Path(sys.prefix) / f"jumpd-{commit}"
    program = prefix / "bin/jumpd"
    with open(f"{prefix}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not os.access(program, os.X_OK):
            shutil.rmtree(prefix, ignore_errors=True)  # what an interrupted install left
            _install(commit, prefix, program)
    return str(program)


def under_test():
    return released() if os.environ.get("JUMPD_LAB_RELEASED") else CURRENT


def source(path):
    """A file as it was released."""
    return _git("show", f"{COMMIT}:{path}").decode()


def _git(*arguments):
    done = subprocess.run([need("git"), "-C", _REPOSITORY, *arguments], capture_output=True)
    assert done.returncode == 0, f"an old commit can't be read; try `git fetch --unshallow`: {done.stderr}"
    return done.stdout


def _install(commit, prefix, program):
    """It gets a Python of its own, because it starts daemons with `python -m jumpd`. Libraries are shared."""
    venv.create(prefix, symlinks=True)
    tree = prefix / "source"
    tree.mkdir()
    subprocess.run(["tar", "-xC", tree], input=_git("archive", commit, "jumpd", "deploy"), check=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": prefix}))
    (packages / "released.pth").write_text(f"{tree}\n{sysconfig.get_path('purelib')}\n")
    program.write_text(f"#!{prefix}/bin/python\nfrom jumpd.cli import main\n\nmain()\n")
    program.chmod(0o755)
