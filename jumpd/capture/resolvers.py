"""How this machine looks names up, and where that is out of capture's sight."""

import contextlib
import functools
import ipaddress
import os
import re
import socket
from pathlib import Path

NSCD_SOCKET = "/var/run/nscd/socket"
RESOLVED_SOCKET = b"/run/systemd/resolve/io.systemd.Resolve"


def _read(path: str) -> str:
    with contextlib.suppress(OSError):
        return re.sub(r"[#;].*", "", Path(path).read_text(errors="replace"))
    return ""


def _setting(keyword: str) -> list[str]:
    return re.findall(rf"(?m)^(?:{keyword})[ \t]+(.*)", _read("/etc/resolv.conf"))


def name_servers() -> list[str]:
    return [line.strip() for line in _setting("nameserver")] or ["127.0.0.1"]


def stems(name: str) -> list[str]:
    """What the program may have asked for, if its resolver has made `name` from the search list."""
    lines = [socket.gethostname().partition(".")[2], *_setting("search|domain")]
    domains = (one.strip(".").lower() for one in os.environ.get("LOCALDOMAIN", lines[-1]).split())
    return [name.removesuffix(f".{domain}") for domain in domains if name.endswith(f".{domain}")]


def is_this_machine(name: str) -> bool:
    """Programs look their own host up, to listen there."""
    own = socket.gethostname().lower()
    return name == own or (
        name.startswith(own.partition(".")[0] + ".") and own.partition(".")[0] in stems(name)
    )


def is_neighbour(address: str) -> bool:
    """Is it on one of this machine's own networks?"""
    ip = ipaddress.ip_address(address)
    return any(ip in network for network in _networks())


@functools.cache
def _networks() -> list[ipaddress.IPv4Network | ipaddress.IPv6Network]:
    import psutil  # Late, since few runs need it.

    every = (one for its in psutil.net_if_addrs().values() for one in its)
    return [
        ipaddress.ip_network(
            (one.address.partition("%")[0], int(ipaddress.ip_address(one.netmask)).bit_count()), strict=False
        )
        for one in every
        if one.netmask and one.family in (socket.AF_INET, socket.AF_INET6)
    ]


def _sources() -> list[str]:
    hosts = re.search(r"(?m)^hosts:(.*)", _read("/etc/nsswitch.conf"))
    return hosts[1].split() if hosts else ["dns"]


def falls_back_to_dns() -> bool:
    """Would glibc ask a name server if systemd-resolved's socket refused it?"""
    sources = _sources()
    return "resolve" in sources and "dns" in sources[sources.index("resolve") :]


def blind_spot() -> str | None:
    """Why programs that use this machine's C library will get this machine's meaning of a taken name."""
    if os.path.exists(NSCD_SOCKET) and not re.search(r"enable-cache\s+hosts\s+no", _read("/etc/nscd.conf")):
        return "this machine looks names up through nscd"
    if "dns" not in _sources():
        return "/etc/nsswitch.conf does not look hosts up in DNS"
    return None
