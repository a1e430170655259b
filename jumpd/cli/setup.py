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
from jumpd.config import load
from jumpd.config.schema import DEFAULT_SSH, Config
from jumpd.control import paths
from jumpd.control.client import CommandError
from jumpd.control.launch import LOG_NAME
from jumpd.core.patterns import Pattern
from jumpd.core.routes import parse_hops

ALIVE_INTERVAL = 5
TOOLS = ("ssh", "terraform", "packer", "ansible", "systemd", "launchd")
# Where the shipped unit expects jumpd.
UNIT_PROGRAM = "%h/.local/bin/jumpd"


@click.command()
@click.argument("tool", type=click.Choice(TOOLS))
@tunnel_options
@click.option("--hosts", metavar="PATTERN", help="For ssh: the hosts to send through jumpd.")
@config_option
def setup(tool: str, hosts: str | None, config: str | None, **options: str | None) -> None:
    """Print ready config for this installation."""
    if tool in ("systemd", "launchd") and given(options):
        raise CommandError("a service takes its route and timers from the config; set them there", 2)
    try:
        installation = _Installation(load_config(config), paths.named_config(config), given(options))
        click.echo(installation.ssh(hosts) if tool == "ssh" else getattr(installation, tool)(), nl=False)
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
        raise ValueError(f"ssh has no pattern for {value}; name the hosts with --hosts")
    octets = max(1, math.ceil(value.prefixlen / 8))
    parts = (str(net.network_address).split(".")[:octets] for net in value.subnets(new_prefix=8 * octets))
    return [sign + ".".join(part + ["*"] * (octets < 4)) for part in parts]


class _Installation:
    def __init__(self, config: Config, named: str | None, options: dict[str, str]) -> None:
        self._config, self._named, self._via = config, named, options.get("via")
        self._overrides = load.tunnel_options(options)
        if self._via is not None:
            parse_hops(self._via)
        self._config_flag = ["--config", named] if named else []
        self._flags = self._config_flag + [
            word for key, value in options.items() for word in ("--" + key.replace("_", "-"), value)
        ]

    def _proxy_command(self) -> str:
        return shlex.join([*_program(), "connect", *self._flags]).replace("%", "%%") + " %h %p"

    def _alive_count(self) -> int:
        """ssh must outwait jumpd, which knows the cause and may yet resume."""
        base = self._config.supervise
        every = [base, *(base.over(route.overrides) for route in self._config.routes)]
        longest = max(max(s.resume, s.dead_after) for s in (one.over(self._overrides) for one in every))
        return math.ceil((longest + 15) / ALIVE_INTERVAL)

    def ssh(self, hosts: str | None) -> str:
        if hosts is None:
            named = self._config.route_named(self._via or "")
            routes = [named] if named else [] if self._via else self._config.routes
            # One route's exception may be another's target, so exceptions count only for a single route.
            patterns = [p for route in routes for p in route.targets if len(routes) == 1 or not p.negated]
            words = list(dict.fromkeys(glob for pattern in patterns for glob in _globs(pattern))) or ["*"]
        elif not re.fullmatch(r"[\w.:*?!/, -]*[\w*?][\w.:*?!/, -]*", hosts):
            raise ValueError(
                f"--hosts: {hosts!r} is not a list of patterns; write it like '10.0.* *.internal'"
            )
        else:
            listed = hosts.replace(",", " ").split()
            words = [
                glob for word in listed for glob in (_globs(Pattern.parse(word)) if "/" in word else [word])
            ]
        return Template(_template("ssh_config")).substitute(
            hosts=" ".join(words),
            command=self._proxy_command(),
            interval=ALIVE_INTERVAL,
            count=self._alive_count(),
        )

    def ansible(self) -> str:
        settings = (
            f"ProxyCommand={self._proxy_command()}",
            f"ServerAliveInterval={ALIVE_INTERVAL}",
            f"ServerAliveCountMax={self._alive_count()}",
        )
        arguments = shlex.join(word for setting in settings for word in ("-o", setting))
        patience = self._config.supervise.over(self._overrides)
        timeout = math.ceil(patience.wait + 2 * patience.connect_timeout + 14)
        return Template(_template("ansible.yml")).substitute(arguments=arguments, timeout=timeout)

    def _listener(self, name: str) -> str:
        address = self._config.listen.ssh or DEFAULT_SSH
        via = "+".join(map(str, parse_hops(self._via))) or "direct" if self._via else None
        state = daemon_state(self._named)
        return Template(_template(name)).safe_substitute(
            run=shlex.join([*_program(), "run", *self._flags, "--"]),
            host={"0.0.0.0": "127.0.0.1", "::": "::1"}.get(address.host, address.host),
            port=address.port,
            user=f"via={via}" if via else "jumpd",
            key_file=shlex.quote(os.path.join(state, "client_key")),
            certificate_file=shlex.quote(os.path.join(state, "client_key-cert.pub")),
            host_key_file=shlex.quote(os.path.join(state, "host_key.pub")),
        )

    def terraform(self) -> str:
        return self._listener("jumpd.tf")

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
            "KeepAlive": {"SuccessfulExit": False},
            "ExitTimeOut": math.ceil(self._config.limits.drain) + 10,
            "StandardErrorPath": os.path.expanduser(f"~/Library/Logs/jumpd-{LOG_NAME}"),
        }
        return plistlib.dumps(job).decode()
