"""The `q` that leaves a live display."""

import contextlib
import os
import select
import termios
import time
import tty
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def quit_key(*, listen: bool) -> Iterator[Callable[[float], bool]]:
    """Gives a pause of so many seconds, which ends early and returns True if the person presses q."""
    if not (listen and _in_foreground()):
        yield _sleep
        return
    modes = termios.tcgetattr(0)
    try:
        tty.setcbreak(0)
        yield _pressed
    finally:
        with contextlib.suppress(termios.error):  # The terminal has gone.
            termios.tcsetattr(0, termios.TCSAFLUSH, modes)


def _in_foreground() -> bool:
    """A background job that touched the terminal would be stopped."""
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


def _sleep(seconds: float) -> bool:
    time.sleep(seconds)
    return False


def _pressed(seconds: float) -> bool:
    if not _in_foreground():
        return _sleep(seconds)
    tty.setcbreak(0, termios.TCSANOW)  # After Ctrl-Z and `fg`, the terminal has the shell's modes.
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0 and select.select([0], [], [], left)[0]:
        if not (typed := os.read(0, 64)) or b"q" in typed.lower():
            return True
    return False
