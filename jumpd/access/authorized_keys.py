"""Guests' keys. Each option of a line is enforced, or else the key is refused."""

import re
import time
from datetime import UTC, datetime

from jumpd.access.principal import Principal
from jumpd.config.files import read_text
from jumpd.core.address import as_reached, parse_port, parse_target, split_port
from jumpd.core.patterns import Pattern, any_covers
from jumpd.net.sockets import EXHAUSTED
from jumpd.report.log import warn_once
from jumpd.ssh import keys

_OPTION = r'([A-Za-z0-9-]+)(?:="((?:[^"\\]|\\.)*)")?'
_LINE = re.compile(rf"((?:{_OPTION},)*{_OPTION})\s+(?P<key>.*)")
# These govern things that the listener never offers.
_MOOT = {
    *(
        prefix + name
        for name in ("pty", "agent-forwarding", "x11-forwarding", "user-rc")
        for prefix in ("", "no-")
    ),
    "permitlisten",
    "tunnel",
}


def _expiry(text: str) -> float:
    digits = text.upper().removesuffix("Z")
    if not digits.isdigit() or len(digits) not in (8, 12, 14):
        raise ValueError("its expiry-time is not YYYYMMDD[HHMM[SS]][Z]")
    moment = datetime.strptime(digits.ljust(14, "0"), "%Y%m%d%H%M%S")
    return (moment if digits == text else moment.replace(tzinfo=UTC)).timestamp()


def _admit(options: str, peer: str) -> Principal:
    """Raises ValueError with the reason for a refusal."""
    forwarding, targets = True, []
    for name, value in ((name.lower(), value) for name, value in re.findall(_OPTION, options)):
        if name in ("restrict", "no-port-forwarding", "port-forwarding"):
            forwarding = name == "port-forwarding"
        elif name == "permitopen":
            host, port = split_port(value)
            if port is None:
                raise ValueError("its permitopen has no port")
            targets.append(
                (
                    "*" if host == "*" else as_reached(parse_target(host, 1)).host,
                    port if port == "*" else str(parse_port(port)),
                )
            )
        elif name == "from":
            if any(re.search("[A-Za-z]", one) and ":" not in one for one in value.split(",")):
                raise ValueError("its from= has a host name, and jumpd matches only addresses")
            if not any_covers(map(Pattern.parse, value.split(",")), peer):
                raise ValueError(f"its from= does not allow {peer}")
        elif name == "expiry-time":
            if time.time() >= _expiry(value):
                raise ValueError("it has expired")
        elif name not in _MOOT:
            raise ValueError(f"jumpd can't enforce its option {name}")
    return Principal(True, forwarding, tuple(targets))


def _parse(line: str) -> tuple[str, bytes]:
    try:
        return "", keys.parse_public(line)
    except ValueError:
        if not (found := _LINE.fullmatch(line)):
            raise
        return found[1], keys.parse_public(found["key"])


def find_guest(paths: tuple[str, ...], blob: bytes, peer: str) -> Principal | str | None:
    """The guest, or why a line that lists the key refuses it, or None if no line does."""
    refusal = None
    for path in paths:
        try:
            lines = read_text(path).split("\n")
        except OSError as error:
            if error.errno in EXHAUSTED:
                raise
            warn_once("file_unreadable", f"{path} can't be read: {error.strerror}")
            continue
        for number, line in enumerate(map(str.strip, lines), 1):
            if not line or line.startswith("#"):
                continue
            try:
                options, listed = _parse(line)
            except ValueError:
                warn_once(
                    "line_skipped", f"{path} line {number} is not an authorized_keys entry, and is skipped"
                )
                continue
            if listed == blob:
                try:
                    return _admit(options, peer)
                except ValueError as error:
                    refusal = f"{path} line {number} lists it, but {error}"
    return refusal
