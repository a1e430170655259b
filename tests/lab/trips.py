"""A round trip through a jumpd to an echo server, and the small tools that tests of logins share."""

import json
import re
import subprocess
from dataclasses import dataclass

from .daemon import but_for_host_keys
from .server import echo, echoes
from .util import wait_for


@dataclass
class Trip:
    cause: str
    message: str


def outcome(status, stdout, stderr):
    if (status, stdout) == (0, "ping"):
        return Trip("finished", but_for_host_keys(stderr))
    found = re.search(r"\[(\w+)\]: (.*)", stderr)
    assert found, (status, stdout, stderr)
    assert status == (2 if found[1] == "bad_request" else 1), stderr
    return Trip(found[1], found[2])


class Trips:
    """`jumpd connect` to one echo server, by default on loopback."""

    def __init__(self, lab, jumpd, server=None):
        self.jumpd, self.server = jumpd, server or lab.server(echo)

    def arguments(self, via):
        return ["connect", *(["--via", via] if via else []), self.server.address, str(self.server.port)]

    def take(self, via="b", **kw):
        done = self.jumpd.run(*self.arguments(via), input="ping", **kw)
        return outcome(done.returncode, done.stdout, done.stderr)

    def succeed(self, via="b", **kw):
        trip = self.take(via, **kw)
        assert trip.cause == "finished", trip

    def fail(self, cause, via="b", **kw):
        """The message."""
        trip = self.take(via, **kw)
        assert trip.cause == cause, trip
        return trip.message

    def hold(self, via="b"):
        """A tunnel that is open and stays so."""
        options = ["--via", via] if via else []
        stream = self.jumpd.connect(self.server.address, self.server.port, *options)
        assert echoes(stream.sock)
        return stream


def bastion(endpoint, name="b", **settings):
    """A [bastions] table. The machine's own known_hosts files are left out."""
    usual = {"host": endpoint.address, "port": endpoint.port, "user": endpoint.user}
    settings = usual | {"known_hosts": "~/.ssh/known_hosts"} | settings
    lines = (
        f"{key} = {json.dumps(value, default=str, ensure_ascii=False)}\n" for key, value in settings.items()
    )
    return f"[bastions.{name}]\n" + "".join(lines)


def wait_states(jumpd, states, timeout=10):
    """Wait until the links are in exactly these states."""
    wait_for(
        lambda: [link["state"] for link in jumpd.status()["links"]] == states, timeout, f"links {states}"
    )


def fingerprint(key):
    return subprocess.check_output(["ssh-keygen", "-lf", key.pub_path], text=True).split()[1]


def certify(authority, key, *options):
    """Sign `key`, and return the path of its certificate."""
    subprocess.run(
        ["ssh-keygen", "-q", "-s", authority.path, "-I", "lab", *options, key.pub_path], check=True
    )
    return key.path.with_name(key.path.name + "-cert.pub")


def start_agent(lab, *keys):
    """The socket of a new ssh-agent that holds these keys."""
    path = lab.folder("agent") / "sock"
    lab.local.spawn(["ssh-agent", "-D", "-a", path], stdout=subprocess.PIPE).stdout.readline()
    if keys:
        lab.local.run(["ssh-add", *(key.path for key in keys)], env={"SSH_AUTH_SOCK": path}, check=True)
    return str(path)
