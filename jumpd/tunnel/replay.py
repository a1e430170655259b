"""The start of a stream: until the target has said something, an SSH opening can be made again.

sshd drops connections past MaxStartups before its banner. The client has then sent only its
version line and perhaps its list of algorithms, neither of which depends on the connection, so
they can be replayed on a new one. Any other protocol passes at once, untouched.
"""

import asyncio
import contextlib
import random
from collections.abc import Awaitable, Callable

from jumpd.core import banner
from jumpd.core.backoff import redial_delay
from jumpd.core.causes import Cause, Failure
from jumpd.core.liveness import ProvenTimer
from jumpd.core.text import counted, span
from jumpd.net.clock import Clock
from jumpd.net.stream import Stream
from jumpd.report.log import log
from jumpd.tunnel.last_leg import Opened

# A drop can overtake the client's first bytes. This is how long they get to show that it is SSH.
CLIENT_GRACE = 1.0
# A target that says it is full is tried for this long after the last client got in, and no longer
# than the second in all.
CROWD_PATIENCE = 30.0
LONGEST_REPLAY = 300.0
POLL = 0.25


class Handshake:
    def __init__(self, client: Stream, clock: Clock, timeout: float, wait_until: float) -> None:
        self._client, self._clock, self._timeout, self._wait_until = client, clock, timeout, wait_until
        self._changed = asyncio.Event()

    async def run(self, opened: Opened, reopen: Callable[[], Awaitable[Opened]]) -> int:
        """Returns how many of the client's bytes the last connection has been sent already."""
        began, drops = self._clock.now(), 0
        self._client.on_change = self._changed.set
        while (sent := await self._greet(opened)) is None:
            now, target = self._clock.now(), opened.approach.target
            drops += 1
            approach, says_full = opened.approach, banner.is_maxstartups_drop(opened.stream.inbox)
            approach.speaks_ssh |= says_full
            approach.dropped()
            opened.stream.abort()
            patience = max(self._timeout, CROWD_PATIENCE) if says_full else self._timeout
            deadline = min(max(began, approach.greeted_at) + patience, began + LONGEST_REPLAY)
            if now >= max(deadline, self._wait_until):
                tally = f"{counted(drops, 'connection')} in {span(now - began)}"
                what = f"{target} dropped {tally} before its SSH banner."
                advice = "Its sshd may be starting, past MaxStartups, or penalising the bastion."
                raise Failure(Cause.TARGET_NO_BANNER, f"{what} {advice}")
            log.info("opening_replayed", target=str(target), drops=drops)
            await asyncio.sleep(redial_delay(drops, random.random(), first=0.1, longest=1.5))
            opened = await reopen()
        return sent

    async def _greet(self, opened: Opened) -> int | None:
        """None if the target dropped an SSH opening."""
        client, upstream = self._client, opened.stream
        upstream.on_change = self._changed.set
        sent = 0
        dropped_at: float | None = None
        stammered_at: float | None = None
        timer: ProvenTimer | None = None
        while True:
            now, link = self._clock.now(), opened.current_link
            is_ssh = banner.is_version(client.inbox)
            undecided = b"SSH-".startswith(client.inbox) and not (is_ssh or client.at_eof)
            if undecided and client.inbox:
                stammered_at = stammered_at or now
                undecided = now - stammered_at < CLIENT_GRACE
            reset = upstream.failure is not None and upstream.failure.cause is Cause.TARGET_RESET
            ended = upstream.at_eof or upstream.is_closed
            dropped = banner.is_maxstartups_drop(upstream.inbox) or (ended and not upstream.inbox)
            if client.is_closed or not (is_ssh or undecided) or (upstream.failure and not reset):
                return sent
            if dropped:
                dropped_at = dropped_at or now
                if is_ssh:
                    return None
                if now - dropped_at >= (self._timeout if upstream.inbox else CLIENT_GRACE):
                    return sent
            elif upstream.inbox:
                return sent
            elif is_ssh:
                upstream.write(bytes(client.inbox[sent:]))
                sent = len(client.inbox)
                timer = timer or ProvenTimer(now)
                self._check_deadline(opened, timer.elapsed(now, link.life.proven_until if link else now))
            self._changed.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL if timer or dropped_at or stammered_at else None):
                    await self._changed.wait()

    def _check_deadline(self, opened: Opened, waited: float) -> None:
        if waited >= self._timeout and self._clock.now() >= self._wait_until:
            what = (
                f"{opened.approach.target} accepted the connection but sent no SSH banner in {span(waited)}."
            )
            raise Failure(
                Cause.TARGET_NO_BANNER, f"{what} Check that its sshd is running and is not overloaded."
            )
