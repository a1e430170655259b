"""`jumpd serve`, `reload`, `restart` and `stop`."""

import contextlib
import gc
import json
import os
import sys
from collections.abc import Iterator

import click

from jumpd import __version__
from jumpd.cli.shared import ask, config_option, load_config
from jumpd.control import paths, private_runs
from jumpd.control.client import CommandError, ControlConnection, NotRunning, say
from jumpd.control.finder import reach, replace
from jumpd.control.interpreter import python
from jumpd.control.launch import LOG_NAME, launch, own_environment, serve_command, surroundings
from jumpd.core.text import counted, span


@contextlib.contextmanager
def _quick_imports() -> Iterator[None]:
    gc.disable()  # Imports leave no garbage.
    # structlog would load rich, for tracebacks that we print plain.
    sys.modules["rich"] = None  # type: ignore[assignment]
    # asyncssh would run gcc and ld in search of optional libraries that ldconfig does not know.
    path, os.environ["PATH"] = os.environ.get("PATH", os.defpath), os.devnull
    yield
    os.environ["PATH"] = path
    del sys.modules["rich"]
    gc.freeze()
    gc.enable()


@click.command()
@click.option("--detach", is_flag=True, help="Return once it is ready, and log to the state folder.")
@click.option("--mode", default="foreground", hidden=True)
@click.option("--ready-fd", type=int, hidden=True)
@click.option("--replace", "replaces", type=int, hidden=True)
@click.option("--only-in", hidden=True)
@config_option
def serve(
    detach: bool,
    mode: str,
    ready_fd: int | None,
    replaces: int | None,
    only_in: str | None,
    config: str | None,
) -> None:
    """Run the daemon."""
    named = paths.named_config(config)
    if detach:
        process = launch(serve_command(python(), "detached", named), own_environment())
        click.echo(
            f"jumpd is running (pid {process.pid}) and logs to {os.path.join(paths.state_dir(), LOG_NAME)}"
        )
        return
    if only_in not in (None, surroundings()):
        raise CommandError("this is not its caller's container or network namespace")
    # systemd hears of a process's death only if it is the parent, which it becomes once this one has gone.
    if replaces and os.fork():
        os._exit(0)

    def report(status: int = 0, text: str = "") -> None:
        """Tell whoever launched us how the start went."""
        nonlocal ready_fd
        if ready_fd is not None:
            with contextlib.suppress(OSError), open(ready_fd, "wb") as pipe:
                pipe.write(f"{status} {text}".encode("utf-8", "replace"))
            ready_fd = None

    try:
        loaded = load_config(config)
        paths.fill_in_user()
        with _quick_imports():
            from jumpd.daemon import daemon, main

        main.serve(loaded, named, daemon.Mode(mode), replaces, report)
    except CommandError as error:
        report(error.status, str(error))
        raise


@click.command()
@config_option
def reload(config: str | None) -> None:
    """Apply a changed config. Open tunnels are not touched."""
    session = reach(config, any_version=True)
    if session.daemon["version"] != __version__:
        _restart(session, config)
        return
    session.request("reload", {})
    click.echo(f"reloaded {session.receive()['path']}")


@click.command()
@config_option
def restart(config: str | None) -> None:
    """Replace the daemon with the installed version, and cut nothing.

    The old daemon keeps its open tunnels, and leaves with the last.
    """
    _restart(reach(config, any_version=True), config)


def _restart(session: ControlConnection, config: str | None) -> None:
    old = session.daemon
    replace(session, paths.named_config(config))
    status = json.loads(ask(config, "status", {})["json"])
    kept = sum(one["tunnels"] for one in status["predecessors"] if str(one["pid"]) == old["pid"])
    text = f"jumpd {status['daemon']['version']} is running (pid {status['daemon']['pid']})"
    click.echo(
        f"{text}; the old daemon (pid {old['pid']}) stays for {counted(kept, 'tunnel')}" if kept else text
    )


@click.command()
@click.option("--now", is_flag=True, help="Cut open tunnels at once, and end any runs that have joined.")
@config_option
def stop(now: bool, config: str | None) -> None:
    """End the daemon, after a short wait for open tunnels."""
    try:
        session = reach(config, any_version=True)
    except NotRunning:
        private = " but those of runs; `jumpd close` ends their tunnels" * any(private_runs.sessions(config))
        say(f"jumpd: no daemon is running{private}")
        return
    session.request("stop", {"now": "1" if now else ""})
    reply = session.receive()
    if int(reply["tunnels"]) and not now:
        tunnels = counted(int(reply["tunnels"]), "open tunnel")
        say(f"jumpd: waiting up to {span(float(reply['drain']))} for {tunnels}")
    session.wait_closed()
