import contextlib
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

from jumpd.cli.own_way import OwnWay
from jumpd.cli.shared import config_option, daemon_state, given, load_config, tunnel_options
from jumpd.config import load
from jumpd.config.files import read_text
from jumpd.config.schema import DEFAULT_SSH, Config, Supervise
from jumpd.control import paths
from jumpd.control.client import CommandError, say
from jumpd.control.launch import LOG_NAME
from jumpd.control.own_way import MARK_TEST
from jumpd.core.liveness import LONGEST_BACKOFF
from jumpd.core.patterns import Pattern
from jumpd.core.routes import parse_hops

ALIVE_INTERVAL = 5
# A vault, JSON, a YAML document that has been ended, or a last line that is unfinished.
_NOT_TO_APPEND_TO = re.compile(r"\A\s*(\$ANSIBLE_VAULT|\{)|^\.\.\.|[^\n]\Z", re.MULTILINE)
TOOLS = ("ssh", "terraform", "packer", "ansible", "systemd", "launchd")
# Where the shipped unit expects jumpd.
UNIT_PROGRAM = "%h/.local/bin/jumpd"


@click.command()
@click.argument("tool", type=click.Choice(TOOLS))
@tunnel_options
@click.option(
    "--hosts", metavar="PATTERN", help="For ssh: the hosts to send through jumpd, by name or HostName."
)
@click.option("--module", is_flag=True, help="For terraform: ordinary values, for a module's inputs.")
@config_option
def setup(tool: str, hosts: str | None, module: bool, config: str | None, **options: str | None) -> None:
    """Print ready config for this installation."""
    if tool in ("systemd", "launchd") and given(options):
        raise CommandError("a service takes its route and timers from the config; set them there", 2)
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
        installation = _Installation(load_config(config), paths.named_config(config), given(options))
        printer = getattr(installation, "terraform_module" if module else tool)
        click.echo(printer(hosts) if tool == "ssh" else printer(), nl=False)
    except ValueError as error:
        raise CommandError(str(error), 2) from None


def _template(name: str) -> str:
    return resources.files("jumpd.cli").joinpath("templates", name).read_text("utf-8")


def _program() -> list[str]:
    """By its full path, since ssh and service managers often have another PATH."""
    beside = os.path.join(os.path.dirname(sys.executable), "jumpd")
    called = shutil.which(sys.argv[0]) if os.path.basename(sys.argv[0]) == "jumpd" else None
    found = called or (beside if os.path.exists(beside) else None)
    return [os.path.abspath(found)] if found else [sys.executable, "-m", "jumpd"]


def _globs(pattern: Pattern) -> list[str]:
    """ssh knows no CIDR, so a network becomes the globs that cover exactly it."""
    sign, value = "!" * pattern.negated, pattern.value
    if isinstance(value, str):
        return [sign + value]
    if value.num_addresses == 1:
        return [sign + str(value.network_address)]
    if value.version == 6:
        raise ValueError(f"ssh has no pattern for {value}; name the hosts, or write a glob")
    octets = max(1, math.ceil(value.prefixlen / 8))
    parts = (str(net.network_address).split(".")[:octets] for net in value.subnets(new_prefix=8 * octets))
    return [sign + ".".join(part + ["*"] * (octets < 4)) for part in parts]


def _host_patterns(hosts: str) -> str:
    if not re.fullmatch(r"[\w.:*?!/, -]*[\w*?][\w.:*?!/, -]*", hosts):
        raise ValueError(f"--hosts: {hosts!r} is not a list of patterns; write it like '10.0.* *.internal'")
    listed = hosts.replace(",", " ").split()
    return ",".join(
        glob for word in listed for glob in (_globs(Pattern.parse(word)) if "/" in word else [word])
    )


def _for_ssh(words: list[str]) -> str:
    """A command as ssh_config takes it."""
    command = shlex.join(words)
    if not command.isprintable():
        raise ValueError(f"{command!r} holds a control character, which ssh_config can't; rename that file")
    return command.replace("%", "%%")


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


