"""What the release's `setup` printed, and people pasted, works with the current jumpd."""

import plistlib
import re
import shlex
import shutil
import socket

import pytest

from tests.lab import need, wait_for
from tests.lab.terraform import _need_pty

from . import FIXTURES, RELEASE, filled, short
from .scenes import Installation

QUIET = {"CHECKPOINT_DISABLE": "1", "TF_IN_AUTOMATION": "1", "TF_INPUT": "0"}


def each(*patterns):
    """A case for each fixture of these names, whichever commit printed it."""
    paths = sorted(path for pattern in patterns for path in FIXTURES.glob(f"*/{pattern}"))
    assert paths, patterns
    return pytest.mark.parametrize("path", paths, ids=short)


class Project(Installation):
    """A folder with one printed block in it, and a target on which `job` leaves a trace."""

    def __init__(self, lab, path):
        super().__init__(lab)
        self.target, self.dir = lab.sshd(), lab.folder("project")
        self.blanks["SCRIPTS"] = self.jumpd.state / "ansible-0123456789ab"
        self.printed = filled(path, self.blanks)
        (self.dir / path.name).write_text(self.printed)
        self.job = f"touch {self.dir}/ran"

    def commented(self, pattern):
        return "\n".join(re.findall(rf"(?m)^#\s+({pattern}.*)$", self.printed))

    def works(self, script):
        before = self.bastion.logins()
        done = self.lab.local.run(["sh", "-ec", script], env=self.jumpd.env | QUIET, cwd=self.dir, timeout=90)
        assert done.returncode == 0, done.stdout + done.stderr
        (self.dir / "ran").unlink()
        assert self.bastion.logins() > before, "it did not go through the bastion"

    def works_under_run_and_with_a_daemon(self, command):
        run = self.commented(re.escape(self.jumpd.program)).partition(" -- ")[0]
        self.works(f"{run} -- {command}")
        self.jumpd.start()
        self.works(f"{self.commented('export ')}\n{command}")


@each("setup/ssh_config*")
def test_ssh(lab, path):
    project = Project(lab, path)
    config = lab.ssh_config(project.target)
    config.write_text(project.printed + config.read_text())
    project.works(f"ssh -F {config} 127.0.0.1 {project.job}")


@pytest.mark.parametrize("name", ["ssh_config", "ssh_config_resume", "ssh_config_hosts"])
def test_a_host_keeps_its_own_way_and_can_go_round_jumpd(lab, name):
    """No route matches the name localhost, and neither does --hosts."""
    project = Project(lab, RELEASE / "setup" / name)
    config = lab.ssh_config(project.target)
    own = f"Host app\nHostName localhost\nProxyJump gate\nHost gate\nPort {project.bastion.port}\n"
    config.write_text(f"{project.printed}{own}HostName localhost\n{config.read_text()}")
    project.works(f"JUMPD_OWN_WAY=1 ssh -F {config} app {project.job}")
    assert project.jumpd.pid is None
    project.works(f"ssh -F {config} app {project.job}")
    if name == "ssh_config_hosts":
        assert project.jumpd.pid is None
    else:
        (record,) = wait_for(project.jumpd.why, what="the tunnel's record")
        assert record["target"] == f"localhost:{project.target.port}"


def restore_scripts(project):
    (folder := project.blanks["SCRIPTS"]).mkdir(0o700, parents=True)
    for path in (RELEASE / "ansible").iterdir():
        (folder / path.name).write_text(filled(path, project.blanks))
        (folder / path.name).chmod(0o700)
    return folder


@pytest.mark.parametrize("tool", ["scp", "sftp"])
def test_ansibles_scripts_copy_files(lab, tool):
    project = Project(lab, RELEASE / "setup/ansible.yml")
    command = f"{restore_scripts(project) / tool} -F {lab.ssh_config(project.target)}"
    project.works(f"{command} 127.0.0.1:{project.dir}/ansible.yml ran")


@each("setup/ansible.yml")
def test_ansible(lab, path):
    restore_scripts(project := Project(lab, path))
    ssh_args = f"ANSIBLE_SSH_ARGS='-F {lab.ssh_config(project.target)}'"
    project.works(f"{ssh_args} {need('ansible')} all -i 127.0.0.1, -e @ansible.yml -m raw -a '{project.job}'")


