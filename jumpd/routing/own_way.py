"""A host's own way, as `jumpd connect --adopt` found it by asking its caller's ssh."""

import socket
from collections.abc import Mapping
from dataclasses import dataclass

from jumpd.core.address import Address
from jumpd.core.routes import Hops, parse_alias, parse_proxy_jump, parse_user
from jumpd.core.selection import means_here


@dataclass(frozen=True)
class OwnWay:
    # None if only ssh can take it, as with most ProxyCommands. No hops means direct.
    hops: Hops | None
    # The file that describes the hops, or True for ssh's usual ones.
    hops_config: str | bool
    # For a login to the host itself: its name, its user and the file that describes it.
    alias: str | None
    user: str | None
    config: str | bool
    # A host that has a proxy is not moved by --via. One whose proxy is on ssh's command line, by nothing.
    beats_via: bool
    beats_routes: bool
    # The block's --hosts names it, and not merely by a wildcard.
    named: bool = False

    def stays_here(self, target: Address) -> bool:
        """Would ssh have reached this very machine, with nobody asking for anything else?"""
        here = means_here(target.host) or target.host == socket.gethostname().lower()
        return here and not (self.named or self.beats_via)

    @classmethod
    def read(cls, fields: Mapping[str, str], env: Mapping[str, str]) -> "OwnWay":
        hops = alias = user = None
        try:
            alias, user = parse_alias(fields["adopt"]), parse_user(fields.get("own.user", ""))
            if "own.jump" in fields:
                hops = parse_proxy_jump(fields["own.jump"], str, env)  # Its tokens are expanded already.
        except ValueError:
            pass  # ssh takes a name that jumpd does not, so the host stays with ssh.
        beats = fields.get("own.beats")
        files = [fields.get(key) or True for key in ("own.jump_config", "own.config")]
        return cls(
            hops, files[0], alias, user, files[1], beats is not None, beats == "routes", "own.named" in fields
        )
