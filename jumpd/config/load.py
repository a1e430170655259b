"""Turns the config file into values, or into one error that names the file, the key and the fix."""

import itertools
import os
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from jumpd.config.files import read_text
from jumpd.config.schema import NO_HOLD_ON_DIRECT, Bastion, Config, Forward, Limits, Listen, Route, Supervise
from jumpd.config.shadows import shadowed
from jumpd.control import paths
from jumpd.core.address import Address, parse_address, parse_listen, parse_port
from jumpd.core.durations import parse_duration
from jumpd.core.patterns import Pattern
from jumpd.core.routes import DIRECT, DYNAMIC, Hops, parse_alias, parse_hops
from jumpd.core.text import nearest, printable

MAX_CONFIG = 1 << 20
MAX_LINKS = 64
MAX_SHADOWS = 100
RESERVED = (DIRECT, DYNAMIC)
TERRAFORM_PATIENCE = 100.0

T = TypeVar("T")
Reader = Callable[[Any], Any]


class ConfigError(Exception):
    pass


def load(named: str | None) -> Config:
    """Load the named file, or the default one, which need not exist."""
    path = named or paths.default_config()
    try:
        document = tomllib.loads(read_text(path, MAX_CONFIG))
        return _Loader(path).config(document)
    except OSError as error:
        if isinstance(error, FileNotFoundError) and not named:
            return Config(path)
        problem = f"can't be read: {error.strerror}; check the path"
    except tomllib.TOMLDecodeError as error:
        problem = f'is not valid TOML: {error}; text needs plain "quotes", and each key may stand once'
    except (ConfigError, ValueError, RecursionError) as error:
        problem = str(error)
    raise ConfigError(printable(f"{path}: {problem}", 1000))


TERRAFORM_NOTE = "Terraform gives up by itself at 120 s; other clients can use all of resume"


def warnings(config: Config) -> list[str]:
    """What is allowed, but probably not meant."""
    found = list(itertools.islice(shadowed(config.routes), MAX_SHADOWS))
    places = [("supervise", config.supervise)]
    places += [(f"route {r.label}", config.supervise.over(r.overrides)) for r in config.routes if r.overrides]
    for place, settings in places:
        if settings.resume > TERRAFORM_PATIENCE:
            found.append(f"{place}: {TERRAFORM_NOTE}")
        if "dials" in config.limits.explicit and (settings.links or 0) > config.limits.dials:
            found.append(
                f"{place}: only {config.limits.dials} of the {settings.links} links can open in half a "
                "minute; remove limits.dials if the bastion does not limit new connections"
            )
    for route in config.routes:
        if () in route.ways and config.supervise.over(route.overrides).resume_needs_target_helper:
            found.append(f"route {route.label}: {NO_HOLD_ON_DIRECT}")
    hosts = {hop.host.lower() for route in config.routes for hops in route.ways for hop in hops}
    for host in sorted(hosts - set(config.bastions)):
        if "." not in host and (guess := nearest(host, set(config.bastions) - hosts)):
            found.append(f"a route goes through {host}, which is not in [bastions]; did you mean {guess}?")
    files = [("listen.authorized_keys", path) for path in config.listen.authorized_keys]
    for bastion in config.bastions.values():
        files += [(f"bastions.{bastion.name}.identity_files", path) for path in bastion.identity_files or ()]
    found += [f"{key}: {path} does not exist yet" for key, path in files if not os.path.exists(path)]
    found += [
        f"the forward on {forward.listen} has no login, and anyone who can reach it may use it"
        for forward in config.forwards
        if forward.allow == "all"
    ]
    return found


def _text(value: Any) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError(f'{value!r:.60} is not usable; write some text in "quotes"')
    return value.strip()


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{value!r:.60} is not true or false; write one of those, without quotes")
    return value


def _count(value: Any) -> int:
    if type(value) is not int or value < 1:
        raise ValueError(f"{value!r:.60} is not a count; write a whole number from 1")
    return value


