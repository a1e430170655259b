"""Finds the patterns of [[routes]] that can never match, because an earlier route takes all that they do."""

import ipaddress
from collections.abc import Iterator, Sequence

from jumpd.config.schema import Route
from jumpd.core.patterns import Network, Pattern


def shadowed(routes: Sequence[Route]) -> Iterator[str]:
    """A warning for each. Earlier patterns are looked up and not searched, since there may be thousands."""
    earlier: dict[Network | str, list[tuple[int, Route]]] = {}
    for number, route in enumerate(routes, 1):
        patterns = [one for one in route.targets if not one.negated]
        for pattern in patterns if earlier else ():
            candidates = (entry for wider in _wider(pattern.value) for entry in earlier.get(wider, ()))
            if found := next((entry for entry in candidates if _takes_all(entry[1], route, pattern)), None):
                yield (
                    f"routes[{number}] is never used for {pattern.value}, since routes[{found[0]}] "
                    f"({found[1].label}) matches first; put the narrower route above it"
                )
        for pattern in patterns:
            earlier.setdefault(pattern.value, []).append((number, route))


def _wider(value: Network | str) -> Iterator[Network | str]:
    """The plain networks and one-star globs that cover all that `value` does."""
    yield from (value, "*")
    if isinstance(value, str):
        for cut in range(1, len(value)):
            yield from ("*" + value[cut:], value[:cut] + "*")
        return
    yield from (value.supernet(new_prefix=length) for length in range(value.prefixlen))
    if isinstance(value, ipaddress.IPv4Network):
        octets = str(value.network_address).split(".")
        yield from (".".join(octets[:count]) + ".*" for count in (1, 2, 3) if 8 * count <= value.prefixlen)


def _takes_all(first: Route, later: Route, pattern: Pattern) -> bool:
    ports_covered = not first.ports or bool(later.ports and set(later.ports) <= set(first.ports))
    return ports_covered and not any(one.negated and _may_overlap(one, pattern) for one in first.targets)


def _may_overlap(one: Pattern, other: Pattern) -> bool:
    if not (isinstance(one.value, str) or isinstance(other.value, str)):
        return one.value.version == other.value.version and one.value.overlaps(other.value)
    if one.for_names != other.for_names and "*" not in (one.value, other.value):
        return False
    # A glob may hide any host, so only a plain name can be shown to lie outside the other pattern.
    plain = [
        (a, b) for a, b in ((one, other), (other, one)) if a.for_names and not {"*", "?"} & set(str(a.value))
    ]
    return not plain or plain[0][1].covers(str(plain[0][0].value))
