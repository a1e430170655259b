"""One sample of each measure that runs real clients."""

import os
import re
import select
import socket
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from subprocess import PIPE

from tests.lab import JUMPD, remote_exec, wait_for
from tests.lab.processes import kill_group

from .rig import JUMP

PATIENCE = 60
BULK_RAMP, BULK_SECONDS = 0.8, 1.2
SLOW_LINK, QUEUE_FILLS = 10_000_000, 2.0
# Nearly a tenth of the keys meet a ping, so a 90th percentile needs many.
KEYSTROKES, KEY_GAP = 150, 0.11
FAR_RAMP, FAR_SECONDS = 4.0, 3.0
# Under loss, what slow start had gained takes many seconds to wear off, and the rate varies widely.
LOSS_RAMP, LOSS_SECONDS = 10.0, 12.0


def timed(rig, argv, status=0, says="", jumpd=None):
    """Milliseconds from spawn to exit. A thread enters the namespace, so no wrapper is timed."""

    def run():
        began = time.perf_counter()
        with subprocess.Popen(
            argv, env=(jumpd or rig.jumpd).env, stdin=PIPE, stdout=PIPE, stderr=PIPE
        ) as child:
            with open(os.pidfd_open(child.pid)) as exited:  # Popen's wait with a timeout polls
                select.select([exited], [], [], PATIENCE)
            took = time.perf_counter() - began
            child.kill()
            stderr = child.communicate(timeout=PATIENCE)[1].decode()
        assert child.returncode == status and says in stderr, f"{argv} exited {child.returncode}: {stderr}"
        return took * 1000

    return rig.client.inside(run)


def login(rig, way):
    return timed(rig, rig.argv(way, "true"))


def start_up(rig, program):
    """Nothing listens on the namespace's port 1, so the daemon answers with a refusal."""
    if program == "jumpd":
        return timed(rig, [JUMPD, "connect", "--via", "direct", "127.0.0.1", "1"], 1, "target_refused")
    return timed(rig, [sys.executable, "-c", "import re"])


def apply(rig, way, resources):
    """Seconds for a fresh project."""
    rig.argv(way, "true")
    through = rig.bastion if way == JUMP else rig.jumpd.listener()
    project = rig.lab.terraform(remote_exec(rig.target, "true", through, resources), host=rig.client)
    began = time.perf_counter()
    done = project.apply("-parallelism=1", timeout=300)
    assert done.returncode == 0 and f"{resources} added" in done.stdout, done.stdout
    return time.perf_counter() - began


@contextmanager
def _session(rig, way, command, *options, **streams):
    """Yields ssh, and the first line that `command` prints on stderr, or on its terminal if it has one."""
    ssh = rig.spawn(way, command, *options, stderr=PIPE, bufsize=0, **streams)
    with ssh:
        try:
            source = ssh.stdout or ssh.stderr
            assert select.select([source], [], [], PATIENCE)[0], f"no session through {way}"
            yield ssh, source.readline()
            assert ssh.poll() is None, f"ssh through {way} ended early: {ssh.stderr.read()}"
        finally:
            kill_group(ssh)


@contextmanager
def _flood(rig, way, direction, jumpd=None):
    """An endless stream that no Python touches. Yields a function: the bytes that the far `cat` has moved."""
    cat = "cat >/dev/null" if direction == "up" else "cat /dev/zero"
    with open("/dev/zero" if direction == "up" else os.devnull) as source:
        streams = {"stdin": source, "stdout": subprocess.DEVNULL}
        with _session(rig, way, f"echo $$ >&2; exec {cat}", jumpd=jumpd, **streams) as (_, pid):
            yield partial(_written, int(pid))


def _written(pid):
    return int(re.search(r"wchar: (\d+)", Path(f"/proc/{pid}/io").read_text())[1])


def _rate(moved, ramp, seconds):
    """MB/s, once the login and TCP's slow start are over."""
    time.sleep(ramp)
    before, began = moved(), time.perf_counter()
    time.sleep(seconds)
    return (moved() - before) / (time.perf_counter() - began) / 1e6


