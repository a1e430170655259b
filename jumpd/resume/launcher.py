"""Starts the helper over a link, once for all of the link's tunnels, and remembers where it can't run."""

import asyncio
import functools
import json
import re
from dataclasses import dataclass, field
from importlib import resources

import asyncssh

from jumpd.core.liveness import ProvenTimer
from jumpd.links.link import Link
from jumpd.net.clock import Clock
from jumpd.net.stream import Stream
from jumpd.net.tasks import Tasks, first
from jumpd.resume.protocol import GREETING
from jumpd.ssh.hop import Chain

PARTS = ("core/tcpwatch.py", "net/tcp.py", "resume/protocol.py", "resume/remote.py")
START_WITHIN = 10.0
RETRY_AFTER = 300.0
NOISE_KEPT = 4096


class Unavailable(Exception):
    """The helper can't run there. The text says why."""


@functools.cache
def source() -> bytes:
    """The helper as one file: its parts in order, less their imports of each other."""
    texts = (resources.files("jumpd").joinpath(part).read_text("utf-8") for part in PARTS)
    return "\n\n".join(
        re.sub(r"(?m)^from jumpd\S* import (\([^)]*\)|.*)\n", "", text) for text in texts
    ).encode()


def command() -> str:
    """Plain enough for sh, csh and fish. -I and -S keep the account's Python set-up out of it."""
    return f"exec python3 -I -S -c 'import sys; exec(sys.stdin.buffer.read({len(source())}))' jumpd-helper"


@dataclass(eq=False)
class Helper:
    path: str
    secret: str = field(repr=False)
    session: Stream
    # A tunnel has reached it, so a later refusal means that it has exited, not that sshd forbids it.
    reached: bool = False
    # When any tunnel last heard from it.
    heard: float = 0.0


class Launcher:
    def __init__(self, clock: Clock, tasks: Tasks) -> None:
        self._clock, self._tasks = clock, tasks
        self._started: dict[Link, asyncio.Task[Helper | Exception]] = {}
        self._unavailable: dict[Chain, tuple[float, str]] = {}

    def check(self, chain: Chain) -> None:
        until, why = self._unavailable.get(chain, (0.0, ""))
        if why and self._clock.now() < until:
            raise Unavailable(why)

    def give_up(self, chain: Chain, why: str, seconds: float = RETRY_AFTER) -> Unavailable:
        now = self._clock.now()
        self._unavailable = {key: entry for key, entry in self._unavailable.items() if entry[0] > now}
        self._unavailable[chain] = now + seconds, why
        return Unavailable(why)

    async def helper(self, link: Link) -> Helper:
        self.check(link.chain)
        task = self._started.get(link)
        if task is None or (
            task.done() and (isinstance(old := task.result(), Exception) or old.session.is_closed)
        ):
            if link.failure:
                raise link.failure
            if task is None:
                link.on_close.append(lambda: self._forget(link))
            task = self._started[link] = self._tasks.spawn(self._start(link))
        result = await asyncio.shield(task)
        if isinstance(result, Exception):
            raise result
        return result

    def _forget(self, link: Link) -> None:
        del self._started[link]

    async def _start(self, link: Link) -> Helper | Exception:
        timer = ProvenTimer(self._clock.now())

        async def too_slow() -> Helper:
            await self._clock.until(
                lambda: timer.elapsed(self._clock.now(), link.life.proven_until) > START_WITHIN
            )
            raise Unavailable(f"it did not start within {START_WITHIN:.0f} s; check for a forced command")

        try:
            return await first(_greeting(link), too_slow())
        except Unavailable as error:
            return self.give_up(link.chain, str(error))
        except Exception as error:  # The callers report it.
            return error


async def _greeting(link: Link) -> Helper:
    try:
        session = await link.execute(command())
    except asyncssh.Error:
        raise Unavailable("the host lets this account run no command") from None
    changed = asyncio.Event()
    session.on_change = changed.set
    try:
        session.write(source())
        while not (found := re.search(b"\n" + GREETING + b"(.*)\n", session.inbox)):
            if session.is_closed:
                said = " ".join((session.stderr or bytes(session.inbox)).decode("utf-8", "replace").split())[
                    -200:
                ]
                raise session.failure or Unavailable(
                    f"it needs python3 and no forced command; the host said: {said!r}"
                )
            del session.inbox[:-NOISE_KEPT]
            session.resume()
            await changed.wait()
            changed.clear()
        greeting = json.loads(found[1])
        return Helper(str(greeting["path"]), str(greeting["secret"]), session)
    except BaseException as error:
        session.abort()
        if isinstance(error, ValueError | KeyError | TypeError):
            raise Unavailable("its greeting was garbled") from None
        raise
