"""Our session with one helper. It holds that helper's tunnels, and moves them to a link that works.

    CARRIED ── its link is suspect or lost ──> HELD ── its hold runs out, or the helper is gone ──> cut
       ^── the link recovers, or it is attached anew ──┘

Holds run on real time, since the helper's own clock goes on while this machine sleeps.
"""

import asyncio
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from random import Random

from jumpd.config.schema import Supervise
from jumpd.core.address import Address
from jumpd.core.backoff import hold_retry_delay
from jumpd.core.causes import REFUSALS, STILL_RUNNING, Cause, Failure
from jumpd.core.liveness import SUSPECT_MARGIN, ProvenTimer
from jumpd.core.text import span
from jumpd.links.group import LinkGroup
from jumpd.links.link import Link
from jumpd.links.pool import Pool
from jumpd.net.clock import Alarm, Clock
from jumpd.net.stream import Stream
from jumpd.net.tasks import Tasks, first
from jumpd.resume.protocol import LEASE_MARGIN, SOCKET_CHECK, Announcement, beat_interval
from jumpd.resume.stream import ResumableStream
from jumpd.ssh.context import DialContext
from jumpd.ssh.hop import Chain, chain_name, login_command
from jumpd.ssh.session import ChannelRefused

# More than gets through in packets too small to be lost.
PROGRESS = 4096


@dataclass(eq=False)
class Hold:
    """The session's notes on one tunnel."""

    stream: ResumableStream
    context: DialContext
    # Gets `held`, `login_needed` or `resumed`, and the words for it.
    report: Callable[[str, str], None] = lambda event, text: None
    # While it is held: the real time of the last sign of life.
    since: float | None = None
    announced: bool = False
    asked_for_login: bool = False
    # The link on which the hold began.
    link: Link | None = None
    # The last hold, if it ended on a new link: when it began, when it ended, and how many bytes had moved.
    last: tuple[float, float, int] | None = None
    # The last hold's end brought nothing, so this one goes on from where that one began.
    relapsed: bool = False

    @property
    def allowed(self) -> float:
        """A link that is merely silent is never given up before `dead_after`."""
        failure = self.stream.link.failure
        closed = failure is not None and failure.cause not in (Cause.BASTION_SILENT, Cause.TARGET_SILENT)
        return self.stream.settings.resume if closed else self.stream.timeout

    def begin(self, real: float) -> None:
        """Where large packets are lost, each new link works until data is sent. That must come to an end."""
        link, self.relapsed = self.stream.link, False
        self.since, self.link = real - link.real_silence, link
        if self.last and link.failure is None:
            began, ended, moved = self.last
            if link.life.proven_until < ended and self.stream.moved - moved < PROGRESS:
                self.since, self.relapsed = began, True

    def time_left(self, real: float) -> float:
        return math.inf if self.since is None else self.since + self.allowed - real

    @property
    def needs_link(self) -> bool:
        attachment = self.stream.attachment
        return (
            self.since is not None
            and not self.stream.is_closed
            and (not attachment or attachment.link.suspect)
        )


