"""Logs in to one hop over a stream. The protocols here are all that a dialer knows of SSH."""

import asyncio
import os
from collections.abc import Callable
from typing import Protocol

from jumpd.core.causes import Cause, Failure
from jumpd.net.stream import Stream
from jumpd.net.tasks import Tasks
from jumpd.openssh.query import find_program
from jumpd.ssh import credentials, internals
from jumpd.ssh.context import DialContext
from jumpd.ssh.handshake import Handshake, Proposal
from jumpd.ssh.hop import Chain, Hop, for_any_invocation
from jumpd.ssh.keyring import Keyring
from jumpd.ssh.known_hosts import HostKeyJudge, LearntKeys
from jumpd.ssh.login import Login
from jumpd.ssh.master import choice
from jumpd.ssh.master.login import MasterLogin
from jumpd.ssh.prompter import Prompter
from jumpd.ssh.proxy_command import CommandStream
from jumpd.ssh.session import Session, SshSession
from jumpd.ssh.transport import SshTransport

# Told the name of each step of a dial as it is completed, and a detail for `doctor`.
Step = Callable[[str, str], None]
MAX_OFFERS = 4096


class LoginAttempt(Protocol):
    """One login, with its credentials gathered and nothing sent yet."""

    # Why ssh makes it, if ssh does. Nothing must then be read from the stream before `run`.
    by_ssh: str
    # It reaches the hop by itself, and is given no stream.
    dials_itself: bool

    @property
    def marks(self) -> set[bytes]:
        """Digests of its credentials and host keys. A login with the same marks would end the same way."""

    @property
    def answered(self) -> bool:
        """A person has typed an answer. A push needs none."""

    @property
    def needed_person(self) -> bool: ...

    @property
    def needed_touch(self) -> bool: ...

    def offers(self, key: bytes) -> bool: ...

    def postpone(self, seconds: float) -> None:
        """During `run`: give the server's next reply that much longer."""

    async def run(self, stream: Stream | None, timeout: float, key_exchanged: Callable[[], None]) -> Session:
        """`key_exchanged` is called once the host has proved its key, before anything is offered.

        After NeedsSsh, the next attempt at that hop is ssh's.
        """


class Authenticator(Protocol):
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
        # The hops whose offer has shown that ssh must log in, and why.
        self._offers: dict[Chain, str] = {}

    async def prepare(
        self, chain: Chain, context: DialContext, prompter: Prompter, step: Step
    ) -> LoginAttempt:
        judge = await asyncio.to_thread(
            HostKeyJudge, chain, self._learnt, self._own_host_key(), for_ssh=context.for_ssh
        )
        hop = chain[-1]
        found, rules = await credentials.gather(hop, self._keyring, context), hop.login
        program = _ssh_program(hop) if rules.by != "jumpd" else None
        if rules.by == "ssh" and not program:
            raise Failure(Cause.BAD_REQUEST, f'{hop} has login = "ssh", and there is no ssh.', "Check PATH.")
        ticket = await choice.ticket(hop.ssh.env) if program and hop.ssh and rules.gssapi else b""
        offered = self._offers.get(place := for_any_invocation(chain), "")
        if rules.by == "ssh":
            reason = 'the config has login = "ssh"'
        else:
            reason = choice.from_settings(hop, found, judge) or offered * bool(
                ticket or offered != choice.KERBEROS
            )
        marks = {ticket} if ticket else set()
        if program and reason:
            return MasterLogin(
                chain,
                program,
                reason,
                judge,
                found,
                marks,
                prompter,
                step,
                self._tasks,
                for_ssh=context.for_ssh,
            )

        def check_offer(heard: Handshake, ours: Proposal) -> Failure | None:
            if not (program and (reason := choice.from_offer(hop, heard, ours, has_ticket=bool(ticket)))):
                return None
            self._offers = self._offers if len(self._offers) < MAX_OFFERS else {}
            self._offers[place] = reason
            return choice.NeedsSsh(hop, reason)

        login = Login(chain, judge, found, prompter, step, for_ssh=context.for_ssh)
        login.on_offer = check_offer
        return _Attempt(hop, login, found, marks)

    def start_proxy(self, hop: Hop, context: DialContext) -> Stream:
        return CommandStream(hop, context, self._tasks)


def _ssh_program(hop: Hop) -> str | None:
    if hop.ssh is None:
        return None
    return hop.ssh.program if os.path.isabs(hop.ssh.program) else find_program(hop.ssh.program, hop.ssh.env)


class _Attempt:
    by_ssh, dials_itself = "", False

    def __init__(self, hop: Hop, login: Login, found: credentials.Credentials, marks: set[bytes]) -> None:
        self._hop, self._login, self._found, self._marks = hop, login, found, marks

    @property
    def marks(self) -> set[bytes]:
        return self._login.marks | self._marks

    @property
    def answered(self) -> bool:
        return self._login.answered

    @property
    def needed_person(self) -> bool:
        return self._login.needed_person

    @property
    def needed_touch(self) -> bool:
        return self._login.needed_touch

    def offers(self, key: bytes) -> bool:
        return any(offer.blob == key for offer in self._found.offers)

    def postpone(self, seconds: float) -> None:
        self._login.postpone(seconds)

    async def run(self, stream: Stream | None, timeout: float, key_exchanged: Callable[[], None]) -> Session:
        assert stream is not None
        transport, self._login.on_key_exchanged = SshTransport(stream), key_exchanged
        if not internals.is_open(await self._login.run(transport, timeout)):
            what = f"{self._hop} accepted the login, and hung up at once. Its log may say why."
            raise stream.failure or Failure(Cause.BASTION_UNREACHABLE, what, retryable=True)
        session = SshSession(self._hop, transport, self._login.host_key, self._login.agent_key)
        self._login.on_lost = session.lost
        return session
