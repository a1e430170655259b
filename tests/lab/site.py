"""The usual set-up on loopback: jumpd, a cable that can fail, a bastion named prod, and a target."""

import subprocess
from pathlib import Path

from .server import echo, echoes
from .tools import need_root

ROOT = Path(__file__).resolve().parents[2]
NOBODY = 65534
DEAD_AFTER = 3
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


class Site:
    def __init__(self, lab, more="", start=True, bastion="", **jumpd):
        """`more` is appended to jumpd's config, and `bastion` to the bastion's sshd_config."""
        self.lab = lab
        self.bastion = lab.sshd(config=bastion)
        self.cable = lab.proxy(self.bastion)
        self.echo = lab.server(echo)
        self.config = (
            f'supervise.dead_after = {DEAD_AFTER}\nroutes = [{{ targets = "127.0.0.1", via = "prod" }}]\n'
            f'[bastions.prod]\nhost = "127.0.0.1"\nport = {self.cable.port}\nuser = "{lab.user}"\n'
            'identity_files = "~/.ssh/id_ed25519"\nknown_hosts = []\n'
        )
        self.jumpd = lab.jumpd(self.config + more, start=start, **jumpd)

    def tunnel(self, *options):
        """An open tunnel to the echo server."""
        stream = self.jumpd.connect("127.0.0.1", self.echo.port, *options)
        assert echoes(stream.sock)
        return stream


def as_nobody():
    """Keywords for `Host.run` that make a program run as a user who owns nothing."""
    need_root("running as another user")
    return {"user": NOBODY, "group": NOBODY, "extra_groups": []}
