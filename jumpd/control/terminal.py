"""Asks a bastion's question on the controlling terminal, never on stdin or stdout."""

import contextlib
import os
import select
import signal
import termios
import threading
import time

from jumpd.control.errors import CommandError

# sshd's LoginGraceTime ends the login at 120 s anyway.
PROMPT_TIMEOUT = 120.0
# ssh hangs up on its ProxyCommand when it gives up. The echo must come back then too.
_ENDINGS = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGTERM)


class Prompt:
    def __init__(self, text: str, *, echo: bool) -> None:
        self._text, self._echo = text, echo
        self._deadline = time.monotonic() + PROMPT_TIMEOUT
        self._answered = False

    def __enter__(self) -> "Prompt":
        try:
            self._terminal = os.open("/dev/tty", os.O_RDWR)
        except OSError:
            raise CommandError("the login needs an answer, and there is no terminal to ask on") from None
        self._before = termios.tcgetattr(self._terminal)
        during = list(self._before)
        during[0] |= termios.ICRNL
        during[1] |= termios.OPOST
        during[3] = (during[3] | termios.ICANON | termios.ISIG) & ~termios.ECHO | termios.ECHO * self._echo
        # A run asks from a second thread, and withdraws the question itself when a signal comes.
        endings = _ENDINGS if threading.current_thread() is threading.main_thread() else ()
        self._handlers = {number: signal.signal(number, self._interrupt) for number in endings}
        if not endings:  # After Ctrl-Z, `fg` would wake the command's readers with the question still open.
            during[6] = list(during[6])
            during[6][termios.VSUSP] = os.fpathconf(self._terminal, "PC_VDISABLE")
        # What was typed before the question was meant for someone else.
        termios.tcsetattr(self._terminal, termios.TCSAFLUSH, during)
        os.write(self._terminal, self._text.encode("utf-8", "replace"))
        return self

    def _interrupt(self, *_: object) -> None:
        """Restore the terminal here, since KeyboardInterrupt may skip `__exit__` or cut it short."""
        with contextlib.suppress(termios.error):
            termios.tcsetattr(self._terminal, termios.TCSANOW, self._before)
        raise KeyboardInterrupt

    def answers_before(self, other: int) -> bool:
        """Wait for a whole line, or for input on `other`, which wins a tie."""
        ready = select.select([self._terminal, other], [], [], max(0, self._deadline - time.monotonic()))[0]
        if not ready:
            raise CommandError(f"no answer in {PROMPT_TIMEOUT:.0f} s; try again")
        return other not in ready

    def answer(self) -> str:
        if not (line := os.read(self._terminal, 4096)):
            raise CommandError("the login was cancelled")
        self._answered = True
        return line.rstrip(b"\r\n").decode("utf-8", "replace")

    def __exit__(self, error: object, *_: object) -> None:
        with contextlib.suppress(OSError, termios.error):  # sshpass hangs up at a second prompt.
            if not self._answered:
                # Half a password must not become the start of the next answer.
                termios.tcflush(self._terminal, termios.TCIFLUSH)
                os.write(self._terminal, b"\n" if error else b"(no longer needed)\n")
            elif not self._echo:
                os.write(self._terminal, b"\n")
            termios.tcsetattr(self._terminal, termios.TCSANOW, self._before)
        for number, handler in self._handlers.items():
            signal.signal(number, handler)
        os.close(self._terminal)
