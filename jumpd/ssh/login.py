"""One SSH handshake and login, and the cause if it fails."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Sequence
from functools import partial
from typing import Any

import asyncssh

from jumpd import __version__
from jumpd.core.causes import Cause, Failure
from jumpd.core.text import printable
from jumpd.report.log import warn_once
from jumpd.ssh import internals
from jumpd.ssh.credentials import Credential, Credentials, algorithms
from jumpd.ssh.hop import Chain, chain_name
from jumpd.ssh.keyring import SIGN_TIMEOUT, agent_sign
from jumpd.ssh.keys import kind
from jumpd.ssh.known_hosts import HostKeyJudge
from jumpd.ssh.prompter import Prompter
from jumpd.ssh.transport import SshTransport

# sshd's LoginGraceTime ends the login then anyway.
PERSON_TIMEOUT = 120.0
PASSPHRASE_TRIES = 3
# Each wrong answer is a failure to fail2ban, and a second push is the person's own decision.
ANSWER_TRIES = 2
MAX_PROMPTS = 32

# Without ssh_config: OpenSSH's defaults, since asyncssh's include SHA-1.
_DEFAULTS = {
    "kexalgorithms": lambda name: "sha1" not in name and not name.startswith(("gss-", "rsa")),
    "ciphers": lambda name: "gcm" in name or name.endswith("-ctr") or name.startswith("chacha"),
    "macs": lambda name: name.startswith(("hmac-sha2-", "umac-")) and "96" not in name,
    "hostkeyalgorithms": lambda name: name.startswith(("ssh-ed25519", "ecdsa-sha2-nistp", "rsa-sha2-")),
}
_KEYWORDS = {"kexalgorithms": "KexAlgorithms", "ciphers": "Ciphers", "macs": "MACs"}


def _shown(text: str) -> str:
    return "\n".join(printable(line) for line in text.replace("\r", "").split("\n")[:40])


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
        self._problems = list(credentials.problems)
        self._offered: list[str] = []
        self._tries = self._prompts = 0
        self._banner = ""
        self._verified = self._talking = self._challenged = self._abandoned = False
        self._wanted: str | None = None
        # A person answered something, so no login in the background can succeed.
        self.needed_person = False
        # A hardware key signed. It would blink for a touch that nobody expects.
        self.needed_touch = False
        self.on_lost: Callable[[Exception | None], None] | None = None
        # Told of the host's key once the host has proved that it holds it, before any credential is offered.
        self.on_host_key: Callable[[bytes], None] | None = None

    @property
    def marks(self) -> set[bytes]:
        """What this login has to go on. It includes the host key once that is learnt."""
        return self._offer_marks | self._judge.marks

    def _options(self) -> dict[str, Any]:
        chosen = {}
        for keyword, default in _DEFAULTS.items():
            have = internals.supported(keyword)
            wanted = dict(self._hop.algorithms).get(keyword)
            chosen[keyword] = (
                [name for name in wanted if name in have] if wanted else list(filter(default, have))
            )
            if not chosen[keyword]:
                setting = _KEYWORDS.get(keyword, "HostKeyAlgorithms")
                raise Failure(
                    Cause.BAD_REQUEST, f"jumpd has none of the {setting} set for {self._hop}. Allow more."
                )
        if "hostkeyalgorithms" not in dict(self._hop.algorithms):
            # ssh's order. Dropbear 2022.83 offers RSA even with no such key, and crashes if that is chosen.
            chosen["hostkeyalgorithms"].sort(key=lambda name: ("rsa" in name, "ecdsa" in name))
        return {
            "kex_algs": chosen["kexalgorithms"],
            # AES-GCM costs a quarter less CPU than chacha20, and is as strong.
            "encryption_algs": sorted(chosen["ciphers"], key=lambda name: "gcm" not in name),
            "mac_algs": chosen["macs"],
            "server_host_key_algs": self._judge.prefer(chosen["hostkeyalgorithms"]),
            "compression_algs": None,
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
        self._timeout = timeout
        try:
            async with asyncio.timeout(timeout) as self._deadline:
                host, port = self._hop.address
                conn = await asyncssh.connect(
                    host, port, tunnel=transport, client_factory=lambda: self, **self._options()
                )
                self._host_verified()
        except (TimeoutError, OSError, asyncssh.Error, ValueError) as error:
            # With no way to log in that both sides allow, nothing else tells us that the handshake ended.
            if isinstance(error, asyncssh.PermissionDenied):
                self._host_verified()
            raise (transport.stream.failure or self._explain(error)) from None
        finally:
            if self._verified:
                await asyncio.to_thread(self._judge.learn)
        internals.streamline(conn)
        return conn

    def _explain(self, error: Exception) -> Failure:
        hop = self._hop
        broke = isinstance(error, asyncssh.ConnectionLost | OSError)
        if self._verified and (not broke or self._tries or len(self._offered) > 3):
            return self._refusal(error)
        if isinstance(error, asyncssh.KeyExchangeFailed):
            advice = "Allow one of its algorithms in ssh_config."
            return Failure(
                Cause.BASTION_UNREACHABLE, f"{hop} and jumpd can't agree: {error.reason:.400}. {advice}"
            )
        if isinstance(error, TimeoutError):
            what = (
                f"did not finish the SSH handshake within {self._timeout:g} s. Check that its sshd is running"
            )
        elif broke:
            what = "closed the connection before the login. Its sshd may be starting, full or blocking us"
        else:
            what = f"broke off the SSH handshake: {error!s:.200}. Check that this port is its sshd"
        return Failure(Cause.BASTION_UNREACHABLE, f"{hop} {what}.", retryable=True)

    def _refusal(self, error: Exception) -> Failure:
        hop = self._hop
        tried = ", ".join(dict.fromkeys(self._offered))
        notes = "".join(f" Note: {problem}." for problem in self._problems)
        if self._wanted and (self._abandoned or not self._tries):
            command = f"jumpd login {chain_name(self._chain)}"
            after = f", after being offered {tried}" if tried else ""
            what = f"{hop} needs {self._wanted} for {hop.user}{after}. Run `{command}` in a terminal.{notes}"
            return Failure(Cause.LOGIN_REQUIRED, what, retryable=True)
        if self._tries or self._challenged:
            what = (
                "did not accept the answers in time"
                if isinstance(error, TimeoutError)
                else "refused the answers"
            )
            advice = "Try again."
        else:
            what = f"refused {tried}" if tried else "was offered no key, since none is usable"
            advice = "Check the user and identity_files, or give jumpd the key with `jumpd add-key`."
            if not isinstance(error, asyncssh.PermissionDenied):
                what += f" and hung up ({error!s:.100})"
        lacking = "".join(f" jumpd can't honour {keyword}." for keyword in hop.login.lacking)
        return Failure(
            Cause.AUTH_FAILED, f"{hop} {what} for {hop.user}. {advice}{notes}{lacking}", retryable=True
        )

    @contextlib.asynccontextmanager
    async def _allowing(self, seconds: float) -> AsyncIterator[None]:
        """Time that a person or an agent takes is not the bastion's."""
        self._extend(seconds + 1)
        try:
            yield
        finally:
            # After an answer the bastion may wait for a push to be approved.
            self._extend(PERSON_TIMEOUT if self._tries else self._timeout)

    def _extend(self, seconds: float) -> None:
        with contextlib.suppress(RuntimeError):  # The login has ended.
            self._deadline.reschedule(asyncio.get_running_loop().time() + seconds)

    async def _ask(self, prompt: str, echo: bool = False) -> str | None:
        self._prompts += 1
        if self._prompts > MAX_PROMPTS:
            return None
        banner, self._banner = self._banner, ""
        async with self._allowing(PERSON_TIMEOUT):
            answer = await self._prompter.ask(banner + prompt, echo)
        self.needed_person |= answer is not None
        return answer

    async def _relay(self, prompt: str, echo: bool = False) -> str | None:
        """Ask the bastion's own question. If nobody answers, nothing was refused, and no more is asked."""
        if (answer := await self._ask(prompt, echo)) is None:
            self._abandoned, self._wanted = True, "an answer to its prompt"
        return answer

    # From asyncssh.

    def connection_made(self, conn: asyncssh.SSHClientConnection) -> None:
        internals.judge_host_keys(conn, self._judge.judge)

    def connection_lost(self, exc: Exception | None) -> None:
        if self.on_lost:
            self.on_lost(exc)

    def auth_banner_received(self, msg: str, lang: str) -> None:
        self._banner = _shown(msg.rstrip()) + "\n"

    def _host_verified(self) -> None:
        if not self._verified:
            self._verified = True
            self._step("host key", self._judge.verdict)
            if warning := self._judge.warning:
                warn_once("host_key_uncertified", warning)
                for caller in self._prompter.callers:
                    caller.notify(warning)
            if self.on_host_key and self._judge.accepted:
                self.on_host_key(self._judge.accepted.public_data)

    async def public_key_auth_requested(self) -> list[asyncssh.SSHKeyPair] | None:
        self._host_verified()
        while self._untried:
            offer = self._untried.pop(0)
            unlocked = None if offer.blob else await self._unlock(offer)
            blob = unlocked.public_data if unlocked else offer.blob
            if blob and (names := algorithms(blob, self._hop.login.key_algorithms)):
                self._offered.append(offer.source)
                return [internals.Signer(blob, names, partial(self._sign, offer, unlocked))]
        return None

    async def _unlock(self, offer: Credential) -> asyncssh.SSHKey | None:
        assert offer.file is not None
        for _ in range(PASSPHRASE_TRIES):
            if not (passphrase := await self._ask(f"Enter passphrase for {printable(offer.source)}: ")):
                self._wanted = f"the passphrase of {offer.source}"
                return None
            if key := await asyncio.to_thread(offer.file.unlock, passphrase):
                return key
        self._problems.append(f"the passphrase for {offer.source} was wrong")
        return None

    async def _sign(
        self, offer: Credential, key: asyncssh.SSHKey | None, data: bytes, algorithm: str
    ) -> bytes:
        if offer.agent:
            self.needed_touch |= kind(offer.agent[1]).startswith("sk-")
            try:
                async with self._allowing(SIGN_TIMEOUT):
                    return await agent_sign(*offer.agent, data, algorithm)
            except ValueError as error:
                self._problems.append(str(error))
                raise
        assert offer.file is not None
        if not (key := key or offer.file.private or await self._unlock(offer)):
            raise ValueError("the key stays locked")
        return key.sign(data, algorithm.encode())

    def _may_talk(self, what: str) -> bool:
        """Merely starting keyboard-interactive can send a push, so it needs a person at hand."""
        self._host_verified()
        if self._judge.doubtful:
            self._problems.append("its host key has changed, so no password is sent")
        elif self._abandoned or not self._prompter.attended:
            self._wanted = self._wanted or what
        elif self._tries < ANSWER_TRIES:
            return True
        return False

    def kbdint_auth_requested(self) -> str | None:
        # A server that offers this method and never asks anything gets no second round.
        if self._talking or not self._may_talk("an answer to its prompt"):
            return None
        self._talking = True
        self._extend(PERSON_TIMEOUT)
        return ""

    async def kbdint_challenge_received(
        self, name: str, instructions: str, lang: str, prompts: Sequence[tuple[str, bool]]
    ) -> list[str] | None:
        self.needed_person = self._challenged = True
        if preface := "\n".join(filter(None, (name, instructions))).strip():
            self._banner += _shown(preface) + "\n"
            if not prompts:
                self._prompter.tell(printable(preface))
                self._banner = ""
        if prompts and self._talking:
            self._talking = False
            self._tries += 1
        answers = []
        for prompt, echo in prompts:
            if (
                answer := await self._relay(f"({self._hop.user}@{self._hop.name}) {_shown(prompt)}", echo)
            ) is None:
                return None
            answers.append(answer)
        return answers

    async def password_auth_requested(self) -> str | None:
        if not self._may_talk("a password"):
            return None
        self._tries += 1
        return await self._relay(f"{self._hop.user}@{self._hop.name}'s password: ")
