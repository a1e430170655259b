"""Everyone who waits on one ssh connection. Under ControlMaster, that is several terminals.

Under ControlPersist, ssh also discards our stderr. But the master holds each session's terminal among its
descriptors, and Linux shows those. The master is the ssh at the other end of our stdin.
"""

import contextlib
import os
import stat
import threading
import time

from jumpd.control.client import say
from jumpd.control.messages import Message
from jumpd.control.notices import Notices, is_raw

# How often a hold looks for sessions that have begun since.
LOOK_EVERY = 1.0
_STANDING = ("held", "login_needed", "silent")


def _descriptors(pid: str) -> dict[str, str]:
    found = {}
    with contextlib.suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                found[f"/proc/{pid}/fd/{fd}"] = os.readlink(f"/proc/{pid}/fd/{fd}")
    return found


def _read(pid: str, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return file.read(4096)
    except OSError:
        return b""


def _open(path: str) -> int | None:
    try:
        return os.open(path, os.O_WRONLY | os.O_NOCTTY | os.O_NONBLOCK)
    except OSError:
        return None


def say_to_parent(text: str) -> None:
    """On the stderr of the ssh that has discarded ours, unless it is a file, where ssh would overwrite it."""
    with contextlib.suppress(OSError):
        path = f"/proc/{os.getppid()}/fd/2"
        if not stat.S_ISREG(os.stat(path).st_mode) and (fd := _open(path)) is not None:
            say(text, fd)
            os.close(fd)


class Audience:
    def __init__(self, own: Notices, *, muffled: bool) -> None:
        """`own` is for our stderr, which is `muffled` if ssh has discarded it."""
        self.own, self._muffled = own, muffled
        self._pipe, self._pids = f"pipe:[{os.fstat(0).st_ino}]", list[str]()
        # By each terminal's name: what shows notices there, and the master's descriptors for it.
        self._screens: dict[str, tuple[Notices, set[str]]] = {}
        self._standing: Message | None = None
        self._lock, self._watching = threading.Lock(), False

    def _terminals(self, *, of_any_ssh: bool = False) -> dict[str, set[str]]:
        """The terminals of our ssh. If it discards our stderr and is no master, it was told to be quiet."""
        if not self._pids or not all(os.path.exists(f"/proc/{pid}") for pid in self._pids):
            every = os.listdir("/proc") if os.path.isdir("/proc") else []
            ssh = (pid for pid in every if pid.isdigit() and _read(pid, "comm") == b"ssh\n")
            self._pids = [pid for pid in ssh if self._pipe in _descriptors(pid).values()]
        found: dict[str, set[str]] = {}
        for pid in self._pids:
            if of_any_ssh or not self._muffled or b"[mux]" in _read(pid, "cmdline"):
                for path, name in _descriptors(pid).items():
                    if name.startswith("/dev/pts/") or (name.startswith("/dev/tty") and name != "/dev/tty"):
                        found.setdefault(name, set()).add(path)
        return found

    def _refresh(self) -> list[Notices]:
        """Returns the screens at which a session has begun since the last look."""
        terminals, new = self._terminals(), []
        terminals.pop(os.ttyname(2) if os.isatty(2) else "", None)
        # The user has redirected ssh's stderr, so don't write to the terminal on its stdin or stdout.
        if not self._muffled:
            for name in [
                name for name, paths in terminals.items() if any(p[-2:] in ("/0", "/1") for p in paths)
            ]:
                del terminals[name]
        for name in self._screens.keys() - terminals.keys():
            self._screens.pop(name)[0].close()
        for name, paths in terminals.items():
            screen, known = self._screens.get(name, (None, set()))
            if screen is None and (fd := _open(min(paths))) is not None:
                screen = Notices(fd)
                screen.tunnel_open = True
            if screen:
                self._screens[name] = screen, paths
                new += [screen] if paths - known else []
        return new

    def show(self, notice: Message) -> None:
        self.own.show(notice)
        if not self.own.tunnel_open:
            if self._muffled:
                say_to_parent(f"jumpd: {notice['text']}")
            return
        with self._lock:
            event = notice.get("event")
            self._standing = notice if event in _STANDING else None if event == "resumed" else self._standing
            self._pids = []
            self._refresh()
            for screen, _ in self._screens.values():
                screen.show(notice)
            if not self._standing:
                self._let_go()
            elif not self._watching:
                self._watching = True
                threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while self._watching:
            time.sleep(LOOK_EVERY)
            with self._lock:
                self._watching = self._standing is not None
                if self._standing:
                    for screen in self._refresh():
                        screen.show(self._standing)

    def has_person(self) -> bool:
        """Is someone at a remote shell? ssh puts the terminal in raw mode for one."""
        with self._lock:
            opened = [
                fd
                for paths in self._terminals(of_any_ssh=True).values()
                if (fd := _open(min(paths))) is not None
            ]
        present = any(map(is_raw, opened))
        for fd in opened:
            os.close(fd)
        return present

    def conclude(self, text: str) -> None:
        """The tunnel has ended, for that cause if there is one."""
        with self._lock:
            self._standing = None
            self.own.restore_title()
            if text:
                say(text)
            if text and self.own.tunnel_open:
                self._refresh()
                for screen, _ in self._screens.values():
                    say(text, screen.fd)
            self._let_go()

    def _let_go(self) -> None:
        while self._screens:
            self._screens.popitem()[1][0].close()
