import hashlib
import json
import math
import os
import plistlib
import re
import shlex
import shutil
import sys
from importlib import resources
from string import Template

import click

from jumpd.cli.shared import config_option, daemon_state, given, load_config, tunnel_options
from jumpd.cli.ssh_settings import SshSettings, write_stand_ins
from jumpd.config.files import read_text
from jumpd.config.schema import DEFAULT_SSH, Config
from jumpd.control import paths
from jumpd.control.client import CommandError, say
from jumpd.control.launch import LOG_NAME
from jumpd.core.routes import parse_hops
from jumpd.openssh.query import text_of

# Files that YAML can't be appended to: a vault, JSON, an ended document, or one with no final newline.
_NOT_TO_APPEND_TO = re.compile(r"\A\s*(\$ANSIBLE_VAULT|\{)|^\.\.\.|[^\n]\Z", re.MULTILINE)
TOOLS = ("ssh", "terraform", "packer", "ansible", "systemd", "launchd")
# Where the shipped unit expects jumpd.
UNIT_PROGRAM = "%h/.local/bin/jumpd"


@click.command()
@click.argument("tool", type=click.Choice(TOOLS))
@tunnel_options
@click.option("--hosts", metavar="PATTERN", help="For ssh: further hosts to take, by name or HostName.")
@click.option(
    "--install", is_flag=True, help="For ssh: put the block in ssh_config, in place of any earlier one."
)
@click.option("--uninstall", is_flag=True, help="For ssh: take the block out of ssh_config.")
@click.option("--module", is_flag=True, help="For terraform: ordinary values, for a module's inputs.")
@config_option
def setup(
    tool: str,
    hosts: str | None,
    module: bool,
    install: bool,
    uninstall: bool,
    config: str | None,
    **options: str | None,
) -> None:
    """Print ready config for this installation."""
    if tool in ("systemd", "launchd") and given(options):
        raise CommandError("a service takes its route and timers from the config; set them there", 2)
    if (install or uninstall) and (tool != "ssh" or install == uninstall):
        raise CommandError("--install and --uninstall are only for `setup ssh`, and one at a time", 2)
    if module and tool != "terraform":
        raise CommandError("--module is only for `setup terraform`; leave it out", 2)
    if module and set(given(options)) - {"via"}:
        raise CommandError(
            "--module uses a running daemon, which takes its timers and helper from the config", 2
        )
    for value in (*given(options).values(), hosts or "", paths.named_config(config) or "", paths.state_dir()):
        if not value.isprintable():
            raise CommandError(f"{value[:80]!r} holds a control character; leave that out", 2)
    try:
        if uninstall:
            _uninstall(config)
            return
        installation = _Installation(load_config(config), paths.named_config(config), given(options))
        if tool == "ssh":
            installation.ssh(hosts, install=install)
        else:
            click.echo(getattr(installation, "terraform_module" if module else tool)(), nl=False)
    except ValueError as error:
        raise CommandError(str(error), 2) from None


def _uninstall(config: str | None) -> None:
    from jumpd.cli import ssh_install

    try:
        loaded = load_config(config)
    except CommandError as error:  # A bad config is a reason to uninstall, and must not prevent it.
        if "ssh_config" in text_of(paths.named_config(config) or paths.default_config()):
            raise error from None
        loaded = Config("")
    for line in ssh_install.put(loaded, ""):
        say(f"jumpd: {line}")


def _template(name: str) -> str:
    return resources.files("jumpd.cli").joinpath("templates", name).read_text("utf-8")


def _program() -> list[str]:
    """By its full path, since ssh and service managers often have another PATH."""
    beside = os.path.join(os.path.dirname(sys.executable), "jumpd")
    called = shutil.which(sys.argv[0]) if os.path.basename(sys.argv[0]) == "jumpd" else None
    found = called or (beside if os.path.exists(beside) else None)
    return [os.path.abspath(found)] if found else [sys.executable, "-m", "jumpd"]