def write_resource(project, settings):
    _need_pty()
    lab = project.lab
    (project.dir / "main.tf").write_text(f"""
        variable "app_host_key" {{ default = "{project.target.host_key.pub}" }}
        resource "terraform_data" "app" {{
          triggers_replace = timestamp()
          connection {{
            host        = "127.0.0.1"
            port        = {project.target.port}
            user        = "{lab.user}"
            private_key = file("{lab.key.path}")
            agent       = false
            timeout     = "10s"
            script_path = "{project.target.tmp}/%RAND%.sh"
            {settings}
          }}
          provisioner "remote-exec" {{ inline = ["{project.job}"] }}
        }}
    """)
    return f"{need('terraform')} apply -auto-approve -no-color"


@each("setup/jumpd.tf")
def test_terraform(lab, path):
    project = Project(lab, path)
    host_key = project.commented("host_key = ").splitlines()[0]
    bastion = project.commented(r"bastion_\w+ += var")
    project.works_under_run_and_with_a_daemon(write_resource(project, f"{host_key}\n{bastion}"))


def test_terraform_with_a_modules_inputs(lab):
    project = Project(lab, RELEASE / "setup/jumpd_module.tf")
    settings = [
        project.commented(r"bastion_\w+ += local"),
        "bastion_certificate = local.jumpd.certificate",
        'host_key = "${var.app_host_key}${local.jumpd.known_host}"',
    ]
    project.jumpd.start()
    project.works(write_resource(project, "\n".join(settings)))


@each("setup/jumpd.pkr.hcl")
def test_packer(lab, path):
    project = Project(lab, path)
    (project.dir / "main.pkr.hcl").write_text(f"""
        source "null" "app" {{
          ssh_host                     = "127.0.0.1"
          ssh_port                     = {project.target.port}
          ssh_username                 = "{lab.user}"
          ssh_private_key_file         = "{lab.key.path}"
          ssh_disable_agent_forwarding = true
          {project.commented("ssh_bastion_")}
        }}
        build {{
          sources = ["source.null.app"]
          provisioner "shell" {{
            inline        = ["{project.job}"]
            remote_folder = "{project.target.tmp}"
          }}
        }}
    """)
    project.works_under_run_and_with_a_daemon(f"{need('packer')} build .")


@each("setup/jumpd.service", "setup/jumpd.plist", "deploy/*.service")
def test_a_service_starts_and_serves(lab, path):
    site = Installation(lab)
    jumpd, home = site.jumpd, site.jumpd.home
    text = re.sub(r"(%h/\.local|/usr/local)/bin/jumpd", jumpd.program, filled(path, site.blanks))
    text = text.replace("/run/jumpd-%i", f"{home}/run").replace("/var/lib/jumpd-%i", str(jumpd.state))
    if path.suffix == ".plist":
        job = plistlib.loads(text.encode())
        start, env = job["ProgramArguments"], job["EnvironmentVariables"]
    else:
        start = shlex.split(re.search(r"(?m)^ExecStart=(.*)", text)[1])
        env = dict(re.findall(r"(\w+)=(\S+)", " ".join(re.findall(r"(?m)^Environment=(.*)", text))))
    env = {name: value for name, value in jumpd.private_env.items() if "JUMPD" not in name} | env

    # The shipped units leave some files in their default places.
    (home / ".config/jumpd").mkdir()
    shutil.copy(jumpd.config_path, home / ".config/jumpd/config.toml")
    if "JUMPD_SOCKET" not in env:
        jumpd.state = home / ".state/jumpd"

    manager = lab.local.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    manager.bind(notify := str(lab.dir / "notify"))
    manager.settimeout(30)
    daemon = lab.local.spawn(start, env=env | {"NOTIFY_SOCKET": notify, "WATCHDOG_USEC": 200_000})
    awaited = {b"READY=1", b"WATCHDOG=1"}
    while awaited:
        awaited -= set(manager.recv(4096).split())
    assert (jumpd.state / "host_key").exists()

    named = ["--config", jumpd.config_path] if "--config" in start else []
    assert f"pid {daemon.pid})" in lab.local.run([jumpd.program, "status", *named], env=env).stdout
    connect = [jumpd.program, "connect", *named, "127.0.0.1", site.echo.port]
    assert lab.local.run(connect, env=env, input="hello", check=True).stdout == "hello"
    assert site.bastion.logins() == 1
    for reload in re.findall(r"(?m)^ExecReload=(.*)", text):
        lab.local.run(shlex.split(reload), env=env, check=True)
    daemon.terminate()
    assert daemon.wait(10) == 0