def _links(value: Any) -> int | None:
    if value != "auto" and not (type(value) is int and 1 <= value <= MAX_LINKS):
        raise ValueError(f'{value!r:.60} is not "auto", or a count of at most {MAX_LINKS}')
    return None if value == "auto" else value


def _choice(*choices: str) -> Callable[[Any], str]:
    def read(value: Any) -> str:
        if not isinstance(value, str) or value.lower() not in choices:
            raise ValueError(f"{value!r:.60} is not known; use " + " or ".join(f'"{c}"' for c in choices))
        return value.lower()

    return read


def _or_false(read: Callable[[Any], T]) -> Callable[[Any], T | None]:
    return lambda value: None if value is False else read(value)


def _many(read: Callable[[Any], T]) -> Callable[[Any], tuple[T, ...]]:
    return lambda value: tuple(map(read, value if isinstance(value, list) else [value]))


def _at_least(least: float) -> Callable[[Any], float]:
    def read(value: Any) -> float:
        if (seconds := parse_duration(value)) < least:
            raise ValueError(f"{value!r} is too short; use at least {least * 1000:.0f}ms")
        return seconds

    return read


def _bind(value: Any) -> Address:
    return parse_listen(str(value) if type(value) is int else _text(value))


def _name(value: Any) -> str:
    name = _text(value).lower()
    if name in RESERVED:
        raise ValueError(f"{name!r} is reserved; choose another name")
    if not re.fullmatch(r"[a-z0-9_][a-z0-9_.-]{0,63}", name):
        raise ValueError(f"{name!r:.80} is not a name; use up to 64 letters, digits, '.', '-' and '_'")
    return name


def _user(value: Any) -> str:
    if not re.fullmatch(r"[^-\s'\"`;|&<>(){}][^'\"`;|&<>(){}]{0,127}", user := _text(value)) or "$(" in user:
        raise ValueError(f"{user!r:.80} is not a user name; leave out quotes and shell characters")
    if not user.isprintable():
        raise ValueError(f"{user!r:.80} is not a user name; leave out control characters")
    return user


def _way(value: Any) -> Hops:
    return parse_hops(_text(value))


def _via(value: Any) -> str:
    _way(value)
    return _text(value)


def _env(value: Any) -> tuple[tuple[str, str], ...]:
    usable = isinstance(value, dict) and all(
        re.fullmatch(r"\w+", name) and isinstance(text, str) and "\0" not in text
        for name, text in value.items()
    )
    if not usable:
        raise ValueError('this is not a table of text; write it like { AWS_PROFILE = "prod" }')
    return tuple(sorted(value.items()))


_login = _choice("auto", "jumpd", "ssh")

SUPERVISE: dict[str, Reader] = {
    "keepalive_interval": _at_least(0.05),
    "dead_after": _at_least(0.5),
    "connect_timeout": _at_least(0.1),
    "wait": parse_duration,
    "probe": _flag,
    "helper": _or_false(_choice("bastion", "target")),
    "resume": parse_duration,
    "link_idle": _at_least(0.5),
    "links": _links,
}
LIMITS: dict[str, Reader] = {
    "tunnels": _count,
    "unauthenticated": _count,
    "dials": _count,
    "drain": parse_duration,
    "idle_exit": _at_least(0.5),
}


def tunnel_options(given: Mapping[str, str | None]) -> dict[str, float | str]:
    """Read the OPTIONS of a command, apart from `--via`."""
    options, readers = {}, SUPERVISE | {"target_user": _user}
    for key in ("dead_after", "wait", "resume", "helper", "target_user"):
        if (text := given.get(key)) is not None:
            try:
                options[key] = readers[key](text)
            except ValueError as error:
                raise ValueError(f"--{key.replace('_', '-')}: {error}") from None
    return options


