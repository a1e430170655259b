"""What `jumpd setup` prints, given to the real tools."""

import os
import plistlib
import re
import shlex
import subprocess
import textwrap
import time
import zipfile

import pytest

from tests.lab import JUMPD, need, wait_for
from tests.lab.site import DEAD_AFTER, Site
from tests.lab.terraform import _need_pty

# The tools alone take two minutes, or for ever.
BOUND = DEAD_AFTER + 25
QUIET = {"CHECKPOINT_DISABLE": "1", "TF_IN_AUTOMATION": "1", "TF_INPUT": "0"}


class Project:
    """A folder with what `setup` printed, and a job for the target that lasts while `hold` exists."""

    def __init__(self, lab, tool):
        self.lab, self.site, self.target = lab, Site(lab, start=False), lab.sshd()
        self.jumpd, self.dir = self.site.jumpd, lab.folder("project")
        self.printed = self.jumpd.run("setup", tool, check=True).stdout
        self.ran, self.hold = self.dir / "ran", self.dir / "hold"
        self.job = f"touch {self.ran}; while test -e {self.hold}; do sleep 1; done"

    def commented(self, pattern):
        """The lines of the printed comments that match, as a user would paste them."""
        lines = re.findall(rf"(?m)^#\s+({pattern}.*)$", self.printed)
        assert lines, f"no {pattern} in:\n{self.printed}"
        return "\n".join(lines)

    @property
    def prefix(self):
        return shlex.split(self.commented(re.escape(JUMPD)).partition(" -- ")[0] + " --")

    def start(self, argv):
        with (self.dir / "output").open("w") as output:
            env = self.jumpd.env | QUIET
            return self.jumpd.host.spawn(argv, env=env, cwd=self.dir, stdout=output, stderr=output)

    def output(self):
        return (self.dir / "output").read_text()

    def succeeds(self, argv):
        assert self.start(argv).wait(90) == 0, self.output()

    def works(self, argv, route="prod"):
        self.succeeds(argv)
        self.ran.unlink()
        wait_for(self.jumpd.why if route else lambda: True, what="the tunnel's record")
        assert {record["route"] for record in self.jumpd.why()} == ({route} if route else set())

    def fails_in_time(self, argv):
        self.hold.touch()
        tool = self.start(argv)
        wait_for(lambda: self.ran.exists() or tool.poll() is not None, 90, "the job to start")
        assert tool.poll() is None, self.output()
        self.site.cable.silence()
        began = time.monotonic()
        try:
            assert tool.wait(BOUND) != 0, self.output()
        except subprocess.TimeoutExpired:
            pytest.fail(f"still running after {BOUND} s:\n{self.output()}")
        assert time.monotonic() - began > DEAD_AFTER / 2
        assert self.jumpd.wait_cause("bastion_silent")["target"] == f"127.0.0.1:{self.target.port}"


def terraform_project(lab, host_key="null"):
    _need_pty()
    project = Project(lab, "terraform")
    bastion = project.commented(r"bastion_\w+ += var")
    if host_key == "as printed":
        host_key = project.commented("host_key = .*trimspace.*local").partition(" = ")[2]
    elif host_key == "jumpd's first":
        line = project.commented("host_key = .*format")
        host_key = line.partition(" = ")[2].replace(", 22)", f", {project.target.port})")
    (project.dir / "jumpd.tf").write_text(project.printed)
    (project.dir / "main.tf").write_text(f"""
        variable "app_host_key" {{ default = "{project.target.host_key.pub}\\n" }}
        resource "terraform_data" "app" {{
          connection {{
            host        = "127.0.0.1"
            port        = {project.target.port}
            user        = "{lab.user}"
            private_key = file("{lab.key.path}")
            host_key    = {host_key}
            agent       = false
            timeout     = "5s"
            script_path = "{project.target.tmp}/%RAND%.sh"
            {bastion}
          }}
          provisioner "remote-exec" {{ inline = ["echo job''s-output", "{project.job}"] }}
        }}
    """)
    return project


def apply(program, *more):
    return [need(program), "apply", "-auto-approve", "-no-color", *more]


def test_ssh_works_and_fails_in_time_on_a_silent_bastion(lab):
    project = Project(lab, "ssh")
    config = lab.ssh_config(project.target)
    config.write_text(project.printed + config.read_text())
    argv = ["ssh", "-F", config, "127.0.0.1", project.job]
    project.works(argv)
    project.fails_in_time(argv)
    assert "cut [bastion_silent]" in project.output()


def test_a_block_for_every_host_does_not_send_the_bastion_through_itself(lab):
    bastion, target = lab.sshd(), lab.sshd()
    config = lab.ssh_config(target)
    jumpd = lab.jumpd(f'ssh_config = "{config}"', start=False)
    printed = jumpd.run("setup", "ssh", "--via", bastion.hop, "--hosts", "127.*", check=True).stdout
    assert "\nHost *\n" in printed
    config.write_text(printed + config.read_text())
    done = lab.local.run(["ssh", "-F", config, "127.0.0.1", "echo in"], env=jumpd.env)
    assert (done.stdout, bastion.logins()) == ("in\n", 1), done.stderr


