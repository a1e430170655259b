import re
import shutil
import sys

import click

from jumpd.cli.own_way import OwnWay, proxy_command
from jumpd.cli.shared import config_option, console, given, load_config, tunnel_options
from jumpd.config.schema import Config
from jumpd.control.client import caller_fields
from jumpd.control.finder import reach
from jumpd.control.messages import Message
from jumpd.core.address import parse_port
from jumpd.core.routes import parse_alias

_STYLES = {"ok": "green", "note": "yellow", "failed": "bold red"}
_OURS = re.compile(r"\bjumpd\b.* connect\b(.*)")
_OPTION = re.compile(r""" --(via|dead-after|resume|helper|target-user)[ =]['"]?([^\s'"]+)""")


def _follow_alias(config: Config, fields: Message) -> Message:
    """The fields, with what ssh_config says of the host: its HostName, its Port and its own way."""
    if "host" not in fields or not config.ssh_config or not shutil.which("ssh"):
        return fields
    try:
        alias = parse_alias(fields["host"])
        port = ["-p", str(parse_port(fields["port"]))] if "port" in fields else []
    except ValueError:
        return fields  # The daemon says what is wrong with them.
    file = ["-F", config.ssh_config] if isinstance(config.ssh_config, str) else []
    arguments = [*file, *port, "--", alias]
    own = OwnWay("ssh", arguments)
    fields = fields | {"host": own.host, "port": own.port}
    has_own_way = own.jump or own.command or own.host != alias.lower()
    if has_own_way and "via" not in fields and not _OURS.search(own.command):
        fields |= own.fields()
    return _options_in(proxy_command("ssh", arguments)) | fields


def _options_in(command: str) -> Message:
    """The tunnel's options in a ProxyCommand of `jumpd connect`."""
    ours = _OURS.search(command)
    found = _OPTION.findall(ours[1]) if ours else []
    return {name.replace("-", "_"): value for name, value in found}


@click.command()
@tunnel_options
@config_option
@click.argument("host", required=False)
@click.argument("port", required=False)
def doctor(config: str | None, **fields: str | None) -> None:
    """Try the set-up hop by hop, from inside the daemon.

    HOST may be an ssh_config alias. Its HostName, Port and ProxyJump are then followed.
    """
    from rich.text import Text

    request = _follow_alias(load_config(config), given(fields))
    session, screen = reach(config, start=True), console()
    session.request("doctor", request | caller_fields())
    failed = False
    blind: dict[str, None] = {}
    while (message := session.receive())["kind"] != "done":
        if message["kind"] == "step":
            result = message["result"]
            failed |= result == "failed"
            step = f"{message['name']:<8} {float(message['seconds']) * 1000:6.0f} ms  {message['detail']}"
            screen.print(Text(f"{result:<6}", _STYLES.get(result, "")), step, soft_wrap=True)
        elif message["kind"] == "blind":
            blind[message["text"]] = None
    if blind:
        screen.print("\nWhat this set-up would not notice, or not survive:")
        for text in blind:
            screen.print(f"  - {text}", soft_wrap=True)
    sys.exit(failed)
