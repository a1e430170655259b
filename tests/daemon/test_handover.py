"""What a replaced daemon tells the new one."""

import asyncio
import json
import socket
from unittest import mock

from jumpd.daemon import handover
from jumpd.listeners.peer import Peer


def test_the_old_daemons_tunnels_are_reported_at_once(monkeypatch):
    """Until then, the new daemon's `status` and `stop` would leave them out."""
    monkeypatch.setattr(handover, "REPORT_EVERY", 3600)
    daemon = mock.MagicMock(**{"snapshot.return_value": {"tunnels": ["one"]}})

    async def first_two_messages():
        ends = [Peer(sock) for sock in socket.socketpair()]
        telling = asyncio.create_task(handover._tell(daemon, ends[0]))
        try:
            async with asyncio.timeout(5):
                return await ends[1].next(), await ends[1].next()
        finally:
            telling.cancel()
            for end in ends:
                end.abort()

    request, report = asyncio.run(first_two_messages())
    assert (request["op"], report["kind"]) == ("report", "status")
    assert json.loads(report["json"]) == {"tunnels": ["one"]}
