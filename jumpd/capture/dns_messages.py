"""Reads and writes DNS messages, with dnspython."""

from collections.abc import Callable, Sequence

import dns.exception
import dns.flags
import dns.message
import dns.opcode
import dns.rcode
import dns.rdataclass
import dns.rrset
from dns.message import Message
from dns.rdatatype import AAAA, A

# For the records that we make up. By the next look-up, a real address may be known.
TTL = 5


def parse(wire: bytes | None) -> Message | None:
    try:
        return dns.message.from_wire(wire) if wire else None
    except (dns.exception.DNSException, ValueError):
        return None


def parse_query(wire: bytes) -> Message | None:
    """None for anything but an ordinary question, such as an update or a signed message."""
    query = parse(wire)
    if query is None or query.flags & dns.flags.QR or query.opcode() != dns.opcode.QUERY:
        return None
    return query if [one.rdclass for one in query.question] == [dns.rdataclass.IN] else None


def finds_name(wire: bytes | None) -> bool:
    return (message := parse(wire)) is not None and message.rcode() == dns.rcode.NOERROR


def reply(query: Message, values: Sequence[str], code: dns.rcode.Rcode = dns.rcode.NOERROR) -> Message:
    [question], made = query.question, dns.message.make_response(query, recursion_available=True)
    made.set_rcode(code)
    if values:
        made.answer.append(dns.rrset.from_text_list(question.name, TTL, "IN", question.rdtype, list(values)))
    return made


def failure(wire: bytes) -> bytes | None:
    query = parse_query(wire)
    return reply(query, [], dns.rcode.SERVFAIL).to_wire() if query else None


def addresses(message: Message) -> set[str]:
    return {one.to_text() for records in message.answer if records.rdtype in (A, AAAA) for one in records}


def change_addresses(message: Message, shown: Callable[[str], str | None]) -> bool:
    """Put what `shown` gives in the place of each address, or nothing for None. True if that changed any."""
    before, answer = addresses(message), []
    for records in message.answer:
        if records.rdtype not in (A, AAAA):
            answer.append(records)
        elif values := list(filter(None, (shown(one.to_text()) for one in records))):
            answer.append(dns.rrset.from_text_list(records.name, records.ttl, "IN", records.rdtype, values))
    message.answer = answer
    return addresses(message) != before


def to_wire(message: Message, query: Message, *, by_udp: bool) -> bytes:
    """As the reply to this very query, cut short if its asker has no room for it."""
    fitted = reply(query, [], message.rcode())
    fitted.answer, fitted.authority = message.answer, message.authority
    room = max(512, query.payload if query.edns >= 0 else 0) if by_udp else 65535
    return fitted.to_wire(max_size=room, prefer_truncation=True, want_shuffle=False)
