"""Answers the command's DNS queries: a taken name as on the bastion, and any other as without jumpd."""

import asyncio
import contextlib
import ipaddress
from collections.abc import Awaitable, Callable

import dns.exception
import dns.message
import dns.name
import dns.rcode
import dns.reversename
import dns.rrset
from dns.message import Message
from dns.rdatatype import AAAA, PTR, A

from jumpd.capture import dns_messages, resolvers
from jumpd.capture.addresses import STAND_INS, Addresses, Meaning
from jumpd.capture.far_side import FarSide
from jumpd.capture.orders import Orders
from jumpd.core.address import Address
from jumpd.core.causes import Failure
from jumpd.core.selection import Claim, means_here
from jumpd.net import sockets

# Less than the 5 s that resolvers give a name server.
ANSWER_WITHIN = 3.0
# Asks the name server that the program chose. None is silence.
AskHere = Callable[[bytes], Awaitable[bytes | None]]


class Names:
    def __init__(self, orders: Orders) -> None:
        self._selection, self._route_of = orders.selection, orders.route_of
        self.addresses, self._far_side = Addresses(), FarSide(orders.control_path)

    async def answer(self, wire: bytes, ask_here: AskHere, *, by_udp: bool) -> bytes | None:
        if (query := dns_messages.parse_query(wire)) is None:
            return await ask_here(wire)
        reply = await self._answer(query, lambda: ask_here(wire))
        return dns_messages.to_wire(reply, query, by_udp=by_udp) if isinstance(reply, Message) else reply

    async def _answer(
        self, query: Message, ask_here: Callable[[], Awaitable[bytes | None]]
    ) -> Message | bytes | None:
        [question] = query.question
        name = subject = question.name.to_text(omit_final_dot=True).lower()
        with contextlib.suppress(dns.exception.DNSException, ValueError):
            subject = dns.reversename.to_address(question.name)
        if known := self.addresses.meanings.get(subject):
            if ipaddress.ip_address(subject) in STAND_INS:
                return dns_messages.reply(query, [known.name + "."] * (question.rdtype == PTR))
            subject = known.name
        claim = Claim() if resolvers.is_this_machine(subject) else self._selection.claim(subject)
        route = self._route_of(subject) if claim.taken else None
        meaning = Meaning(name, claim, route, None, None)
        if route is None:
            return self._from_here(await ask_here(), meaning)
        # A name that is taken on only some ports keeps its local answer, if it has one.
        if not claim.whole and dns_messages.finds_name(local := await ask_here()):
            return self._from_here(local, meaning)
        if question.rdtype in (A, AAAA):
            return await self._address_there(query, meaning)
        said = await self._far_side.ask(subject, query)
        if said.reply or said.failed:
            return said.reply or dns_messages.reply(query, [], dns.rcode.SERVFAIL)
        return await ask_here()

    def _from_here(self, wire: bytes | None, meaning: Meaning) -> Message | bytes | None:
        """The local name server's reply, with a stand-in for any address that already means another host."""

        def shown(address: str) -> str | None:
            its = meaning._replace(here=address, there=None if meaning.route else address)
            # A `!name` exception matters only if the name's address would be taken.
            if not (its.claim.taken or self._selection.claim(address).taken):
                its = its._replace(claim=Claim())
            # A loopback address always stays on this machine, so nothing is recorded for it.
            if (means_here(address) and not its.claim.taken) or self._keeps(address, its):
                return address
            return None if ":" in address else self.addresses.stand_in(its)

        reply = dns_messages.parse(wire)
        return reply if reply and dns_messages.change_addresses(reply, shown) else wire

    def _keeps(self, address: str, meaning: Meaning) -> bool:
        return not means_here(address) and self.addresses.keep(address, meaning)

    async def _address_there(self, query: Message, meaning: Meaning) -> Message:
        def shown(address: str) -> str | None:
            its = meaning._replace(there=address)
            # The command may reach a neighbour of this machine's by that address, with no look-up.
            free = self._selection.claim(address).whole or not resolvers.is_neighbour(address)
            if free and self._keeps(address, its):
                return address
            return None if ":" in address else self.addresses.stand_in(its)

        stems = resolvers.stems(meaning.name)
        said = await self._far_side.ask(meaning.name, query, ANSWER_WITHIN, probe=bool(stems))
        if said.reply:
            dns_messages.change_addresses(said.reply, shown)
            return said.reply
        # A stand-in for a name that the resolver has made up from its search list would end that search.
        if said.exists is False or (said.exists is None and await _any_known_here(stems)):
            return dns_messages.reply(query, [], dns.rcode.NXDOMAIN)
        # With an IPv6 address too, a program would race the two and open each tunnel twice.
        if query.question[0].rdtype == AAAA:
            return dns_messages.reply(query, [])
        address = self.addresses.stand_in(meaning)
        return dns_messages.reply(
            query, [address] if address else [], dns.rcode.NOERROR if address else dns.rcode.SERVFAIL
        )


async def _any_known_here(names: list[str]) -> bool:
    for name in names:
        with contextlib.suppress(OSError, Failure):
            async with asyncio.timeout(ANSWER_WITHIN / 2):
                return bool(await sockets.resolve(Address(name, 0)))
    return False
