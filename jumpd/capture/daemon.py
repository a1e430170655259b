"""The supervisor's requests to the daemon, one to a connection."""

import asyncio
import errno
import os
import socket
from collections.abc import Sequence

from jumpd import __version__
from jumpd.control import messages
from jumpd.control.client import ANSWER_WITHIN
from jumpd.control.messages import Message


async def ask(path: str, op: str, fields: Message, descriptors: Sequence[int] = ()) -> Message:
    """Its reply. Raises OSError if it has gone, or hangs."""
    loop, buffer = asyncio.get_running_loop(), bytearray()
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as daemon:
        async with asyncio.timeout(ANSWER_WITHIN):
            while (error := daemon.connect_ex(path)) == errno.EAGAIN:
                await asyncio.sleep(0.05)  # Its backlog is full.
        # Once the run's folder has gone, anyone could make a socket of that name.
        if error or messages.peer_uid(daemon) != os.geteuid():
            raise ConnectionError
        socket.send_fds(daemon, [messages.encode({"op": op, "version": __version__} | fields)], descriptors)
        while (reply := messages.take(buffer, messages.MAX_REQUEST)) is None or reply["kind"] == "pending":
            if reply is None:
                async with asyncio.timeout(ANSWER_WITHIN):
                    buffer += (data := await loop.sock_recv(daemon, 1 << 16))
                if not data:
                    raise ConnectionError
        return reply
