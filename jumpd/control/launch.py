"""Starts a daemon in the background and waits until it is ready."""

import _socket
import fcntl
import os
import select
import subprocess
import sys
import time
from collections.abc import Callable

from jumpd.control import paths
from jumpd.control.errors import CommandError

START_WITHIN = 30.0
LOG_NAME = "daemon.log"
# The folder of a private daemon's socket, which it removes when it ends.
PRIVATE_PREFIX = "jumpd-run-"


def open_lock(path: str) -> int:
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    if os.fstat(descriptor).st_uid != os.geteuid():
        os.close(descriptor)
        raise OSError(f"{path} belongs to another user; set JUMPD_SOCKET to a path in a folder of your own")
    return descriptor


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def start_once(path: str, config: str | None, dial: Callable[[], _socket.socket | None]) -> _socket.socket:
    """Connect to the daemon on `path`. Of any number of callers, the one with the lock starts it."""
    try:
        paths.prepare_socket_folder(path)
        lock = open_lock(path + ".start")
    except OSError as error:
        raise CommandError(f"can't start a daemon: {error}") from None
    try:
        deadline = time.monotonic() + START_WITHIN
        while time.monotonic() < deadline:
            locked = try_lock(lock)
            if sock := dial():
                return sock
            if locked:
                try:
                    launch("on-demand", path, config)
                except CommandError:
                    if sock := dial():  # `jumpd serve` got there first.
                        return sock
                    raise
            else:
                time.sleep(0.05)
        raise CommandError(f"no daemon started within {START_WITHIN:.0f} s; run `jumpd serve` to see why")
    finally:
        os.close(lock)


def launch(mode: str, path: str, config: str | None) -> "subprocess.Popen[bytes]":
    """Start a daemon that holds none of our descriptors, and is in no session or folder of ours."""
    ready, report = os.pipe()
    command = [sys.executable, "-P", "-m", "jumpd", "serve", "--mode", mode, "--ready-fd", str(report)]
    environment = os.environ | {"JUMPD_SOCKET": path, "JUMPD_STATE_DIR": paths.state_dir()}
    for name in ("JUMPD_CONFIG", "JUMPD_DIALING", "NOTIFY_SOCKET"):
        environment.pop(name, None)
    try:
        process = subprocess.Popen(
            command + (["--config", config] if config else []),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[report],
            cwd="/",
            env=environment,
            start_new_session=True,
        )
    finally:
        os.close(report)
    with open(ready, "rb", buffering=0) as pipe:
        if not select.select([pipe], [], [], START_WITHIN)[0]:
            process.kill()
        status, _, text = pipe.read(1 << 16).decode("utf-8", "replace").partition(" ")
    if status != "0":
        process.wait(START_WITHIN)
        raise CommandError(text or "the daemon did not start; run `jumpd serve` to see why", int(status or 1))
    return process
