"""A host with a network, an /etc/hosts and a resolver of its own. Needs root."""

import ctypes
import os
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .host import Host

CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)

_SET_UP = (
    "mount --bind hosts /etc/hosts && mount --bind resolv.conf /etc/resolv.conf && ip link set lo up && "
)


class Namespace(Host):
    """The namespaces have no name: a process holds them until its stdin closes, so none can be left over."""

    def __init__(self, folder, forwards_only=False):
        """A box that only forwards packets is spared a resolver and a loopback."""
        super().__init__(folder)
        self.links = []
        self.set_hosts({})
        self.set_resolv_conf("nameserver 127.0.0.1\n")  # nothing listens there, so look-ups fail at once
        hold = _SET_UP * (not forwards_only) + "echo ready && read _"
        self._holder = subprocess.Popen(
            ["unshare", "--net", "--mount", "--propagation", "private", "sh", "-c", hold],
            cwd=folder,
            env=self.env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,
        )
        assert self._holder.stdout.readline() == b"ready\n", "could not make a network namespace"

    @property
    def pid(self):
        """The holder's. Once that is gone, the number may lead to the real machine's network."""
        assert self._holder.returncode is None, "this host has been torn down"
        return self._holder.pid

    def set_hosts(self, names):
        """Replace /etc/hosts with {name: address, or a list of them}."""
        lines = [f"127.0.0.1 localhost {socket.gethostname()}\n"]
        for name, found in names.items():
            lines += [f"{address} {name}\n" for address in ([found] if isinstance(found, str) else found)]
        (self.dir / "hosts").write_text("".join(lines))

    def set_resolv_conf(self, text):
        (self.dir / "resolv.conf").write_text(text)

    def ip(self, *commands):
        self.configure(["ip", "-batch", "-"], "\n".join(commands) + "\n")

    def configure(self, argv, script):
        """Run a tool that needs only this host's network, with none of the wrappers that `run` starts."""
        options = {"env": self.env, "capture_output": True, "text": True, "timeout": 30}
        done = self.inside(lambda: subprocess.run(argv, input=script, **options))
        assert not done.returncode, f"{argv} exited {done.returncode}: {done.stderr}"

    def sysctl(self, name, value):
        self.inside(lambda: Path("/proc/sys", *name.split(".")).write_text(str(value)))

    def abort_connections(self, *selector):
        """Have the kernel drop the TCP connections that match an `ss` filter, each with a RST."""
        self.run(["ss", "--kill", "--tcp", "--numeric", "state", "connected", *selector], check=True)

    def inside(self, function):
        """setns moves only the calling thread, and a socket stays where it was made: use a spare thread."""

        def enter_and_call():
            with open(f"/proc/{self.pid}/ns/net") as namespace:
                if _libc.setns(namespace.fileno(), CLONE_NEWNET):
                    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            return function()

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(enter_and_call).result()

    def close(self):
        super().close()
        with self._holder:
            self._holder.kill()

    def _entering(self, argv, cwd):
        """Both wrappers exec. Entering a mount namespace resets the working folder, so env restores it."""
        enter = [shutil.which("nsenter"), "--target", self.pid, "--net", "--mount"]
        return [*enter, shutil.which("env"), "--chdir", os.path.abspath(cwd), *argv]

    def _namespaces(self):
        return [f"/proc/{self.pid}/ns/{kind}" for kind in ("net", "mnt")]

    def _may_dial(self, ip):
        return True  # no route leads out