def _table(where: str, table: Any, readers: Mapping[str, Reader]) -> dict[str, Any]:
    if not isinstance(table, dict):
        raise ConfigError(f"{where}: this must be a table; start it with [{where}] and put its keys below")
    values = {}
    for key, value in table.items():
        path = f"{where}.{key}" if where else key
        if key not in readers:
            if guess := nearest(key, readers):
                fix = f"did you mean {guess!r}?"
            elif key in SUPERVISE:
                fix = "it belongs under [supervise] or in a route"
            elif key in ("ssh_config", "login"):
                fix = "it belongs at the top, before the first table"
            else:
                fix = "the keys here are " + ", ".join(readers)
            raise ConfigError(f"{path}: unknown key; {fix}")
        try:
            values[key] = readers[key](value)
        except ValueError as error:
            raise ConfigError(f"{path}: {error}") from None
    return values


def _entries(key: str, value: Any) -> list[tuple[str, Any]]:
    if not isinstance(value, list) or not all(isinstance(entry, dict) for entry in value):
        raise ConfigError(f"{key}: start each entry with [[{key}]], in double brackets")
    return [(f"{key}[{number}]", entry) for number, entry in enumerate(value, 1)]


def _require(where: str, values: Mapping[str, Any], key: str, example: str) -> None:
    if key not in values:
        raise ConfigError(f"{where}.{key}: missing; add it, like {key} = {example}")


def _check_timers(where: str, settings: Supervise, given: Mapping[str, Any]) -> None:
    if "keepalive_interval" in given and settings.keepalive_interval >= settings.dead_after:
        raise ConfigError(f"{where}.keepalive_interval: must be shorter than dead_after; lower it")