@pytest.mark.slow
def test_ansible_works_and_fails_in_time_on_a_silent_bastion(lab):
    project = Project(lab, "ansible")
    (project.dir / "group_vars/all").mkdir(parents=True)
    (project.dir / "group_vars/all/jumpd.yml").write_text(project.printed)
    (project.dir / "ansible.cfg").write_text(
        f"[ssh_connection]\nssh_args = -F {lab.ssh_config(project.target)} "
        "-o ControlMaster=auto -o ControlPersist=60s\n"
    )
    (project.dir / "play.yml").write_text(
        textwrap.dedent(f"""
            - hosts: all
              gather_facts: false
              tasks:
                - raw: {project.job}
        """)
    )
    argv = [need("ansible-playbook"), "-i", "127.0.0.1,", "play.yml"]
    project.works([JUMPD, "run", "--", *argv])
    assert "jumpd: 1 tunnel, no network fault seen" in project.output()
    project.fails_in_time(argv)
    assert "UNREACHABLE" in project.output()


@pytest.mark.parametrize("program", ["terraform", "tofu"])
@pytest.mark.slow_except("terraform")
def test_terraform_works_and_fails_in_time_on_a_silent_bastion(lab, program):
    project = terraform_project(lab)
    project.works(project.prefix + apply(program))
    assert "(remote-exec): jobs-output" in project.output()
    assert "no network fault seen" in project.output()
    project.fails_in_time(project.prefix + apply(program, "-replace=terraform_data.app"))
    assert "cut [bastion_silent]" in project.output()


@pytest.mark.parametrize("program", ["terraform", "tofu"])
@pytest.mark.slow_except("terraform")
def test_a_plan_saved_in_one_run_applies_in_another_and_holds_no_key(lab, program):
    project = terraform_project(lab, "as printed")
    project.succeeds([*project.prefix, need(program), "plan", "-out=saved"])
    with zipfile.ZipFile(project.dir / "saved") as plan:
        assert [name for name in plan.namelist() if b"PRIVATE KEY" in plan.read(name)] == []
    project.works(project.prefix + apply(program, "saved"))


@pytest.mark.parametrize("program", ["terraform", "tofu"])
@pytest.mark.slow_except("terraform")
def test_the_same_terraform_code_runs_without_jumpd(lab, program):
    terraform_project(lab, "as printed").works(apply(program), route=None)


def test_a_host_key_without_jumpds_line_is_the_trap_that_setup_warns_of(lab):
    version = lab.local.run([need("terraform"), "version"], env=QUIET).stdout
    fixed = tuple(map(int, re.search(r"v(\d+)\.(\d+)", version).groups())) >= (1, 16)
    project = terraform_project(lab, "var.app_host_key")
    project.start(project.prefix + apply("terraform")).wait(90)
    assert project.ran.exists() == fixed, project.output()
    assert fixed or "knownhosts: key mismatch" in project.output()


@pytest.mark.parametrize("program", ["terraform111", "terraform", "tofu"])
@pytest.mark.slow_except("terraform111")
def test_the_form_of_host_key_for_old_versions_admits_the_right_host_and_no_other(lab, program):
    project = terraform_project(lab, "jumpd's first")
    project.works(project.prefix + apply(program))
    project.target.replace_host_key()
    assert project.start(project.prefix + apply(program, "-replace=terraform_data.app")).wait(90) == 1
    assert "knownhosts: key mismatch" in project.output()


def test_terraform_can_use_a_running_daemon_with_the_printed_exports(lab):
    project = terraform_project(lab, "as printed")
    project.jumpd.start()
    project.works(["sh", "-ec", f"{project.commented('export ')}\n{shlex.join(apply('terraform'))}"])


def packer_project(lab):
    project = Project(lab, "packer")
    (project.dir / "jumpd.pkr.hcl").write_text(project.printed)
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
    return project, [need("packer"), "build", "."]


@pytest.mark.slow
def test_packer_works_without_jumpd_and_with_it_and_fails_in_time_on_a_silent_bastion(lab):
    project, build = packer_project(lab)
    project.works(build, route=None)
    project.works(project.prefix + build)
    assert "no network fault seen" in project.output()
    project.fails_in_time(project.prefix + build)
    assert "cut [bastion_silent]" in project.output()


def test_packer_can_use_a_running_daemon_with_the_printed_exports(lab):
    project, build = packer_project(lab)
    project.jumpd.start()
    project.works(["sh", "-ec", f"{project.commented('export ')}\n{shlex.join(build)}"])


