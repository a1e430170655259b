"""What jumpd exists for, as an ordinary user types it, each through a dead bastion to its named end.

The user has a home in /etc/passwd, every file is in its usual place, and no JUMPD_ variable is set.
The same job without jumpd runs beside each, and is still waiting at the end.
"""

import fcntl
import json
import re
import subprocess
from pathlib import Path
from unittest import mock

import pytest

from tests.daemon.test_systemd import UNITS, shipped
from tests.lab import keygen, need, netcat, remote_exec, wait_for
from tests.lab.office import INSIDE, Office, give_away
from tests.lab.site import NOBODY, ROOT
from tests.lab.systemd import Systemd
from tests.lab.terraform import _need_pty
from tests.lab.trips import bastion
from tests.lab.twins import script
from tests.scenes import cuts, seconds_to_exit

DEFAULT_DEAD_AFTER = 20
timers = pytest.mark.parametrize(
    "dead_after", [pytest.param(3, id="quick"), pytest.param(None, id="default", marks=pytest.mark.slow)]
)
UNSET = dict.fromkeys(
    ["JUMPD_SOCKET", "JUMPD_STATE_DIR", "JUMPD_CONFIG", "XDG_CONFIG_HOME", "XDG_STATE_HOME"]
)
APPLY = "terraform apply -auto-approve -no-color"


class User:
    """The project's own key opens the bastion and the target. It is the only key, and is not in ~/.ssh."""

    def __init__(self, lab, dead_after):
        _need_pty()
        need("terraform")
        self.lab, self.office, self.dead_after = lab, Office(lab), dead_after or DEFAULT_DEAD_AFTER
        office, self.home, self._jobs = self.office, self.office.home, {}
        self.key = keygen(office.project({}) / "deploy_key")
        give_away(self.key.path.parent)
        office.bastion.authorized_keys.write_text(self.key.pub)
        office.target.authorized_keys.write_text(self.key.pub)
        self.app = lab.sshd(office.target.host, port=2222, authorized=[self.key])
        for usual in (self.home / ".ssh").iterdir():
            usual.unlink()
        self._move_in()
        (self.home / ".ssh/known_hosts").write_text(
            "".join(server.known_hosts for server in (office.bastion, self.app))
        )
        (self.home / ".ssh/config").write_text(f"""
            Host app
                ProxyCommand jumpd connect %h
            Host plain
                ProxyJump {office.bastion.address}
            Host app plain
                HostName {self.app.address}
                Port 2222
            Host *
                User {lab.user}
                IdentityFile {self.key.path}
        """)
        (self.home / ".config/jumpd").mkdir()
        (self.home / ".config/jumpd/config.toml").write_text(f"""
            {f"supervise.dead_after = {dead_after}" if dead_after else ""}
            [bastions.prod]
            host = "{office.bastion.address}"
            user = "{lab.user}"
            identity_files = ["{self.key.path}"]

            [[routes]]
            targets = ["{INSIDE}"]
            via = "prod"
        """)
        office.jumpd.state = self.home / ".local/state/jumpd"  # where the lab looks for the daemon's log

    def _move_in(self):
        """ssh and systemd find a home through /etc/passwd. Only the client sees this copy."""
        others = [
            line for line in Path("/etc/passwd").read_text().splitlines() if f":x:{NOBODY}:" not in line
        ]
        passwd = self.office.client.dir / "passwd"
        passwd.write_text("\n".join([*others, f"nobody:x:{NOBODY}:{NOBODY}::{self.home}:/bin/sh\n"]))
        passwd.chmod(0o644)
        self.office.client.run(["mount", "--bind", passwd, "/etc/passwd"], check=True)

    def types(self, line, **how):
        return self.office.as_user(["sh", "-c", line], env=UNSET, **how)

    def starts(self, name, line, **how):
        with (self.lab.dir / name).open("w") as output:
            self._jobs[name] = self.types(line, wait=False, stdout=output, stderr=subprocess.STDOUT, **how)
        return self._jobs[name]

    def output(self, name):
        return (self.lab.dir / name).read_text()

    def starts_ssh(self, name, host):
        self.starts(name, f"ssh {host} 'echo $SSH_CONNECTION under-way; sleep 600'")

    def project(self, bastion_lines, command):
        main = f"""
        resource "terraform_data" "app" {{
          connection {{
            host         = "{self.app.address}"
            port         = 2222
            user         = "{self.lab.user}"
            private_key  = file("{self.key.path}")
            {bastion_lines}
            script_path  = "{self.app.tmp}/%RAND%.sh"
          }}
          provisioner "remote-exec" {{ inline = ["echo $SSH_CONNECTION under-way", "{command}"] }}
        }}"""
        return self.office.project({"main.tf": main})

    def starts_terraform(self, name, host, port):
        lines = f'bastion_host = "{host}"\nbastion_port = {port}'
        self.starts(name, APPLY, cwd=self.project(lines, "sleep 600"))

    def uses_ssh(self):
        self.starts_ssh("ssh", "app")
        self.starts_ssh("plain ssh", "plain")

    def uses_terraform(self):
        self.starts_terraform("terraform", "127.0.0.1", 22022)
        self.starts_terraform("plain terraform", self.office.bastion.address, 22)

    def loses_the_bastion(self, *names):
        """Once these jobs and their controls are under way. Each must end in time, and be explained."""
        for name in (*names, *(f"plain {name}" for name in names)):
            self._wait_under_way(name)
        self.office.network.power_off(self.office.bastion)
        took = seconds_to_exit(*(self._jobs[name] for name in names), timeout=self.dead_after + 10)
        assert min(took) > self.dead_after / 3
        assert [self._jobs[f"plain {name}"].poll() for name in names] == [None] * len(names)
        if "ssh" in names:
            assert self._jobs["ssh"].returncode == 255
            assert f"{self.app.address}:2222 cut [bastion_silent]: prod " in self.output("ssh")
        if "terraform" in names:
            assert self._jobs["terraform"].returncode == 1
            assert "remote-exec provisioner error" in self.output("terraform")

        def ends():
            records = json.loads(self.types("jumpd why --json", check=True).stdout)["tunnels"]
            return [(one["target"], one["route"], one["cause"]) for one in records]

        wait_for(lambda: len(ends()) >= len(names), what="the tunnels' records")
        assert ends() == [(f"{self.app.address}:2222", "prod", "bastion_silent")] * len(names)

    def _wait_under_way(self, name):
        def settled():
            said = self.output(name)
            return (
                "under-way" in said or self._jobs[name].poll() is not None or said.count("Connecting to") > 2
            )

        wait_for(settled, 60, f"{name} to start")
        assert f"{self.app.address} 2222 under-way" in self.output(name)


