"""`jumpd connect --adopt`: keeps the caller's own way to its host, through the daemon or without it."""

import os
import stat
from _collections_abc import Callable

from jumpd.cli.fallback import connect_without_daemon
from jumpd.control import paths, run_folder
from jumpd.control.audience import say_to_parent
from jumpd.control.client import say
from jumpd.control.errors import CommandError, NotServed
from jumpd.control.messages import Message
from jumpd.openssh import arguments as ssh_arguments
from jumpd.openssh.block import BYPASS
from jumpd.openssh.host import SshHost
from jumpd.openssh.query import Query, find_program

_STALE = "run `jumpd setup ssh --install`, which leaves such a host alone"


def adopt(fields: Message, connect: Callable[[Message], int], *, muffled: bool) -> int:
    try:
        program, *arguments = ssh_arguments.of_parent()
    except OSError as error:
        what = f"can't read ssh's command line, so its way to {fields['host']} is unknown: {error.strerror}"
        raise CommandError(f"{what}; run `jumpd setup ssh --uninstall`") from None
    by_ssh = ssh_arguments.is_ssh([program])
    host = SshHost.ask(program, arguments) if by_ssh else _for_library(fields, os.path.basename(program))
    _check(host, fields, by_ssh=by_ssh)
    # A host's own ProxyUseFdpass now applies to us. `ssh -G` hides it beside a ProxyJump, but only
    # under that setting does ssh give a ProxyCommand a socket.
    if (
        by_ssh
        and stat.S_ISSOCK(os.fstat(1).st_mode)
        and (host.jump or host.settings.get("proxyusefdpass") == "yes")
    ):
        fields["fdpass"] = "1"
    if host.settings.get("batchmode") == "yes":
        fields |= {"batch_mode": "1"}
    if host.settings.get("forkafterauthentication") == "yes":
        fields["background"] = "1"
    # Keep half of ssh's ConnectTimeout for connecting without the daemon, should it be stalled.
    if timeout := host.number("connecttimeout"):
        fields["hello_within"] = str(timeout / 2)
    quiet = "quiet" in fields
    try:
        if BYPASS not in os.environ:
            return connect(fields | host.fields())
    except NotServed as reason:
        if str(reason) and not (host.jump or host.command or _is_direct(fields)):
            raise CommandError(
                f"{reason}; to go straight to {host.alias}, set {BYPASS}=1", reason.status
            ) from None
        if str(reason):
            run_folder.note_unwatched(host.alias)
        if str(reason) and not quiet:
            (say_to_parent if muffled else say)(
                f"jumpd: leaving {host.alias} to plain ssh, unsupervised: {reason}"
            )
    return connect_without_daemon(host, fdpass="fdpass" in fields, keepalive=by_ssh)


def _check(host: SshHost, fields: Message, *, by_ssh: bool) -> None:
    """Refuse a host that ssh reads differently behind our ProxyCommand. It is too late to step aside."""
    if (host.host.lower(), host.port) != (fields["host"].lower(), fields["port"]):
        what = f"without jumpd, ssh takes {host.alias} for {host.host} port {host.port}"
        raise CommandError(
            f"{what}, and not {fields['host']} port {fields['port']}, as with CanonicalizeHostname; {_STALE}",
            2,
        )
    if by_ssh and host.master_depends_on_jump(Query(host.program)):
        what = f"{host.alias} would share its ControlPath with any {host.host} behind another bastion"
        raise CommandError(f"{what}; write the ControlPath as ~/.ssh/%r@%n:%p, or {_STALE}", 2)


def _for_library(fields: Message, program: str) -> SshHost:
    """Find the host for paramiko and its like, from the HostName that they give and the block's pattern."""
    from jumpd.cli.ssh_patterns import example, is_wildcard, names_for
    from jumpd.config import load

    try:
        source = load.load(paths.named_config(fields.get("config"))).ssh_config
    except load.ConfigError:
        source = True

    def ask(name: str) -> SshHost:
        file = ["-F", source] if isinstance(source, str) else []
        return SshHost.ask(find_program("ssh") or "ssh", [*file, "-p", fields["port"], "--", name])

    names = [pattern := fields["adopt"]]
    if is_wildcard(pattern):
        names = names_for(pattern, fields["host"], ask(example(pattern)).host)
    for host in map(ask, names):
        if host.block and host.host.lower() == fields["host"].lower():
            return host
    what = f"{program!r} is no ssh, and the ssh_config that jumpd reads has no block for {fields['host']}"
    raise CommandError(
        f"{what}; set `ssh_config` in jumpd's config, or use `jumpd connect --via ROUTE %h %p`", 2
    )


def _is_direct(fields: Message) -> bool:
    """Whether jumpd, too, would have gone straight to a host that has no way of its own."""
    from jumpd.config import load
    from jumpd.core.address import as_reached, parse_target
    from jumpd.openssh.query import text_of

    if "via" in fields or run_folder.find():
        return False
    named = paths.named_config(fields.get("config"))
    try:
        return load.load(named).route_for(as_reached(parse_target(fields["host"], fields["port"]))) is None
    except (load.ConfigError, ValueError):
        return "routes" not in text_of(named or paths.default_config())
