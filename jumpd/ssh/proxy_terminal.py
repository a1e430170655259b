"""A pseudo-terminal for a ProxyCommand, so that it can ask for a password as it would under ssh.

It gets one even when nobody could answer. With no /dev/tty, `ssh -W` sends empty passwords, and each
counts towards a ban.
"""

import asyncio
import contextlib
import os
import termios
from collections.abc import Callable

# The first terminal that a session's leader opens becomes its controlling one.
_ADOPT = ': <>"$0"; exec "$@"'


class ProxyTerminal:
    def __init__(self, on_output: Callable[[bytes], None]) -> None:
        # We keep the far end open too, or reading ours would fail whenever the command has it closed.
        self._ours, self._theirs = os.openpty()
        self._on_output = on_output
        os.set_blocking(self._ours, False)
        asyncio.get_running_loop().add_reader(self._ours, self._read)

    def wrap(self, command: list[str]) -> list[str]:
        return ["/bin/sh", "-c", _ADOPT, os.ttyname(self._theirs), *command]

    def _read(self) -> None:
        try:
            data = os.read(self._ours, 1 << 16)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if data:
            self._on_output(data)
        else:  # The terminal was hung up when the command ended.
            asyncio.get_running_loop().remove_reader(self._ours)

    @property
    def echoing(self) -> bool:
        with contextlib.suppress(termios.error):
            return bool(termios.tcgetattr(self._ours)[3] & termios.ECHO)
        return True

    def type(self, line: str) -> None:
        """Without an echo, which would put the answer among the command's words, and so in the log."""
        with contextlib.suppress(OSError, termios.error):
            modes = termios.tcgetattr(self._ours)
            modes[3] &= ~termios.ECHO
            termios.tcsetattr(self._ours, termios.TCSANOW, modes)
            os.write(self._ours, line.encode() + b"\n")

    def close(self) -> None:
        asyncio.get_running_loop().remove_reader(self._ours)
        os.close(self._ours)
        os.close(self._theirs)
