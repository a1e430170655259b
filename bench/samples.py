"""One sample of each measure that runs real clients."""

import os
import re
import select
import statistics
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path
from subprocess import PIPE

from tests.lab import JUMPD, remote_exec
from tests.lab.processes import kill_group

from .rig import JUMP

PATIENCE = 60
BULK_RAMP, BULK_SECONDS = 0.8, 1.2
SLOW_LINK, QUEUE_FILLS = 10_000_000, 2.0
KEYSTROKES, KEY_GAP = 200, 0.015


def _timed(rig, argv, status=0, says=""):
    """Milliseconds from spawn to exit. A thread enters the namespace, so no wrapper is timed."""

    def run():
        began = time.perf_counter()
        with subprocess.Popen(argv, env=rig.jumpd.env, stdin=PIPE, stdout=PIPE, stderr=PIPE) as child:
            with open(os.pidfd_open(child.pid)) as exited:  # Popen's wait with a timeout polls
                select.select([exited], [], [], PATIENCE)
            took = time.perf_counter() - began
            child.kill()
            stderr = child.communicate(timeout=PATIENCE)[1].decode()
        assert child.returncode == status and says in stderr, f"{argv} exited {child.returncode}: {stderr}"
        return took * 1000

    return rig.client.inside(run)


def login(rig, way):
    return _timed(rig, rig.argv(way, "true"))


def start_up(rig, program):
    """Nothing listens on the namespace's port 1, so the daemon answers with a refusal."""
    if program == "jumpd":
        return _timed(rig, [JUMPD, "connect", "--via", "direct", "127.0.0.1", "1"], 1, "target_refused")
    return _timed(rig, [sys.executable, "-c", "import re"])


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
def _flood(rig, way, direction):
    """An endless stream that no Python touches. Yields a function: the bytes that the far `cat` has moved."""
    cat = "cat >/dev/null" if direction == "up" else "cat /dev/zero"
    with open("/dev/zero" if direction == "up" else os.devnull) as source:
        streams = {"stdin": source, "stdout": subprocess.DEVNULL}
        with _session(rig, way, f"echo $$ >&2; exec {cat}", **streams) as (_, pid):
            counters = Path(f"/proc/{int(pid)}/io")
            yield lambda: int(re.search(r"wchar: (\d+)", counters.read_text())[1])


def bulk(rig, way, direction):
    """MB/s, once the login and TCP's slow start are over."""
    with _flood(rig, way, direction) as moved:
        time.sleep(BULK_RAMP)
        before, began = moved(), time.perf_counter()
        time.sleep(BULK_SECONDS)
        return (moved() - before) / (time.perf_counter() - began) / 1e6


def echo(rig, way):
    """The 99th percentile in milliseconds, while a second session on the same way fills a slow link."""
    command = "stty raw -echo; echo ready; exec cat"
    with _session(rig, way, command, "-tt", stdin=PIPE, stdout=PIPE) as (ssh, ready):
        assert ready.strip() == b"ready", ready
        rig.network.link.limit(SLOW_LINK)
        with _flood(rig, way, "up") as moved:
            time.sleep(QUEUE_FILLS)
            before = moved()
            delays = _type(ssh)
            assert moved() > before, "the upload stood still"
        rig.network.link.limit(None)
    return statistics.quantiles(delays, n=100, method="inclusive")[-1] * 1000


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
