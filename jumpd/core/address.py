"""Hosts and ports. Whatever passes here is safe in a shell and can't be taken for an option."""

import functools
import ipaddress
import re
from typing import NamedTuple

_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")
_NUMBER = re.compile(r"[0-9]+|0x[0-9a-f]*")
_ZONE = re.compile(r"[A-Za-z0-9_.-]{0,32}")

IP = ipaddress.IPv4Address | ipaddress.IPv6Address


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def loopback(self) -> bool:
        ip = as_ip(self.host)
        return ip.is_loopback if ip else self.host == "localhost"


@functools.lru_cache(maxsize=256)
def as_ip(host: str) -> IP | None:
    try:
        ip = ipaddress.ip_address(host)
    except ValueError:
        return None
    return getattr(ip, "ipv4_mapped", None) or ip


def parse_host(text: str) -> str:
    """A name as it was written, or an IPv6 address, bare or bracketed, in its usual form."""
    if not text:
        raise ValueError("the host is empty; give a name or an address")
    bare = text[1:-1] if text.startswith("[") and text.endswith("]") else text
    if ":" in bare and (ip := as_ip(bare)) and _ZONE.fullmatch(bare.partition("%")[2]):
        return str(ip)
    if _NAME.fullmatch(bare):
        return bare
    if "@" in text or re.fullmatch(r"[^:]+:\d+|\[.*\]:\d+", text):
        raise ValueError(f"{text[:80]!r} is more than a host; leave out any user, and give the port apart")
    raise ValueError(f"{text[:80]!r} is not a host name or an address; use letters, digits, '.', '-' and '_'")


def parse_port(value: str | int, *, lowest: int = 1) -> int:
    text = str(value)
    if not (text.isascii() and text.isdigit() and len(text) <= 5 and lowest <= int(text) <= 65535):
        raise ValueError(f"{text[:80]!r} is not a port; use a number from 1 to 65535")
    return int(text)


def parse_target(host: str, port: str | int) -> Address:
    name = parse_host(host)
    return Address(name if ":" in name else name.lower(), parse_port(port))


def looks_numeric(host: str) -> bool:
    """No top-level domain is a number, so some resolver will read this as an address."""
    return _NUMBER.fullmatch(host.rstrip(".").rpartition(".")[2]) is not None


@functools.lru_cache(maxsize=256)
def as_reached(target: Address) -> Address:
    """The target with its address spelt the usual way. inet_aton(3) also takes 10.0.3.02 and 0xa.770."""
    parts = target.host.split(".")
    if len(parts) > 4 or not all(_NUMBER.fullmatch(part) for part in parts):
        return target
    try:
        *octets, rest = (int(part, 16 if "x" in part else 8 if part[0] == "0" else 10) for part in parts)
        return Address(
            str(ipaddress.IPv4Address(bytes(octets) + rest.to_bytes(4 - len(octets)))), target.port
        )
    except (ValueError, OverflowError):
        return target


def split_port(text: str) -> tuple[str, str | None]:
    """Split `host[:port]`. A bare IPv6 address has no port."""
    if text.count(":") == 1 or "]:" in text:
        host, _, port = text.rpartition(":")
        return host, port
    return text, None


def parse_address(text: str) -> Address:
    host, port = split_port(text)
    if port is None:
        raise ValueError(f"{text[:80]!r} has no port; write HOST:PORT, or [IPv6]:PORT")
    return parse_target(host, port)


def parse_listen(text: str) -> Address:
    """An address to bind. A port alone means loopback, and port 0 means any that is free."""
    host, port = ("", text) if text.isdigit() else split_port(text)
    if port is None:
        raise ValueError(f"{text[:80]!r} has no port; write ADDRESS:PORT, such as 127.0.0.1:15986")
    host = "127.0.0.1" if host.lower() in ("", "localhost") else parse_host(host)
    if not as_ip(host):
        raise ValueError(f"{host!r} is not an IP address; give one of this machine's, such as 127.0.0.1")
    return Address(host, parse_port(port, lowest=0))
