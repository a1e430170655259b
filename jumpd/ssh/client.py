"""Logs in to one hop over a stream. The protocols here are all that a dialer knows of SSH."""

import asyncio
from collections.abc import Callable
from typing import Protocol

from jumpd.core.causes import Cause, Failure
from jumpd.net.stream import Stream
from jumpd.net.tasks import Tasks
from jumpd.ssh import credentials, internals
from jumpd.ssh.context import DialContext
from jumpd.ssh.hop import Chain, Hop
from jumpd.ssh.keyring import Keyring
from jumpd.ssh.known_hosts import HostKeyJudge, LearntKeys
from jumpd.ssh.login import Login
from jumpd.ssh.prompter import Prompter
from jumpd.ssh.proxy_command import ProxyStream
from jumpd.ssh.session import Session, SshSession
from jumpd.ssh.transport import SshTransport

# Told the name of each step of a dial as it is completed, and a detail for `doctor`.
Step = Callable[[str, str], None]


class LoginAttempt(Protocol):
    """One login, with its credentials gathered and nothing sent yet."""

    @property
    def marks(self) -> set[bytes]:
        """Stands for what it has to offer. A login with the same marks would end the same way."""

    @property
    def needed_person(self) -> bool: ...

    @property
    def needed_touch(self) -> bool: ...

    def offers(self, key: bytes) -> bool: ...

    async def run(self, stream: Stream, timeout: float, key_exchanged: Callable[[], None]) -> Session:
        """`key_exchanged` is called once the host has proved its key, before anything is offered."""


class Client(Protocol):
    async def prepare(
        self, chain: Chain, context: DialContext, prompter: Prompter, step: Step
    ) -> LoginAttempt: ...

    def start_proxy(self, hop: Hop, context: DialContext) -> Stream: ...


class SshClient:
    def __init__(
        self, keyring: Keyring, learnt: LearntKeys, tasks: Tasks, own_host_key: Callable[[], bytes | None]
    ) -> None:
        self._keyring, self._tasks, self._own_host_key = keyring, tasks, own_host_key
        self._learnt = learnt

    async def prepare(
        self, chain: Chain, context: DialContext, prompter: Prompter, step: Step
    ) -> LoginAttempt:
        judge = await asyncio.to_thread(HostKeyJudge, chain, self._learnt, self._own_host_key())
        found = await credentials.gather(chain[-1].login, self._keyring, context)
        return _Attempt(chain[-1], Login(chain, judge, found, prompter, step, for_ssh=context.for_ssh), found)

    def start_proxy(self, hop: Hop, context: DialContext) -> Stream:
        return ProxyStream(hop, context, self._tasks)


class _Attempt:
    def __init__(self, hop: Hop, login: Login, found: credentials.Credentials) -> None:
        self._hop, self._login, self._found = hop, login, found

    @property
    def marks(self) -> set[bytes]:
        return self._login.marks

    @property
    def needed_person(self) -> bool:
        return self._login.needed_person

    @property
    def needed_touch(self) -> bool:
        return self._login.needed_touch

    def offers(self, key: bytes) -> bool:
        return any(offer.blob == key for offer in self._found.offers)

    async def run(self, stream: Stream, timeout: float, key_exchanged: Callable[[], None]) -> Session:
        transport, self._login.on_key_exchanged = SshTransport(stream), key_exchanged
        if not internals.is_open(await self._login.run(transport, timeout)):
            what = f"{self._hop} accepted the login, and hung up at once. Its log may say why."
            raise stream.failure or Failure(Cause.BASTION_UNREACHABLE, what, retryable=True)
        session = SshSession(self._hop, transport, self._login.host_key, self._login.agent_key)
        self._login.on_lost = session.lost
        return session