@pytest.mark.parametrize("tool", ["ssh", "ansible"])
def test_the_clients_keepalive_outlasts_resume(lab, tool):
    printed = lab.jumpd(start=False).run("setup", tool, "--via", "a", "--resume", "10m", check=True).stdout
    assert re.search(r"ServerAliveInterval[ =]5\b", printed)
    assert (
        5 * int(re.search(r"ServerAliveCountMax[ =](\d+)", printed)[1]) > 600 + 120
    )  # TCP's longest back-off
    assert "--resume 10m" in printed


@pytest.mark.parametrize(
    ("options", "hosts"),
    [
        (["--via", "r"], ["10.0.*", "10.1.*", "*.internal !vault.internal"]),
        (
            ["--hosts", "db-*,10.9.8.0/24"],
            ["db-*", "10.9.8.*", "10.0.*", "10.1.*", "*.internal !vault.internal"],
        ),
    ],
)
def test_the_ssh_block_covers_the_routes_targets_and_the_hosts_given(lab, options, hosts):
    routes = (
        'routes = [{ name = "r", targets = ["10.0.0.0/15", "*.internal", "!vault.internal"], via = "b" }]'
    )
    printed = lab.jumpd(routes, start=False).run("setup", "ssh", *options).stdout
    assert re.findall(r"(?m)^Host (.*)", printed) == [*hosts, "*"]
    assert "10.0.0.0/15 *.internal !vault.internal via b\n" in printed


@pytest.mark.parametrize("tool", ["ssh", "ansible", "terraform", "packer"])
def test_the_helpers_options_are_passed_on(lab, tool):
    options = ["--resume", "8h", "--helper", "target", "--target-user", "ann"]
    printed = lab.jumpd(start=False).run("setup", tool, *options, check=True).stdout
    assert " ".join(options) in printed
    if tool in ("ssh", "ansible"):
        seconds = 5 * int(re.search(r"ServerAliveCountMax[ =](\d+)", printed)[1])
        assert 0 < seconds - (8 * 3600 + 120) < 60  # TCP may back off for 120 s after the outage.


@pytest.mark.parametrize("program", ["terraform", "tofu"])
def test_the_module_form_passes_into_ordinary_inputs_and_survives_a_saved_plan(lab, program):
    project = terraform_project(lab)
    project.jumpd.start()
    project.printed = project.jumpd.run("setup", "terraform", "--module", check=True).stdout
    (project.dir / "jumpd.tf").write_text(project.printed)
    names = ["host", "port", "user", "private_key"]
    child = (project.dir / "main.tf").read_text().replace("var.jumpd_certificate", "null")
    child = child.replace("var.jumpd_", "var.bastion_").replace("= null", "= var.host_key", 1)
    (project.dir / "cluster").mkdir()
    (project.dir / "cluster/main.tf").write_text(
        child + 'variable "host_key" {}\n' + "".join(f'variable "bastion_{name}" {{}}\n' for name in names)
    )
    (project.dir / "main.tf").write_text(f"""
        module "cluster" {{
          source   = "./cluster"
          host_key = "{project.target.host_key.pub}${{local.jumpd.known_host}}"
          {project.commented("bastion_")}
        }}
    """)
    project.succeeds([need(program), "get"])
    project.succeeds([need(program), "plan", "-out=saved"])
    with zipfile.ZipFile(project.dir / "saved") as plan:
        assert [name for name in plan.namelist() if b"PRIVATE KEY" in plan.read(name)] == []
    project.jumpd.stop()
    project.jumpd.start()
    project.works(apply(program, "saved"))


def test_the_launchd_job_carries_path_over_and_its_command_starts_a_daemon(lab):
    jumpd = lab.jumpd(start=False)
    path = f"/opt/a&b/bin{os.pathsep}{jumpd.env['PATH']}"
    job = plistlib.loads(jumpd.run("setup", "launchd", env={"PATH": path}, check=True).stdout.encode())
    assert job["EnvironmentVariables"]["PATH"] == path
    daemon = lab.local.spawn(job["ProgramArguments"], env=job["EnvironmentVariables"])
    wait_for(lambda: jumpd.pid == daemon.pid, 30, "the job to serve this shell's socket")
    assert jumpd.status()["daemon"]["config"] == str(jumpd.config_path)


@pytest.mark.parametrize(
    "arguments", [["--hosts", "a\nProxyCommand x"], ["--resume", "soon"], ["--via", "a,,b"]]
)
def test_bad_options_print_no_config(lab, arguments):
    done = lab.jumpd(start=False).run("setup", "ssh", *arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)


def test_the_block_s_keepalives_outlast_tcp_s_back_off_after_a_sleep(lab):
    printed = lab.jumpd(start=False).run("setup", "ssh", "--hosts", "a", check=True).stdout
    assert "ServerAliveInterval 5\n" in printed and "ServerAliveCountMax 28\n" in printed