def _write_scripts(ssh: list[str]) -> dict[str, str]:
    """Ansible takes a program without arguments, so each set of options gets scripts of its own."""
    name = hashlib.sha256(os.fsencode(shlex.join(ssh))).hexdigest()[:12]
    folder = os.path.join(paths.state_dir(), f"ansible-{name}")
    for one in (paths.state_dir(), folder):
        os.makedirs(one, 0o700, exist_ok=True)
    scripts = {tool: os.path.join(folder, tool) for tool in ("ssh", "scp", "sftp")}
    for tool, path in scripts.items():
        command = ssh if tool == "ssh" else [tool, "-S", scripts["ssh"]]
        # Renamed into place, since a playbook may be running the old one.
        draft = f"{path}.{os.getpid()}"
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o700), "wb") as file:
            file.write(os.fsencode(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n'))
        os.replace(draft, path)
    return scripts


class _Installation:
    def __init__(self, config: Config, named: str | None, options: dict[str, str]) -> None:
        self._config, self._named, self._via = config, named, options.get("via")
        self._overrides = load.tunnel_options(options)
        self._overrides.pop("target_user", None)  # It is checked, but is no setting of [supervise].
        if self._via is not None:
            parse_hops(self._via)
        self._config_flag = ["--config", named] if named else []
        self._flags = self._config_flag + [
            word for key, value in options.items() for word in ("--" + key.replace("_", "-"), value)
        ]

    def _proxy_command(self, *more: str) -> str:
        return _for_ssh([*_program(), "connect", *self._flags, *more]) + " --adopt %n %h %p"

    def _every_setting(self) -> list[Supervise]:
        base = self._config.supervise
        every = [base, *(base.over(route.overrides) for route in self._config.routes)]
        return [one.over(self._overrides) for one in every]

    def _alive_count(self) -> int:
        """ssh must outwait jumpd, which knows the cause and may yet resume, and TCP's pause after a sleep."""
        longest = max(max(one.resume, one.dead_after) for one in self._every_setting())
        return math.ceil(max(longest + 15, LONGEST_BACKOFF + 20) / ALIVE_INTERVAL)

    def _ways(self, exception: str) -> str:
        """Comment lines that say where hosts will go, and so which of them are moved."""
        lines = ["Each host keeps its own ProxyJump or ProxyCommand, also when you change them later."]
        if self._via:
            lines.append(f"A host that has neither now goes via {self._via}.")
        if routes := [route for route in self._config.routes if route.targets]:
            lines.append(f"But a host that one of jumpd's routes matches takes that route{exception}:")
            for route in routes:
                targets = " ".join("!" * one.negated + str(one.value) for one in route.targets)
                lines.append(f"  {targets} via {','.join(map(str, route.ways[0])) or 'direct'}")
        return "\n".join("# " + " ".join(line.splitlines()) for line in lines)

    def _usual_host(self) -> OwnWay | None:
        """What ssh_config says of any host behind a bastion."""
        if source := self._config.ssh_config:
            file = ["-F", source] if isinstance(source, str) else []
            with contextlib.suppress(CommandError):
                return OwnWay("ssh", [*file, "-J", "bastion.invalid", "any.host.of.this.config.invalid"])
        return None

    def _must_decide_early(self, usual: OwnWay | None) -> bool:
        """Whether the block could change a host that jumpd does not carry, by merely applying to it."""
        if any(one.resume for one in self._every_setting()):
            return True  # Its keepalives would let such a host hang for the whole of `resume`.
        return usual is not None and (
            usual.settings.get("canonicalizehostname") == "true"
            or usual.settings.get("nohostauthenticationforlocalhost") == "yes"
            or usual.control_path_needs_jump
        )

    def ssh(self, hosts: str | None) -> str:
        if hosts is not None:
            patterns = _host_patterns(hosts)
        else:
            named = self._config.route_named(self._via or "")
            patterns = ",".join(glob for one in (named.targets if named else ()) for glob in _globs(one))
        criteria = f'!exec "{MARK_TEST}"'
        usual = self._usual_host()
        if usual and usual.control_path_needs_jump:
            say(
                "jumpd: hosts with a ProxyJump will stay unsupervised, since your ControlPath depends on it "
                "(%C or %j); write it as ~/.ssh/%r@%n:%p, and print this block again"
            )
        if patterns or self._must_decide_early(usual):
            # `Match host` can't do this: at the top of the file, no HostName has been read yet.
            match = _for_ssh(["exec", *_program(), "adopt", "match", patterns or "*"])
            match += " %n" + (" " + _for_ssh([self._named]) if self._named else "")
            if '"' in match:
                raise ValueError(f"`Match exec` can't hold the quotes in {match!r}; rename that file")
            criteria += f' exec "{match}"'
        return Template(_template("ssh_config")).substitute(
            ways=self._ways(""),
            criteria=criteria,
            command=self._proxy_command(*(["--hosts", patterns] if hosts and patterns != "*" else [])),
            interval=ALIVE_INTERVAL,
            count=self._alive_count(),
        )

    def ansible(self) -> str:
        # Longer than jumpd's own deadlines, so that its cause arrives before a bare timeout.
        timeout = max(math.ceil(one.wait + 2 * one.connect_timeout + 14) for one in self._every_setting())
        settings = (
            f"ConnectTimeout={timeout}",
            f"ProxyCommand={self._proxy_command()}",
            f"ServerAliveInterval={ALIVE_INTERVAL}",
            f"ServerAliveCountMax={self._alive_count()}",
        )
        arguments = [word for setting in settings for word in ("-o", setting)]
        config = [self._named] if self._named else []
        scripts = _write_scripts([*_program(), "adopt", "ssh", *config, *arguments, "--"])
        return Template(_template("ansible.yml")).substitute(
            {tool: _yaml(path) for tool, path in scripts.items()},
            ways=self._ways(", unless a variable sets its proxy"),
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
