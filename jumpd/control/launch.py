"""Starts a daemon in the background and waits until it is ready."""

import fcntl
import os
import select
import subprocess
import time
from collections.abc import Callable

from jumpd.control import paths
from jumpd.control.errors import CommandError
from jumpd.control.interpreter import python

START_WITHIN = 30.0
UNIT_WITHIN = 15.0
# What Python and jumpd need to find their files. PATH is for clients that bring no environment.
_KEPT = (
    *("HOME", "USER", "LOGNAME", "PATH", "LANG", "LC_ALL", "LC_CTYPE", "LD_LIBRARY_PATH"),
    *("XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_RUNTIME_DIR", "JUMPD_SOCKET"),
)
LOG_NAME = "daemon.log"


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


def start_once(places: list[str], config: str | None, serving: Callable[[], bool]) -> None:
    """Return once a daemon serves. Of any number of callers, the one with the lock starts it."""
    lock = _start_lock(places)
    try:
        deadline = time.monotonic() + START_WITHIN
        while not try_lock(lock):
            if time.monotonic() > deadline:
                raise CommandError(
                    f"no daemon started within {START_WITHIN:.0f} s; run `jumpd serve` to see why"
                )
            time.sleep(0.05)
        if not serving():
            _start_on_demand(places, config, serving)
    finally:
        os.close(lock)


def _start_lock(places: list[str]) -> int:
    problems = []
    for path in places:
        try:
            paths.prepare_socket_folder(path)
            return open_lock(path + ".start")
        except OSError as error:
            problems.append(error)
    raise CommandError(f"can't start a daemon: {problems[0]}")


def _start_on_demand(places: list[str], config: str | None, serving: Callable[[], bool]) -> None:
    """Start a daemon with the least possible of this caller's environment, since later callers share it."""
    interpreter = python()
    kept = _KEPT + (() if "-EP" in interpreter else ("PYTHONPATH", "PYTHONHOME"))
    env = {name: value for name, value in os.environ.items() if name in kept}
    if places != paths.socket_paths(config):
        env["JUMPD_SOCKET"] = places[0]
    command = serve_command(interpreter, "on-demand", config)
    if _start_as_unit(command, _with_state(env)):
        return
    try:
        launch(command, env)
    except CommandError:
        if not serving():  # Otherwise `jumpd serve` got there first.
            raise


def _start_as_unit(command: list[str], env: dict[str, str]) -> bool:
    """Have the user's systemd start it, outside the caller's control group, which may end with a job."""
    runtime = paths.runtime_dir()
    if not os.path.exists(f"{runtime}/systemd/private"):
        return False
    # An empty value hides the manager's own.
    env = dict.fromkeys(("JUMPD_CONFIG", "JUMPD_SOCKET", "XDG_CONFIG_HOME", "XDG_STATE_HOME"), "") | env
    settings = ("Type=notify", "KillMode=process", "WatchdogSec=60", "LimitCORE=0", "WorkingDirectory=/")
    arguments = [
        *("systemd-run", "--user", "--quiet", "--collect", f"--unit=jumpd-on-demand-{os.urandom(4).hex()}"),
        *(f"--property={setting}" for setting in (*settings, f"TimeoutStartSec={UNIT_WITHIN:.0f}")),
        *(f"--setenv={name}={value}" for name, value in env.items()),
        *(word.replace("$", "$$") for word in ("--", *command, "--only-in", surroundings())),
    ]
    try:
        started = subprocess.run(
            arguments,
            env=env | {"XDG_RUNTIME_DIR": runtime},
            input=b"",
            capture_output=True,
            timeout=UNIT_WITHIN + 2,
        )
    except (OSError, subprocess.TimeoutExpired):
        return False
    return started.returncode == 0


def surroundings() -> str:
    """Identifies our network namespace and root folder, which in a container differ from systemd's."""
    root = os.stat("/")
    return f"{paths.network_namespace()}-{root.st_dev}-{root.st_ino}"


def serve_command(interpreter: list[str], mode: str, config: str | None) -> list[str]:
    return [*interpreter, "-m", "jumpd", "serve", "--mode", mode, *(["--config", config] if config else [])]


def _with_state(env: dict[str, str]) -> dict[str, str]:
    return env | {"JUMPD_STATE_DIR": paths.state_dir()}


def own_environment() -> dict[str, str]:
    """The environment of a daemon that is started by request, and so inherits its caller's variables."""
    dropped = ("JUMPD_CONFIG", "JUMPD_DIALING", "NOTIFY_SOCKET")
    return {name: value for name, value in os.environ.items() if name not in dropped}


def launch(
    command: list[str], env: dict[str, str], *, in_our_place: bool = False
) -> "subprocess.Popen[bytes]":
    """Start a daemon and wait until it is ready. With `in_our_place`, it keeps our session and our output."""
    ready, report = os.pipe()
    output = None if in_our_place else subprocess.DEVNULL
    with open(ready, "rb", buffering=0) as pipe:
        try:
            process = subprocess.Popen(
                [*command, "--ready-fd", str(report)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[report],
                cwd="/",
                env=_with_state(env),
                start_new_session=not in_our_place,
            )
        except OSError as error:
            raise CommandError(f"can't run {command[0]}: {error.strerror}; check the installation") from None
        finally:
            os.close(report)
        poll = select.poll()
        poll.register(pipe, select.POLLIN)
        said = pipe.read(1 << 16) if poll.poll(1000 * START_WITHIN) else b""
    status, _, text = said.decode("utf-8", "replace").partition(" ")
    if status != "0":
        process.kill()
        process.wait()
        raise CommandError(text or "the daemon did not start; run `jumpd serve` to see why", int(status or 1))
    return process
