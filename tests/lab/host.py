"""A place to run programs and make sockets. This one is the real machine, over loopback only."""

import ipaddress
import os
import signal
import socket
import subprocess

from . import forks
from .processes import Family, kill_group
from .tools import SEARCH_PATH
from .util import USER, free_port

_XDG = {
    "XDG_CONFIG_HOME": ".config",
    "XDG_STATE_HOME": ".state",
    "XDG_CACHE_HOME": ".cache",
    "XDG_RUNTIME_DIR": "run",
    "TMPDIR": "tmp",
}


def private_home(home):
    """Make a home folder, and return the variables that keep a program inside it."""
    folders = {"HOME": home} | {name: home / folder for name, folder in _XDG.items()}
    for folder in folders.values():
        folder.mkdir(mode=0o700, exist_ok=True)
    return {name: str(folder) for name, folder in folders.items()}


def clean_env():
    """Built from nothing, so that no agent, proxy or cloud credential leaks into a test."""
    kept = {name: value for name, value in os.environ.items() if name.startswith(("PYTHON", "COVERAGE_"))}
    kept.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed jumpd does not compile itself at each start.
    return kept | {"PATH": SEARCH_PATH, "LANG": "C.UTF-8", "SHELL": "/bin/sh", "USER": USER, "LOGNAME": USER}


def as_user(uid):
    """The start of a command line for a program that runs as another user."""
    return ["setpriv", f"--reuid={uid}", f"--regid={uid}", "--clear-groups", "--"]


class Host:
    address = "127.0.0.1"

    def __init__(self, folder):
        self.dir = folder
        self.env = clean_env() | private_home(folder)
        self.client = self  # where someone who wants to reach this host sits
        self._families = []
        self.processes = self.new_family()
        self._sockets = set()

    def new_family(self):
        """A group of this host's processes that can be frozen or killed apart from the rest."""
        family = Family()
        self._families.append(family)
        return family

    def spawn(self, argv, env=None, family=None, terminal=None, uid=None, **popen_kw):
        """Start a program. `env` is laid over the host's own, and None there removes a variable.

        `terminal` is the path of a pty, which becomes the program's /dev/tty. `uid` is its user and group.
        """
        family, env = family or self.processes, self._variables(env)
        popen_kw = {"stdin": subprocess.DEVNULL, "cwd": self.dir} | popen_kw
        if forks.suits(argv, env, clean_env()):
            place = {"namespaces": self._namespaces(), "cwd": os.path.abspath(popen_kw.pop("cwd"))}
            place |= {"env": env, "terminal": terminal, "uid": uid}
            return family.fork(argv, clean_env(), place, **popen_kw)
        if uid:
            argv = [*as_user(uid), *argv]
        if terminal:  # The first terminal that a session's leader opens becomes its controlling one.
            argv = ["sh", "-c", 'true <>"$0" && exec "$@"', terminal, *argv]
        return family.spawn(self._entering(argv, popen_kw["cwd"]), env=env, **popen_kw)

    def _variables(self, env):
        return {name: str(value) for name, value in (self.env | (env or {})).items() if value is not None}

    def run(self, argv, timeout=30, input=None, check=False, **popen_kw):
        """Run a program to its end and capture its output, as text unless `input` is bytes."""
        pipe = subprocess.PIPE
        defaults = {"stdout": pipe, "stderr": pipe, "text": not isinstance(input, bytes)}
        if input is not None:
            defaults["stdin"] = pipe
        with self.spawn(argv, **defaults | popen_kw) as child:
            try:
                stdout, stderr = child.communicate(input, timeout)
            finally:
                kill_group(child)
        assert not (check and child.returncode), f"{argv} exited {child.returncode}: {stderr}"
        return subprocess.CompletedProcess(argv, child.returncode, stdout, stderr)

    def socket(self, family=socket.AF_INET, type=socket.SOCK_STREAM):
        """A socket on this host's network, which is closed at teardown if not before."""
        sock = self.inside(lambda: socket.socket(family, type))
        self._sockets.difference_update([old for old in list(self._sockets) if old.fileno() < 0])
        self._sockets.add(sock)
        return sock

    def connect(self, address, port, timeout=10):
        """A connected socket. It keeps the timeout, so that a read fails a test instead of hanging it."""
        ip = ipaddress.ip_address("127.0.0.1" if address == "localhost" else address)
        assert self._may_dial(ip), f"{ip} is outside the lab"
        sock = self.socket(socket.AF_INET6 if ip.version == 6 else socket.AF_INET)
        sock.settimeout(timeout)
        try:
            sock.connect((str(ip), port))
        except OSError:
            sock.close()
            raise
        return sock

    def listen(self, port=None, address=None):
        address = address or self.address
        sock = self.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind((address, port or free_port()))
        sock.listen(socket.SOMAXCONN)
        return sock

    def inside(self, function):
        """Call `function` on this host's network."""
        return function()

    def freeze_processes(self):
        for family in self._families:
            family.freeze()

    def thaw_processes(self):
        for family in self._families:
            family.signal(signal.SIGCONT)

    def kill_processes(self):
        for family in self._families:
            family.kill()

    def close(self):
        for family in self._families:
            family.close()
        for sock in list(self._sockets):
            sock.close()

    def _entering(self, argv, cwd):
        return argv

    def _namespaces(self):
        return []

    def _may_dial(self, ip):
        return ip.is_loopback