def bulk(rig, way, direction):
    with _flood(rig, way, direction) as moved:
        return _rate(moved, BULK_RAMP, BULK_SECONDS)


def uploads(rig, way, count, jumpd):
    """What `count` uploads that start at once move together."""
    rig.argv(way, "true")
    with ExitStack() as stack, ThreadPoolExecutor(count) as threads:
        floods = list(threads.map(stack.enter_context, [_flood(rig, way, "up", jumpd) for _ in range(count)]))
        return _rate(lambda: sum(moved() for moved in floods), LOSS_RAMP, LOSS_SECONDS)


def plain_download(rig, way, server):
    argv = rig.netcat(way, server)
    with rig.client.spawn(argv, env=rig.jumpd.env, stdin=PIPE, stdout=PIPE) as netcat:
        try:
            assert select.select([netcat.stdout], [], [], PATIENCE)[0], f"no data through {way}"
            sink = rig.client.spawn(["cat"], stdin=netcat.stdout, stdout=subprocess.DEVNULL)
            return _rate(partial(_written, sink.pid), FAR_RAMP, FAR_SECONDS)
        finally:
            kill_group(netcat)


def download(rig, sock, ramp=FAR_RAMP, seconds=FAR_SECONDS):
    """From a socket whose other end floods it. It is closed afterwards."""
    with sock:
        sock.settimeout(None)
        sink = rig.client.spawn(["cat"], stdin=sock, stdout=subprocess.DEVNULL)
    try:
        return _rate(partial(_written, sink.pid), ramp, seconds)
    finally:
        kill_group(sink)


def plain_bulk(rig, way, direction, server, jumpd):
    """With no SSH inside, on a socket, which the daemon takes over. `server` floods or drains."""
    ours, theirs = socket.socketpair()
    with ours, theirs, open("/dev/zero") as zeros:
        netcat = rig.client.spawn(
            rig.netcat(way, server), env=jumpd.env, stdin=theirs, stdout=theirs, stderr=subprocess.DEVNULL
        )
        ends = (
            {"stdin": zeros, "stdout": ours}
            if direction == "up"
            else {"stdin": ours, "stdout": subprocess.DEVNULL}
        )
        cat = rig.client.spawn(["cat"], **ends)
        try:
            wait_for(lambda: _written(cat.pid) > 8 << 20, PATIENCE, f"data through {way}")
            return _rate(partial(_written, cat.pid), BULK_RAMP, BULK_SECONDS)
        finally:
            kill_group(netcat)
            kill_group(cat)


def echo(rig, way, direction):
    """Percentiles in milliseconds, while a second session on the same way fills a slow link."""
    command = "stty raw -echo; echo ready; exec cat"
    with _session(rig, way, command, "-tt", stdin=PIPE, stdout=PIPE) as (ssh, ready):
        assert ready.strip() == b"ready", ready
        rig.network.link.limit(SLOW_LINK)
        with _flood(rig, way, direction) as moved:
            time.sleep(QUEUE_FILLS)
            before, began = moved(), time.perf_counter()
            delays = _type(ssh)
            rate = (moved() - before) / (time.perf_counter() - began)
            assert rate > 0, f"the {direction}load stood still"
    cuts = statistics.quantiles(delays, n=100, method="inclusive")
    return {90: cuts[89] * 1000, 99: cuts[98] * 1000, "rate": rate / 1e6}


def _type(ssh):
    """Keys go out on a fixed beat, so a stall counts against every key that it delays."""
    sent, delays = [], []
    began = time.perf_counter()
    while len(delays) < KEYSTROKES:
        typing = len(sent) < KEYSTROKES
        pause = began + len(sent) * KEY_GAP - time.perf_counter() if typing else PATIENCE
        if select.select([ssh.stdout], [], [], max(0, pause))[0]:
            keys, now = ssh.stdout.read(KEYSTROKES), time.perf_counter()
            assert set(keys) == set(b"k"), f"the echo was {keys}"
            delays += [now - at for at in sent[len(delays) : len(delays) + len(keys)]]
        else:
            assert typing, "a keystroke never came back"
            sent.append(time.perf_counter())
            ssh.stdin.write(b"k")
    return delays
