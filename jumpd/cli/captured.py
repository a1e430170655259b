"""The command of `jumpd run --capture`, which is started by capture's supervisor and not by us."""

import contextlib
import errno
import os
import signal
import socket
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import NoReturn

from jumpd.capture.orders import Orders
from jumpd.cli.child import RESTORED, Child
from jumpd.control import messages
from jumpd.control.client import CommandError, say
from jumpd.core.selection import Selection
from jumpd.core.text import printable


def _unavailable(why: object) -> CommandError:
    return CommandError(f"--capture can't work here: {why}. Use --proxy, or see `jumpd setup`", 2)


def check(command: Sequence[str], selection: Selection) -> None:
    """Say what can be known before anyone is asked to log in."""
    if sys.platform != "linux":
        raise _unavailable("it needs Linux")
    from jumpd.capture import process, resolvers

    try:
        process.this_abi()
    except process.CannotCapture as error:
        raise _unavailable(error) from None
    if os.path.basename(command[0]) in ("sudo", "su", "doas") and os.geteuid() != 0:
        raise CommandError(
            f"{command[0]} can't gain privileges under --capture; put it before `jumpd run`", 2
        )
    if selection.has_names and (why := resolvers.blind_spot()):
        say(
            f"jumpd: {why}, so most programs will get this machine's meaning of a taken name, and not the "
            "bastion's; use addresses or --proxy"
        )


class CapturedChild(Child):
    def __init__(self, command: Sequence[str], env: Mapping[str, str], orders: Orders) -> None:
        self._orders = orders
        self._orphaned = False
        super().__init__(command, env)

    def _spawn(self, command: Sequence[str], env: Mapping[str, str], mask: Iterable[int]) -> int:
        from jumpd.capture import process

        def execute() -> NoReturn:
            for number in RESTORED:
                signal.signal(number, signal.SIG_DFL)
            if signal.getsignal(signal.SIGINT) is not signal.SIG_IGN:
                signal.signal(signal.SIGINT, signal.SIG_DFL)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.execvpe(command[0], list(command), env)

        self._supervisor, self._news = process.start(self._orders, execute)
        kind, value = self._next(0)
        if kind == "started":
            return int(value)
        if kind == "not_run":
            raise OSError(int(value), os.strerror(int(value)))
        raise _unavailable(value or "its supervisor did not start")

    def _next(self, flags: int) -> tuple[str, str]:
        """The supervisor's next message, as its kind and value. Both are empty once it has gone."""
        message = messages.take(bytearray(self._news.recv(1 << 16, flags)), messages.MAX_REQUEST) or {}
        return message.get("kind", ""), message.get("value", "")

    def _status(self) -> int | None:
        with contextlib.suppress(BlockingIOError):
            while not self._orphaned:
                kind, value = self._next(socket.MSG_DONTWAIT)
                if kind == "ended":
                    return int(value)
                if kind == "warning":
                    say(f"jumpd: {printable(value)}")
                    self.had_warnings = True
                else:
                    self._adopt()
        try:
            return super()._status() if self._orphaned else None
        except ChildProcessError:
            raise CommandError("the command's exit status was lost with capture's supervisor") from None

    def _adopt(self) -> None:
        os.waitpid(self._supervisor, 0)
        self._orphaned = True
        self.unwatched = "capture's supervisor was killed, so any later connection of the command failed"
        say(
            "jumpd: capture's supervisor was killed, so each new connection of the command now fails with "
            f"'{os.strerror(errno.ENOSYS)}'; stop the command and run it again"
        )
