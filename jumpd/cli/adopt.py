"""`jumpd adopt`, which only what `jumpd setup` prints runs. It decides before ssh has chosen a proxy.

jumpd adopt match PATTERNS ALIAS [CONFIG]     for `Match exec`: exit 0 if the block is to apply
jumpd adopt ssh [CONFIG] -o SETTING... -- ARGUMENTS...     for Ansible: run ssh, through jumpd
"""

import os
import sys

from jumpd.cli import ssh_args
from jumpd.cli.own_way import OwnWay
from jumpd.control.client import say
from jumpd.control.errors import CommandError

# For a host that is left to ssh and has no keepalive of its own. 140 s outlasts TCP's longest back-off.
_KEEPALIVE = [("o", "ServerAliveInterval=5"), ("o", "ServerAliveCountMax=28")]


def main(arguments: list[str]) -> None:
    try:
        match arguments:
            case ["match", patterns, alias, *config] if len(config) <= 1:
                os._exit(0 if _applies(patterns, alias, config) else 1)
            case ["ssh", *rest] if "--" in rest:
                ours, config = ssh_args.split(rest[: rest.index("--")])
                _run_ssh(ours, config, rest[rest.index("--") + 1 :])
        raise CommandError("`adopt` is only for what `jumpd setup ssh` and `setup ansible` print", 2)
    except CommandError as error:
        say(f"jumpd: {error}")
        sys.exit(error.status)


def _applies(patterns: str, alias: str, config: list[str]) -> bool:
    try:
        own = OwnWay.of_caller(alias)
    except CommandError:
        return False  # The caller goes on as if there were no block, and reports any fault itself.
    return _covers(patterns, (own.alias, own.host)) and _carried(own, config)


def _covers(patterns: str, names: tuple[str, ...]) -> bool:
    if patterns == "*":
        return True
    from fnmatch import fnmatchcase

    hits = [
        word
        for word in patterns.lower().split(",")
        if any(fnmatchcase(name.lower(), word.removeprefix("!")) for name in names)
    ]
    return bool(hits) and not any(word.startswith("!") for word in hits)


def _carried(own: OwnWay, config: list[str]) -> bool:
    """False for a host that would only be handed back to ssh, which then keeps its own keepalives too."""
    if own.needs_plain_ssh or own.control_path_needs_jump:
        return False
    if not own.command or own.hops():
        return True
    from jumpd.config import load
    from jumpd.control import paths
    from jumpd.core.address import parse_target

    try:
        loaded = load.load(paths.named_config(config[0] if config else None))
        routed = loaded.route_for(parse_target(own.host, own.port)) is not None
    except (load.ConfigError, ValueError):
        return False
    return routed and own.fields().get("own.beats") != "routes"


def _is_shorter(option: ssh_args.Option, own: OwnWay) -> bool:
    """Our ConnectTimeout only ever lengthens the user's."""
    ours, theirs = (option[1] or "").removeprefix("ConnectTimeout="), own.settings.get("connecttimeout", "")
    return ours.isdigit() and theirs.isdigit() and int(ours) < int(theirs)


def _run_ssh(ours: list[ssh_args.Option], config: list[str], arguments: list[str]) -> None:
    """ssh keeps the first value of a setting, so ours go first. `connect` finds the others behind them."""
    options, places = ssh_args.split(arguments)
    try:
        own = None if ssh_args.last(options, "O") else OwnWay("ssh", arguments)
    except CommandError:
        own = None
    if own and _carried(own, config):
        # ssh refuses -J after a ProxyCommand, but passes over the same thing as a setting.
        theirs = [
            ("o", f"ProxyJump={value}") if letter == "J" else (letter, value) for letter, value in options
        ]
        arguments = ssh_args.join([one for one in ours if not _is_shorter(one, own)] + theirs, places)
    elif own and own.settings.get("serveraliveinterval") == "0":
        arguments = ssh_args.join([*_KEEPALIVE, *options], places)
    try:
        os.execvp("ssh", ["ssh", *arguments])
    except OSError as error:
        raise CommandError(f"can't run ssh: {error.strerror}; check PATH", 255) from None
