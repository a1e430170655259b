"""One SSH handshake and login. asyncssh speaks the protocol, and asks this class for each move."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import asyncssh

from jumpd import __version__
from jumpd.core.login_timer import LoginTimer
from jumpd.core.text import printable
from jumpd.report.log import log, warn_once
from jumpd.ssh import algorithms, internals, keys
from jumpd.ssh.credentials import Credential, Credentials
from jumpd.ssh.hop import Chain, chain_name
from jumpd.ssh.keyring import SIGN_TIMEOUT, agent_sign
from jumpd.ssh.known_hosts import HostKeyJudge
from jumpd.ssh.login_failure import LoginFacts, quoted
from jumpd.ssh.prompter import Prompter
from jumpd.ssh.transport import SshTransport

# sshd's LoginGraceTime ends the login then anyway.
PERSON_TIMEOUT = 120.0
# A server that sends a banner and no verdict, as Tailscale's check mode does, is waiting for a person
# to follow a link. That can take a sign-in with another second factor.
HELD_AFTER = 2.0
APPROVAL_TIMEOUT = 600.0
PASSPHRASE_TRIES = 3
# Each wrong answer is a failure to fail2ban, and a second push is the person's own decision.
ANSWER_TRIES = 2
MAX_PROMPTS = 32
MAX_LINES, MAX_LINE, MAX_BANNER = 40, 1500, 16 * 1024
ITS_PROMPT = "an answer to its prompt"


def _lines(text: str) -> list[str]:
    """A server's text, made safe for a terminal."""
    lines = text.replace("\r", "").expandtabs().split("\n")
    return [printable(line, MAX_LINE) for line in lines[-MAX_LINES:]]