class HelperSession:
    def __init__(
        self,
        helper: Announcement,
        process: Stream,
        link: Link,
        ways: Sequence[Chain],
        pool: Pool,
        clock: Clock,
        tasks: Tasks,
        rng: Random,
    ) -> None:
        """`ways` all end at the host on which the helper runs."""
        self.helper, self.process, self.link, self.ways = helper, process, link, ways
        self._pool, self._clock, self._tasks, self._rng = pool, clock, tasks, rng
        self._host_key = link.session.host_key
        self._names = itertools.count(1)
        self.holds: dict[ResumableStream, Hold] = {}
        self._links: dict[Link, None] = {}
        self._redialing: asyncio.Task[None] | None = None
        self._obstacle = ""
        # When the helper's socket first refused us.
        self._refused_at: float | None = None
        self._heard = self._excused_until = clock.now()
        self._slept = clock.slept
        self._review_due = False
        self._alarm, self._beat_alarm = Alarm(clock, self._review), Alarm(clock, self._beat)

    @property
    def usable(self) -> bool:
        """A helper whose own link has closed leaves with its last tunnel."""
        return self.link.failure is None and (bool(self.holds) or not self.process.is_closed)

    async def open(
        self, channel: Stream, link: Link, target: Address, settings: Supervise, context: DialContext
    ) -> Hold:
        """Have the helper connect to the target, over a channel to its socket."""
        stream = ResumableStream(str(next(self._names)), self.helper, link, target, settings, self._clock)
        if not self.holds:
            self._slept = self._clock.slept
            self._pool.network_changed.subscribe(self._network_changed)
        # The terminal belongs to the client from here on, so a prompt must come from `jumpd login`.
        hold = self.holds[stream] = Hold(stream, context.unattended())
        stream.on_gone = partial(self._gone, hold)
        stream.on_close.insert(0, partial(self._forget, stream))
        self._beat_alarm.set_by(self._clock.now() + _beat_interval(settings))
        self._watch(link)
        try:
            stream.attach_to(channel, link)
            # The helper reports a target that does not answer, so silence past that time is its own.
            timer, timeout = ProvenTimer(self._clock.now()), settings.connect_timeout + 1
            while not (stream.established or stream.is_closed):
                if timer.elapsed(self._clock.now(), link.life.proven_until) > timeout:
                    raise stream.helper_failure(f"did not answer within {span(timeout)} (connect_timeout)")
                await self._clock.wait(stream.changed, link.answered)
            if not stream.established:
                raise stream.failure or stream.helper_failure("closed the tunnel unasked")
        except BaseException:
            stream.abort()
            raise
        stream.changed.subscribe(self._review_soon)
        if not stream.attached or link.suspect:
            self._review_soon()
        return hold

    def _forget(self, stream: ResumableStream) -> None:
        self._heard = max(self._heard, stream.heard)
        del self.holds[stream]
        if not self.holds:
            self._pool.network_changed.unsubscribe(self._network_changed)
            self._beat_alarm.cancel()
            self._review_soon()

    def _watch(self, link: Link) -> None:
        self._links[link] = None
        link.changed.subscribe(self._review_soon)

    def _beat(self) -> None:
        """Show the helper on each link that we are here, and judge whether it still is."""
        now, streams = self._clock.now(), [stream for stream in self.holds if stream.attached]
        if not self.holds:
            return
        self._beat_alarm.set(now + min(_beat_interval(stream.settings) for stream in self.holds))
        self._heard = max([self._heard, *(stream.heard for stream in self.holds)])
        links = {stream.link: stream.link.late for stream in streams}
        if not links or any(
            late or link.life.silence(now) > 2 * link.life.interval for link, late in links.items()
        ):
            self._excused_until = now  # The link's trouble is not the helper's.
        for stream in streams:
            settings, link = stream.settings, stream.link
            silence = link.life.proven_until - max(self._heard, self._excused_until, link.recovered_at)
            if silence > settings.dead_after + _beat_interval(settings):
                stream.abort(stream.helper_failure(f"has stopped answering for {span(silence)} (dead_after)"))
            elif (link in links or stream.owes_acknowledgement) and stream.acknowledge():
                links.pop(link, None)

    # Holding.

    def _review_soon(self) -> None:
        if not self._review_due:
            self._review_due = True
            asyncio.get_running_loop().call_soon(self._review)

    def _review(self) -> None:
        self._review_due = False
        now, real = self._clock.now(), self._clock.real()
        states = {link: (link.suspect, link.late) for link in self._links}
        login = self._login_needed()
        due = math.inf
        resumed: dict[Link, None] = {}
        for stream, hold in list(self.holds.items()):
            if not (stream.established and stream.settings.resume):
                continue
            suspect, late = states[stream.link] if stream.attached else (True, True)
            if hold.since is None and suspect:
                hold.begin(real)
            if hold.since is not None and not late:
                self._resumed(hold, real)
                resumed[stream.link] = None
            elif hold.since is not None:
                due = min(due, now + self._keep_holding(hold, now, real, login))
        # This ping follows the data that is sent again, so its reply shows that data gets through.
        for link in resumed:
            asyncio.get_running_loop().call_soon(link.ping)
        in_use = {stream.attachment.link for stream in self.holds if stream.attachment}
        for link in [link for link in self._links if link not in in_use]:
            del self._links[link]
            link.changed.unsubscribe(self._review_soon)
        self._alarm.set(due)
        if due == math.inf:
            self._stop_redialing()
            self._obstacle, self._refused_at = "", None
        elif self._redialing is None:
            self._redialing = self._tasks.spawn(self._redial())

    def _keep_holding(self, hold: Hold, now: float, real: float, login: LinkGroup | None) -> float:
        """Tell the person what they need to know, or cut the tunnel. Returns how soon to look again."""
        stream, link, left = hold.stream, hold.stream.link, hold.time_left(real)
        if left <= 0 and (hold.relapsed or not self._worth_waiting(stream, now, left)):
            stream.abort(self._ran_out(hold, real))
            return math.inf
        if not hold.announced:
            # A link that is only in doubt after a sleep is replaced without a word, unless that takes long.
            if stream.attached and link.life.silence(now) < SUSPECT_MARGIN:
                return SUSPECT_MARGIN / 4
            hold.announced = True
            what = f"the link to {link.hop} is lost" if link.failure else f"{link.hop} is not answering"
            hold.report("held", f"{what}; holding the tunnel for up to {span(max(0, left))}")
        if login and not hold.asked_for_login:
            hold.asked_for_login = True
            command = login_command(login.chain)
            if refusal := _refusal(login):
                hold.report("login_needed", f"{refusal.message} To try again at once, run `{command}`.")
            else:
                hold.report("login_needed", f"to go on, run `{command}` in another terminal")
        return left if left > 0 else 0.5

    def _worth_waiting(self, stream: ResumableStream, now: float, left: float) -> bool:
        """The time is up, but the helper may still have the stream."""
        attachment, dead_after = stream.attachment, stream.settings.dead_after
        if attachment is None:
            return False
        life = attachment.link.life
        if attachment.ready:
            # The link judges its own silence, but it leaves out a sleep, which the helper does not.
            return not (life.slept and left < -LEASE_MARGIN and life.upload_stalled(now))
        # On a crowded link the answer to our HELLO queues behind other tunnels' data, which is no outage.
        heard = max(attachment.began, self._heard)
        return not attachment.link.blame(dead_after) and life.proven_until - heard < dead_after + LEASE_MARGIN

    def _resumed(self, hold: Hold, real: float) -> None:
        assert hold.since is not None
        if hold.announced:
            hold.report(
                "resumed",
                f"resumed through {chain_name(hold.stream.link.chain)} after {span(real - hold.since)}",
            )
        hold.last = (
            (hold.since, self._clock.now(), hold.stream.moved) if hold.link is not hold.stream.link else None
        )
        hold.since, hold.announced, hold.asked_for_login = None, False, False

    def _login_needed(self) -> LinkGroup | None:
        """The first hop on the way that can't be reached again without a person."""
        for length in range(1, len(self.link.chain) + 1):
            group = self._pool.groups.get(self.link.chain[:length])
            if group and login_wanted(group):
                return group
        return None

    def _ran_out(self, hold: Hold, real: float) -> Failure:
        assert hold.since is not None
        what = f"{hold.stream.link.hop} did not come back within {span(hold.allowed)}, and {STILL_RUNNING}."
        advice = "Check your network or VPN, or raise `resume`."
        if hold.relapsed:
            advice = "Each new link stalled, as when a VPN's MTU is too large. Check that, or raise `resume`."
        elif (login := self._login_needed()) and _refusal(login):
            advice = "The login was refused; to have longer to mend that, raise `resume`."
        elif login:
            advice = f"{login.hop} needed `{login_command(login.chain)}`; to have longer, raise `resume`."
        return Failure(Cause.RESUME_FAILED, f"{what} {advice} {self._obstacle}".rstrip())

    def _gone(self, hold: Hold, what: str) -> Failure:
        real = self._clock.real()
        return self._ran_out(hold, real) if hold.time_left(real) <= 0 else hold.stream.helper_failure(what)

    def _network_changed(self) -> None:
        slept, self._slept = self._clock.slept - self._slept, self._clock.slept
        for stream in [
            stream
            for stream in self.holds
            if stream.settings.resume > 0 and slept > stream.timeout + LEASE_MARGIN
        ]:
            what = f"jumpd slept for {span(slept)}, and the hold ran out after {span(stream.timeout)}."
            stream.abort(Failure(Cause.RESUME_FAILED, f"{what} Raise `resume`; {STILL_RUNNING}."))
        self._stop_redialing()
        self._review_soon()

    # Moving.

    def _stop_redialing(self) -> None:
        if self._redialing:
            self._redialing.cancel()
            self._redialing = None

    async def _redial(self) -> None:
        """Runs for as long as any tunnel is held."""
        began = self._clock.now()
        while True:
            if waiting := [hold for hold in self.holds.values() if hold.needs_link]:
                try:
                    async with await self._pool.lease(
                        self.ways, waiting[-1].context, waiting[-1].stream.settings
                    ) as link:
                        began = self._clock.now()
                        await first(self._move(link), self._until_suspect(link))
                except Failure as failure:
                    self._obstacle = f"The last try: {failure.message}"
                    self._review_soon()
            now, real = self._clock.now(), self._clock.real()
            # The last try comes early enough to succeed.
            left = min((hold.time_left(real) for hold in self.holds.values()), default=math.inf)
            delay = min(hold_retry_delay(now - began, self._rng.random()), max(left / 2, 0.5))
            await self._until_link(now + delay)

    async def _until_link(self, until: float) -> None:
        """Pause, unless someone else's dial, such as `jumpd login`, brings a link up meanwhile."""
        chains = [way[:length] for way in self.ways for length in range(1, len(way) + 1)]
        groups = [group for chain in chains if (group := self._pool.groups.get(chain)) and not group.ready()]
        while self._clock.now() < until and not any(group.ready() for group in groups):
            await self._clock.wait(*(group.changed for group in groups), until=until)

    async def _until_suspect(self, link: Link) -> None:
        while not link.suspect:
            await self._clock.wait(link.changed)

    async def _move(self, link: Link) -> None:
        waiting = [hold for hold in self.holds.values() if hold.needs_link]
        if link.session.host_key != self._host_key:
            self._refused(waiting)
            return
        async with asyncio.TaskGroup() as moves:
            for hold in waiting:
                moves.create_task(self._attach(hold, link))

    async def _attach(self, hold: Hold, link: Link) -> None:
        if link.room < 0:  # One of its leases is the redial's own. The next round finds a further link.
            return
        try:
            async with link.lease(hold.stream.settings):
                channel = await link.open_unix(self.helper.path)
        except ChannelRefused:
            self._refused([hold])
        except Failure:
            return  # The link has died, which `_redial` learns by its own lease.
        else:
            if hold.needs_link:
                self.link, self._refused_at = link, None
                self._watch(link)
                hold.stream.attach_to(channel, link)
            else:
                channel.abort()

    def _refused(self, holds: list[Hold]) -> None:
        """The socket may only have been cleaned away, and then the helper makes it again."""
        now = self._clock.now()
        self._refused_at = self._refused_at or now
        hop = self.link.hop
        advice = "" if hop.is_target else ' To survive a bastion\'s reboot, set helper = "target".'
        for hold in holds if now - self._refused_at > 2 * SOCKET_CHECK else []:
            # Behind a load balancer this may be another machine, so an old link has the last word.
            if not hold.stream.attached:
                what = "is gone, and the connection with it: it was killed, or that host has rebooted"
                hold.stream.abort(self._gone(hold, what).adding(advice.strip()))


def login_wanted(group: LinkGroup) -> bool:
    """It gets no link until a person answers a prompt, or mends what was refused."""
    refused = group.failure is not None and group.failure.cause in REFUSALS
    return (refused or group.history.needs_person) and not group.ready()


def _refusal(group: LinkGroup) -> Failure | None:
    """A failure that takes more than an answer to a prompt, such as an expired certificate."""
    failure = group.failure
    return failure if failure and failure.cause in REFUSALS - {Cause.LOGIN_REQUIRED} else None


def _beat_interval(settings: Supervise) -> float:
    return beat_interval(settings.resume or settings.dead_after)
