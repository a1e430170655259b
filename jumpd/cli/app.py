"""The command line, for every command but the fast path of `connect`."""

import os
import sys
import warnings

import click

from jumpd import __version__
from jumpd.cli import (
    add_key,
    check,
    demo,
    doctor,
    forget,
    forward,
    lifecycle,
    login,
    run,
    setup,
    status,
    undo,
    why,
)
from jumpd.cli import connect as fast
from jumpd.cli.shared import config_option, given, tunnel_options
from jumpd.control.client import CommandError, say


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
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


for command in (
    *(
        lifecycle.serve,
        lifecycle.reload,
        lifecycle.restart,
        lifecycle.stop,
        check.check,
        run.run,
        forward.forward,
    ),
    *(
        add_key.add_key,
        undo.keys,
        login.login,
        undo.logout,
        undo.close,
        forget.forget,
        status.status,
        why.why,
        doctor.doctor,
        setup.setup,
        demo.demo,
    ),
):
    jumpd.add_command(command)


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
