"""What the daemon can log in with beyond files: keys from `add-key`, and agents."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

import asyncssh

from jumpd.control.messages import peer_uid
from jumpd.core.causes import Cause, Failure
from jumpd.net.sockets import EXHAUSTED
from jumpd.report.log import warn_once
from jumpd.ssh import internals

MAX_ADDED = 64
# An agent that takes longer is waiting for a person, to touch a key or to unlock a password manager.
PROMPT = 2.0
AGENT_TIMEOUT = 120.0
_SIGN_FLAGS = {"rsa-sha2-256": 2, "rsa-sha2-512": 4}


class AddedKey(NamedTuple):
    key: asyncssh.SSHKey
    # In real time, which goes on while the machine sleeps.
    expires: float
    timer: asyncio.TimerHandle


class Held(NamedTuple):
    """What an agent holds."""

    keys: list[bytes]
    # Those that `ssh-add -h` has bound to hosts.
    bound: set[bytes]


class Keyring:
    def __init__(self, real_time: Callable[[], float], agent: str | None) -> None:
        """`agent` is that of the daemon itself, or of the run."""
        self._real_time, self._own_agent = real_time, agent
        self._added: dict[bytes, AddedKey] = {}
        self.lent_agent: str | None = None
        self._listings: dict[str, asyncio.Task[Held]] = {}

    def add(self, key: asyncssh.SSHKey, lifetime: float) -> None:
        blob = key.public_data
        self.remove(blob)
        if len(self.added) >= MAX_ADDED:
            what = f"jumpd holds {MAX_ADDED} added keys. Drop one with `jumpd keys --remove`."
            raise Failure(Cause.OVERLOADED, what)
        timer = asyncio.get_running_loop().call_later(lifetime, self.remove, blob)
        self._added[blob] = AddedKey(key, self._real_time() + lifetime, timer)

    def remove(self, blob: bytes) -> None:
        if added := self._added.pop(blob, None):
            added.timer.cancel()

    @property
    def entries(self) -> list[AddedKey]:
        """The newest first, since sshd allows only six tries."""
        # The loop's timers stop while the machine sleeps.
        for blob in [blob for blob, added in self._added.items() if added.expires <= self._real_time()]:
            self.remove(blob)
        return list(reversed(self._added.values()))

    @property
    def added(self) -> list[asyncssh.SSHKey]:
        return [entry.key for entry in self.entries]

    def clear(self) -> None:
        for blob in list(self._added):
            self.remove(blob)

    def listing(self, agent: str) -> "asyncio.Task[Held]":
        """All who ask meanwhile share one request, since each might open a dialog."""

        def ended(task: "asyncio.Task[Held]") -> None:
            del self._listings[agent]
            if not task.cancelled():
                task.exception()  # Its callers may all have left.

        if agent not in self._listings:
            self._listings[agent] = asyncio.create_task(_list(agent))
            self._listings[agent].add_done_callback(ended)
        return self._listings[agent]

    def note_agent(self, agent: str | None) -> None:
        """Remember the owner's current agent, for clients that bring none, such as Terraform."""
        # An old shell or tmux pane may still name an agent that has gone.
        if agent and os.path.exists(agent):
            self.lent_agent = agent

    def agents(self, callers: str | None = None) -> list[str]:
        """The sockets that exist: the caller's, the last that a caller brought, our own."""
        paths = dict.fromkeys((callers, self.lent_agent, self._own_agent))
        return [path for path in paths if path and os.path.exists(path)]


class _OwnersAgent:
    """Once an agent has gone, any user can listen at its path, so each connection is checked."""

    def __init__(self, path: str) -> None:
        self._path = path

    async def open_agent_connection(self) -> tuple[asyncio.StreamReader, asyncio.StreamWriter]:
        reader, writer = await asyncio.open_unix_connection(self._path)
        if (uid := peer_uid(writer.get_extra_info("socket"))) not in (0, os.geteuid()):
            writer.close()
            warn_once("agent_refused", f"the agent at {self._path} is run by user {uid}, and is not used")
            raise OSError(f"it is run by user {uid}, not by you")
        return reader, writer


@contextlib.asynccontextmanager
async def _agent(path: str, timeout: float) -> AsyncIterator[asyncssh.SSHAgentClient]:
    agent = asyncssh.SSHAgentClient(_OwnersAgent(path))
    try:
        async with asyncio.timeout(timeout):
            yield agent
    except TimeoutError:
        raise ValueError(f"the agent at {path} did not answer within {timeout:.0f} s") from None
    except (OSError, ValueError) as error:
        # asyncssh wraps this error. A login that went on without these keys would count as a failed one.
        if isinstance(error.__context__, OSError) and error.__context__.errno in EXHAUSTED:
            raise error.__context__ from None
        raise ValueError(f"the agent at {path} failed: {error}") from None
    finally:
        agent.close()


async def agent_keys(path: str) -> list[bytes]:
    """Raises ValueError with the reason."""
    async with _agent(path, PROMPT) as agent:
        return [pair.public_data for pair in await agent.get_keys()]


async def _list(path: str) -> Held:
    """An agent hides a bound key from a connection that is for another host, so we show it a made-up one."""
    async with _agent(path, AGENT_TIMEOUT) as agent:
        keys, bound = [pair.public_data for pair in await agent.get_keys()], set()
        with contextlib.suppress(OSError, ValueError):
            async with asyncio.timeout(PROMPT / 2):
                if keys and await internals.bind_to_unknown_host(agent):
                    bound = set(keys) - {pair.public_data for pair in await agent.get_keys()}
        return Held(keys, bound)


async def agent_add(path: str, key: asyncssh.SSHKey, lifetime: int | None, *, confirm: bool) -> None:
    async with _agent(path, PROMPT) as agent:
        await agent.add_keys([key], lifetime=lifetime, confirm=confirm)


async def agent_sign(path: str, blob: bytes, data: bytes, algorithm: str) -> bytes:
    async with _agent(path, AGENT_TIMEOUT) as agent:
        return await agent.sign(blob, data, _SIGN_FLAGS.get(algorithm, 0))
