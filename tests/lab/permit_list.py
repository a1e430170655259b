"""A bastion that runs commands and forwards to Unix sockets, but to TCP only as a list allows.

Dropbear does that from 2024.84 on, under `permitopen=`. The lab's Dropbear is older and has no
Unix sockets, so asyncssh stands in for it here. OpenSSH refuses Unix sockets once there is a list.
"""

import asyncio
import sys
from subprocess import PIPE

import asyncssh

from .util import Endpoint, free_port, keygen


class PermitListBastion(Endpoint):
    """`permitted` is HOST:PORT or HOST:*. With `silent`, any other forward is never answered."""

    address = "127.0.0.1"

    def __init__(self, lab, software, permitted, silent=False):
        self.host, self.port = lab.local, free_port()
        self.host_keys = [keygen(lab.folder("permit") / "host_key")]
        arguments = [self.port, self.host_keys[0].path, lab.key.pub_path, software, permitted, int(silent)]
        root = __file__.rsplit("/", 3)[0]
        process = lab.local.spawn([sys.executable, "-m", __name__, *arguments], cwd=root, stdout=PIPE)
        assert process.stdout.readline() == b"ready\n"


async def _serve(port, host_key, authorized, software, permitted, silent):
    class Session(asyncssh.SSHServer):
        def connection_requested(self, host, port, *_origin):
            if permitted in (f"{host}:{port}", f"{host}:*"):
                return True
            if silent == "1":
                return self._conn.create_tcp_channel(), asyncio.Future()
            raise asyncssh.ChannelOpenError(asyncssh.OPEN_ADMINISTRATIVELY_PROHIBITED, "")

        def connection_made(self, conn):
            self._conn = conn

        def unix_connection_requested(self, path):
            return True

    async def run(session):
        process = await asyncio.create_subprocess_shell(session.command, stdin=PIPE, stdout=PIPE)
        await session.redirect(stdin=process.stdin, stdout=process.stdout)
        session.exit(await process.wait())

    await asyncssh.listen(
        "127.0.0.1",
        int(port),
        server_factory=Session,
        process_factory=run,
        encoding=None,
        server_version=software,
        server_host_keys=[host_key],
        authorized_client_keys=authorized,
        gss_host=None,
        config=None,
    )
    print("ready", flush=True)
    await asyncio.Future()


if __name__ == "__main__":
    asyncio.run(_serve(*sys.argv[1:]))
