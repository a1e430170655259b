"""The files in deploy/systemd, started by a real systemd with every restriction in force."""

import os
import re
import signal

import pytest

from tests.lab import JUMPD, echo, echoes, need, netcat, wait_for
from tests.lab.release import source
from tests.lab.site import ROOT
from tests.lab.systemd import Systemd
from tests.scenes import tunnel

pytestmark = pytest.mark.unforked

UNITS = {"user": "jumpd.service", "system": "jumpd@.service"}
both_units = pytest.mark.parametrize("kind", UNITS)


def shipped(kind):
    """Under JUMPD_LAB_RELEASED, the released unit."""
    path = f"deploy/systemd/{UNITS[kind]}"
    text = source(path) if os.environ.get("JUMPD_LAB_RELEASED") else (ROOT / path).read_text()
    return re.sub(r"(%h/\.local|/usr/local)/bin/jumpd", JUMPD, text)


@both_units
def test_a_unit_starts_with_a_compiler_on_its_path_and_does_its_whole_job(lab, kind):
    """Importing asyncssh asks the compiler where two libraries are, by way of a temporary file."""
    systemd = Systemd(lab)
    bastion, server = lab.sshd(host=systemd.host), lab.server(echo, systemd.host)
    wrapper = lab.dir / "wrapper"
    wrapper.write_text(f'set -e\nrm "$(mktemp)"\nexec {netcat.COMMAND} "$@"\n')
    config = (
        'routes = [{ targets = "*", via = "gate" }]\n'
        '[bastions.gate]\nhost = "127.0.0.1"\nknown_hosts = []\n'
        f'identity_files = "{lab.key.path}"\nproxy_command = "sh {wrapper} %h %p"\n'
    )
    # The user's shell names no socket for the system unit, and its commands must find it.
    own = {"JUMPD_SOCKET": None, "JUMPD_STATE_DIR": None} if kind == "system" else {}
    shell = lab.jumpd(config, host=systemd.host, start=False, env=own | {"TMPDIR": None})
    (shell.home / ".config/jumpd").mkdir()
    shell.config_path.rename(shell.home / ".config/jumpd/config.toml")
    del shell.env["JUMPD_CONFIG"]
    names = ("JUMPD_SOCKET", "JUMPD_STATE_DIR", "XDG_CONFIG_HOME", "HOME")
    variables = {name: shell.env[name] for name in names if shell.env[name]}
    variables["PATH"] = f"{os.path.dirname(need('gcc'))}:/usr/bin:/bin"
    settings = "".join(f"Environment={name}={value}\n" for name, value in variables.items())
    systemd.install(UNITS[kind], shipped(kind), f"[Service]\n{settings}")
    unit = UNITS[kind].replace("@", f"@{lab.user}")

    systemd.control("start", unit, check=True)
    pid = shell.status()["daemon"]["pid"]
    assert str(pid) == systemd.property(unit, "MainPID")
    with open(f"/proc/{pid}/status") as status:
        assert {"NoNewPrivs:\t1\n", "Seccomp:\t2\n"} <= set(status)
    read_only = {
        place: bool(os.statvfs(f"/proc/{pid}/root{place}").f_flag & os.ST_RDONLY)
        for place in ("/etc", "/home")
    }
    assert read_only == dict.fromkeys(read_only, kind == "system")

    stream = tunnel(shell, server)
    assert echoes(stream.sock), stream.finish()
    assert bastion.logins() == 1
    port = shell.run("forward", server.address, server.port, check=True).stdout.split(":")[1]
    with systemd.host.connect("127.0.0.1", int(port)) as sock:
        assert echoes(sock)
    systemd.control("reload", unit, check=True)
    assert echoes(stream.sock)

    os.kill(pid, signal.SIGKILL)
    wait_for(lambda: systemd.log().count('"ready"') == 2, 30, "the restart")
    systemd.control("stop", unit, check=True)
    assert systemd.property(unit, "Result") == "success"
    assert "Traceback" not in systemd.log()


@both_units
def test_the_documented_drop_in_lets_a_snap_start(lab, kind):
    """A stand-in for snap-confine: a setuid program that makes a mount namespace and writes under /run."""
    systemd = Systemd(lab)
    systemd.host.run(["install", "-m", "4755", need("unshare"), "/run/confine"], check=True)
    work = "touch /run/snap.lock /sys/fs/cgroup/cgroup.procs && unshare --mount true"
    run_it = (
        "[Service]\nType=oneshot\nRestart=no\nWatchdogSec=0\nUser=nobody\nWorkingDirectory=/\nExecStart=\n"
        f"ExecStart=/run/confine --mount --setuid 0 sh -c '{work}'\n"
    )
    unit = UNITS[kind].replace("@", "@nobody")
    systemd.install(UNITS[kind], shipped(kind), run_it)
    assert systemd.control("start", unit).returncode != 0
    assert "Operation not permitted" in systemd.log()

    documented = re.search(r"(?s)```ini\n(.*?)```", (ROOT / "docs/service.md").read_text())[1]
    systemd.install(UNITS[kind], shipped(kind), run_it, documented)
    systemd.control("start", unit, check=True)
