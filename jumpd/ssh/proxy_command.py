"""A ProxyCommand as the way to a first hop, run as ssh runs it."""

import asyncio
import contextlib
import os
import signal
import subprocess

from jumpd.core.causes import Cause, Failure
from jumpd.net import sockets
from jumpd.net.descriptors import DescriptorStream
from jumpd.net.tasks import Tasks
from jumpd.ssh.context import DialContext
from jumpd.ssh.hop import Hop

# Tells a `jumpd connect` among the command's descendants which hops must not be on its own way.
DIALING = "JUMPD_DIALING"
GRACE = 0.5
STDERR_KEPT = 400


class ProxyStream(DescriptorStream):
    """The command's stdin and stdout. Its whole process group ends with them."""

    def __init__(self, hop: Hop, context: DialContext, tasks: Tasks) -> None:
        proxy = hop.proxy
        assert proxy is not None
        env = {**context.env, **dict(proxy.env)}
        env[DIALING] = f"{env.get(DIALING, '')} {hop.address}".strip()
        shell = env.get("SHELL") or "/bin/sh"
        try:
            self._process = process = subprocess.Popen(
                [shell, "-c", "exec " + proxy.command],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                env=env,
                cwd=context.folder,
                start_new_session=True,
            )
        except OSError as error:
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
        self._said = b""
        os.set_blocking(self._stderr.fileno(), False)
        self._loop.add_reader(self._stderr.fileno(), self._listen)
        tasks.spawn(self._attend())

    def _listen(self) -> None:
        with contextlib.suppress(BlockingIOError):
            if data := os.read(self._stderr.fileno(), 1 << 16):
                self._said = (self._said + data)[-STDERR_KEPT:]
            else:
                self._loop.remove_reader(self._stderr.fileno())

    def last_words(self) -> str:
        if not self._stderr.closed:
            self._listen()
        said = " ".join(self._said.decode("utf-8", "replace").split())
        return f"Its ProxyCommand said: {said}" if said else "Its ProxyCommand printed no error."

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
        for _ in range(50):
            if self._process.poll() is not None:
                break
            await asyncio.sleep(0.1)

    def _signal(self, number: int) -> None:
        with contextlib.suppress(OSError):
            os.killpg(self._process.pid, number)
