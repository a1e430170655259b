"""What a crowd of idle tunnels costs a fresh daemon."""

import asyncio
import os
import resource
import time
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import asyncssh

CLIENTS, OPENING_AT_ONCE = 4, 32
IDLE_SECONDS = 3.0
PATIENCE = 180
# With a banner and a login's worth of turns, the daemon paces and guards these tunnels as it does ssh's.
BANNER, TURNS = b"SSH-2.0-bench\r\n", 8


def crowd(rig, count):
    """One sample of each figure, by name."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    jumpd = rig.new_daemon()
    try:
        return asyncio.run(asyncio.wait_for(_measure(rig, jumpd, count), PATIENCE))
    finally:
        jumpd.stop()


async def _measure(rig, jumpd, count):
    async with AsyncExitStack() as stack:
        listener, accepted = rig.target.host.listen(), []
        server = await asyncio.get_running_loop().create_server(lambda: _Target(accepted), sock=listener)
        stack.callback(server.close)
        stack.callback(lambda: [transport.abort() for transport in accepted])
        target, gate = listener.getsockname(), asyncio.Semaphore(OPENING_AT_ONCE)
        clients = [await stack.enter_async_context(_log_in(rig, jumpd)) for _ in range(CLIENTS)]
        _, first = await _open(clients[0], target, gate)
        first.close()
        await first.wait_closed()
        rest = jumpd.rss()

        sshd = _cpu_seconds(*rig.bastion.pids())
        began, spent = time.perf_counter(), _cpu_seconds(jumpd.pid)
        tunnels = await asyncio.gather(*(_open(clients[i % CLIENTS], target, gate) for i in range(count)))
        opening, working = time.perf_counter() - began, _cpu_seconds(jumpd.pid) - spent
        sshd = _cpu_seconds(*rig.bastion.pids()) - sshd

        await asyncio.sleep(1 + count / 500)  # The journal is written once more, after a pause.
        spent = _cpu_seconds(jumpd.pid)
        await asyncio.sleep(IDLE_SECONDS)
        spent, memory = _cpu_seconds(jumpd.pid) - spent, jumpd.rss()
        assert jumpd.metric("jumpd_tunnels_open") == count, "idle tunnels were cut"

        began = time.perf_counter()
        await asyncio.gather(asyncio.to_thread(rig.network.link.reset), *(_closed(r) for r, _ in tunnels))
        cutting = time.perf_counter() - began
        assert jumpd.metric("jumpd_tunnels_ended_total", cause="bastion_closed") == count, "wrong causes"
    return {
        "rest": rest / 2**20,
        "memory": memory / 2**20,
        "added": (memory - rest) / 2**20,
        "cpu": spent / IDLE_SECONDS * 100,
        "open": opening,
        "work": working,
        "sshd": sshd,
        "cut": cutting,
    }


class _Target(asyncio.Protocol):
    def __init__(self, accepted):
        self._accepted = accepted

    def connection_made(self, transport):
        self._accepted.append(transport)
        self.data_received = transport.write
        transport.write(BANNER)


def _log_in(rig, jumpd):
    return asyncssh.connect(
        sock=rig.client.connect("127.0.0.1", jumpd.ssh_port),
        username="jumpd",
        client_keys=[str(rig.lab.key.path)],
        known_hosts=None,
        agent_path=None,
        config=None,
        x509_trusted_certs=None,
    )


async def _open(client, target, gate):
    async with gate:
        reader, writer = await client.open_connection(*target)
        for _ in range(TURNS):
            assert await reader.readline() == BANNER
            writer.write(BANNER)
        assert await reader.readline() == BANNER
    return reader, writer


async def _closed(reader):
    with suppress(asyncssh.Error, OSError):
        await reader.read()


def _cpu_seconds(*pids):
    """User and system time together."""
    stats = (Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].split() for pid in pids)
    return sum(int(stat[11]) + int(stat[12]) for stat in stats) / os.sysconf("SC_CLK_TCK")