@timers
def test_ssh_with_jumpd_connect_as_its_proxy_command(lab, dead_after):
    user = User(lab, dead_after)
    user.uses_ssh()
    user.loses_the_bastion("ssh")


@timers
def test_terraform_with_the_listener_as_its_bastion_and_the_projects_own_key(lab, dead_after):
    user = User(lab, dead_after)
    user.starts("daemon", "jumpd serve")
    wait_for(lambda: '"ready"' in user.output("daemon"), 30, "the daemon")
    user.uses_terraform()
    user.loses_the_bastion("terraform")
    assert "Traceback" not in user.output("daemon")


@timers
@pytest.mark.parametrize("kind", ["user", pytest.param("system", marks=pytest.mark.slow)])
def test_both_under_the_systemd_unit(lab, kind, dead_after):
    user = User(lab, dead_after)
    with mock.patch.object(lab, "namespace", lambda: user.office.client):
        systemd = Systemd(lab)
    systemd.host.run(["chmod", "666", "/run/systemd/notify"], check=True)
    # The lab's manager is root's. The drop-in gives what the system's, or the user's own, would.
    drop_in = "[Service]\nWorkingDirectory=/\nUnsetEnvironment=XDG_CONFIG_HOME XDG_STATE_HOME TMPDIR\n"
    drop_in += f"Environment=HOME={user.home}\n"
    if kind == "user":
        # The README's lines, but for the last, which the lab's manager stands in for.
        recipe = re.search(r"(?s)```sh\n(mkdir.*?)systemctl", (ROOT / "README.md").read_text())[1]
        text = user.types(f"{recipe}cat ~/.config/systemd/user/jumpd.service", check=True).stdout
        user.types("jumpd serve --detach", check=True)  # The recipe before it leaves this running.
        drop_in += f"User=nobody\nEnvironment=XDG_RUNTIME_DIR={user.home}/run\n"
    else:
        text = shipped(kind)
    give_away(user.home)
    systemd.install(UNITS[kind], text, drop_in)
    unit = UNITS[kind].replace("@", "@nobody")
    systemd.control("start", unit, check=True)

    user.uses_terraform()
    user.uses_ssh()
    user.loses_the_bastion("terraform", "ssh")
    pid = json.loads(user.types("jumpd status --json", check=True).stdout)["daemon"]["pid"]
    assert (str(pid), Path(f"/proc/{pid}").stat().st_uid) == (systemd.property(unit, "MainPID"), NOBODY)
    assert systemd.log().count('"ready"') == 1 and "Traceback" not in systemd.log()


@pytest.mark.slow
def test_200_provisioners_share_one_link_of_a_service_whose_bastion_has_a_proxy_command(lab):
    network, runs, gate = lab.network(), lab.dir / "runs", lab.dir / "gate"
    proxy = script(lab.dir / "proxy", f'echo run >>{runs}; exec {netcat.COMMAND} "$@"')
    jumpd = lab.jumpd(
        f'routes = [{{ targets = "{INSIDE}", via = "prod" }}]\n'
        + bastion(network.bastions[0], "prod", proxy_command=f"{proxy} %h %p")
    )
    job = ["echo mine-${count.index}.", f"flock --shared {gate} true"]
    project = lab.terraform(remote_exec(network.targets[0], job, jumpd.listener(), count=200, timeout="5m"))
    with gate.open("w") as closed:
        fcntl.flock(closed, fcntl.LOCK_EX)
        running = project.apply("-parallelism=200", wait=False)
        wait_for(lambda: running.output().count("): mine-") == 200 or running.process.poll(), 300, "all 200")
        assert [link["tunnels"] for link in jumpd.status()["links"]] == [200]
    done = running.wait()
    assert done.returncode == 0, done.stdout
    assert all(f"run[{number}] (remote-exec): mine-{number}." in done.stdout for number in range(200))
    assert (runs.read_text(), network.bastions[0].logins(), cuts(jumpd)) == ("run\n", 1, [])
