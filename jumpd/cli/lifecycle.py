"""`jumpd serve`, `reload` and `stop`."""

import contextlib
import os

import click

from jumpd.cli.shared import ask, config_option, load_config
from jumpd.control import paths
from jumpd.control.client import CommandError, NotRunning, Session, say
from jumpd.control.launch import LOG_NAME, launch
from jumpd.core.text import counted, span


@click.command()
@click.option("--detach", is_flag=True, help="Return once it is ready, and log to the state folder.")
@click.option("--mode", default="foreground", hidden=True)
@click.option("--ready-fd", type=int, hidden=True)
@config_option
def serve(detach: bool, mode: str, ready_fd: int | None, config: str | None) -> None:
    """Run the daemon."""
    named = paths.named_config(config)
    if detach:
        process = launch("detached", paths.socket_path(named), named)
        click.echo(
            f"jumpd is running (pid {process.pid}) and logs to {os.path.join(paths.state_dir(), LOG_NAME)}"
        )
        return

    def report(status: int = 0, text: str = "") -> None:
        """Tell whoever launched us how the start went."""
        nonlocal ready_fd
        if ready_fd is not None:
            with contextlib.suppress(OSError), open(ready_fd, "wb") as pipe:
                pipe.write(f"{status} {text}".encode("utf-8", "replace"))
            ready_fd = None

    try:
        loaded = load_config(config)
        from jumpd.ssh import compatibility

        compatibility.check()
        from jumpd.daemon import daemon, main

        main.serve(loaded, named, daemon.Mode(mode), report)
    except CommandError as error:
        report(error.status, str(error))
        raise


@click.command()
@config_option
def reload(config: str | None) -> None:
    """Apply a changed config. Open tunnels are not touched."""
    click.echo(f"reloaded {ask(config, 'reload', {})['path']}")


@click.command()
@click.option("--now", is_flag=True, help="Cut open tunnels at once.")
@config_option
def stop(now: bool, config: str | None) -> None:
    """End the daemon, after a short wait for open tunnels."""
    try:
        session = Session(config)
    except NotRunning:
        say("jumpd: no daemon is running")
        return
    session.request("stop", {"now": "1" if now else ""})
    reply = session.receive()
    if int(reply["tunnels"]) and not now:
        tunnels = counted(int(reply["tunnels"]), "open tunnel")
        say(f"jumpd: waiting up to {span(float(reply['drain']))} for {tunnels}")
    session.wait_closed()
