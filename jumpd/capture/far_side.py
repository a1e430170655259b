"""Asks the daemon what a name means behind the bastion."""

import asyncio
import math
from typing import NamedTuple

import dns.message
import dns.rcode
from dns.message import Message
from dns.rdatatype import AAAA, A

from jumpd.capture import daemon, dns_messages
from jumpd.control.messages import Message as Fields
from jumpd.net.tasks import Tasks

# A program looks the same name up for each connection, and a resolver repeats a slow query.
KEPT_FOR = 2.0


class Said(NamedTuple):
    """The bastion's answer. If it has no name server to ask, only `exists` is known."""

    reply: Message | None = None
    exists: bool | None = None
    failed: bool = False


class FarSide:
    def __init__(self, control_path: str) -> None:
        self._control_path, self._tasks = control_path, Tasks()
        self._asked: dict[object, asyncio.Task[Fields]] = {}
        # When each question that is still open was put, oldest first, and when the last one was answered.
        self._open: dict[object, float] = {}
        self._answered_at = -math.inf

    async def ask(
        self, name: str, query: Message, within: float | None = None, *, probe: bool = False
    ) -> Said:
        """Ask by the route for `name`. With `probe` and no helper, learn at least whether it exists."""
        loop, [question] = asyncio.get_running_loop(), query.question
        if (key := (question.name, question.rdtype)) not in self._asked:
            plain = dns.message.make_query(question.name, question.rdtype, use_edns=0).to_wire()
            fields = {"name": name, "query": plain.hex(), "probe": "1" * probe}
            fields["addresses"] = "1" * (question.rdtype in (A, AAAA))
            self._open[key], self._asked[key] = loop.time(), self._tasks.spawn(self._ask(key, fields))
        task = self._asked[key]
        while not task.done():
            # In an outage, each name of a search list must not wait that long again.
            stuck_since = max(next(iter(self._open.values()), math.inf), self._answered_at)
            if (
                left := None if within is None else stuck_since + within - loop.time()
            ) is not None and left <= 0:
                return Said(failed=True)
            await asyncio.wait([task], timeout=left)
        return _read(task.result(), query)

    async def _ask(self, key: object, fields: Fields) -> Fields:
        loop = asyncio.get_running_loop()
        try:
            return await daemon.ask(self._control_path, "look_up", fields)
        except OSError:
            return {"kind": "error"}
        finally:
            del self._open[key]
            self._answered_at = loop.time()
            loop.call_later(KEPT_FOR, self._asked.pop, key)


def _read(said: Fields, query: Message) -> Said:
    if said["kind"] != "answer":
        return Said(
            exists={"yes": True, "no": False}.get(said.get("exists", "")), failed=said["kind"] == "error"
        )
    reply, wants_ipv6 = dns_messages.parse(bytes.fromhex(said["reply"])), query.question[0].rdtype == AAAA
    # What the bastion's own programs get comes first, since its hosts file and search list count there.
    if known := said["addresses"].split():
        wanted = [one for one in known if (":" in one) == wants_ipv6]
        if not (reply and dns_messages.addresses(reply) & set(wanted)):
            return Said(dns_messages.reply(query, wanted))
    if reply and reply.rcode() in (dns.rcode.NOERROR, dns.rcode.NXDOMAIN):
        return Said(reply)
    # A bastion with no working name server knows only the names in its hosts file.
    return Said(exists=False if said["missing"] else None, failed=True)
