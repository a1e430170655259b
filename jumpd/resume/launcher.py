"""Starts the helper over a link, once for all of the link's tunnels, and remembers where it can't run."""

import asyncio
import functools
import re
from importlib import resources
from random import Random
from typing import NoReturn

from jumpd.core.causes import Failure
from jumpd.core.liveness import ProvenTimer
from jumpd.links.link import Link
from jumpd.links.pool import Pool
from jumpd.net.clock import Clock
from jumpd.net.signal import Signal
from jumpd.net.stream import Stream
from jumpd.net.tasks import Tasks, first
from jumpd.resume.protocol import Announcement, ProtocolError, find_announcement
from jumpd.resume.session import HelperSession, login_wanted
from jumpd.ssh.hop import Chain, chain_name
from jumpd.ssh.session import ChannelRefused

PARTS = ("core/tcpwatch.py", "net/tcp.py", "resume/protocol.py", "resume/helper.py", "resume/remote.py")
START_WITHIN = 10.0
RETRY_AFTER = 300.0
NOISE_KEPT = 4096
# What the command prints first. A shell that echoes the command shows the two words apart.
READING = b"jumpd reads\n"


class Unavailable(Exception):
    """The helper can't run there. The text says why."""


@functools.cache
def source() -> bytes:
    """The helper as one file: its parts in order, less their imports of each other."""
    texts = (resources.files("jumpd").joinpath(part).read_text("utf-8") for part in PARTS)
    return "\n\n".join(
        re.sub(r"(?m)^from jumpd\S* import (\([^)]*\)|.*)\n", "", text) for text in texts
    ).encode()


@functools.cache
def command() -> str:
    """Plain enough for sh, csh and fish. -I and -S keep the account's Python set-up out of it."""
    script = f'import sys; print("jumpd", "reads", flush=True); exec(sys.stdin.buffer.read({len(source())}))'
    return f"exec python3 -I -S -c '{script}' jumpd-helper"


class Launcher:
    def __init__(self, pool: Pool, clock: Clock, tasks: Tasks, rng: Random) -> None:
        self._pool, self._clock, self._tasks, self._rng = pool, clock, tasks, rng
        self._sessions: list[HelperSession] = []
        self._starting: dict[tuple[Link, tuple[Chain, ...]], asyncio.Task[HelperSession | Exception]] = {}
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

    def forget_failures(self, chain: Chain) -> None:
        """Someone has logged in anew, so what stood in the way may have been mended."""
        self._unavailable = {
            key: entry for key, entry in self._unavailable.items() if key[: len(chain)] != chain
        }

    def target_awaiting_login(self, name: str) -> list[Chain]:
        """The chain of that name, if it leads to a helper's target and is stuck for want of a login.

        A target is logged in to with `target_login`, so its name read as a bastion's gives another link.
        """
        for chain, group in self._pool.groups.items():
            if group.hop.is_target and chain_name(chain) == name and login_wanted(group):
                return [chain]
        return []

    def dismiss(self, session: HelperSession) -> None:
        """Give it no new tunnels. It leaves when it has none."""
        session.process.abort()
        if session in self._sessions:
            self._sessions.remove(session)

    async def session(self, link: Link, ways: tuple[Chain, ...]) -> HelperSession:
        """The session on this link whose tunnels may come back by these ways."""
        self.check(link.chain)
        self._sessions = [session for session in self._sessions if session.holds or session.usable]
        for session in self._sessions:
            if session.link is link and session.usable and session.ways == ways:
                return session
        if (link, ways) not in self._starting:
            self._starting[link, ways] = self._tasks.spawn(self._start(link, ways))
        result = await asyncio.shield(self._starting[link, ways])
        if isinstance(result, Exception):
            raise result
        return result

    async def _start(self, link: Link, ways: tuple[Chain, ...]) -> HelperSession | Exception:
        try:
            helper, process = await first(
                self._run(link), self._too_slow(link), discard=lambda ran: ran[1].abort()
            )
        except Unavailable as error:
            return self.give_up(link.chain, str(error))
        except Failure as failure:  # The callers report it.
            return failure
        finally:
            del self._starting[link, ways]
        session = HelperSession(helper, process, link, ways, self._pool, self._clock, self._tasks, self._rng)
        self._sessions.append(session)
        return session

    async def _too_slow(self, link: Link) -> NoReturn:
        timer = ProvenTimer(self._clock.now())
        while timer.elapsed(self._clock.now(), link.life.proven_until) <= START_WITHIN:
            await self._clock.wait(link.answered)
        raise Unavailable(f"it did not start within {START_WITHIN:.0f} s; check for a forced command")

    async def _run(self, link: Link) -> tuple[Announcement, Stream]:
        try:
            process = await link.execute(command())
        except ChannelRefused:
            raise Unavailable("the host lets this account run no command") from None
        changed = Signal()
        process.on_change = changed.fire
        unsent = source()
        try:
            while not (helper := find_announcement(bytes(process.inbox))):
                # A start-up file may have put a shell in Python's place, which would run the source.
                if unsent and READING in process.inbox:
                    process.write(unsent)
                    unsent = b""
                if process.is_closed:
                    said = " ".join(
                        (process.stderr or bytes(process.inbox)).decode("utf-8", "replace").split()
                    )
                    why = f"it needs python3 and no forced command; the host said: {said[-200:]!r}"
                    raise process.failure or Unavailable(why)
                del process.inbox[:-NOISE_KEPT]
                process.resume()
                await self._clock.wait(changed)
        except BaseException as error:
            process.abort()
            if isinstance(error, ProtocolError):
                raise Unavailable("its first words were garbled") from None
            raise
        return helper, process
