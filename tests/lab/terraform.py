"""Terraform and OpenTofu, offline."""

import grp
import itertools
import json
import os
import subprocess
from pathlib import Path

from .tools import need, need_root
from .util import wait_for


def _need_pty():
    """remote-exec asks for a pty, which sshd must hand to the tty group if the system has not."""
    ends = os.openpty()
    group = os.fstat(ends[1]).st_gid
    for end in ends:
        os.close(end)
    if group != grp.getgrnam("tty").gr_gid:
        need_root("a pty from sshd on this system")


def remote_exec(
    target,
    inline,
    through=None,
    count=1,
    program="terraform",
    extra_provisioners="",
    name="run",
    timeout="30s",
):
    """HCL for resources that run `inline` on `target`, in the syntax that 0.11 and 1.x share.

    `inline` is a command or a list of them, and is interpolated: `${count.index}` works, and the shell's
    `${x}` is written `$${x}`. `extra_provisioners` run first, over the same connection settings.
    """
    _need_pty()
    key = '"${file("client_key")}"'
    connection = {
        "host": target.address,
        "port": target.port,
        "user": target.user,
        "agent": False,
        "timeout": timeout,
        # Targets share one file system, so each resource needs a path of its own.
        "script_path": f"{target.tmp}/{name}-${{count.index}}-%RAND%.sh",
    }
    if through:
        connection |= {"bastion_host": through.address, "bastion_port": through.port}
        connection["bastion_user"] = through.user
    settings = "\n    ".join(f"{setting} = {json.dumps(value)}" for setting, value in connection.items())
    return f"""
resource "{"null_resource" if program == "terraform011" else "terraform_data"}" "{name}" {{
  count = {count}
  connection {{
    {settings}
    private_key = {key}
  }}
  {extra_provisioners}
  provisioner "remote-exec" {{
    inline = {json.dumps([inline] if isinstance(inline, str) else list(inline), ensure_ascii=False)}
  }}
}}
"""


class Terraform:
    """A project folder, which holds the lab's private key as `client_key`."""

    def __init__(self, folder, host, key, hcl, program, env):
        self.dir, self.host, self.program = folder, host, need(program)
        self.env = {"CHECKPOINT_DISABLE": "1", "TF_IN_AUTOMATION": "1", "TF_INPUT": "0"} | env
        self._runs = itertools.count()
        (folder / "main.tf").write_text(hcl)
        (folder / "client_key").write_text(key.private)
        if program == "terraform011":  # the others have terraform_data built in, and need no init
            done = self.run("init", f"-plugin-dir={Path(self.program).parent}")
            assert done.returncode == 0, done.stdout

    def run(self, *args, wait=True, timeout=120, under=()):
        """`under` is the start of the command line, such as that of a `jumpd run`."""
        running = Running(self, [*under, self.program, *args], self.dir / f"output-{next(self._runs)}")
        return running.wait(timeout) if wait else running

    def apply(self, *args, **how):
        return self.run("apply", "-auto-approve", "-no-color", *args, **how)


class Running:
    """A command under way. It writes to a file, so nobody has to keep a pipe drained."""

    def __init__(self, project, argv, path):
        self._path = path
        with path.open("w") as output:
            self.process = project.host.spawn(
                argv, env=project.env, cwd=project.dir, stdout=output, stderr=output
            )

    def output(self):
        return self._path.read_text(errors="replace")

    def wait_output(self, text, timeout=60):
        try:
            wait_for(lambda: self.process.poll() is not None or text in self.output(), timeout)
        finally:
            assert text in self.output(), f"no {text!r} in:\n{self.output()}"

    def wait(self, timeout=120):
        """The result, with stderr merged into stdout. On a timeout the command is left running."""
        self.process.wait(timeout)
        return subprocess.CompletedProcess(self.process.args, self.process.returncode, self.output(), "")
