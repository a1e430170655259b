"""A tunnel's patience at work: it notes each outage, says so, looks for another link, and cuts in the end.

`core/patience.py` keeps the state. A silent target is cut by whoever watches it, who has the evidence.
"""

import asyncio
from collections.abc import Callable

from jumpd.core.backoff import outage_delay
from jumpd.core.causes import REFUSALS, STILL_RUNNING, Cause, Failure, Place
from jumpd.core.liveness import LONGEST_BACKOFF
from jumpd.core.patience import Patience, Trouble
from jumpd.core.text import span
from jumpd.links.link import Link
from jumpd.links.reconcile import DOUBT_CHECK
from jumpd.net.signal import Signal
from jumpd.routing.plan import Plan
from jumpd.ssh.hop import chain_name
from jumpd.tunnel.connectors import Connection
from jumpd.tunnel.redial import Astray, Holder, Redial

# A suspect link gets this much longer, or a quarter of a short `dead_after`, before its tunnels are held.
BLIP = 2.0


class Hold:
    def __init__(
        self,
        holder: Holder,
        patience: Patience,
        connection: Connection,
        plan: Plan,
        replan: Callable[[], Plan],
        report: Callable[[str, str], None],
    ) -> None:
        """`report` gets `held`, `login_needed` or `resumed`, and the words for it."""
        self._holder, self._clock, self._patience, self._connection = (
            holder,
            holder.clock,
            patience,
            connection,
        )
        self._plan, self._settings, self._replan, self._report = plan, plan.settings, replan, report
        self._task: asyncio.Task[None] | None = None
        connection.stream.on_news = self._review
        connection.stream.on_close.append(self._stop)
        self._review()

    def _review(self) -> None:
        stream, link, resumable = self._connection.stream, self._connection.link, self._connection.resumable
        was, lost = self._patience.state, resumable is not None and not resumable.attached
        if link and (lost or link.suspect or (was is Trouble.LINK_AWAY and link.late)):
            state = Trouble.LINK_AWAY
        else:
            state = Trouble.STALLED if stream.stall else Trouble.CARRIED
        if state is not was and not stream.is_closed:
            self._stop()
            if link and state is Trouble.LINK_AWAY:
                self._link_away(link)
            elif stall := stream.stall:
                place = stall.hop or Place(str(self._connection.gate.target), self._connection.label)
                self._begin(state, place, stall.seconds)
                self._hold(f"{place.name} is not answering", self._beyond_dead_after(stall.patience))
            else:
                self._recovered(link)

    def _stop(self) -> None:
        if self._task:
            self._task.cancel()
            self._task = None

    def _begin(self, state: Trouble, place: Place, silence: float, slept: float = 0.0) -> None:
        self._patience.troubled(
            state, place, self._clock.now() - silence, self._clock.real() - silence - slept
        )

    def _hold(self, what: str, allowed: float) -> None:
        announced = self._patience.held
        self._patience.hold(allowed)
        if allowed and not announced:
            left = max(0, self._patience.deadline - self._clock.now())
            self._report("held", f"{what}; holding the tunnel for up to {span(left)}")

    def _beyond_dead_after(self, patience: float) -> float:
        return patience if patience > self._settings.dead_after else 0.0

    def _link_away(self, link: Link) -> None:
        settings, resumable = self._settings, self._connection.resumable
        if resumable and settings.resume:
            allowed = settings.resume if link.failure else max(settings.resume, settings.dead_after)
        else:
            allowed = self._beyond_dead_after(settings.patience)
        self._begin(Trouble.LINK_AWAY, link.culprit, link.life.silence(self._clock.now()), link.life.slept)
        if allowed:
            self._task = self._holder.tasks.spawn(self._outlast(link, allowed))
        else:
            self._patience.hold(0.0)

    def _recovered(self, link: Link | None) -> None:
        patience, held = self._patience, self._patience.held
        if link and patience.state is Trouble.LINK_AWAY and not link.passes(patience.outages[-1].place):
            patience.avoided(self._clock.real())
        lasted = patience.recovered(self._clock.now(), self._clock.real())
        if held:
            self._report(
                "resumed",
                f"resumed{f' through {chain_name(link.chain)}' if link else ''} after {span(lasted)}",
            )

    async def _outlast(self, old: Link, allowed: float) -> None:
        """Runs until the tunnel is carried again, or cuts it."""
        await self._more_than_a_blip(old)
        name = old.culprit.name
        if old.failure:
            what = f"the link to {name} is lost"
        elif old.late:
            what = f"{name} is not answering"
        else:
            what = f"the helper on {name} is not answering"
        self._hold(what, allowed)
        redial = Redial(self._holder, self._connection, old, self._plan, self._replan)
        scouts, word = self._holder.scouts, Signal()
        try:
            await self._keep_trying(redial, old, word)
        finally:
            if scouts.get(redial.likeness) is word:
                del scouts[redial.likeness]
                word.fire()
        self._connection.stream.abort(self._ran_out(old, redial.obstacle))

    async def _more_than_a_blip(self, link: Link) -> None:
        """On a full line a few lost packets silence a link for seconds, and moving would only add to it."""
        clock = self._clock
        until = clock.now() + min(BLIP, self._settings.dead_after / 4)
        while self._connection.carrier and not (link.life.doubted or self._patience.held):
            if link.suspect and clock.now() >= until:
                return
            due = until if link.suspect else clock.now() + DOUBT_CHECK
            await clock.wait(link.changed, self._holder.pool.news, until=due)

    async def _keep_trying(self, redial: Redial, old: Link, word: Signal) -> None:
        clock, patience = self._clock, self._patience
        began, told, spent = clock.now(), set[object](), False
        # After the last try, wait for the verdict on a link that is still open. Its peer may be backing off.
        while (left := patience.deadline - clock.now()) > 0 or not spent or self._stands(redial.obstacle):
            last, spent, before = left <= 0 and not spent, left <= 0, redial.obstacle
            if spent:
                redial.ask_nobody()
            try:
                await redial.attempt(left if left > 0 else redial.last_try, last=last)
            except Failure as failure:
                if before is None or (before.cause, before.hop) != (failure.cause, failure.hop):
                    word.fire()
                # A failure that names no hop is the target's.
                if failure.outage and old.passes(place := failure.hop or old.place):
                    patience.blame(place, clock.real())
                kind = failure.cause, type(failure)
                if failure.cause in REFUSALS and self._connection.resumable and kind not in told:
                    told.add(kind)
                    hope = "The silent link may yet come back." if self._connection.carrier else ""
                    self._report("login_needed", failure.adding(hope).message)
            # A new link that stalls behind large packets shows an MTU black hole, and no second outage.
            if redial.witness and redial.witness.life.quiet:
                patience.path_worked(redial.witness.life.last_life)
            pause = outage_delay(clock.now() - began, self._holder.rng.random())
            until = max(patience.deadline, clock.now() + DOUBT_CHECK * spent)
            scout = self._holder.scouts.setdefault(redial.likeness, word)
            if scout is word or redial.found_link:
                until = min(clock.now() + pause, until)
            await clock.wait(self._holder.pool.news, scout, until=until)

    def _stands(self, obstacle: Failure | None) -> bool:
        link, silence = self._connection.carrier, self._settings.dead_after
        silent = next((one for one in link.way if one.late), None) if link else None
        # With no dial and no acknowledgements to show that the path is back, TCP may only be backing off.
        if (
            obstacle
            and obstacle.cause is Cause.LOGIN_REQUIRED
            and silent
            and (silent.parent or silent.hop.proxy)
        ):
            silence = self._patience.allowed + min(self._patience.allowed, LONGEST_BACKOFF)
        return link is not None and not link.blame(silence)

    def _ran_out(self, old: Link, obstacle: Failure | None) -> Failure:
        if not self._connection.resumable and (verdict := old.blame(self._settings.dead_after, "`resume`")):
            return verdict
        place = self._patience.outages[-1].place
        what = f"{place.name} did not come back"
        suspect = "your network or VPN" if place == old.root.place else "that host"
        advice = f"Check {suspect}, or raise `resume`."
        if obstacle and obstacle.cause in REFUSALS:
            what = "No new login succeeded"
            why = "needed a person" if obstacle.cause is Cause.LOGIN_REQUIRED else "was refused"
            advice = f"The login {why}; to have longer to mend that, raise `resume`."
        elif isinstance(obstacle, Astray):
            what, advice = "The helper was not found again", "Its host may be down, or have been replaced."
        what += f" within {span(self._patience.allowed)}, and {STILL_RUNNING}."
        advice += f" The last try: {obstacle.message}" if obstacle else ""
        return Failure(Cause.RESUME_FAILED, what, advice, hop=place, outage=True)
