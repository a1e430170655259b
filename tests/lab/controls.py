"""Clients that run alike with jumpd and without, and report a failure instead of raising it.

A test can then put the same question to jumpd and to its control, and show both answers.
"""

import socket
import subprocess
import time
from contextlib import suppress

from .daemon import Jumpd
from .openssh import CHEAP_KEX
from .server import echoes
from .tools import need
from .util import free_port, wait_for


def comes_true(predicate, timeout):
    """As `wait_for`, but False when the time is up."""
    deadline = time.monotonic() + timeout
    wait_for(lambda: predicate() or time.monotonic() > deadline, timeout + 60)
    return time.monotonic() <= deadline


def carries(sock, timeout=10):
    """Does an echo come back in this time?"""
    sock.settimeout(timeout)
    with suppress(OSError):
        return echoes(sock)
    return False


def tunnel_states(jumpd):
    return [tunnel["state"] for tunnel in jumpd.status()["tunnels"]]


def wait_held(jumpd):
    wait_for(lambda: "held" in tunnel_states(jumpd), 20, "a hold")


class Piped:
    """A program with `sock` as the other end of its stdin and stdout. Its stderr can be read as it runs."""

    def __init__(self, lab, host, argv, env=None):
        self._stderr = lab.folder("piped") / "stderr"
        self.sock, theirs = socket.socketpair()
        lab._cleanup.callback(self.sock.close)
        with theirs, self._stderr.open("w") as stderr:
            self.process = host.spawn(argv, env=env, stdin=theirs, stdout=theirs, stderr=stderr)

    def said(self):
        return self._stderr.read_text(errors="replace")

    def answers(self, timeout=10):
        return carries(self.sock, timeout)

    def working(self):
        assert self.answers(30), self.said()
        return self

    def finish(self, timeout=20):
        """End its input, and return its exit status."""
        with suppress(OSError):
            self.sock.shutdown(socket.SHUT_WR)
        return self.process.wait(timeout)


def remote_cat(lab, target, through, **how):
    """An ssh that runs `cat` on the target. `through` and the keywords are as for `Lab.ssh_argv`."""
    env = through.env if isinstance(through, Jumpd) else None
    return Piped(lab, lab.client, lab.ssh_argv(target, "cat", through=through, **how), env)


def stdio_tunnel(lab, server, through, *options):
    """`jumpd connect` with these options if `through` is a Jumpd, and else `ssh -W` to that bastion."""
    if isinstance(through, Jumpd):
        argv = [through.program, "connect", *options, server.address, server.port]
        return Piped(lab, through.host, argv, through.env)
    return Piped(lab, lab.client, lab.ssh_argv(through, options=["-W", f"{server.address}:{server.port}"]))


def local_forward(lab, server, through):
    """The port of a `jumpd forward` if `through` is a Jumpd, and else of an `ssh -L` to that bastion."""
    port = free_port()
    if isinstance(through, Jumpd):
        through.run("forward", "--listen", port, server.address, server.port, check=True)
        return port
    options = ["-L", f"127.0.0.1:{port}:{server.address}:{server.port}"]
    client = lab.ssh(through, "echo ready; cat", options=options, wait=False, stdin=subprocess.PIPE)
    assert client.stdout.readline() == "ready\n", client.stderr.read()
    return port


class UserConfig:
    """A user's ssh_config, which starts with `text` and trusts these servers, and a jumpd that reads it."""

    def __init__(self, lab, text, *servers):
        folder = lab.folder("user")
        self.lab, self.plain, self.adopted = lab, folder / "plain", folder / "adopted"
        (folder / "known_hosts").write_text("".join(server.known_hosts for server in servers))
        usual = [
            "Host *",
            f"IdentityFile {lab.key.path}",
            "IdentitiesOnly yes",
            "IdentityAgent none",
            "BatchMode yes",
            f"UserKnownHostsFile {folder}/known_hosts",
            "GlobalKnownHostsFile /dev/null",
            "StrictHostKeyChecking yes",
            "UpdateHostKeys no",
            CHEAP_KEX,
        ]
        for path in (self.plain, self.adopted):
            path.write_text("\n".join([text, *usual, ""]))
        self.jumpd = lab.jumpd(f'ssh_config = "{self.adopted}"')

    def add_block(self, *options):
        """Put what `jumpd setup ssh` prints on top of `adopted`. `plain` stays as the control."""
        block = self.jumpd.run("setup", "ssh", *options, check=True).stdout
        self.adopted.write_text(block + self.plain.read_text())

    def cat(self, config, alias):
        return Piped(self.lab, self.lab.client, [need("ssh"), "-F", config, alias, "cat"], self.jumpd.env)
