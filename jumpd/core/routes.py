"""The route language, and which route serves a target."""

import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from jumpd.core.address import Address, as_ip, parse_host, parse_port, split_port

DIRECT = "direct"
MAX_HOPS = 16

_USER = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@-]{0,127}")
_GLOB = re.compile(r"[a-z0-9_.:*?-]{1,253}")


class HopName(NamedTuple):
    """A hop as written: a bastion's name, an ssh_config alias or `[user@]host[:port]`."""

    host: str
    user: str | None = None
    port: int | None = None

    def __str__(self) -> str:
        where = str(Address(self.host, self.port)) if self.port else self.host
        return f"{self.user}@{where}" if self.user else where


Hops = tuple[HopName, ...]


def parse_hop(text: str) -> HopName:
    user, at, rest = text.removeprefix("ssh://").rpartition("@")
    if at and not _USER.fullmatch(user):
        raise ValueError(f"{user[:80]!r} is not a user name; use letters, digits, '.', '-', '_' and '@'")
    host, port = split_port(rest)
    return HopName(parse_host(host), user or None, None if port is None else parse_port(port))


def parse_hops(text: str) -> Hops:
    """Hops joined by `,` or `+`. `direct` has none."""
    if text.strip().lower() == DIRECT:
        return ()
    parts = [part.strip() for part in re.split("[,+]", text)]
    if not all(parts):
        raise ValueError(
            f"the route {text[:80]!r} has an empty hop; write `direct` or [user@]host[:port],..."
        )
    if len(parts) > MAX_HOPS:
        raise ValueError(f"the route has {len(parts)} hops; the limit is {MAX_HOPS}")
    if DIRECT in map(str.lower, parts):
        raise ValueError("`direct` is a whole route and can't be a hop; leave it out")
    return tuple(map(parse_hop, parts))


def glob_matches(pattern: str, text: str) -> bool:
    """Match with `*` and `?` alone, as ssh does: brackets are plain text."""
    if "*" not in pattern and "?" not in pattern:
        return pattern == text
    expression = re.escape(re.sub(r"\*+", "*", pattern)).replace(r"\*", ".*").replace(r"\?", ".")
    return re.fullmatch(expression, text) is not None


@dataclass(frozen=True)
class Pattern:
    """A network or a glob. Names are never resolved to match a network: only the bastion knows them."""

    value: ipaddress.IPv4Network | ipaddress.IPv6Network | str
    negated: bool

    @classmethod
    def parse(cls, text: str) -> "Pattern":
        body = text.strip().lower().removeprefix("!").replace("[", "").replace("]", "")
        negated = text.strip().startswith("!")
        if "/" in body or as_ip(body):
            try:
                return cls(ipaddress.ip_network(body, strict=False), negated)
            except ValueError:
                raise ValueError(f"{text!r} is not a network; write it like 10.0.0.0/16") from None
        if not _GLOB.fullmatch(body) or re.fullmatch(r"[^:]*:\d+", body):
            raise ValueError(f"{text!r} is not one host, glob or network; write it like '*.internal'")
        return cls(body.removesuffix("."), negated)

    def covers(self, host: str) -> bool:
        if isinstance(self.value, str):
            return glob_matches(self.value, host.lower().removesuffix("."))
        ip = as_ip(host)
        return ip is not None and ip in self.value


def any_covers(patterns: Iterable[Pattern], host: str) -> bool:
    """True when some pattern covers the host and no negated one does, in any order."""
    hits = [pattern.negated for pattern in patterns if pattern.covers(host)]
    return bool(hits) and not any(hits)
