"""Gets a byte stream to a hop: over TCP, through a ProxyCommand, or through the hop before it."""

import asyncio
import socket
from collections.abc import Callable

from jumpd.config.schema import Supervise
from jumpd.core.causes import STILL_RUNNING, Cause, Failure
from jumpd.net import sockets, tcp
from jumpd.net.descriptors import TcpEnd
from jumpd.net.end import End
from jumpd.upstream.approach import Approach, Lane
from jumpd.upstream.hop import Hop
from jumpd.upstream.link import Link

# What the kernel may hold unsent. The rest waits in the channels, where keystrokes can pass it.
UNSENT_IN_KERNEL = 64 * 1024


async def over_tcp(hop: Hop, settings: Supervise, step: Callable[[str, str], None]) -> End:
    def prepare(sock: socket.socket) -> None:
        tcp.retry_promptly(sock, settings.dead_after)
        tcp.set_option(sock, "TCP_NOTSENT_LOWAT", UNSENT_IN_KERNEL)
        if hop.bind:
            sock.bind((hop.bind, 0))

    def blame(error: OSError) -> Failure:
        cause = Cause.BASTION_SILENT if isinstance(error, TimeoutError) else Cause.BASTION_CLOSED
        what = f"The link to {hop} broke: {sockets.reason(error)}."
        return Failure(cause, f"{what} It may have restarted, or your network changed; {STILL_RUNNING}.")

    awaited = "DNS"
    try:
        async with asyncio.timeout(settings.connect_timeout):
            candidates = await sockets.resolve(hop.address, hop.family)
            step("DNS", ", ".join(where[0] for _, where in candidates))
            awaited = "the host"
            sock = await sockets.connect(candidates, prepare)
    except TimeoutError:
        why = f"no answer from {awaited} within {settings.connect_timeout:g} s"
    except OSError as error:
        why = sockets.reason(error)
    else:
        step("TCP", str(hop.address))
        return TcpEnd(sock, blame)
    advice = "Check its address, and your network or VPN."
    raise Failure(Cause.BASTION_UNREACHABLE, f"{hop} can't be reached: {why}. {advice}", passing=True)


async def through(parent: Link, hop: Hop, approach: Approach, settings: Supervise) -> End:
    lane = Lane(parent, lambda: parent.open_tcp(hop.address))
    parent.claims += 1
    try:
        end = await approach.open(lane, settings.connect_timeout, settings.dead_after)
    except Failure as failure:
        if failure.cause in (Cause.TARGET_REFUSED, Cause.TARGET_UNREACHABLE) and not hop.is_target:
            raise Failure(Cause.BASTION_UNREACHABLE, f"The hop {failure.message}", passing=True) from None
        raise
    finally:
        parent.claims -= 1
    parent.guard(end, None)
    return end
