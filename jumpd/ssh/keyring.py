"""What the daemon can log in with beyond files: keys from `add-key`, and agents."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator

import asyncssh

from jumpd.core.causes import Cause, Failure
from jumpd.ssh.context import DialContext

MAX_ADDED = 64
LIST_TIMEOUT = 2.0
# Long enough to touch a hardware key or to confirm in a password manager.
SIGN_TIMEOUT = 30.0
_SIGN_FLAGS = {"rsa-sha2-256": 2, "rsa-sha2-512": 4}


class Keyring:
    def __init__(self) -> None:
        self._added: dict[bytes, tuple[asyncssh.SSHKey, asyncio.TimerHandle]] = {}
        self._lent_agent: str | None = None

    def add(self, key: asyncssh.SSHKey, lifetime: float) -> None:
        blob = key.public_data
        if earlier := self._added.pop(blob, None):
            earlier[1].cancel()
        if len(self._added) >= MAX_ADDED:
            raise Failure(Cause.OVERLOADED, f"jumpd holds {MAX_ADDED} added keys. Use a shorter --lifetime.")
        self._added[blob] = key, asyncio.get_running_loop().call_later(lifetime, self._added.pop, blob)

    @property
    def added(self) -> list[asyncssh.SSHKey]:
        """The newest first, since sshd allows only six tries."""
        return [key for key, _ in reversed(self._added.values())]

    def note_agent(self, context: DialContext) -> None:
        """Remember the owner's current agent, for clients that bring none, such as Terraform."""
        self._lent_agent = context.env.get("SSH_AUTH_SOCK") or self._lent_agent

    def agents(self, context: DialContext | None = None) -> list[str]:
        """The sockets that exist: the caller's own, the last that a caller brought, the daemon's."""
        own = context.env.get("SSH_AUTH_SOCK") if context and context.env is not os.environ else None
        paths = dict.fromkeys((own, self._lent_agent, os.environ.get("SSH_AUTH_SOCK")))
        return [path for path in paths if path and os.path.exists(path)]


@contextlib.asynccontextmanager
async def _agent(path: str, timeout: float) -> AsyncIterator[asyncssh.SSHAgentClient]:
    agent = asyncssh.SSHAgentClient(path)
    try:
        async with asyncio.timeout(timeout):
            yield agent
    except TimeoutError:
        raise ValueError(f"the agent at {path} did not answer within {timeout:.0f} s") from None
    except (OSError, ValueError) as error:
        raise ValueError(f"the agent at {path} failed: {error}") from None
    finally:
        agent.close()


async def agent_keys(path: str) -> list[bytes]:
    """Raises ValueError with the reason."""
    async with _agent(path, LIST_TIMEOUT) as agent:
        return [pair.public_data for pair in await agent.get_keys()]


async def agent_sign(path: str, blob: bytes, data: bytes, algorithm: str) -> bytes:
    async with _agent(path, SIGN_TIMEOUT) as agent:
        return await agent.sign(blob, data, _SIGN_FLAGS.get(algorithm, 0))
