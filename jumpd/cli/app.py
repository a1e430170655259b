"""The command line, for every command but the fast path of `connect`."""

import importlib
import os
import sys
import warnings

import click

from jumpd import __version__
from jumpd.cli import connect as fast
from jumpd.cli.shared import config_option, given, tunnel_options
from jumpd.control.client import CommandError, say

# Each command and its module, under the heading that --help gives it.
JOBS = {
    "Carry connections": {"run": "run", "connect": "", "forward": "forward"},
    "Set up": {"setup": "setup", "check": "check", "demo": "demo", "completion": ""},
    "Find out what happened": {"status": "status", "why": "why", "doctor": "doctor"},
    "Log in": {
        "login": "login",
        "logout": "teardown",
        "add-key": "add_key",
        "keys": "teardown",
        "forget": "forget",
    },
    "Manage the daemon": {
        **dict.fromkeys(("serve", "reload", "restart", "stop"), "lifecycle"),
        "close": "teardown",
    },
}
MODULES = {name: module for commands in JOBS.values() for name, module in commands.items()}


class Commands(click.Group):
    """Imports only the command that is run."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if module := MODULES.get(cmd_name):
            self.add_command(
                getattr(importlib.import_module(f"jumpd.cli.{module}"), cmd_name.replace("-", "_"))
            )
        elif module is None:  # Load them all, so that click can suggest the nearest name.
            for name in MODULES:
                self.get_command(ctx, name)
        return self.commands.get(cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for job, names in JOBS.items():
            commands = filter(None, (self.get_command(ctx, name) for name in names))
            with formatter.section(job):
                formatter.write_dl([(f"{one.name:10}", one.get_short_help_str(64)) for one in commands])


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="jumpd %(version)s")
@config_option
def jumpd(config: str | None) -> None:
    """A local SSH jump host that never hangs."""


@jumpd.command()
@tunnel_options
@click.option("--adopt", metavar="ALIAS", help="For `setup ssh`: keep the way that ssh has to ALIAS.")
@click.option("--hosts", hidden=True)
@click.option("--quiet", flag_value="1", default=None, help="Print no notices, only the final cause.")
@click.option("--fdpass", flag_value="1", default=None, help="Pass ssh a socket, for ProxyUseFdpass.")
@config_option
@click.argument("host")
@click.argument("port", required=False)
def connect(**fields: str | None) -> None:
    """Carry one tunnel on stdin and stdout.

    For `ProxyCommand jumpd connect %h %p`. It starts a daemon if none is running.
    """
    sys.exit(fast.connect(given(fields)))


@jumpd.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@config_option
def completion(shell: str, config: str | None) -> None:
    """Print a shell's completion script."""
    from click.shell_completion import get_completion_class

    kind = get_completion_class(shell)
    assert kind is not None
    click.echo(kind(jumpd, {}, "jumpd", "_JUMPD_COMPLETE").source())


def main() -> None:
    warnings.simplefilter("ignore")  # Importing asyncssh warns of cryptography's deprecations.
    try:
        jumpd(prog_name="jumpd")
    except CommandError as error:
        say(f"jumpd: {error}")
        sys.exit(error.status)
    except OSError as error:
        say(f"jumpd: {error.filename or 'the system refused'}: {error.strerror or error}")
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python would complain again at its last flush.
        sys.exit(1)
