"""The TARGETS of `--capture` and `--proxy`: which of a command's connections jumpd takes."""

import ipaddress
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from jumpd.core.address import Address, as_ip, parse_port
from jumpd.core.patterns import Pattern, any_covers

ROUTES = "routes"
# A colon starts a port after a name, a prefix length or a bracket, and never in a bare IPv6 address.
_WITH_PORT = re.compile(r"([^:]*|.*/\d+|.*\]):([^:]*)")


# The metadata services that are not link-local: AWS, Google, Oracle, Linode, Scaleway, Alibaba and Azure.
_METADATA = [
    ipaddress.ip_network(text)
    for text in (
        *("fd00:ec2::/64", "fd20:ce::254", "fd00:c1::a9fe:a9fe", "192.0.0.192", "fd00:a9fe:a9fe::1"),
        *("fd00:42::42", "100.100.100.200", "168.63.129.16"),
    )
]
_LOCAL_NAMES = {
    *("localhost.localdomain", "ip6-localhost", "ip6-loopback"),
    *("metadata", "metadata.google.internal", "metadata.goog", "metadata.tencentyun.com"),
    *("instance-data", "instance-data.ec2.internal"),
    *(f"host.{tool}.internal" for tool in ("containers", "lima", "minikube", "orb", "k3d")),
}
_LOCAL_DOMAINS = (".localhost", ".docker.internal")


class Claim(NamedTuple):
    """The ports on which a name is taken, and those on which it is excepted. 0 stands for all."""

    taken: frozenset[int] = frozenset()
    excepted: frozenset[int] = frozenset()

    @property
    def whole(self) -> bool:
        return 0 in self.taken and not self.excepted


class RouteLike(Protocol):
    @property
    def targets(self) -> tuple[Pattern, ...]: ...
    @property
    def ports(self) -> tuple[int, ...]: ...


@dataclass(frozen=True)
class Rule:
    patterns: tuple[Pattern, ...]
    # Empty for every port.
    ports: tuple[int, ...] = ()

    def covers(self, target: Address) -> bool:
        return (not self.ports or target.port in self.ports) and any_covers(self.patterns, target.host)

    def naming_local_hosts(self) -> "Rule":
        """Only the patterns that were plainly written for this machine or its link."""
        return replace(self, patterns=tuple(one for one in self.patterns if one.negated or _is_local(one)))


def _is_local(pattern: Pattern) -> bool:
    if isinstance(pattern.value, str):
        return pattern.value.startswith(("127.", "169.254.")) or _is_local_name(pattern.value)
    first, last = pattern.value.network_address, pattern.value.broadcast_address
    return means_here(str(first)) and means_here(str(last)) and pattern.value.prefixlen >= 8


def _is_local_name(name: str) -> bool:
    dotted = f".{name}".removesuffix(".")
    return dotted[1:] in _LOCAL_NAMES or dotted.endswith(_LOCAL_DOMAINS)


def means_here(host: str) -> bool:
    """From a bastion these lead somewhere else: to its own services, or its cloud credentials."""
    if ip := as_ip(host):
        special = ip.is_loopback or ip.is_link_local or ip.is_unspecified or ip.is_multicast
        return special or any(ip in network for network in _METADATA)
    return _is_local_name(host.lower())


def _items(texts: Iterable[str]) -> Iterator[str]:
    return (item.strip() for text in texts for item in text.split(","))


@dataclass(frozen=True)
class Selection:
    rules: tuple[Rule, ...]
    # The patterns with a `!`, which win in any order.
    exceptions: tuple[Rule, ...] = ()

    @classmethod
    def parse(cls, texts: Iterable[str], routes: Iterable[RouteLike] = ()) -> "Selection":
        rules: list[Rule] = []
        exceptions: list[Rule] = []
        routed = [Rule(route.targets, route.ports) for route in routes if route.targets]
        for item in _items(texts):
            if item == ROUTES:
                if not routed:
                    raise ValueError("`routes` takes nothing, as the config has no [[routes]] with targets")
                rules += routed
                continue
            split = _WITH_PORT.fullmatch(item)
            pattern = Pattern.parse(split[1] if split else item)
            rule = Rule((replace(pattern, negated=False),), (parse_port(split[2]),) if split else ())
            (exceptions if pattern.negated else rules).append(rule)
        if not rules:
            raise ValueError("every pattern has a `!`, so nothing is taken; add one such as '*'")
        return cls(tuple(rules), tuple(exceptions))

    def takes(self, target: Address) -> bool:
        return not self.excepts(target) and any(rule.covers(target) for rule in self._rules_for(target.host))

    def excepts(self, target: Address) -> bool:
        return any(rule.covers(target) for rule in self.exceptions)

    def claim(self, name: str) -> Claim:
        def ports(rules: Iterable[Rule]) -> frozenset[int]:
            covering = (rule for rule in rules if any_covers(rule.patterns, name))
            found = frozenset(port for rule in covering for port in rule.ports or (0,))
            return frozenset({0}) if 0 in found else found

        excepted = ports(self.exceptions)
        return Claim(frozenset() if 0 in excepted else ports(self._rules_for(name)) - excepted, excepted)

    @property
    def has_names(self) -> bool:
        """Does any pattern cover names? A glob such as `10.0.*` stands for addresses."""
        rules = self.rules + self.exceptions
        globs = (one.value for rule in rules for one in rule.patterns if isinstance(one.value, str))
        return any(not re.fullmatch(r"\d[\d.*?]*|.*:.*", glob) for glob in globs)

    def _rules_for(self, host: str) -> Iterable[Rule]:
        return (rule.naming_local_hosts() for rule in self.rules) if means_here(host) else self.rules
