"""What the release's `setup` printed, and people pasted, works with the current jumpd."""

import plistlib
import re
import shlex

import pytest

from tests.lab import need, wait_for
from tests.lab.terraform import _need_pty

from . import filled
from .scenes import Installation

QUIET = {"CHECKPOINT_DISABLE": "1", "TF_IN_AUTOMATION": "1", "TF_INPUT": "0"}


class Project(Installation):
    """A folder with one printed block in it, and a target on which `job` leaves a trace."""

    def __init__(self, lab, name):
        super().__init__(lab)
        self.target, self.dir = lab.sshd(), lab.folder("project")
        self.printed = filled(f"setup/{name}", self.blanks)
        (self.dir / name).write_text(self.printed)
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


def test_ssh(lab):
    project = Project(lab, "ssh_config")
    config = lab.ssh_config(project.target)
    config.write_text(project.printed + config.read_text())
    project.works(f"ssh -F {config} 127.0.0.1 {project.job}")


def test_ansible(lab):
    project = Project(lab, "ansible.yml")
    ssh_args = f"ANSIBLE_SSH_ARGS='-F {lab.ssh_config(project.target)}'"
    project.works(f"{ssh_args} {need('ansible')} all -i 127.0.0.1, -e @ansible.yml -m raw -a '{project.job}'")


def test_terraform(lab):
    _need_pty()
    project = Project(lab, "jumpd.tf")
    bastion = project.commented(r"bastion_\w+ += var")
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
            {project.commented("host_key = ")}
            {bastion}
          }}
          provisioner "remote-exec" {{ inline = ["{project.job}"] }}
        }}
    """)
    project.works_under_run_and_with_a_daemon(f"{need('terraform')} apply -auto-approve -no-color")


def test_packer(lab):
    project = Project(lab, "jumpd.pkr.hcl")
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


@pytest.mark.parametrize("name", ["jumpd.service", "jumpd.plist"])
def test_a_service_starts_and_serves(lab, name):
    site = Installation(lab)
    printed = filled(f"setup/{name}", site.blanks)
    if name == "jumpd.plist":
        job = plistlib.loads(printed.encode())
        start, env = job["ProgramArguments"], job["EnvironmentVariables"]
    else:
        start = shlex.split(re.search(r"(?m)^ExecStart=(.*)", printed)[1])
        env = dict(re.findall(r"(?m)^Environment=(\w+)=(.*)", printed))
    env["HOME"] = site.jumpd.home
    daemon = lab.local.spawn(start, env=env)
    wait_for(lambda: site.jumpd.pid == daemon.pid, 30, "the service")
    site.tunnel()
    for reload in re.findall(r"(?m)^ExecReload=(.*)", printed):
        lab.local.run(shlex.split(reload), env=env, check=True)
