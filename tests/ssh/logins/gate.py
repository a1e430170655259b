"""A bastion named `gate` in an ssh_config, behind a cable that can fail, and a person who answers."""

import re
import sys

from tests.lab import JUMPD, echo, remote_exec
from tests.lab.site import PIPES
from tests.lab.terminal import Terminal

DEAD_AFTER = 3
# Opens a tunnel by a forward of its run, and reports on an echo for each line that it reads.
ECHOES = """
import socket, subprocess, sys
print("started", flush=True)
sock = None
for line in sys.stdin:
    if not sock:
        port = subprocess.check_output(["jumpd", "forward", "127.0.0.1", sys.argv[1]]).split(b":")[1]
        sock = socket.create_connection(("127.0.0.1", int(port)))
    try:
        sock.sendall(line.encode())
        print("echo", sock.recv(99).decode().strip() or "ended", flush=True)
    except OSError:
        sock = print("echo failed", flush=True)
"""


class Gate:
    def __init__(self, lab, bastion, settings="", env=None, config="", key=True):
        """`settings` are the gate's own in ssh_config, and `config` is jumpd's."""
        self.lab, self.bastion, self.cable = lab, bastion, lab.proxy(bastion)
        self.echo, self.dir = lab.server(echo), lab.folder("gate")
        self.known_hosts, self.ssh_config = self.dir / "known_hosts", self.dir / "ssh_config"
        self.known_hosts.write_text(self.cable.known_hosts)
        self.ssh_config.write_text(
            f"Host gate\n{settings}\nHostName 127.0.0.1\nPort {self.cable.port}\n"
            f"IdentityFile {lab.key.path if key else 'none'}\n"
            f"Host *\nUserKnownHostsFile {self.known_hosts}\nGlobalKnownHostsFile /dev/null\n"
        )
        top = f'ssh_config = "{self.ssh_config}"\nsupervise.dead_after = {DEAD_AFTER}\n'
        self.jumpd = lab.jumpd(top + config, start=False, env=env)

    def askpass(self, answer):
        """The variables for a program that gives this answer, and keeps count in `asked`."""
        program = self.dir / "askpass"
        program.write_text(f'#!/bin/sh\necho "$1" | tail -1 >> {self.dir}/asked\necho {answer}\n')
        program.chmod(0o755)
        return {"SSH_ASKPASS": str(program), "SSH_ASKPASS_REQUIRE": "force"}

    @property
    def asked(self):
        path = self.dir / "asked"
        return path.read_text().splitlines() if path.exists() else []

    def control(self, env=None):
        """Whether plain ssh gets through."""
        argv = ["ssh", "-F", self.ssh_config, "-W", f"127.0.0.1:{self.echo.port}", "gate"]
        done = self.lab.local.run(argv, env=self.jumpd.env | (env or {}), input="ping")
        assert done.stdout == "ping", done.stderr
        return True

    def connect(self, *options, env=None, under=()):
        argv = ["connect", "--via", "gate", *options, "127.0.0.1", self.echo.port]
        return self.jumpd.run(*([*under, "--", JUMPD] if under else []), *argv, input="ping", env=env)

    def failed_logins(self):
        return len(
            re.findall(r"(?m)^Failed |authentication failure|maximum authentication", self.bastion.log())
        )

    def echoes(self, *options):
        return [
            JUMPD,
            "run",
            "--via",
            "gate",
            *options,
            "--",
            sys.executable,
            "-c",
            ECHOES,
            str(self.echo.port),
        ]

    def run(self, *options, env=None):
        """A run that has begun, whose `say(line)` is sent through a tunnel."""
        return Echoes(self.jumpd.spawn(*self.echoes(*options)[1:], stdin=PIPES["stdout"], env=env, **PIPES))

    def at_terminal(self, argv, env=None, cwd=None):
        argv = ["env", f"--chdir={cwd}", *argv] if cwd else argv
        return Terminal(self.lab, self.jumpd.host, argv, self.jumpd.env | (env or {}), piped=False)

    def project(self, inline, env=None):
        """Terraform for a target behind the gate, which only a run's --capture sends that way."""
        self.target = self.lab.sshd()
        with self.known_hosts.open("a") as file:
            file.write(self.target.known_hosts)
        self.capture = [JUMPD, "run", "--via", "gate", "--capture", f"127.0.0.1:{self.target.port}"]
        return self.lab.terraform(remote_exec(self.target, inline), env=self.jumpd.env | (env or {}))


class Echoes:
    def __init__(self, process):
        self.process, self.pid = process, process.pid
        assert process.stdout.readline() == "started\n", process.communicate()

    def send(self, line):
        self.process.stdin.write(line + "\n")
        self.process.stdin.flush()

    def reply(self):
        return self.process.stdout.readline().removeprefix("echo ").strip()

    def say(self, line):
        self.send(line)
        return self.reply()

    def finish(self):
        _, stderr = self.process.communicate(timeout=30)
        return self.process.returncode, stderr
