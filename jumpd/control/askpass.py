"""Asks a bastion's question through SSH_ASKPASS, by the rules of OpenSSH's read_passphrase."""

import os
import select
import subprocess
import time

from jumpd.control.errors import CommandError


def program(*, has_terminal: bool) -> str | None:
    """The program to ask with, or None if the terminal or nobody is to be asked."""
    need = os.environ.get("SSH_ASKPASS_REQUIRE", "").lower()
    has_display = bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))
    if need == "force" or (has_display and need != "never" and (need == "prefer" or not has_terminal)):
        return os.environ.get("SSH_ASKPASS") or None
    return None


class Askpass:
    """Asks through SSH_ASKPASS, with Prompt's interface. Withdrawing the question ends the program."""

    def __init__(self, program: str, text: str, timeout: float) -> None:
        # The text may start with the server's words, which must not pass for an option.
        self._command, self._timeout = [program, " " * text.startswith("-") + text], timeout
        self._output = b""

    def __enter__(self) -> "Askpass":
        self._deadline = time.monotonic() + self._timeout
        try:
            # Our own stdin and stdout are the tunnel.
            self._process = subprocess.Popen(self._command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
        except OSError as error:
            raise CommandError(f"SSH_ASKPASS ({self._command[0]}) can't be run: {error.strerror}") from None
        return self

    def answers_before(self, other: int) -> bool:
        """Wait for the program's output to end, or for input on `other`, which wins a tie."""
        assert self._process.stdout
        pipe = self._process.stdout.fileno()
        while ready := select.select([pipe, other], [], [], max(0, self._deadline - time.monotonic()))[0]:
            if other in ready:
                return False
            self._output += (more := os.read(pipe, 4096))
            if not more or len(self._output) >= 4096:
                return True
        raise CommandError(f"SSH_ASKPASS gave no answer in {self._timeout:.0f} s; try again")

    def answer(self) -> str:
        try:
            status = self._process.wait(2)
        except subprocess.TimeoutExpired:
            raise CommandError("SSH_ASKPASS did not exit after its answer") from None
        if status:
            raise CommandError(f"the login was cancelled: SSH_ASKPASS exited with status {status}")
        return (self._output.splitlines() or [b""])[0].decode("utf-8", "replace")

    def __exit__(self, *_: object) -> None:
        with self._process:
            self._process.kill()
