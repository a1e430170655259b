"""Patterns that choose targets: networks and globs."""

import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass

from jumpd.core.address import as_ip

_GLOB = re.compile(r"[a-z0-9_.:*?-]{1,253}")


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