def _hcl(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("${", "$${").replace("%{", "%%{")


def _yaml(text: str) -> str:
    """Ansible would run braces in a plain string as a template."""
    return "!unsafe " * ("{" in text) + json.dumps(text, ensure_ascii=False)


def _ansible_place() -> str:
    """Where the variables go in this folder's project. Ansible reads only the first of these that exists."""
    folder = "group_vars/all"
    files = [
        path for path in (folder + end for end in ("", ".yml", ".yaml", ".json")) if os.path.isfile(path)
    ]
    move = f"move {files[0]} into the folder {folder}/, which would otherwise hide it" if files else ""
    if os.path.isdir(folder):
        if files:
            say(f"jumpd: Ansible ignores {files[0]} in this project; {move}")
        return f"Save this as {folder}/jumpd.yml"
    if files and _NOT_TO_APPEND_TO.search(read_text(files[0])):
        return f"First {move}. Then save this as {folder}/jumpd.yml"
    return f"Append this to {files[0] if files else folder + '.yml'}"


class _Installation:
    def __init__(self, config: Config, named: str | None, options: dict[str, str]) -> None:
        self._config, self._named, self._via = config, named, options.get("via")
        self._ssh = SshSettings(_program(), config, named, options)
        self._config_flag, self._flags = ["--config", named] if named else [], self._ssh.flags()

    def ssh(self, hosts: str | None, *, install: bool) -> None:
        from jumpd.cli import ssh_block, ssh_install

        block = ssh_block.Block(self._config, self._ssh, hosts)
        text = block.text()
        for line in (*block.report(), *(ssh_install.put(self._config, text) if install else ())):
            say(f"jumpd: {line}")
        if not install:
            click.echo(text, nl=False)

    def ansible(self) -> str:
        """Ansible takes a program without arguments, so each set of options gets scripts of its own."""
        command, arguments = self._ssh.stand_in()
        name = hashlib.sha256(os.fsencode(shlex.join(command))).hexdigest()[:12]
        os.makedirs(paths.state_dir(), 0o700, exist_ok=True)
        scripts = write_stand_ins(os.path.join(paths.state_dir(), f"ansible-{name}"), command)
        return Template(_template("ansible.yml")).substitute(
            {tool: _yaml(path) for tool, path in scripts.items()},
            ways=self._ssh.moves(", unless a variable sets its proxy"),
            arguments=shlex.join(arguments),
            place=_ansible_place(),
        )

    def _listener(self, name: str) -> str:
        address = self._config.listen.ssh or DEFAULT_SSH
        via = "+".join(map(str, parse_hops(self._via))) or "direct" if self._via else None
        state = daemon_state(self._named)
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address.host, address.host)
        user = f"via={via}" if via else "jumpd"
        files = {
            "key_file": os.path.join(state, "client_key"),
            "certificate_file": os.path.join(state, "client_key-cert.pub"),
            "host_key_file": os.path.join(state, "host_key.pub"),
        }
        return Template(_template(name)).safe_substitute(
            {key: shlex.quote(path) for key, path in files.items()}
            | {f"hcl_{key}": _hcl(text) for key, text in (files | {"host": host, "user": user}).items()},
            run=shlex.join([*_program(), "run", *self._flags, "--"]),
            host=host,
            port=address.port,
            user=shlex.quote(user),
        )

    def terraform(self) -> str:
        return self._listener("jumpd.tf")

    def terraform_module(self) -> str:
        if not (self._config.listen.ssh and self._config.listen.ssh.port):
            raise ValueError(f'--module needs a fixed port; set listen.ssh = "{DEFAULT_SSH}" in the config')
        return self._listener("jumpd_module.tf")

    def packer(self) -> str:
        return self._listener("jumpd.pkr.hcl")

    def _service_environment(self) -> dict[str, str]:
        """A service has no shell's PATH, and must find the same files as this shell does."""
        names = ("PATH", "JUMPD_SOCKET", "JUMPD_STATE_DIR", "XDG_CONFIG_HOME", "XDG_STATE_HOME")
        return {name: os.environ[name] for name in names if os.environ.get(name)}

    def systemd(self) -> str:
        def word(text: str) -> str:
            text = text.replace("%", "%%")
            escaped = text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n")
            return text if re.fullmatch(r"[\w%/.:=@+-]+", text) else f'"{escaped}"'

        program = " ".join(word(part).replace("$", "$$") for part in _program() + self._config_flag)
        lines = "".join(
            f"Environment={word(f'{name}={value}')}\n" for name, value in self._service_environment().items()
        )
        return (
            _template("jumpd.service")
            .replace(UNIT_PROGRAM, program)
            .replace("ExecStart=", lines + "ExecStart=")
        )

    def launchd(self) -> str:
        job = {
            "Label": "jumpd",
            "ProgramArguments": [*_program(), "serve", *self._config_flag],
            "EnvironmentVariables": self._service_environment(),
            "RunAtLoad": True,
            # The daemon that `jumpd restart` starts must outlive the one that launchd did.
            "AbandonProcessGroup": True,
            "KeepAlive": {"SuccessfulExit": False},
            "ExitTimeOut": math.ceil(self._config.limits.drain) + 10,
            "StandardErrorPath": os.path.expanduser(f"~/Library/Logs/jumpd-{LOG_NAME}"),
        }
        return plistlib.dumps(job).decode()
