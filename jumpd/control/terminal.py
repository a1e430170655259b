"""Asks a bastion's question on the controlling terminal, never on stdin or stdout."""

import os
import select
import signal
import termios

from jumpd.control.client import CommandError

# sshd's LoginGraceTime ends the login at 120 s anyway.
PROMPT_TIMEOUT = 120.0
_ENDINGS = (signal.SIGHUP, signal.SIGTERM)


def ask(text: str, *, echo: bool) -> str:
    try:
        terminal = os.open("/dev/tty", os.O_RDWR)
    except OSError:
        raise CommandError("the login needs an answer, and there is no terminal to ask on") from None
    before = termios.tcgetattr(terminal)
    during = list(before)
    during[0] |= termios.ICRNL
    during[1] |= termios.OPOST
    during[3] = (during[3] | termios.ICANON | termios.ISIG) & ~termios.ECHO | (termios.ECHO if echo else 0)
    # ssh hangs up on its ProxyCommand when it gives up. The echo must come back then too.
    handlers = {number: signal.signal(number, signal.default_int_handler) for number in _ENDINGS}
    try:
        termios.tcsetattr(terminal, termios.TCSANOW, during)
        os.write(terminal, text.encode("utf-8", "replace"))
        if not select.select([terminal], [], [], PROMPT_TIMEOUT)[0]:
            raise CommandError(f"no answer in {PROMPT_TIMEOUT:.0f} s; try again")
        line = os.read(terminal, 4096)
        if not line:
            raise CommandError("the login was cancelled")
        return line.rstrip(b"\r\n").decode("utf-8", "replace")
    finally:
        termios.tcsetattr(terminal, termios.TCSANOW, before)
        if not echo:
            os.write(terminal, b"\n")
        os.close(terminal)
        for number, handler in handlers.items():
            signal.signal(number, handler)
