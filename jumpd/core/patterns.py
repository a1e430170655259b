"""Patterns that choose targets: networks and globs."""

import ipaddress
import re
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property

from jumpd.core.address import Address, as_ip, as_reached

_GLOB = re.compile(r"[a-z0-9_.:*?-]{1,253}")
_MAPPED = ipaddress.ip_network("::ffff:0:0/96")

Network = ipaddress.IPv4Network | ipaddress.IPv6Network


def glob_matches(pattern: str, text: str) -> bool:
    """Match with `*` and `?` alone, as ssh does: brackets are plain text."""
    if "*" not in pattern and "?" not in pattern:
        return pattern == text
    return fnmatchcase(text, pattern.replace("[", "[[]"))


def _network(text: str) -> Network:
    """Targets are matched with an IPv4-mapped address as plain IPv4, so patterns are read the same way."""
    network = ipaddress.ip_network(text, strict=False)
    if network.version == 6 and network.prefixlen >= 96 and network.network_address in _MAPPED:
        return ipaddress.IPv4Network((int(network.network_address) & 0xFFFFFFFF, network.prefixlen - 96))
    return network


@dataclass(frozen=True)
class Pattern:
    """A network or a glob. Names are never resolved to match a network: only the bastion knows them."""

    value: Network | str
    negated: bool

    @classmethod
    def parse(cls, text: str) -> "Pattern":
        body = text.strip().lower().removeprefix("!").replace("[", "").replace("]", "")
        negated = text.strip().startswith("!")
        body = as_reached(Address(body, 0)).host
        if "/" in body or as_ip(body):
            try:
                return cls(_network(body), negated)
            except ValueError:
                raise ValueError(f"{text!r} is not a network; write it like 10.0.0.0/16") from None
        if not _GLOB.fullmatch(body) or re.fullmatch(r"[^:]*:\d+", body):
            raise ValueError(f"{text!r} is not one host, glob or network; write it like '*.internal'")
        return cls(body.removesuffix("."), negated)

    @property
    def for_names(self) -> bool:
        """It is meant for names, as `*.internal` is and as `10.0.*` and `*` are not."""
        return isinstance(self.value, str) and ":" not in self.value and bool(re.search("[a-z]", self.value))

    @cached_property
    def _literal(self) -> str:
        """The glob's longest plain part. Most globs fail on this, and so are never compiled."""
        return max(re.split(r"[*?]", str(self.value)), key=len)

    def covers(self, host: str) -> bool:
        ip = as_ip(host)
        if not isinstance(self.value, str):
            return ip is not None and ip in self.value
        if ip and ip.version == 6 and ":" in self.value:
            # A glob may spell out the zeros that the usual form leaves out.
            groups = ipaddress.IPv6Address(int(ip)).exploded.split(":")
            spellings = (host.lower(), ":".join(groups), ":".join(f"{int(one, 16):x}" for one in groups))
            return any(glob_matches(self.value, spelling) for spelling in spellings)
        name = host.lower().removesuffix(".")
        return self._literal in name and glob_matches(self.value, name)


def any_covers(patterns: Iterable[Pattern], host: str) -> bool:
    """True when some pattern covers the host and no negated one does, in any order."""
    covered = False
    for pattern in patterns:
        if pattern.covers(host):
            if pattern.negated:
                return False
            covered = True
    return covered
