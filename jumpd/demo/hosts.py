"""A bastion, a target and the cable to the bastion, all on loopback."""

import asyncio
import contextlib
import os
import sys
from collections.abc import AsyncIterator
from typing import Any

import asyncssh

from jumpd.resume import launcher

STEP = 0.5


class _Bastion(asyncssh.SSHServer):
    def connection_requested(self, dest_host: str, dest_port: int, orig_host: str, orig_port: int) -> bool:
        return dest_host == "127.0.0.1"

    def unix_connection_requested(self, dest_path: str) -> bool:
        return True


async def _count(process: asyncssh.SSHServerProcess[bytes]) -> None:
    """The target's one command: it prints as many steps as it is told."""
    with contextlib.suppress(OSError):
        for step in range(1, int(process.command or 0) + 1):
            process.stdout.write(b"%d\n" % step)
            await asyncio.sleep(STEP)
        process.exit(0)


class Hosts:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        self.key = asyncssh.generate_private_key("ssh-ed25519")
        self.host_key = asyncssh.generate_private_key("ssh-ed25519")
        # While this is clear the cable carries nothing, and says nothing either.
        self.plugged = asyncio.Event()
        self.plugged.set()
        self._helpers: list[asyncio.subprocess.Process] = []

    async def _run_helper(self, process: asyncssh.SSHServerProcess[bytes]) -> None:
        if process.command != launcher.command():
            process.exit(127)
            return
        env = {"PATH": os.path.dirname(sys.executable) + os.pathsep + os.defpath, "TMPDIR": self._folder}
        pipe = asyncio.subprocess.PIPE
        helper = await asyncio.create_subprocess_shell(launcher.command(), stdin=pipe, stdout=pipe, env=env)
        self._helpers.append(helper)
        await process.redirect(stdin=helper.stdin, stdout=helper.stdout)
        await helper.wait()

    async def _carry(self, *near: Any) -> None:
        async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with contextlib.closing(writer):
                while data := await reader.read(1 << 16):
                    await self.plugged.wait()
                    writer.write(data)
                    await writer.drain()

        with contextlib.suppress(OSError, asyncio.CancelledError):
            far = await asyncio.open_connection("127.0.0.1", self._bastion_port)
            await asyncio.gather(copy(near[0], far[1]), copy(far[0], near[1]), return_exceptions=True)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        common: dict[str, Any] = {
            "server_host_keys": [self.host_key],
            "authorized_client_keys": asyncssh.import_authorized_keys(self.key.export_public_key().decode()),
            "encoding": None,
            "gss_host": None,
        }
        bastion = await asyncssh.listen(
            "127.0.0.1", 0, server_factory=_Bastion, process_factory=self._run_helper, **common
        )
        target = await asyncssh.listen("127.0.0.1", 0, process_factory=_count, **common)
        cable = await asyncio.start_server(self._carry, "127.0.0.1", 0)
        self._bastion_port, self.target_port = bastion.get_port(), target.get_port()
        self.cable_port: int = cable.sockets[0].getsockname()[1]
        try:
            yield
        finally:
            for server in (cable, bastion, target):
                server.close()
            for helper in self._helpers:
                with contextlib.suppress(ProcessLookupError):
                    helper.terminate()
                await helper.wait()

    async def log_in(self, port: int, **how: Any) -> asyncssh.SSHClientConnection:
        """A plain client: no keepalive, and nothing read from the user's files."""
        return await asyncssh.connect(
            "127.0.0.1",
            port,
            username="demo",
            client_keys=[self.key],
            known_hosts=([self.host_key.convert_to_public()], [], []),
            agent_path=None,
            config=None,
            gss_host=None,
            x509_trusted_certs=None,
            x509_trusted_cert_paths=None,
            **how,
        )
