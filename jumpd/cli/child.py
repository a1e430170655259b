"""Runs the command of `jumpd run` so that its signals, terminal and exit status pass through."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

from jumpd.control.client import CommandError

PASSED_ON = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_WATCHED = PASSED_ON | {signal.SIGCHLD}
# Python ignores these, and the command would inherit that.
RESTORED = (signal.SIGPIPE, signal.SIGXFSZ)
# How long a command's forks get to start. Only those in its own process group can be seen.
FORKED_WITHIN, BLIND_PAUSE = 0.25, 0.02


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY))
    except OSError:
        return False
    return True


@contextlib.contextmanager
def _killed_with_our_group(group: int) -> Iterator[None]:
    """We can't pass SIGKILL on. So one shell waits in our process group, and one outside sees how it ends."""
    ignore = "trap '' " + " ".join(one.name.removeprefix("SIG") for one in PASSED_ON)
    # bash would end a `read` after an exported TMOUT.
    shell = partial(subprocess.Popen, shell=True, env={}, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # A container may have no shell.
            inside = stack.enter_context(shell(f"{ignore}; read _; echo", stdin=subprocess.PIPE))
            kill = f"{ignore}; read _ || kill -s KILL -- -{group}"
            stack.enter_context(shell(kill, stdin=inside.stdout, process_group=0))
            assert inside.stdin is not None
            stack.callback(inside.stdin.close)
        yield


class Child:
    """Make this before any thread, which must inherit the blocked signals.

    Terraform stops gracefully at one SIGINT and aborts at a second, so each must arrive exactly
    once. With a terminal the child shares our process group and gets the terminal's signals by
    itself. Without one it gets a group of its own, since a CI runner may signal all of ours.
    """

    # Why some of the command's connections went unseen, if they did.
    unwatched = ""
    # Capture has said that it could not take some program's connections.
    had_warnings = False

    def __init__(self, command: Sequence[str], env: Mapping[str, str]) -> None:
        self._shares_group = _has_terminal()
        signal.signal(signal.SIGCHLD, lambda *_: None)  # macOS drops a signal that has no handler.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED)
        try:
            self.pid = self._spawn(command, env, mask)
        except (OSError, ValueError) as error:
            status = 127 if isinstance(error, FileNotFoundError) else 126
            raise CommandError(
                f"can't run {command[0]!r}: {getattr(error, 'strerror', error)}", status
            ) from None

    def _spawn(self, command: Sequence[str], env: Mapping[str, str], mask: Iterable[int]) -> int:
        group: dict[str, Any] = {} if self._shares_group else {"setpgroup": 0}
        # posix_spawnp would search our own PATH, and not the command's.
        program = shutil.which(command[0], path=env.get("PATH")) or command[0]
        return os.posix_spawnp(program, list(command), env, setsigmask=mask, setsigdef=RESTORED, **group)

    def _status(self) -> int | None:
        pid, status = os.waitpid(self.pid, os.WNOHANG)
        return os.waitstatus_to_exitcode(status) if pid else None

    def wait(self, interrupted: Callable[[], None]) -> int:
        """The exit status, or minus the fatal signal. `interrupted` is called for each request to stop."""
        with contextlib.nullcontext() if self._shares_group else _killed_with_our_group(self.pid):
            return self._wait(interrupted)

    def _wait(self, interrupted: Callable[[], None]) -> int:
        while True:
            if (status := self._status()) is not None:
                return status
            if sys.platform == "linux":
                info = signal.sigwaitinfo(_WATCHED)
                number, typed = info.si_signo, info.si_pid == 0 and info.si_code > 0
            else:
                number = signal.sigwait(_WATCHED)
                typed = True
            typed = typed and self._shares_group and number in (signal.SIGINT, signal.SIGQUIT)
            if number in (*_ENDINGS, signal.SIGQUIT):
                interrupted()
            if number in PASSED_ON and not typed:
                with contextlib.suppress(OSError):
                    (os.kill if self._shares_group else os.killpg)(self.pid, number)

    def await_forks(self) -> None:
        """What a shell starts with a last `&` may not be running yet."""
        until = time.monotonic() + FORKED_WITHIN
        time.sleep(BLIND_PAUSE)
        with contextlib.suppress(OSError):  # Its group is empty, or it has none.
            while time.monotonic() < until:
                os.killpg(self.pid, 0)
                time.sleep(0.01)


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Once the command has ended, a signal that would have been passed on raises KeyboardInterrupt."""
    numbers = [one for one in _ENDINGS if signal.getsignal(one) is not signal.SIG_IGN]
    for number in numbers:
        signal.signal(number, signal.SIG_IGN)  # This discards one that was meant for the command.
        signal.signal(number, signal.default_int_handler)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)


def exit_as(status: int) -> NoReturn:
    """A shell stops a script only when its command died of the SIGINT, so die the same way."""
    if status < 0:
        if -status in _ENDINGS:
            signal.signal(-status, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
            signal.raise_signal(-status)
        status = 128 - status
    sys.exit(status)