class _Loader:
    """The readers that need the file's folder."""

    def __init__(self, path: str) -> None:
        self._file = path

    def _path(self, value: Any) -> str:
        return os.path.normpath(os.path.join(os.path.dirname(self._file), os.path.expanduser(_text(value))))

    def _ssh_config(self, value: Any) -> str | bool:
        if isinstance(value, bool):
            return value
        if not os.path.exists(path := self._path(value)):
            raise ValueError(f"{path} does not exist; correct the path, or write false for none")
        return path

    def config(self, document: dict[str, Any]) -> Config:
        readers: dict[str, Reader] = {
            "ssh_config": self._ssh_config,
            "login": _login,
            "listen": self._listen,
            "supervise": lambda table: Supervise().over(_table("supervise", table, SUPERVISE)),
            "limits": lambda table: Limits(**_table("limits", table, LIMITS), explicit=frozenset(table)),
            "bastions": self._bastions,
            "routes": self._routes,
            "forwards": self._forwards,
        }
        config = Config(self._file, exists=True, **_table("", document, readers))
        _check_timers("supervise", config.supervise, document.get("supervise", {}))
        for number, route in enumerate(config.routes, 1):
            _check_timers(f"routes[{number}]", config.supervise.over(route.overrides), route.overrides)
        return config

    def _listen(self, table: Any) -> Listen:
        readers: dict[str, Reader] = {
            "ssh": _or_false(_bind),
            "metrics": _or_false(_bind),
            "proxy": _or_false(_bind),
            "authorized_keys": _many(self._path),
            "allow_via": _choice("owner", "all", "none"),
        }
        values = _table("listen", table, readers)
        listen = Listen(**values, explicit=frozenset(values))
        if listen.ssh and listen.ssh.port and listen.ssh == listen.metrics:
            raise ConfigError("listen.metrics: this is the SSH listener's address too; change one of them")
        if listen.proxy and not listen.proxy.loopback:
            raise ConfigError("listen.proxy: it has no login and serves only its owner; use 127.0.0.1")
        if listen.proxy and listen.proxy.port and listen.proxy in (listen.ssh, listen.metrics):
            raise ConfigError("listen.proxy: another listener has this address too; change one of them")
        return listen

    def _bastion(self, where: str, table: Any) -> Bastion:
        readers: dict[str, Reader] = {
            "host": lambda value: parse_alias(_text(value)),
            "user": _user,
            "port": parse_port,
            "identity_files": _many(self._path),
            "identity_agent": lambda value: "none" if value in (False, "none") else self._path(value),
            "known_hosts": _many(self._path),
            "host_key_policy": _choice("accept-new", "strict", "off"),
            "proxy_command": _text,
            "env": _env,
            "login": _login,
            "share": _flag,
            "unattended": _flag,
            "max_age": lambda value: parse_duration(value) and _at_least(0.1)(value),
        }
        return Bastion(**_table(where, table, readers))

    def _bastions(self, tables: Any) -> dict[str, Bastion]:
        if not isinstance(tables, dict) or not all(isinstance(table, dict) for table in tables.values()):
            raise ConfigError("bastions: give each one a table with its name, like [bastions.prod]")
        bastions = {}
        for key, table in tables.items():
            if (name := _name(key)) in bastions:
                raise ConfigError(f"bastions.{key}: names match in any letter case; rename one of the two")
            bastions[name] = replace(self._bastion(f"bastions.{key}", table), name=name)
        return bastions

    def _route(self, where: str, table: Any) -> Route:
        readers: dict[str, Reader] = SUPERVISE | {
            "name": _name,
            "targets": _many(lambda value: Pattern.parse(_text(value))),
            "ports": _many(parse_port),
            "via": _way,
            "fallback": _many(_way),
            "target_login": lambda login: self._bastion(f"{where}.target_login", login),
        }
        values = _table(where, table, readers)
        _require(where, values, "via", '"bastion.example.com"')
        if "name" not in values or values.get("targets"):
            _require(where, values, "targets", '["10.0.0.0/16"]')
            if all(pattern.negated for pattern in values["targets"]):
                raise ConfigError(f'{where}.targets: nothing can match; add a pattern without "!", like "*"')
        ways = (values.pop("via"), *values.pop("fallback", ()))
        overrides = {key: values.pop(key) for key in SUPERVISE if key in values}
        return Route(values.get("name") or table["via"].strip(), ways, overrides=overrides, **values)

    def _routes(self, tables: Any) -> tuple[Route, ...]:
        routes = [self._route(where, table) for where, table in _entries("routes", tables)]
        named: dict[str, Route] = {}
        for number, route in enumerate(routes, 1):
            if route.name and named.setdefault(route.name, route) is not route:
                raise ConfigError(f"routes[{number}].name: {route.name!r} is taken; choose another name")

        def spell_out(route: Route, seen: set[str | None]) -> list[Hops]:
            # In its own `via`, a route's name means the bastion of that name.
            seen.add(route.name)
            ways: list[Hops] = []
            for hops in route.ways:
                other = named.get(str(hops[0]).lower()) if len(hops) == 1 else None
                if other is None or other is route:
                    ways.append(hops)
                elif other.name not in seen:
                    ways += spell_out(other, seen)
            return ways

        spelt = tuple(replace(route, ways=tuple(dict.fromkeys(spell_out(route, set())))) for route in routes)
        for number, route in enumerate(spelt, 1):
            if not route.ways:
                raise ConfigError(f"routes[{number}].via: these routes only name each other; name a bastion")
        return spelt

    def _forwards(self, tables: Any) -> tuple[Forward, ...]:
        readers: dict[str, Reader] = {
            "listen": _bind,
            "to": lambda value: parse_address(_text(value)),
            "via": _via,
            "allow": _choice("owner", "all"),
        }
        forwards: list[Forward] = []
        for where, table in _entries("forwards", tables):
            values = _table(where, table, readers)
            _require(where, values, "listen", '"127.0.0.1:15986"')
            _require(where, values, "to", '"10.0.1.5:5986"')
            forward = Forward(**values)
            if forward.listen.port and any(other.listen == forward.listen for other in forwards):
                raise ConfigError(f"{where}.listen: {forward.listen} is used twice; choose another port")
            if not forward.listen.loopback and forward.allow != "all":
                raise ConfigError(
                    f"{where}.listen: other machines would get in with no login; "
                    'add allow = "all" if you mean it'
                )
            forwards.append(forward)
        return tuple(forwards)
