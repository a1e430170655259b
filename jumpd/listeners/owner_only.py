"""The check on a port that has no login: is the client's socket one of the owner's?"""

import os
import socket
import sys
from collections.abc import Awaitable, Callable
from functools import partial

from jumpd.core.causes import Cause, Failure
from jumpd.net import owners
from jumpd.net.tasks import in_own_thread

Check = Callable[[], Awaitable[None]]


def owner_only(sock: socket.socket, rule: str) -> Check:
    """A check that raises Failure for anyone else. Linux is asked at once, before the client can close."""
    uid, cgroup = owners.holder(sock)
    ends = owners.Ends.of(sock) if sys.platform != "linux" else None

    async def check() -> None:
        if uid == os.geteuid() or (ends and await in_own_thread(partial(owners.is_own, ends))):
            return
        if cgroup and await in_own_thread(partial(owners.is_own_cgroup, cgroup)):
            return
        who = "The client is another user's, or has closed" if uid is None else f"The client is user {uid}"
        raise Failure(Cause.DENIED, f"{who}, and {rule}.")

    return check
