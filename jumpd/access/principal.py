"""Who is asking: the owner, or a guest with the options of a key. And what a guest may reach."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from jumpd.core.address import Address, as_ip, looks_numeric
from jumpd.core.causes import Cause, Failure
from jumpd.core.patterns import Pattern

# Guests together may fill this much of each limit, so that the rest is always the owner's.
GUEST_SHARE = 0.5


@dataclass(frozen=True)
class Principal:
    guest: bool = False
    forwarding: bool = True
    # A guest's `permitopen`: host and port, either of which may be `*`. Empty means any target.
    permitted: tuple[tuple[str, str], ...] = ()

    def check_target(self, target: Address) -> None:
        """The target must be spelt as `as_reached` leaves it. Raises Failure."""
        if not self.guest:
            return
        ip = as_ip(target.host)
        # The unspecified address reaches loopback, and a zone is not part of what patterns match.
        if (ip.is_unspecified or "%" in target.host) if ip else looks_numeric(target.host):
            raise _denied(
                f"Resolvers differ on where {target.host} leads. Write the address in its usual form."
            )
        listed = (
            host in ("*", target.host) and port in ("*", str(target.port)) for host, port in self.permitted
        )
        if not self.forwarding or (self.permitted and not any(listed)):
            raise _denied("This key's options in authorized_keys rule that out. Ask jumpd's owner.")


OWNER = Principal()


def check_guest_name(host: str, targets: Sequence[Pattern]) -> None:
    """Only the bastion knows a name's address, so a name must not stand in for one that a route excludes.

    `10.0.*` also covers the name `10.0.3.2.example.com`, whose owner can point it anywhere.
    """
    if as_ip(host) or not targets or any(p.for_names and not p.negated and p.covers(host) for p in targets):
        return
    excludes_addresses = any(pattern.negated and not pattern.for_names for pattern in targets)
    if excludes_addresses or not any(pattern.value == "*" for pattern in targets):
        raise _denied(f"This route gives guests addresses, and {host} is a name. Ask for the address.")


def check_guest_addresses(target: Address, addresses: Iterable[str], targets: Sequence[Pattern]) -> None:
    """On a direct route we resolve the name ourselves, so its addresses can be held to the exclusions."""
    for address in addresses:
        ip = as_ip(address)
        if ip is None or ip.is_unspecified or any(one.negated and one.covers(str(ip)) for one in targets):
            raise _denied(f"{target.host} is at {address}, which the route excludes. Ask jumpd's owner.")


def _denied(message: str) -> Failure:
    return Failure(Cause.DENIED, message)
