"""The two acts. Every figure that they print is measured."""

import asyncio
import os
import site
import socket
import sys
import time

import asyncssh

from jumpd.control.client import CommandError
from jumpd.demo.hosts import Hosts

DEAD_AFTER = 4
OUTAGE = 6
STEPS = 16

CONFIG = """\
ssh_config = false
listen = {{ ssh = false, metrics = false }}
supervise.dead_after = {dead_after}
routes = [{{ targets = "*", via = "bastion" }}]

[bastions.bastion]
host = "127.0.0.1"
port = {port}
user = "demo"
identity_files = "key"
known_hosts = []
"""


def _say(text: str = "") -> None:
    print(text, flush=True)


class _Stage:
    def __init__(self, folder: str, hosts: Hosts) -> None:
        self.hosts = hosts
        self._env = {"HOME": folder, "JUMPD_STATE_DIR": folder, "JUMPD_SOCKET": f"{folder}/control.sock"}
        self._env |= {"JUMPD_CONFIG": f"{folder}/config.toml", "PYTHONPATH": os.environ.get("PYTHONPATH", "")}
        self._env["PYTHONUSERBASE"] = site.getuserbase()
        self.processes: list[asyncio.subprocess.Process] = []

    async def jumpd(self, *arguments: str, stream: socket.socket | None = None) -> asyncio.subprocess.Process:
        both = asyncio.subprocess.DEVNULL if stream is None else stream.fileno()
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "jumpd", *arguments),
            stdin=both,
            stdout=both,
            stderr=asyncio.subprocess.PIPE,
            env=self._env,
        )
        self.processes.append(process)
        return process

    async def connect(self, *options: str) -> tuple[asyncssh.SSHClientConnection, asyncio.StreamReader]:
        """Log in to the target with `jumpd connect` as the ProxyCommand."""
        ours, theirs = socket.socketpair()
        with theirs:
            proxy = await self.jumpd(
                "connect", *options, "127.0.0.1", str(self.hosts.target_port), stream=theirs
            )
        assert proxy.stderr is not None
        try:
            return await self.hosts.log_in(self.hosts.target_port, sock=ours), proxy.stderr
        except (OSError, asyncssh.Error):
            raise CommandError(
                f"the demo could not connect: {(await proxy.stderr.read()).decode().strip()}"
            ) from None


async def _steps(conn: asyncssh.SSHClientConnection, count: int, seen: list[int]) -> int | None:
    """Run the target's command. Returns its exit status, or None if the connection ended first."""
    process = await conn.create_process(str(count))
    try:
        async for line in process.stdout:
            seen += map(int, line.split())
        await process.wait_closed()
    except (OSError, asyncssh.Error):
        return None
    return process.exit_status


async def _started(*outputs: list[int]) -> None:
    while not all(len(seen) >= 2 for seen in outputs):
        await asyncio.sleep(0.02)


async def _relay(stderr: asyncio.StreamReader) -> None:
    while line := await stderr.readline():
        _say("    " + line.decode().strip())


async def _first_act(stage: _Stage) -> None:
    hosts = stage.hosts
    _say("1. The same long command runs twice through a bastion: with jumpd, and without.")
    supervised, stderr = await stage.connect()
    alone = await hosts.log_in(hosts.target_port, tunnel=await hosts.log_in(hosts.cable_port))
    outputs: tuple[list[int], list[int]] = ([], [])
    with_jumpd, without = (
        asyncio.create_task(_steps(c, 1000, seen))
        for c, seen in zip((supervised, alone), outputs, strict=True)
    )
    await _started(*outputs)
    hosts.plugged.clear()
    began = time.monotonic()
    _say(
        f"   The link goes silent, as when a VPN drops. dead_after is {DEAD_AFTER} s here (20 s by default)."
    )
    await with_jumpd
    took = time.monotonic() - began
    await _relay(stderr)
    await asyncio.wait([without], timeout=1.5)
    _say(f"   with jumpd:     EOF after {took:.1f} s")
    fate = "ended" if without.done() else "still hanging"
    _say(f"   without jumpd:  {fate} after {time.monotonic() - began:.1f} s")
    without.cancel()
    alone.abort()
    hosts.plugged.set()


async def _second_act(stage: _Stage) -> None:
    _say(f"2. The link goes silent again, for {OUTAGE} s. This time the tunnel has --resume 90s.")
    conn, stderr = await stage.connect("--resume", "90s")
    seen: list[int] = []
    command, notices = asyncio.create_task(_steps(conn, STEPS, seen)), asyncio.create_task(_relay(stderr))
    await _started(seen)
    stage.hosts.plugged.clear()
    await asyncio.sleep(OUTAGE)
    stage.hosts.plugged.set()
    status = await command
    conn.close()
    await notices
    if status != 0 or seen != list(range(1, STEPS + 1)):
        raise CommandError(f"the command did not survive: exit status {status}, lines {seen}")
    _say(
        f"   The command finished with exit status {status}, and each of its {len(seen)} lines arrived once."
    )


async def show(folder: str) -> None:
    hosts = Hosts(folder)
    stage = _Stage(folder, hosts)
    async with hosts.running():
        hosts.key.write_private_key(f"{folder}/key")
        with open(f"{folder}/config.toml", "w") as file:
            file.write(CONFIG.format(dead_after=DEAD_AFTER, port=hosts.cable_port))
        try:
            daemon = await stage.jumpd("serve")
            assert daemon.stderr is not None
            while b'"ready"' not in (line := await daemon.stderr.readline()):
                if not line.startswith(b"{"):
                    raise CommandError(f"the demo's daemon did not start: {line.decode().strip()}")
            await _first_act(stage)
            _say()
            await _second_act(stage)
        finally:
            for process in stage.processes:
                if process.returncode is None:
                    process.kill()
                await process.wait()
    _say(
        "\nNow with your own bastion:\n"
        "   ssh -o ProxyCommand='jumpd connect --via USER@BASTION %h %p' USER@HOST"
    )
