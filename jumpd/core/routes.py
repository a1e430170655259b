"""The route language: hops, and lists of them."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple
from urllib.parse import quote, unquote

from jumpd.core.address import Address, parse_host, parse_port, split_port

DIRECT = "direct"
# The label of a bastion that the config does not name, so that callers can't add series to the metrics.
DYNAMIC = "dynamic"
MAX_HOPS = 16

# What ssh takes on its command line (ssh_valid_ruser, ssh_valid_hostname). ssh hands these names to the
# shell of a `Match exec` unquoted, so they also may not hold a variable, or a word that starts with `-`.
_USER = re.compile(r"""[\w.+](?:[^\s'"`;&<>|(){}$]|\$\Z| (?=\w)){0,255}(?<!\\)""")
_HOST = re.compile(r"""\w[^\s'"`;&<>|(){}$\\,@:*?\[\]]{0,252}""")
_SHELL_PART = re.compile(
    r"""'(?P<single>[^']*)'|"(?P<double>[^"]*)"|\\(?P<escaped>.)|\$\{?(?P<name>\w+)\}?"""
)
_IN_DOUBLE_QUOTES = re.compile(r"""\\(?P<escaped>[\\$"`])|\$\{?(?P<name>\w+)\}?""")
_URI = "ssh://"


class HopName(NamedTuple):
    """A hop as written: a bastion's name, an ssh_config alias or `[user@]host[:port]`."""

    host: str
    user: str | None = None
    port: int | None = None

    def __str__(self) -> str:
        """The text that `parse_hops` reads back as this hop."""
        where = str(Address(self.host, self.port)) if self.port else self.host
        text = f"{self.user}@{where}" if self.user else where
        return _URI + quote(text, safe="@:[]") if re.search("[,+]", text) else text


Hops = tuple[HopName, ...]


def parse_user(text: str) -> str:
    if not (text.isprintable() and _USER.fullmatch(text)):
        raise ValueError(
            f"{text[:80]!r} is not a user name; start with a letter or digit, and leave out quotes, "
            "variables and ;&<>|(){}"
        )
    return text


def parse_alias(text: str) -> str:
    """A hop's host. Unlike a target's it need not be in DNS, since ssh_config may say what it stands for."""
    return text if text.isprintable() and _HOST.fullmatch(text) else parse_host(text)


def parse_hop(text: str) -> HopName:
    user, at, rest = text.removeprefix(_URI).rpartition("@")
    if text.startswith(_URI):
        user, rest = unquote(user), rest.removesuffix("/")
        rest = rest if rest.count(":") > 1 else unquote(rest)  # In an IPv6 address, % starts the zone.
    host, port = split_port(rest)
    return HopName(
        parse_alias(host), parse_user(user) if at else None, None if port is None else parse_port(port)
    )


def parse_proxy_jump(text: str, expand: Callable[[str], str], env: Mapping[str, str]) -> Hops:
    """ssh_config's ProxyJump, in which only commas join hops. `expand` replaces its % tokens.

    ssh runs the last hop as a shell command, and passes the others to that ssh with -J. So each hop
    loses one level of quotes and backslashes for each ssh that it passes through.
    """

    def unquoted(found: re.Match[str]) -> str:
        part = found[found.lastgroup or 0]
        if found.lastgroup == "double":
            return _IN_DOUBLE_QUOTES.sub(unquoted, part)
        return env.get(part, "") if found.lastgroup == "name" else part

    hops: Hops = ()
    while text:
        if len(hops) == MAX_HOPS:
            raise ValueError(f"its ProxyJump has over {MAX_HOPS} hops")
        # It is split first, so that a comma in a token's value can't add a hop.
        parts = text.rpartition(",") if hops else map(expand, text.rpartition(","))
        text, _, last = (_SHELL_PART.sub(unquoted, part) for part in parts)
        hops = (parse_hop(last.strip()), *hops)
    return hops


def parse_hops(text: str) -> Hops:
    """Hops joined by `,` or `+`. `direct` has none."""
    if text.strip().lower() == DIRECT:
        return ()
    parts = [part.strip() for part in re.split("[,+]", text)]
    if not all(parts):
        raise ValueError(
            f"the route {text[:80]!r} has an empty hop; write `direct`, or [user@]host[:port] for each"
        )
    if len(parts) > MAX_HOPS:
        raise ValueError(f"the route has {len(parts)} hops; the limit is {MAX_HOPS}")
    if DIRECT in map(str.lower, parts):
        raise ValueError("`direct` is a whole route and can't be a hop; leave it out")
    return tuple(map(parse_hop, parts))
