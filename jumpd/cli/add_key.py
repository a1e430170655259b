import os
import sys

import click

from jumpd.cli.shared import ask, config_option
from jumpd.config.files import decode
from jumpd.control.client import CommandError, caller_fields
from jumpd.control.messages import Message
from jumpd.core.durations import parse_duration
from jumpd.core.text import printable, span

MAX_KEY = 64 * 1024


def read_key(path: str) -> str:
    """From a file, a pipe such as `<(vault read ...)`, or stdin."""
    try:
        with open(0 if path == "-" else os.path.expanduser(path), "rb") as file:
            data = file.read(MAX_KEY + 1)
    except OSError as error:
        # A key pasted in place of its file's name must not be echoed.
        name = "that file" if "PRIVATE KEY" in path else printable(path)
        raise CommandError(
            f"can't read {name}: {error.strerror}; give the path of a private key", 2
        ) from None
    if len(data) > MAX_KEY:
        raise CommandError(f"{printable(path)} is over {MAX_KEY // 1024} KiB, so it is not a key", 2)
    return decode(data)


def key_fields(source: str, key: str) -> Message:
    return {"source": source, "key": key, "terminal": caller_fields().get("terminal", "")}


@click.command("add-key")
@click.argument("file", required=False, type=click.Path(readable=False, allow_dash=True))
@click.option("--env", "variable", metavar="VAR", help="Read the key from this environment variable.")
@click.option(
    "--lifetime", metavar="D", default="8h", show_default=True, help="How long the daemon keeps it."
)
@config_option
def add_key(file: str | None, variable: str | None, lifetime: str, config: str | None) -> None:
    """Give the daemon a bastion key, in memory only.

    The key comes from FILE, from --env, or else from stdin.
    """
    try:
        seconds = parse_duration(lifetime)
    except ValueError as error:
        raise CommandError(f"--lifetime: {error}", 2) from None
    if variable is None:
        if file is None and sys.stdin.isatty():
            raise click.UsageError("give a FILE or --env VAR")
        fields = key_fields(file or "stdin", read_key(file or "-"))
    elif file:
        raise click.UsageError("give a FILE or --env, not both")
    elif not variable.isidentifier():
        raise CommandError("--env takes the name of a variable, not its value: leave out the $", 2)
    elif not os.environ.get(variable):
        raise CommandError(f"{variable} is empty or not set; export the private key in it", 2)
    else:
        fields = key_fields("$" + variable, decode(os.fsencode(os.environ[variable])))
    reply = ask(config, "add_key", fields | {"lifetime": str(seconds)}, start=True)
    click.echo(f"added {reply['fingerprint']} for {span(seconds)}")
