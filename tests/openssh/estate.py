"""Bastions and hosts on loopback, and an ssh_config for them. Each says who it is, and logs who came."""

import re
import textwrap

from tests.lab.netcat import COMMAND as NETCAT
from tests.lab.openssh import CHEAP_KEX

TARGETS = ("web", "db", "deep", "old", "piped", "near")


class Estate:
    """Three bastions, and hosts behind one, behind two, behind a ProxyCommand and behind nothing."""

    def __init__(self, lab):
        self.lab, self.dir = lab, lab.folder("estate")
        self.bastions = {name: lab.sshd(config="LogLevel DEBUG1") for name in ("b1", "b2", "b3")}
        self.servers = self.bastions | {
            name: lab.sshd(config="LogLevel DEBUG1", env={"WHO": name}) for name in TARGETS
        }
        self.file, self.piped = self.dir / "config", self.dir / "piped"
        (self.dir / "known_hosts").write_text("".join(one.known_hosts for one in self.servers.values()))
        ways = {
            "web": "ProxyJump b1",
            "db": "ProxyJump b2",
            "deep": "ProxyJump b1,b3",
            "old": f"ProxyCommand ssh -F {self.file} -q -W %h:%p b3",
            "piped": f"ProxyCommand sh -c 'echo %n %r %h:%p 100%% >> {self.piped}; exec {NETCAT} %h %p'",
        }
        # The first lines are under no Host, and must go on applying to every host.
        self.text = textwrap.dedent(f"""
            IdentityFile {lab.key.path}
            IdentityAgent none
            BatchMode yes
            UserKnownHostsFile {self.dir}/known_hosts
            StrictHostKeyChecking yes
            UpdateHostKeys no
            {CHEAP_KEX}
        """) + "".join(
            f"Host {name}\nHostName 127.0.0.1\nPort {one.port}\n{ways.get(name, '')}\n"
            for name, one in self.servers.items()
        )
        self.jumpd, self._set_up_with = lab.jumpd(), None

    def reset(self, config="", *options):
        """Load jumpd's config, print the block, and put it on top of the usual text."""
        if self._set_up_with != (config, options):
            self._set_up_with = (config, options)
            self.file.write_text(self.text)
            self.jumpd.write_config(f'ssh_config = "{self.file}"\n{config}')
            self.jumpd.run("reload", check=True)
            self.block = self.jumpd.run("setup", "ssh", *options, check=True).stdout
        self.write()
        return self

    def write(self, before="", block=True):
        self.file.write_text(self.block * block + before + "Host *\n" * bool(before) + self.text)

    def observe(self, argv, **kw):
        """What the command printed, what each bastion was asked for, and the routes that jumpd took."""
        marks = {name: len(one.log()) for name, one in self.bastions.items()}
        self.piped.write_text("")
        known = self.jumpd.events("tunnel_opened")
        self.done = self.lab.local.run(argv, **{"env": self.jumpd.env, "cwd": self.dir} | kw)
        assert self.done.returncode == 0, self.done.stdout + self.done.stderr
        names = {str(one.port): name for name, one in self.servers.items()}
        legs = {
            f"{name}>{names[port]}"
            for name, one in self.bastions.items()
            for port in re.findall(r"direct_tcpip: .* target \S+ port ([1-9]\d*)", one.log()[marks[name] :])
        }
        self.routes = sorted(one["route"] for one in self.jumpd.events("tunnel_opened") if one not in known)
        return self.done.stdout.strip(), legs | set(self.piped.read_text().splitlines())

    def ssh(self, *arguments, program="ssh"):
        return self.observe([program, "-F", self.file, *arguments, "echo $WHO"])

    def same(self, *arguments, before="", **kw):
        """Run ssh without the block and with it. Returns where it went."""
        self.write(before, block=False)
        plain = self.ssh(*arguments, **kw)
        assert self.routes == []
        self.write(before)
        assert self.ssh(*arguments, **kw) == plain
        return plain
