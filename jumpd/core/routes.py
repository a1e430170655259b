"""The route language: hops, and lists of them."""

import re
from typing import NamedTuple

from jumpd.core.address import Address, parse_host, parse_port, split_port

DIRECT = "direct"
MAX_HOPS = 16

_USER = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.@-]{0,127}")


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
