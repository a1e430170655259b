"""The `direct` route: our own TCP connection to the target, and the watch on it."""

import asyncio

from jumpd.core.address import Address, as_ip
from jumpd.core.causes import STILL_RUNNING, Cause, Failure
from jumpd.core.tcpwatch import TcpWatch
from jumpd.core.text import span
from jumpd.links.link import connect_failure
from jumpd.net import sockets, tcp
from jumpd.net.clock import Clock
from jumpd.net.descriptors import TcpStream
from jumpd.net.stream import Stream


async def connect(target: Address, dead_after: float, clock: Clock, remote_only: bool) -> Stream:
    try:
        candidates = await sockets.resolve(target)
        addresses = (as_ip(where[0]) for _, where in candidates)
        if remote_only and any(ip is None or ip.is_loopback or ip.is_unspecified for ip in addresses):
            raise Failure(
                Cause.DENIED, f"{target} is a forward that serves only jumpd's owner. Ask for a route."
            )
        sock = await sockets.connect(candidates, lambda sock: tcp.keep_alive(sock, dead_after))
    except OSError as error:
        raise connect_failure(target, sockets.reason(error), "this machine") from None

    def silent(evidence: str) -> Failure:
        return Failure(
            Cause.TARGET_SILENT, f"{target} {evidence}. Check that host and your network; {STILL_RUNNING}."
        )

    def blame(error: OSError) -> Failure:
        if not isinstance(error, ConnectionError):
            return silent(f"is lost: {sockets.reason(error)}")
        advice = "It may have rebooted; check the command's state."
        return Failure(Cause.TARGET_RESET, f"{target} reset the connection. {advice}")

    loop, watch, stream = asyncio.get_running_loop(), TcpWatch(dead_after), TcpStream(sock, blame)
    timer: asyncio.TimerHandle

    def look() -> None:
        nonlocal timer
        counters = tcp.sample(sock)
        if counters and watch.dead(clock.now(), counters):
            stream.hang_up(silent(f"has not answered for {span(counters.silence)}"))
        elif counters:
            timer = loop.call_later(watch.next_look, look)

    timer = loop.call_later(watch.next_look, look)
    stream.on_close.append(lambda: timer.cancel())
    return stream
