"""The set-ups in which the release stored its state and printed its config. Tests build them again."""

import hashlib
import os

from tests.lab import echo, netcat
from tests.lab.site import Site

# What `setup` was asked for, under each fixture's name.
SETUPS = {
    "ssh_config": ["ssh"],
    "ssh_config_via": ["ssh", "--via", "prod", "--dead-after", "5s", "--wait", "1s"],
    "ssh_config_resume": ["ssh", "--resume", "8h"],
    "ssh_config_hosts": ["ssh", "--hosts", "127.0.0.0/24 *.internal !vault"],
    "ansible.yml": ["ansible"],
    "jumpd.tf": ["terraform"],
    "jumpd_module.tf": ["terraform", "--module", "--via", "prod"],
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
    FIRST_ROUTES = ("outer", "outer,inner", "proxied", "proxied,inner", "profiled", "aliased")
    # A relative ProxyCommand or known_hosts file puts a hash of the caller's folder before that.
    ROUTES = (*FIRST_ROUTES, "escaped", "scripted", "scripted,inner", "relative", "rotating")

    def __init__(self, lab, rotated=True):
        """`rotating` has a key that the user pinned and one that it announces. Once rotated, only that."""
        self.outer, self.inner, self.echo = lab.sshd(), lab.sshd(), lab.server(echo)
        rotating = lab.sshd(host_key_types=("ed25519", "ecdsa"), start=False)
        pinned, announced = rotating.host_keys
        self.pins = lab.dir / "pins"
        self.pins.write_text(f"[127.0.0.1]:{rotating.port} {pinned.pub}\n")
        rotating.host_keys = [announced] if rotated else [pinned, announced]
        rotating.start()
        self.folder = programs = lab.folder("bin")
        (programs / "tunnel-to").write_text(f"#!/bin/sh\nexec {netcat.COMMAND} 127.0.0.1 {self.outer.port}\n")
        (programs / "tunnel-to").chmod(0o755)
        (lab.dir / "ssh_config").write_text(
            f"Host aliased\nHostName 127.0.0.1\nPort {self.outer.port}\nHostKeyAlias Gate\n"
            "Host proxied\nHostName i-0abc\nProxyCommand tunnel-to %h %p\n"
            f"Host escaped\nHostName 127.0.0.1\nPort {self.outer.port}\nHostKeyAlias gate,2\n"
            "Host scripted\nProxyCommand ./tunnel-to\n"
            f"Host relative\nHostName 127.0.0.1\nPort {self.outer.port}\nHostKeyAlias project\n"
            "UserKnownHostsFile ./project_hosts\n"
            f"Host rotating\nHostName 127.0.0.1\nPort {rotating.port}\nUserKnownHostsFile {self.pins}\n"
            "UpdateHostKeys yes\n"
            f"Host *\nIdentityFile {lab.key.path}\nIdentityAgent none\nGlobalKnownHostsFile /dev/null\n"
        )
        settings = {
            "outer": f'host = "127.0.0.1"\nport = {self.outer.port}',
            "inner": f'host = "127.0.0.1"\nport = {self.inner.port}',
            "proxied": "",
            "profiled": 'proxy_command = "tunnel-to %h $STAGE"\nenv = { AWS_PROFILE = "prod" }',
            "aliased": "",
            "escaped": "",
            "scripted": "",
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
            "ANNOUNCED_KEY": announced.pub,
            "PINNED_FINGERPRINT": lab.local.run(["ssh-keygen", "-lf", pinned.pub_path]).stdout.split()[1],
            "FOLDER_HASH": hashlib.sha256(os.fsencode(self.folder.resolve())).hexdigest()[:12],
        }
        ports = {"OUTER_PORT": self.outer.port, "INNER_PORT": self.inner.port, "ECHO_PORT": self.echo.port}
        ports["ROTATING_PORT"] = rotating.port
        self.blanks |= {name: f":{port}" for name, port in ports.items()}

    def run(self, route, *arguments, **how):
        """Only the routes that need the script's folder run there: for the rest, that changes the name."""
        if route.startswith(("scripted", "relative")):
            how["cwd"] = self.folder
        return self.jumpd.run(*arguments, **how)

    def connect(self, route):
        return self.run(route, "connect", "--via", route, self.echo.address, self.echo.port, input="hello")
