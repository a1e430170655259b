"""Holds a tunnel whose link is in trouble, and moves it to a link that works."""

import asyncio
import contextlib
import random
from collections.abc import Callable, Sequence

import asyncssh

from jumpd.config.schema import Supervise
from jumpd.core.backoff import redial_delay
from jumpd.core.causes import STILL_RUNNING, Cause, Failure
from jumpd.core.liveness import SUSPECT_MARGIN
from jumpd.core.text import span
from jumpd.links.link import Link
from jumpd.links.pool import Pool
from jumpd.net.tasks import first
from jumpd.resume.stream import HelperStream
from jumpd.ssh.context import DialContext
from jumpd.ssh.hop import Chain, chain_name


class Resumer:
    """`chains` all end at the host on which the helper runs. `report` gets an event and its words."""

    def __init__(
        self,
        stream: HelperStream,
        pool: Pool,
        chains: Sequence[Chain],
        context: DialContext,
        settings: Supervise,
        report: Callable[[str, str], None],
    ) -> None:
        self._stream, self._pool, self._chains = stream, pool, chains
        # The terminal belongs to the client by now, so a prompt must come from `jumpd login`.
        self._context, self._settings, self._report = context.absent(), settings, report
        self._clock = pool.around.clock
        self._task: asyncio.Task[None] | None = None
        self._allowed = self._last_life = 0.0
        self._obstacle = ""
        self._asked = False
        self.count = 0
        stream.on_trouble = self._trouble
        stream.on_close.append(self._closed)

    @property
    def time_left(self) -> float | None:
        """None unless the tunnel is held."""
        return max(0.0, self._last_life + self._allowed - self._clock.now()) if self._task else None

    def _trouble(self, failure: Failure | None) -> None:
        link = self._stream.link
        silence = link.life.silence(self._clock.now())
        if self._task is None:
            if failure is None and (silence < SUSPECT_MARGIN or link.resolving):
                return
            self._allowed, self._last_life = self._stream.patience, link.life.last_life
            self._obstacle, self._asked = "", False
            self._task = self._pool.around.tasks.spawn(self._hold())
            what = f"the link to {link.hop} is lost" if failure else f"{link.hop} is not answering"
            left = (self._settings.resume if failure else self._allowed) - silence
            self._report("held", f"{what}; holding the tunnel for up to {span(max(0, left))}")
        if failure and link.failure:
            self._allowed = self._settings.resume

    async def _hold(self) -> None:
        stream = self._stream
        try:
            while not self._over():
                await first(self._move(), self._clock.until(self._over))
            if not (stream.is_closed or self._carried()):
                why = self._obstacle or "Check your network or VPN, or raise `resume`."
                what = (
                    f"{stream.link.hop} did not come back within {span(self._allowed)}, and {STILL_RUNNING}."
                )
                stream.abort(Failure(Cause.RESUME_FAILED, f"{what} {why}"))
        except Exception as error:
            stream.abort(Failure.internal(error))
            raise
        finally:
            self._task = None
        if not stream.is_closed:
            self._resumed()

    def _closed(self) -> None:
        failure = self._stream.failure
        if self._task and failure and failure.cause is Cause.RESUME_FAILED:
            self._pool.around.metrics.resumes.labels("failed").inc()

    def _resumed(self) -> None:
        self.count += 1
        self._pool.around.metrics.resumes.labels("resumed").inc()
        gap = span(self._clock.now() - self._last_life)
        self._report("resumed", f"resumed through {chain_name(self._stream.link.chain)} after {gap}")

    def _carried(self) -> bool:
        return self._stream.attached and not self._stream.link.late

    def _over(self) -> bool:
        if self._stream.is_closed or self._carried():
            return True
        self._ask_for_login()
        # While the old link stands, it is the link that decides when its silence has lasted too long.
        return self.time_left == 0 and not (self._stream.attached or self._stream.answer_due)

    def _ask_for_login(self) -> None:
        chain = self._stream.link.chain
        for length in range(1, len(chain) + 1):
            slot = self._pool.slot(chain[:length])
            if slot.dialer.needs_person and not slot.ready() and not self._asked:
                self._asked = True
                self._obstacle = f"{slot.hop} needed `jumpd login {chain_name(slot.chain)}`."
                self._report(
                    "login_needed",
                    f"to go on, run `jumpd login {chain_name(slot.chain)}` in another terminal",
                )

    async def _move(self) -> None:
        failures = 0
        while not self._stream.is_closed:
            try:
                link = await self._pool.link(self._chains, self._context, self._settings)
                # Once the time is up, a greeting that awaits its answer is the last.
                if not (self._carried() or (self.time_left == 0 and self._stream.answer_due)):
                    await first(self._attach(link), self._clock.until(lambda link=link: link.suspect))  # type: ignore[misc]
            except Failure as failure:
                self._obstacle = f"The last try: {failure.message}"
            if self._carried():
                return
            await asyncio.sleep(redial_delay(failures, random.random(), first=0.1, longest=1.0))
            failures += 1

    async def _attach(self, link: Link) -> None:
        stream = self._stream
        with contextlib.suppress(asyncssh.Error):
            channel = await link.open_unix(stream.path)
            if stream.is_closed or self._carried():
                channel.abort()
            else:
                await stream.attach_to(channel, link)
            return
        # Behind a load balancer this may be another machine, so an old link that stands has the last word.
        if not stream.attached:
            what = f"The helper on {link.hop} is gone, and the connection with it."
            advice = "" if link.hop.is_target else ' To survive a bastion\'s reboot, set helper = "target".'
            stream.abort(Failure(Cause.RESUME_FAILED, f"{what} That host may have rebooted.{advice}"))
