"""A person at a terminal."""

import os
import select
import subprocess
import termios

from .daemon import JUMPD
from .util import wait_for


class Terminal:
    """A command with a pty as its /dev/tty. With `piped`, its stdin, stdout and stderr are pipes."""

    def __init__(self, lab, host, argv, env, piped=True):
        self._master, self._slave = ends = os.openpty()
        for end in ends:
            lab._cleanup.callback(os.close, end)
        self._screen = b""
        self._read_to = 0
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE if piped else self._slave)
        self.process = host.spawn(argv, env=env, terminal=os.ttyname(self._slave), text=True, **streams)

    @property
    def screen(self):
        while select.select([self._master], [], [], 0)[0]:
            self._screen += os.read(self._master, 1 << 16)
        return self._screen.decode(errors="replace")

    @property
    def echoing(self):
        return bool(termios.tcgetattr(self._slave)[3] & termios.ECHO)

    def expect(self, text):
        """Wait for `text`, further on than what was last expected."""
        wait_for(lambda: text in self.screen[self._read_to :] or self.process.poll() is not None, 30, text)
        assert text in self.screen[self._read_to :], (self.screen, self.finish())
        self._read_to = self.screen.index(text, self._read_to) + len(text)

    def type(self, text):
        os.write(self._master, text.encode())

    def answer(self, prompt, text):
        self.expect(prompt)
        self.type(text + "\n")

    def finish(self, input=None):
        """(exit status, stdout, stderr)"""
        stdout, stderr = self.process.communicate(input, timeout=30)
        return self.process.returncode, stdout, stderr


def at_terminal(lab, jumpd, *args, piped=True, env=None):
    return Terminal(lab, jumpd.host, [JUMPD, *args], jumpd.env | (env or {}), piped)
