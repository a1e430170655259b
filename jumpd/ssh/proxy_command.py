"""A ProxyCommand as the way to a first hop, run as ssh runs it."""

import asyncio
import contextlib
import os
import signal
import subprocess

from jumpd.control.paths import in_folder
from jumpd.core.causes import Cause, Failure
from jumpd.net import sockets
from jumpd.net.descriptors import DescriptorStream
from jumpd.net.tasks import Tasks
from jumpd.openssh.block import BYPASS
from jumpd.ssh.context import DialContext
from jumpd.ssh.hop import Hop
from jumpd.ssh.proxy_terminal import ProxyTerminal

# Tells a `jumpd connect` among the command's descendants which hops must not be on its own way.
DIALING = "JUMPD_DIALING"
GRACE = 0.5
STDERR_KEPT = 400


class CommandStream(DescriptorStream):
    """The command's stdin and stdout. Its whole process group ends with them."""

    MAX_UNREAD = 4096

    def __init__(self, hop: Hop, context: DialContext, tasks: Tasks) -> None:
        proxy = hop.proxy
        assert proxy is not None
        env = {**context.env, **dict(proxy.env), BYPASS: "1"}
        env[DIALING] = f"{env.get(DIALING, '')} {hop.address}".strip()
        shell = env.get("SHELL") or "/bin/sh"
        self._said = self._unread = b""
        self._spoke = asyncio.Event()
        self._wrote_to_terminal = False
        self.terminal: ProxyTerminal | None = None
        command = in_folder(context.folder, [shell, "-c", "exec " + proxy.command])
        with contextlib.suppress(OSError):  # Some sandboxes have no terminals. It then can't ask anything.
            self.terminal = ProxyTerminal(self._from_terminal)
            command = self.terminal.wrap(command)
        try:
            self._process = process = subprocess.Popen(
                command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=env,
                cwd="/",
                start_new_session=True,
            )
        except OSError as error:
            if self.terminal:
                self.terminal.close()
            if error.errno in sockets.EXHAUSTED:
                raise sockets.out_of_descriptors() from None
            problem = (
                f"The ProxyCommand of {hop} can't be started with {shell}: {error.strerror}. Check SHELL."
            )
            raise Failure(Cause.BASTION_UNREACHABLE, problem) from None
        assert process.stdin and process.stdout and process.stderr
        with process.stdin, process.stdout:
            super().__init__(os.dup(process.stdout.fileno()), os.dup(process.stdin.fileno()))
        self._stderr = process.stderr
        os.set_blocking(self._stderr.fileno(), False)
        self._loop.add_reader(self._stderr.fileno(), self._listen)
        tasks.spawn(self._attend())

    def _listen(self) -> None:
        with contextlib.suppress(BlockingIOError):
            if data := os.read(self._stderr.fileno(), 1 << 16):
                self._heard(data)
            else:
                self._loop.remove_reader(self._stderr.fileno())

    def _from_terminal(self, data: bytes) -> None:
        if not self._stderr.closed:  # A complaint on stderr comes before the prompt that follows it.
            self._listen()
        self._wrote_to_terminal = True
        self._heard(data)

    def _heard(self, data: bytes) -> None:
        self._said = (self._said + data)[-STDERR_KEPT:]
        self._unread = (self._unread + data)[-self.MAX_UNREAD :]
        self._spoke.set()

    @property
    def used_terminal(self) -> bool:
        """It has written there since it was last answered, or has turned the echo off to read a secret."""
        return self._wrote_to_terminal or (self.terminal is not None and not self.terminal.echoing)

    def answer(self, line: str) -> None:
        assert self.terminal
        self._wrote_to_terminal = False
        self.terminal.type(line)

    async def next_words(self, pause: float, until: float | None) -> str:
        """What it writes next on stderr or its terminal, up to a pause. Empty if it is silent `until`."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(until):
                await self._spoke.wait()
        while self._spoke.is_set():
            self._spoke.clear()
            await asyncio.sleep(pause)
        words, self._unread = self._unread, b""
        return words.decode("utf-8", "replace")

    async def final_words(self) -> str:
        await asyncio.sleep(0.05)  # Its stdout may close a moment before its last words.
        return self._recent_words()

    def _recent_words(self) -> str:
        if not self._stderr.closed:
            self._listen()
        return " ".join(self._said.decode("utf-8", "replace").split())

    def last_words(self) -> str:
        said = self._recent_words().rstrip(".")
        return f"Its ProxyCommand said: {said}." if said else "Its ProxyCommand printed no error."

    async def _attend(self) -> None:
        # The leader is reaped last, so that its number can't have gone to another group.
        try:
            await self.wait_closed()
            self._signal(signal.SIGTERM)
            await asyncio.sleep(GRACE)
        finally:
            self._signal(signal.SIGKILL)
            self._loop.remove_reader(self._stderr.fileno())
            self._stderr.close()
            if self.terminal:
                self.terminal.close()
                self.terminal = None
        for _ in range(50):
            if self._process.poll() is not None:
                break
            await asyncio.sleep(0.1)

    def _signal(self, number: int) -> None:
        with contextlib.suppress(OSError):
            os.killpg(self._process.pid, number)
