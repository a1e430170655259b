"""Gets a byte stream to a hop: over TCP, through a ProxyCommand, or through the hop before it."""

import asyncio
import socket
from collections.abc import Callable

from jumpd.config.schema import Supervise
from jumpd.core.causes import STILL_RUNNING, Cause, Failure
from jumpd.links.link import Link
from jumpd.net import sockets, tcp
from jumpd.net.descriptors import TcpStream
from jumpd.net.stream import Stream
from jumpd.ssh.hop import Hop
from jumpd.targets.gate import Lane, TargetGate

# What the kernel may hold unsent. The rest waits in the channels, where keystrokes can pass it.
UNSENT_IN_KERNEL = 64 * 1024


async def over_tcp(hop: Hop, settings: Supervise, step: Callable[[str, str], None]) -> Stream:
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
        return TcpStream(sock, blame)
    advice = "Check its address, and your network or VPN."
    raise Failure(Cause.BASTION_UNREACHABLE, f"{hop} can't be reached: {why}. {advice}", retryable=True)


async def through(parent: Link, hop: Hop, approach: TargetGate, settings: Supervise) -> Stream:
    lane = Lane(parent, lambda: parent.open_tcp(hop.address))
    parent.claims += 1
    try:
        stream = await approach.open(lane, settings.connect_timeout, settings.dead_after)
    except Failure as failure:
        if failure.cause in (Cause.TARGET_REFUSED, Cause.TARGET_UNREACHABLE) and not hop.is_target:
            raise Failure(Cause.BASTION_UNREACHABLE, f"The hop {failure.message}", retryable=True) from None
        raise
    finally:
        parent.claims -= 1
    parent.guard(stream, None)
    return stream