class Login(asyncssh.SSHClient):
    def __init__(
        self,
        chain: Chain,
        judge: HostKeyJudge,
        credentials: Credentials,
        prompter: Prompter,
        step: Callable[[str, str], None],
    ) -> None:
        self._chain, self._hop = chain, chain[-1]
        self._judge, self._prompter, self._step = judge, prompter, step
        self._untried = list(credentials.offers)
        self._offer_marks = credentials.marks
        self._facts = LoginFacts(chain, problems=list(credentials.problems))
        self._loop = asyncio.get_running_loop()
        self._tries = self._prompts = 0
        # Text of the server's that goes before the next prompt, or to the callers if none comes.
        self._unshown = ""
        self._hold: asyncio.TimerHandle | None = None
        self._talking = self._abandoned = self._busy = False
        # A person answered something, so no login in the background can succeed.
        self.needed_person = False
        # A hardware key signed, or the server waited for an approval. Neither suits the background.
        self.needed_touch = False
        # The key with which an agent signed, if one did.
        self.agent_key: bytes | None = None
        self.on_lost: Callable[[Exception | None], None] | None = None
        # Told of the host's key once the host has proved that it holds it, before any credential is offered.
        self.on_host_key: Callable[[bytes], None] | None = None

    @property
    def marks(self) -> set[bytes]:
        """What this login has to go on. It includes the host key once that is learnt."""
        return self._offer_marks | self._judge.marks

    def _options(self) -> dict[str, Any]:
        proposal = self._facts.proposal = algorithms.propose(self._hop, self._judge.prefer)
        return {
            "kex_algs": proposal.kexalgorithms,
            "encryption_algs": proposal.ciphers,
            "mac_algs": proposal.macs,
            "server_host_key_algs": proposal.hostkeyalgorithms,
            "compression_algs": proposal.compression,
            "client_version": f"jumpd_{__version__}",
            "username": self._hop.user,
            "preferred_auth": list(self._hop.login.methods) or ["none"],
            # asyncssh must find nothing by itself. It trusts no host key, should our judge not run.
            "config": None,
            "known_hosts": ([], [], []),
            "client_keys": None,
            "gss_host": None,
            "x509_trusted_certs": None,
            "x509_trusted_cert_paths": None,
            "host_based_auth": False,
            "login_timeout": 0,
            "utf8_decode_errors": "replace",
        }

    async def run(self, transport: SshTransport, timeout: float) -> asyncssh.SSHClientConnection:
        """`timeout` is for each of the server's replies: see LoginTimer."""
        self._timer = LoginTimer(self._loop.time(), timeout)
        try:
            async with asyncio.timeout_at(self._timer.deadline) as self._deadline:
                host, port = self._hop.address
                conn = await asyncssh.connect(
                    host, port, tunnel=transport, client_factory=lambda: self, **self._options()
                )
        except (TimeoutError, OSError, asyncssh.Error, ValueError) as error:
            raise (transport.stream.failure or self._facts.explain(error, self._timer)) from None
        finally:
            self._end_hold()
            if self._facts.verified:
                await asyncio.to_thread(self._judge.learn)
        self._facts.handshake.stop(conn)
        self._tell(self._unshown)
        internals.streamline(conn)
        return conn

    # The deadline.

    def _progressed(self) -> None:
        if not self._busy:
            self._end_hold()
            self._facts.held = False
            self._timer.progressed(self._loop.time())
            self._reschedule()
            # The wait for a link to be followed may come at a later step, such as the look-up of a key.
            if "://" in self._facts.banner and self._prompter.attended:
                self._expect_hold()

    def _pause(self, allowance: float) -> None:
        self._timer.pause(self._loop.time(), allowance)
        self._reschedule()

    def _reschedule(self) -> None:
        with contextlib.suppress(RuntimeError):  # The login has ended.
            self._deadline.reschedule(self._timer.deadline)

    @contextlib.contextmanager
    def _our_turn(self, allowance: float) -> Iterator[None]:
        """Time that a person or an agent takes is not the server's."""
        self._progressed()
        self._end_hold()
        self._pause(allowance + 1)
        self._busy = True
        try:
            yield
        finally:
            self._busy = False
            if not self._deadline.expired():
                self._progressed()

    # The person.

    def _tell(self, text: str) -> None:
        self._unshown = ""
        for caller in self._prompter.callers:
            self._show(caller.notify, text)

    def _show(self, notify: Callable[[str], None], text: str) -> None:
        for line in filter(str.strip, _lines(text)):
            notify(f"{self._hop.name} says: {line}")

    def _expect_hold(self) -> None:
        if not (self._hold or self._busy):
            self._hold = self._loop.call_later(min(HELD_AFTER, self._timer.timeout / 2), self._held, None)

    def _held(self, told: Sequence[object] | None) -> None:
        """Runs again and again while the server holds the login, so that a caller who joins sees why."""
        facts, callers = self._facts, list(self._prompter.callers)
        if self._unshown:
            log.warning("login_held", link=chain_name(self._chain), banner=quoted(self._unshown))
        for caller in callers:
            self._show(caller.notify, self._unshown if told is None or caller in told else facts.banner)
        self._unshown = ""
        facts.held = self.needed_touch = self._prompter.prompting = True
        self._pause(APPROVAL_TIMEOUT if self._prompter.attended else PERSON_TIMEOUT)
        self._hold = self._loop.call_later(HELD_AFTER, self._held, callers)

    def _end_hold(self) -> None:
        if self._hold:
            self._hold.cancel()
            self._hold = None

    async def _ask(self, prompt: str, what: str, echo: bool = False) -> str | None:
        """`what` names the answer in the cause, should nobody give it."""
        self._prompts += 1
        if self._prompts > MAX_PROMPTS:
            return None
        preface, self._unshown = self._unshown, ""
        wanted, self._facts.wanted = self._facts.wanted, what
        with self._our_turn(PERSON_TIMEOUT):
            answer = await self._prompter.ask("\n".join(_lines(preface)) + prompt, echo)
        if answer is not None:
            self.needed_person, self._facts.wanted = True, wanted
        return answer

    # From asyncssh: the connection.

    def connection_made(self, conn: asyncssh.SSHClientConnection) -> None:
        self._conn, handshake = conn, self._facts.handshake
        internals.judge_host_keys(conn, self._judge.judge)
        handshake.on_progress, handshake.on_not_yet = self._progressed, self._not_yet
        handshake.watch(conn)

    def connection_lost(self, exc: Exception | None) -> None:
        if self.on_lost:
            self.on_lost(exc)

    def begin_auth(self, username: str) -> None:
        """The key exchange is over, so the host has proved that it holds its key."""
        self._facts.verified = True
        self._step("host key", self._judge.verdict)
        if warning := self._judge.warning:
            warn_once("host_key_uncertified", warning)
            for caller in self._prompter.callers:
                caller.notify(warning)
        if self.on_host_key and self._judge.accepted:
            self.on_host_key(self._judge.accepted.public_data)

    def auth_banner_received(self, msg: str, lang: str) -> None:
        if not msg.strip():
            return
        self._unshown = (self._unshown + msg.rstrip() + "\n")[-MAX_BANNER:]
        self._facts.banner = (self._facts.banner + msg.rstrip() + "\n")[-MAX_BANNER:]
        # OpenSSH's Banner is as a rule a legal notice, and silence after it is an outage.
        if "://" in msg or not algorithms.openssh_release(self._conn.get_extra_info("server_version")):
            self._expect_hold()

    def _not_yet(self, partial_success: bool) -> None:
        facts = self._facts
        if facts.offering:
            (facts.accepted if partial_success else facts.refused).append(facts.offering)
            facts.offering = None

    # From asyncssh: keys.

    async def public_key_auth_requested(self) -> list[asyncssh.SSHKeyPair] | None:
        while self._untried:
            offer = self._untried.pop(0)
            unlocked = None if offer.blob else await self._unlock(offer)
            blob = unlocked.public_data if unlocked else offer.blob
            if blob and (names := self._signature_names(offer.source, blob)):
                self._offering(offer)
                return [internals.Signer(blob, names, partial(self._sign, offer, unlocked))]
        return None

    def _offering(self, offer: Credential) -> None:
        self._facts.offering = offer.source
        self._timer.key_offered(self._loop.time())
        self._reschedule()

    def _signature_names(self, source: str, blob: bytes) -> list[str]:
        version, kind = self._conn.get_extra_info("server_version"), keys.kind(blob)
        names = algorithms.signature_names(blob, self._hop.login.key_algorithms, version)
        listed = self._facts.handshake.signature_algorithms or ("ssh-rsa",)
        sha1_only = "ssh-rsa" in listed and not any(name.startswith("rsa-sha2-") for name in listed)
        sha1_only &= algorithms.openssh_release(version) != (7, 4)
        if kind.startswith("ssh-rsa") and kind not in names and (sha1_only or not names):
            self._facts.problems.append(
                f"it may take {source} only with SHA-1, which `PubkeyAcceptedAlgorithms +{kind}` allows"
            )
        return names

    async def _unlock(self, offer: Credential) -> asyncssh.SSHKey | None:
        assert offer.file is not None
        prompt = f"Enter passphrase for {printable(offer.source)}: "
        for _ in range(PASSPHRASE_TRIES):
            if not (passphrase := await self._ask(prompt, f"the passphrase of {offer.source}")):
                self._facts.wanted = f"the passphrase of {offer.source}"
                return None
            with self._our_turn(PERSON_TIMEOUT):
                if key := await asyncio.to_thread(offer.file.unlock, passphrase):
                    return key
        self._facts.problems.append(f"the passphrase for {offer.source} was wrong")
        return None

    async def _sign(
        self, offer: Credential, key: asyncssh.SSHKey | None, data: bytes, algorithm: str
    ) -> bytes:
        """The server would take this key. A ValueError makes asyncssh go on to the next."""
        self._progressed()
        self._facts.offering = None
        if offer.agent:
            self.needed_touch |= keys.kind(offer.agent[1]).startswith("sk-")
            try:
                with self._our_turn(SIGN_TIMEOUT):
                    signature = await agent_sign(*offer.agent, data, algorithm)
            except ValueError as error:
                self._facts.problems.append(str(error))
                raise
            self.agent_key = offer.agent[1]
        else:
            assert offer.file is not None
            if not (key := key or offer.file.private or await self._unlock(offer)):
                raise ValueError("the key stays locked")
            signature = key.sign(data, algorithm.encode())
        self._offering(offer)
        return signature

    # From asyncssh: passwords and codes.

    def _may_talk(self, what: str) -> bool:
        """Merely starting keyboard-interactive can send a push, so it needs a person at hand."""
        if self._judge.doubtful:
            self._facts.problems.append("its host key has changed, so no password is sent")
        elif self._abandoned or not self._prompter.attended:
            self._facts.wanted = self._facts.wanted or what
        elif self._tries < ANSWER_TRIES:
            return True
        return False

    async def _relay(self, prompt: str, what: str, echo: bool = False) -> str | None:
        """Ask the server's own question. If nobody answers, nothing was refused, and no more is asked."""
        answer = await self._ask(prompt, what, echo)
        self._abandoned |= answer is None
        return answer

    def _await_verdict(self) -> None:
        """After an answer the server may wait for a push to be approved."""
        self._facts.answered, self._facts.wanted = True, None
        self._pause(PERSON_TIMEOUT)

    def kbdint_auth_requested(self) -> str | None:
        # A server that offers this method and never asks anything gets no second round.
        if self._talking or not self._may_talk(ITS_PROMPT):
            return None
        self._talking = True
        self._pause(PERSON_TIMEOUT)
        return ""

    async def kbdint_challenge_received(
        self, name: str, instructions: str, lang: str, prompts: Sequence[tuple[str, bool]]
    ) -> list[str] | None:
        self._progressed()
        self.needed_person = True
        preface = "\n".join(filter(None, (name, instructions))).strip()
        if not prompts:
            self._prompts += 1
            if self._prompts > MAX_PROMPTS:
                return None
            for line in filter(None, _lines(preface)):
                self._prompter.tell(line)
        elif preface:
            self._unshown += preface + "\n"
        if prompts and self._talking:
            self._talking = False
            self._tries += 1
        answers = []
        for prompt, echo in prompts:
            text = f"({printable(self._hop.user)}@{self._hop.name}) " + "\n".join(_lines(prompt))
            if (answer := await self._relay(text, ITS_PROMPT, echo)) is None:
                return None
            answers.append(answer)
        self._await_verdict()
        return answers

    async def password_auth_requested(self) -> str | None:
        if not self._may_talk("a password"):
            return None
        self._tries += 1
        prompt = f"{printable(self._hop.user)}@{self._hop.name}'s password: "
        if (password := await self._relay(prompt, "a password")) is not None:
            self._await_verdict()
        return password

    def password_change_requested(self, prompt: str, lang: str) -> Any:
        self._facts.problems.append(f"the password has expired ({quoted(prompt)}); change it with plain ssh")
        self._tries = ANSWER_TRIES
        return NotImplemented
