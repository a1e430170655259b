"""Two bastions that one ssh_config alias may lead to, and a target that says which of them called."""

import itertools
import os
from contextlib import suppress
from dataclasses import dataclass, field
from ipaddress import IPv4Address
from pathlib import Path

from . import netcat
from .host import Host
from .openssh import CHEAP_KEX
from .tools import need
from .util import free_port, keygen

REFUSED = "refused"


@dataclass
class Caller:
    folder: Path
    env: dict = field(default_factory=dict)
    user: str | None = None
    # For `jumpd connect` alone.
    options: tuple = ()
    # Another network namespace than the daemon's.
    host: Host | None = None


def script(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


class Twins:
    """A trip gives `red` or `blue`, with `as UID` if it logged in as another user, or else `refused`."""

    def __init__(self, lab):
        self.lab, self._numbers = lab, itertools.count()
        self.host = lab.namespace()
        self.agent_key = keygen(lab.dir / "agent_key")
        self.known_hosts = lab.dir / "known_hosts"
        self.red, self.blue = self.sshd(), self.sshd()
        self.ports = {"red": self.red.port, "blue": self.blue.port}
        lab.dir.chmod(0o711)  # sshd reads authorized_keys as the user who logs in.
        for bastion in (self.red, self.blue):
            bastion.authorized_keys.chmod(0o644)
        self.target = lab.server(lambda sock: sock.sendall(self._caller_of(sock).encode()), self.host)
        self.config = lab.dir / "ssh_config"
        self.config.touch()
        self.jumpd = lab.jumpd(f'ssh_config = "{self.config}"', host=self.host)

    def sshd(self, config="", host=None, port=None):
        """A trusted server on every loopback address of its namespace."""
        authorized = [self.lab.key, self.agent_key]
        server = self.lab.sshd(
            host or self.host, port or free_port(), config, authorized=authorized, start=False
        )
        server.address = "0.0.0.0"
        server.start()
        with self.known_hosts.open("a") as file:
            file.write(f"* {server.host_key.pub}\n")
        return server

    def elsewhere(self):
        """A new namespace, where red's address is a third bastion's, and a trip gives `green`."""
        host = self.lab.namespace()
        self.sshd(host=host, port=self.red.port)
        self.lab.server(lambda sock: sock.sendall(b"green"), host, self.target.port)
        return host

    def _caller_of(self, sock):
        ends = [f"0100007F:{end[1]:04X}" for end in (sock.getpeername(), sock.getsockname())]
        rows = map(str.split, Path(f"/proc/{self.host.pid}/net/tcp").read_text().splitlines())
        uid, inode = next((int(row[7]), row[9]) for row in rows if row[1:3] == ends)
        for name, bastion in (("red", self.red), ("blue", self.blue)):
            for pid in bastion.pids():
                if f"socket:[{inode}]" in _open_files(pid):
                    return name if uid == os.geteuid() else f"{name} as {uid}"
        return "no bastion"

    def alias(self, lines=""):
        """A new alias, which leads to red unless `lines` say otherwise.

        It has an address of its own, and so shares neither a link nor a dial budget with another.
        """
        number = next(self._numbers)
        name, address = f"host{number}", IPv4Address("127.1.0.1") + number
        key = "" if "IdentityFile" in lines else f"IdentityFile {self.lab.key.path}"
        with self.config.open("a") as file:
            file.write(f"""
                Host {name}
                {lines.replace("ALIAS", name)}
                Host {name}
                HostName {address}
                Port {self.red.port}
                HostKeyAlias {name}
                {key}
                UserKnownHostsFile {self.known_hosts}
                GlobalKnownHostsFile /dev/null
                StrictHostKeyChecking yes
                UpdateHostKeys no
                BatchMode yes
                {CHEAP_KEX}
            """)
        return name

    def netcat(self, port):
        """A command that connects to a bastion: by its name, or at a port that the shell works out."""
        return f"{netcat.COMMAND} 127.0.0.1 {self.ports.get(port, port)}"

    def caller(self, **how):
        return Caller(self.lab.folder("project"), **how)

    def logins(self):
        return self.red.logins() + self.blue.logins()

    def by_ssh(self, alias, caller):
        argv = [need("ssh"), "-F", self.config, "-W", f"127.0.0.1:{self.target.port}", _hop(alias, caller)]
        return self.run(argv, caller).stdout or REFUSED

    def run(self, argv, caller):
        host = caller.host or self.host
        return host.run(argv, cwd=caller.folder, env=self.jumpd.env | caller.env, input="")

    def connect(self, alias, caller):
        arguments = ["connect", *caller.options, "--via", _hop(alias, caller), "127.0.0.1", self.target.port]
        return self.run([self.jumpd.program, *arguments], caller)

    def by_jumpd(self, alias, caller):
        done = self.connect(alias, caller)
        assert bool(done.stdout) == (done.returncode == 0), done
        return done.stdout or REFUSED


def _hop(alias, caller):
    return f"{caller.user}@{alias}" if caller.user else alias


def _open_files(pid):
    with suppress(OSError):
        for descriptor in Path(f"/proc/{pid}/fd").iterdir():
            with suppress(OSError):
                yield os.readlink(descriptor)
