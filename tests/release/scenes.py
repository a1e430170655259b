"""The set-ups in which the release stored its state and printed its config. Tests build them again."""

from tests.lab import echo, netcat
from tests.lab.site import Site

# What `setup` was asked for, under each fixture's name.
SETUPS = {
    "ssh_config": ["ssh", "--via", "prod", "--dead-after", "5s", "--wait", "1s", "--resume", "0s"],
    "ansible.yml": ["ansible"],
    "jumpd.tf": ["terraform"],
    "jumpd.pkr.hcl": ["packer", "--via", "prod"],
    "jumpd.service": ["systemd"],
    "jumpd.plist": ["launchd"],
}


class Installation(Site):
    """`blanks` holds what `setup` prints that differs from one installation to the next."""

    def __init__(self, lab):
        super().__init__(lab, start=False)
        jumpd = self.jumpd
        self.blanks = {"PATH": jumpd.env["PATH"], "JUMPD": jumpd.program, "HOME": jumpd.home}
        self.blanks["PORT"] = jumpd.ssh_port


class Hops:
    """Routes whose last hops have each kind of name in jumpd's known_hosts."""

    # A learnt key's name holds a hash of the ProxyCommand and of the variables that name a place.
    ROUTES = ("outer", "outer,inner", "proxied", "proxied,inner", "profiled", "aliased")

    def __init__(self, lab):
        self.outer, self.inner, self.echo = lab.sshd(), lab.sshd(), lab.server(echo)
        programs = lab.folder("bin")
        (programs / "tunnel-to").write_text(f"#!/bin/sh\nexec {netcat.COMMAND} 127.0.0.1 {self.outer.port}\n")
        (programs / "tunnel-to").chmod(0o755)
        (lab.dir / "ssh_config").write_text(
            f"Host aliased\nHostName 127.0.0.1\nPort {self.outer.port}\nHostKeyAlias Gate\n"
            "Host proxied\nHostName i-0abc\nProxyCommand tunnel-to %h %p\n"
        )
        settings = {
            "outer": f'host = "127.0.0.1"\nport = {self.outer.port}',
            "inner": f'host = "127.0.0.1"\nport = {self.inner.port}',
            "proxied": "",
            "profiled": 'proxy_command = "tunnel-to %h $STAGE"\nenv = { AWS_PROFILE = "prod" }',
            "aliased": "",
        }
        config = f'ssh_config = "{lab.dir}/ssh_config"\n' + "".join(
            f'[bastions.{name}]\nidentity_files = "{lab.key.path}"\nknown_hosts = []\n{more}\n'
            for name, more in settings.items()
        )
        env = {"PATH": f"{programs}:{lab.local.env['PATH']}", "AWS_REGION": "eu-west-1", "STAGE": "blue"}
        self.jumpd = lab.jumpd(config, start=False, env=env)
        self.blanks = {
            "HOME": self.jumpd.home,
            "LAB": lab.dir,
            "OUTER_KEY": self.outer.host_key.pub,
            "INNER_KEY": self.inner.host_key.pub,
        }
        ports = {"OUTER_PORT": self.outer.port, "INNER_PORT": self.inner.port, "ECHO_PORT": self.echo.port}
        self.blanks |= {name: f":{port}" for name, port in ports.items()}

    def connect(self, route):
        return self.jumpd.run("connect", "--via", route, self.echo.address, self.echo.port, input="hello")
