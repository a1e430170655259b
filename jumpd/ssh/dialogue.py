"""A login's dealings with people, and the deadline that stands still while it waits for one."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator, Sequence

from jumpd.core.login_timer import LoginTimer
from jumpd.core.text import printable
from jumpd.report.log import log
from jumpd.ssh.context import DialContext
from jumpd.ssh.hop import chain_name
from jumpd.ssh.keyring import AGENT_TIMEOUT, PROMPT
from jumpd.ssh.login_failure import LoginFacts, quoted
from jumpd.ssh.prompter import Prompter

# sshd's LoginGraceTime ends the login then anyway.
PERSON_TIMEOUT = 120.0
# A server that sends a banner and no verdict, as Tailscale's check mode does, is waiting for a person
# to follow a link. That can take a sign-in with another second factor.
HELD_AFTER = 2.0
APPROVAL_TIMEOUT = 600.0
MAX_PROMPTS = 32
MAX_LINES, MAX_LINE, MAX_BANNER = 40, 1500, 16 * 1024


def escaped(text: str) -> str:
    """A peer's text, made safe for a terminal. Its line breaks stay."""
    lines = text.replace("\r", "").expandtabs().split("\n")
    return "\n".join(printable(line, MAX_LINE) for line in lines[-MAX_LINES:])


class Dialogue:
    def __init__(self, facts: LoginFacts, prompter: Prompter) -> None:
        self._facts, self._prompter, self._hop = facts, prompter, facts.chain[-1]
        self._loop = asyncio.get_running_loop()
        # Text of the server's that goes before the next prompt, or to the callers if none comes.
        self._unshown = ""
        self._hold: asyncio.TimerHandle | None = None
        self._our_turn = self._over = False
        self._prompts = 0
        self.person_answered = self.was_held = self.agent_waited = False

    @property
    def attended(self) -> bool:
        return self._prompter.attended

    @property
    def confirms(self) -> bool:
        return self._prompter.confirms and self._hop.host_keys.may_ask

    # The deadline.

    @contextlib.asynccontextmanager
    async def timed(self, timeout: float) -> AsyncIterator[None]:
        """Raises TimeoutError when `timer` runs out."""
        self.timer = LoginTimer(self._loop.time(), timeout)
        try:
            async with asyncio.timeout_at(self.timer.deadline) as self._deadline:
                yield
        finally:
            self._over = True
            self._end_hold()

    def progressed(self) -> None:
        if self._our_turn or self._over or self._deadline.expired():
            return
        self._end_hold()
        self._facts.held = False
        self.timer.progressed(self._loop.time())
        self._reschedule()
        # A server that shows a URL may hold any later step of the login until the person has opened it.
        if "://" in self._facts.banner and self.attended:
            self._expect_hold()

    def keys_exchanged(self) -> None:
        self.timer.keys_exchanged()
        self.progressed()

    def key_offered(self) -> None:
        self.timer.key_offered(self._loop.time())
        self._reschedule()

    def allow(self, seconds: float) -> None:
        """The server's next reply may wait for a person."""
        self.timer.pause(self._loop.time(), seconds)
        self._reschedule()

    def postpone(self, seconds: float) -> None:
        self.timer.postpone(seconds)
        self._reschedule()

    def _reschedule(self) -> None:
        if not (self._over or self._deadline.expired()):
            self._deadline.reschedule(self.timer.deadline)

    @contextlib.contextmanager
    def our_turn(self, seconds: float) -> Iterator[None]:
        """Time that a person or an agent takes is not the server's."""
        self.progressed()
        self._end_hold()
        self.allow(seconds + 1)
        self._our_turn = True
        try:
            yield
        finally:
            self._our_turn = False
            self.progressed()

    @contextlib.contextmanager
    def agents_turn(self, what: str) -> Iterator[None]:
        """An agent that is slow has asked its person something, as it would at each later login."""

        def slow() -> None:
            self.agent_waited = self._prompter.prompting = True
            self.warn(f"waiting for {what}; it may need you to unlock or confirm something")

        notice = self._loop.call_later(PROMPT, slow)
        try:
            with self.our_turn(AGENT_TIMEOUT):
                yield
        finally:
            notice.cancel()

    # Asking.

    def another_round(self) -> bool:
        self._prompts += 1
        return self._prompts <= MAX_PROMPTS

    def preface(self, text: str) -> None:
        self._unshown = (self._unshown + text.rstrip() + "\n")[-MAX_BANNER:]

    async def ask(self, prompt: str, what: str, echo: bool = False) -> str | None:
        """`what` names the answer in the cause, should nobody give it."""
        wanted, self._facts.wanted = self._facts.wanted, what
        if not (self.attended and self.another_round()):
            return None
        preface, self._unshown = self._unshown, ""
        with self.our_turn(PERSON_TIMEOUT):
            answer = await self._prompter.ask(escaped(preface + prompt), echo)
        if answer is not None:
            self.person_answered, self._facts.wanted = True, wanted
        return answer

    async def confirm(self, question: str, fingerprint: str) -> bool:
        """Unlike a credential, the answer is needed only once, so later logins need no person."""
        prompt = escaped(question)
        with self.our_turn(PERSON_TIMEOUT):
            while self.another_round() and (answer := await self._prompter.ask(prompt, True)):
                if answer.strip().lower() in ("yes", "no") or answer.strip() == fingerprint:
                    return answer.strip().lower() != "no"
                prompt = "Please type 'yes', 'no' or the fingerprint: "
        return False

    # Telling.

    def tell(self, text: str) -> None:
        """For the person who would be asked."""
        for line in filter(str.strip, escaped(text).split("\n")):
            self._prompter.tell(line)

    def warn(self, text: str) -> None:
        # The callers of one run share their way to warn.
        for warn in dict.fromkeys(caller.warn for caller in self._prompter.callers):
            warn(text)

    def banner(self, text: str, *, may_hold: bool) -> None:
        self.preface(text)
        self._facts.banner = (self._facts.banner + text.rstrip() + "\n")[-MAX_BANNER:]
        if may_hold:
            self._expect_hold()

    def logged_in(self) -> None:
        """Show any banner that has not been shown yet, as ssh does."""
        for caller in {caller.notify: caller for caller in self._prompter.callers}.values():
            self._show(caller, self._unshown)

    def _show(self, caller: DialContext, text: str) -> None:
        # Each line names its author, so that a server can't forge jumpd's own sentences.
        for line in filter(str.strip, escaped(text).split("\n")):
            caller.notify(f"{self._hop.name} says: {line}")

    def _expect_hold(self) -> None:
        if not (self._hold or self._our_turn or self._over):
            self._hold = self._loop.call_later(min(HELD_AFTER, self.timer.timeout / 2), self._held, None)

    def _held(self, told: Sequence[DialContext] | None) -> None:
        """Show the banner while the server holds the login. This repeats, for callers who join later."""
        facts, callers = self._facts, list(self._prompter.callers)
        if self._unshown:
            log.warning("login_held", link=chain_name(facts.chain), banner=quoted(self._unshown))
        for caller in callers:
            self._show(caller, self._unshown if told is None or caller in told else facts.banner)
        self._unshown = ""
        facts.held = self.was_held = self._prompter.prompting = True
        self.allow(APPROVAL_TIMEOUT if self.attended else PERSON_TIMEOUT)
        self._hold = self._loop.call_later(HELD_AFTER, self._held, callers)

    def _end_hold(self) -> None:
        if self._hold:
            self._hold.cancel()
            self._hold = None
