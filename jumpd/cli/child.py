"""Runs the command of `jumpd run` so that its signals, terminal and exit status pass through."""

import contextlib
import errno
import os
import shutil
import signal
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NoReturn

from jumpd.cli.witness import Witness
from jumpd.control.client import CommandError

PASSED_ON = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2}
_ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
_WATCHED = PASSED_ON | {signal.SIGCHLD}
# Python ignores these, and the command would inherit that.
RESTORED = (signal.SIGPIPE, signal.SIGXFSZ)
# Copies of a signal that come within this time are one. `timeout` sends one to us and one to our group.
SAME_SIGNAL = 0.05


class Child:
    """Make this before any thread, which must inherit the blocked signals.

    The command stays in our process group, so that it gets the signals that it would get without us.
    Terraform stops gracefully at one and aborts at a second, so we pass on only those that it has missed.
    """

    # Why some of the command's connections went unseen, if they did.
    unwatched = ""
    # Capture has said that it could not take some program's connections.
    had_warnings = False
    was_interrupted = False

    def __init__(self, command: Sequence[str], env: Mapping[str, str]) -> None:
        signal.signal(signal.SIGCHLD, lambda *_: None)  # macOS drops a signal that has no handler.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _WATCHED)
        # As the elder, it comes early in a sweep, however many processes the command has.
        self._witness = Witness(PASSED_ON)
        try:
            self.pid = self._spawn(command, env, mask)
        except (OSError, ValueError) as error:
            self._witness.close()
            raise _not_run(command[0], error) from None
        # These may have come before the command was there to get them.
        self._early = signal.sigpending()

    def _spawn(self, command: Sequence[str], env: Mapping[str, str], mask: Iterable[int]) -> int:
        # posix_spawnp would search our own PATH, and not the command's.
        program = shutil.which(command[0], path=env.get("PATH")) or command[0]
        return os.posix_spawnp(program, list(command), env, setsigmask=mask, setsigdef=RESTORED)

    def _status(self) -> int | None:
        pid, status = os.waitpid(self.pid, os.WNOHANG)
        return os.waitstatus_to_exitcode(status) if pid else None

    def wait(self, interrupted: Callable[[], None]) -> int:
        """The exit status, or minus the fatal signal. `interrupted` is called for each request to stop."""
        with contextlib.closing(self._witness):
            while (status := self._status()) is None:
                if (number := signal.Signals(signal.sigwait(_WATCHED))) is signal.SIGCHLD:
                    continue
                if number in (*_ENDINGS, signal.SIGQUIT):
                    self.was_interrupted = True
                    interrupted()
                time.sleep(SAME_SIGNAL)
                if number in signal.sigpending():
                    signal.sigwait([number])
                has_had = self._witness.has_had(number) and number not in self._early
                self._early.discard(number)
                with contextlib.suppress(OSError):
                    if not has_had or os.getpgid(self.pid) != os.getpgrp():
                        os.kill(self.pid, number)
        return status


def _not_run(program: str, error: OSError | ValueError) -> CommandError:
    why = f"can't run {program!r}: {getattr(error, 'strerror', error)}"
    if isinstance(error, OSError) and error.errno == errno.ENOEXEC:
        why += "; if it is a script, begin it with a line such as #!/bin/sh"
    return CommandError(why, 127 if isinstance(error, FileNotFoundError) else 126)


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
