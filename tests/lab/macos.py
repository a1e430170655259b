"""A `jumpd` whose own modules take the system for macOS. The kernel and the libraries are still Linux's."""

from pathlib import Path

from .daemon import JUMPD

_PROGRAM = """
import builtins, errno, select, socket, sys

import psutil, uvloop


class System:
    platform = "darwin"

    def __getattr__(self, name):
        return getattr(sys, name)


def importing(name, globals=None, *more, real=builtins.__import__, **keywords):
    importer = (globals or {}).get("__name__", "")
    # Linux has no LOCAL_PEERCRED, with which the control socket's caller is told there.
    if name == "sys" and importer.startswith("jumpd.") and importer != "jumpd.control.messages":
        return System()
    return real(name, globals, *more, **keywords)


class Poll:
    # XNU reports a hang-up at the peer's FIN, if reading was asked about.
    def __init__(self, real=select.poll):
        self._poll = real()
        self.unregister = self._poll.unregister

    def register(self, fd, events):
        self._poll.register(fd, events | select.POLLRDHUP * bool(events & select.POLLIN))

    def poll(self, *timeout):
        found = self._poll.poll(*timeout)
        return [(fd, events | select.POLLHUP * bool(events & select.POLLRDHUP)) for fd, events in found]


def for_root_alone(*_, **__):
    raise psutil.AccessDenied


def setsockopt(sock, *option, real=socket.socket.setsockopt, poll=select.poll):
    # XNU sets no option on a connection that is shut in both directions.
    (watch := poll()).register(sock, select.POLLRDHUP)
    both = select.POLLHUP | select.POLLRDHUP
    if any(events & both == both for _, events in watch.poll(0)):
        raise OSError(errno.EINVAL, "Invalid argument")
    real(sock, *option)


builtins.__import__, psutil.net_connections, select.poll = importing, for_root_alone, Poll
socket.socket.setsockopt = setsockopt

from jumpd.cli import main

main()
"""


def as_on_macos(lab):
    """The program's path, for `Jumpd.start`."""
    path = lab.folder("macos") / "jumpd"
    path.write_text(f"#!{Path(JUMPD).with_name('python')}{_PROGRAM}")
    path.chmod(0o755)
    return path
