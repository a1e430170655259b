"""Stand-in addresses for the names that are taken, so that a connection reaches us with its name."""

import hashlib
import ipaddress
import itertools
import socket
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from jumpd.capture.resolvers import SearchList
from jumpd.core.address import parse_host
from jumpd.core.selection import Claim, Selection

# Reserved and routed nowhere, so a stand-in that gets out of the command reaches no host.
STAND_INS = ipaddress.IPv4Network("240.0.0.0/5")
MAX_NAMES = 65536

# This machine's own addresses for a name: none if it has no such name, and None if it did not answer.
LookUp = Callable[[str], Awaitable[list[tuple[int, str]] | None]]


class StandIn(NamedTuple):
    name: str
    # This machine's own address for the name, for a connection that is not taken by name.
    real: str | None


class Names:
    def __init__(self, selection: Selection, search: SearchList, look_up: LookUp) -> None:
        self._selection, self._search, self._look_up = selection, search, look_up
        self.stand_ins: dict[str, StandIn] = {}

    async def address_for(self, name: str) -> str | None:
        """A stand-in, or None to leave the name to the real name server."""
        try:
            claim = self._selection.claim(parse_host(name))
        except ValueError:
            return None
        if claim is Claim.NONE or self._search.is_early_guess(name):
            return None
        if claim is Claim.ALL_PORTS:
            return self._assign(StandIn(name, None))
        # Under `*`, only a name that this machine has no answer for needs a stand-in. That rules out
        # the resolver's guesses, after which it asks for the name as it was written.
        if claim is Claim.CATCH_ALL and self._search.stems(name):
            return None
        found = await self._look_up(name)
        if claim is Claim.CATCH_ALL and found != []:
            return None
        real = next((host for family, host in found or () if family == socket.AF_INET), None)
        if claim is Claim.EXCEPTED and real is None:
            return None
        return self._assign(StandIn(name, real))

    def _assign(self, stand_in: StandIn) -> str | None:
        """The address comes from the name, so one that a program kept from another run is no other host's."""
        start = int.from_bytes(hashlib.sha256(stand_in.name.encode()).digest()[:4])
        for number in itertools.count(start):
            address = str(STAND_INS[number % STAND_INS.num_addresses])
            holder = self.stand_ins.get(address)
            if holder is None or holder.name == stand_in.name:
                break
        if holder is None and len(self.stand_ins) >= MAX_NAMES:
            return None
        self.stand_ins[address] = stand_in
        return address
