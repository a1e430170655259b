import contextlib
import json
import os
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterator

import click

from jumpd.cli.add_key import key_fields, read_key
from jumpd.cli.child import Child, exit_as
from jumpd.cli.shared import ask, config_option, given, tunnel_options
from jumpd.cli.summary import Summary
from jumpd.control import paths
from jumpd.control.client import CommandError, Session, caller_fields, say
from jumpd.control.launch import PRIVATE_PREFIX, launch
from jumpd.control.messages import Message
from jumpd.report import history

STOP_WITHIN = 10.0


@contextlib.contextmanager
def _private_daemon(config: str | None) -> Iterator[Session]:
    """The daemon ends with this session, also if we are killed, and removes its folder."""
    parent = tempfile.gettempdir() if len(tempfile.gettempdir()) < 60 else "/tmp"
    folder = tempfile.mkdtemp(prefix=PRIVATE_PREFIX, dir=parent)
    try:
        path = os.path.join(folder, "control.sock")
        process = launch("private", path, paths.named_config(config))
        try:
            with contextlib.closing(Session(config, path=path)) as session:
                yield session
        finally:
            process.terminate()
            try:
                process.wait(STOP_WITHIN)
            except subprocess.TimeoutExpired:
                process.kill()
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _environment(session: Session, config: str | None, listener: Message) -> dict[str, str]:
    # Packer takes a bastion's key only as a file.
    key_file = os.path.join(os.path.dirname(session.path), "key")
    with open(os.open(key_file, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
        file.write(listener["key"])
    values = {
        "host": listener["host"],
        "port": listener["port"],
        "user": "jumpd",
        "private_key": listener["key"],
        "private_key_file": key_file,
        "certificate": listener["certificate"],
        "host_key": listener["host_key"],
    }
    env = {f"{tool}_VAR_jumpd_{name}": value for tool in ("TF", "PKR") for name, value in values.items()}
    if named := paths.named_config(config):
        env["JUMPD_CONFIG"] = named
    return {**os.environ, **env, "JUMPD_SOCKET": session.path}


def _follow(session: Session, summary: Summary, ending: threading.Event) -> None:
    try:
        while True:
            record = history.parse(session.receive(None).get("json", ""))
            if record and (line := summary.add(record)):
                say(line)
    except CommandError:
        if not ending.is_set():
            summary.lost = True
            say(
                "jumpd: the private daemon has died, and its tunnels with it; see its log in the state folder"
            )


@click.command(
    short_help="Run a command with a private daemon.", context_settings={"allow_interspersed_args": False}
)
@tunnel_options
@click.option(
    "--identity", "identities", metavar="FILE", multiple=True, type=click.Path(), help="A bastion's key."
)
@click.option("--login", "logins", metavar="HOP", multiple=True, help="Answer this bastion's prompts first.")
@click.option("--report", metavar="FILE", type=click.Path(), help="Write the summary there as JSON.")
@config_option
@click.argument("command", nargs=-1, required=True)
def run(
    identities: tuple[str, ...],
    logins: tuple[str, ...],
    report: str | None,
    config: str | None,
    command: tuple[str, ...],
    **options: str | None,
) -> None:
    """Run a command with a private daemon, and say what the network did.

    It exports JUMPD_SOCKET, and TF_VAR_jumpd_* and PKR_VAR_jumpd_* for Terraform and Packer.
    """
    keys = [key_fields(path, read_key(path)) for path in identities]
    # Better to find out now than after an hour's apply.
    if report and (os.path.isdir(report) or not os.access(os.path.dirname(os.path.abspath(report)), os.W_OK)):
        raise CommandError(f"--report: {report!r} can't be written; choose a file in a folder that exists", 2)
    summary, ending = Summary(), threading.Event()
    with _private_daemon(config) as session:
        session.request("claim", caller_fields() | given(options))
        listener = session.receive()
        for key in keys:
            ask(config, "add_key", key, path=session.path)
        for hop in logins:
            ask(config, "login", caller_fields() | {"hop": hop}, path=session.path)
        child = Child(command, _environment(session, config, listener))
        follower = threading.Thread(target=_follow, args=(session, summary, ending), daemon=True)
        follower.start()
        status = child.wait()
        ending.set()
        session.send({"op": "finish"})
        follower.join(float(listener["drain"]) + STOP_WITHIN)
    for line in summary.lines():
        say(line)
    if report:
        try:
            with open(report, "w") as file:
                file.write(json.dumps(summary.report(status), indent=2) + "\n")
        except OSError as error:
            say(f"jumpd: can't write {report!r}: {error.strerror}")
    exit_as(status)
