"""One network with its daemon, and the ways from its client to its target."""

import shlex
import subprocess

from tests.lab import JUMPD, need, wait_for
from tests.lab.openssh import CHEAP_KEX

CIPHER = "aes128-gcm@openssh.com"
JUMP, MASTER, LOCAL = "ssh -J", "ControlMaster", "ssh -L"
CONNECT, LISTENER, RESUME = "`connect`", "the SSH listener", "`resume`"


def route_through(bastion):
    """Config for a daemon on default settings that reaches the inside network through `bastion`."""
    return f'[[routes]]\ntargets = "10.201.0.0/24"\nvia = "{bastion.hop}"\n'


class Rig:
    def __init__(self, lab, delay_ms, congestion="bbr"):
        self.lab, self.label = lab, f"{delay_ms} ms, {congestion}" if delay_ms else "no delay"
        self.network = lab.network(delay_ms=delay_ms)
        self.client = self.network.client
        self.bastion, self.target = self.network.bastions[0], self.network.targets[0]
        for host in (self.client, self.bastion.host):
            host.ip(f"route replace 10.200.0.0/24 dev eth0 congctl {congestion}")
        self.jumpd = self.new_daemon()
        self._warm, self._ports = {}, {}

    def new_daemon(self, more=""):
        """`more` continues the route's table."""
        return self.lab.jumpd(route_through(self.bastion) + more, host=self.client)

    def argv(self, way, command, *options):
        """ssh's command line, for the daemon's environment. The first call for a way warms it up."""
        if way not in self._warm:
            self._warm[way] = self._ssh(way)
            argv = [*self._warm[way], self.target.address, "true"]
            self.client.run(argv, env=self.jumpd.env, check=True)
        return [*self._warm[way], *options, self.target.address, command]

    def spawn(self, way, command, *options, jumpd=None, **popen_kw):
        env = (jumpd or self.jumpd).env
        return self.client.spawn(self.argv(way, command, *options), env=env, **popen_kw)

    def netcat(self, way, server):
        """The command line that joins stdin and stdout to a TCP server, with no SSH inside."""
        if way == JUMP:
            return [*self._configured(self.bastion), "-W", f"{server.address}:{server.port}", "hop0"]
        return [JUMPD, "connect", server.address, str(server.port)]

    def bastion_ssh(self):
        """ssh's command line, less the host. The bastion is `hop0`."""
        return self._configured(self.bastion)

    def forward(self, way, host, port, option=""):
        """A local port that leads there. All those of `ssh -L` share one connection."""
        if (key := (way, host, port)) not in self._ports:
            if way == LOCAL:
                if way not in self._warm:
                    self._warm[way] = self._start_master()
                self._ports[key] = 20000 + len(self._ports)
                spec = f"-L127.0.0.1:{self._ports[key]}:{host}:{port}"
                self.client.run([*self._warm[way], "-O", "forward", spec, "hop0"], check=True)
            else:
                said = self.jumpd.run("forward", *filter(None, [option]), host, str(port), check=True).stdout
                self._ports[key] = int(said.rpartition(":")[2])
        return self._ports[key]

    def _ssh(self, way):
        if way == MASTER:
            return self._start_master()
        if way in (JUMP, LISTENER):
            return self._configured(self.bastion if way == JUMP else self.jumpd.listener())
        options = "--resume 90s " if way == RESUME else ""
        return self._configured(None, f"ProxyCommand {shlex.quote(JUMPD)} connect --quiet {options}%h %p")

    def _configured(self, through, first=""):
        """OpenSSH gets the fast cipher on the outer hop as well, as someone who tunes it would choose."""
        path = self.lab.ssh_config(self.target, through)
        stock = path.read_text().replace(CHEAP_KEX, "")
        path.write_text(f"Ciphers {CIPHER}\n{first}\n{stock}")
        return [need("ssh"), "-F", str(path)]

    def _start_master(self):
        path = self.lab.folder("master") / "socket"
        ssh = self._configured(self.bastion, f"Host hop0\nControlPath {path}")
        self.client.spawn([*ssh, "-M", "-N", "hop0"], stdout=subprocess.DEVNULL)
        wait_for(path.exists, 30, "the ControlMaster")
        return ssh
