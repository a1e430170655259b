"""The patterns of ssh_config's `Host` lines, and names by which to ask ssh about them."""

import math
import re

from jumpd.core.patterns import Pattern, glob_matches


def globs(pattern: Pattern) -> list[str]:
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


def parse(hosts: str) -> list[str]:
    """The value of --hosts."""
    if not re.fullmatch(r"[\w.:*?!/, -]*[\w*?][\w.:*?!/, -]*", hosts):
        raise ValueError(f"--hosts: {hosts!r} is not a list of patterns; write it like '10.0.* *.internal'")
    listed = hosts.replace(",", " ").split()
    return [glob for word in listed for glob in (globs(Pattern.parse(word)) if "/" in word else [word])]


def is_wildcard(pattern: str) -> bool:
    return "*" in pattern or "?" in pattern


def covers(patterns: list[str], *names: str) -> bool:
    """Some pattern matches one of the names, and no `!` pattern does."""
    hits = [
        one for one in patterns if any(glob_matches(one.lower().lstrip("!"), name.lower()) for name in names)
    ]
    return bool(hits) and not any(one.startswith("!") for one in hits)


def example(pattern: str) -> str:
    """A name that matches the pattern, and that no other line is likely to single out."""
    if not re.fullmatch(r"\d[\d.*?]*", pattern):
        return pattern.replace("*", "any0host").replace("?", "0")
    missing = ".173" * max(0, 3 - pattern.count("."))
    return (
        re.sub(r"(?<=\d)\*", "", re.sub(r"\*$", "*" + missing, pattern)).replace("*", "173").replace("?", "1")
    )


def overlap(one: str, other: str) -> str | None:
    """A name that matches both."""
    names = (example(other), example(one.replace("*", other)), example(other.replace("*", one)))
    return next((name for name in names if glob_matches(one, name) and glob_matches(other, name)), None)


def names_for(pattern: str, hostname: str, hostname_of_example: str) -> list[str]:
    """The names that match the pattern and may have led to this HostName, as with `HostName %h.example`."""
    before, found, after = hostname_of_example.partition(example(pattern).lower())
    name = hostname.removeprefix(before).removesuffix(after) if found else example(pattern)
    return [one for one in dict.fromkeys((hostname, name)) if glob_matches(pattern.lower(), one.lower())]
