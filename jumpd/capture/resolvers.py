"""How this machine looks names up, and where that is out of capture's sight."""

import contextlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

NSCD_SOCKET = "/var/run/nscd/socket"
RESOLVED_SOCKET = "/run/systemd/resolve/io.systemd.Resolve"


def _read(path: str) -> str:
    with contextlib.suppress(OSError):
        return re.sub(r"[#;].*", "", Path(path).read_text(errors="replace"))
    return ""


@dataclass(frozen=True)
class SearchList:
    """The domains that a resolver appends to a name, from resolv.conf(5)."""

    domains: tuple[str, ...] = ()
    ndots: int = 1

    @classmethod
    def parse(cls, text: str) -> "SearchList":
        lines = re.findall(r"(?m)^(?:search|domain)[ \t]+(.*)", text)
        ndots = re.findall(r"(?m)^options.*\bndots:(\d+)", text)
        domains = (domain.strip(".").lower() for domain in (lines[-1].split() if lines else ()))
        return cls(tuple(filter(None, domains)), int(ndots[-1]) if ndots else 1)

    @classmethod
    def of_this_machine(cls) -> "SearchList":
        return cls.parse(_read("/etc/resolv.conf"))

    def stems(self, name: str) -> list[str]:
        """What the program may have asked for, if the resolver made `name` by appending a domain."""
        return [name.removesuffix(f".{domain}") for domain in self.domains if name.endswith(f".{domain}")]

    def is_early_guess(self, name: str) -> bool:
        """In Kubernetes, `sts.amazonaws.com.ec2.internal` is tried before `sts.amazonaws.com`."""
        return any(0 < stem.count(".") < self.ndots for stem in self.stems(name))


def blind_spot() -> str | None:
    """Why programs that use this machine's C library won't find the names that only a bastion knows."""
    try:
        version = tuple(map(int, re.findall(r"\d+", os.confstr("CS_GNU_LIBC_VERSION") or "")))
    except (ValueError, OSError):
        version = ()
    hosts = re.search(r"(?m)^hosts:(.*)", _read("/etc/nsswitch.conf"))
    sources = hosts[1].split() if hosts else ["dns"]
    if not version:
        return "this machine's C library is not glibc"
    if version < (2, 34):
        return "this machine's glibc is older than 2.34"
    if os.path.exists(NSCD_SOCKET):
        return "this machine looks names up through nscd"
    if "resolve" in sources and os.path.exists(RESOLVED_SOCKET):
        return "this machine looks names up through nss-resolve"
    if "dns" not in sources:
        return "/etc/nsswitch.conf does not look hosts up in DNS"
    if re.search(r"(?m)^options.*\buse-vc\b", _read("/etc/resolv.conf")):
        return "/etc/resolv.conf asks for DNS over TCP"
    return None
