"""What a link group does while nobody waits: keep its links for later, and redial one that is missed."""

import math
from random import Random

from jumpd.config.schema import Supervise
from jumpd.core.backoff import BAN_WINDOW, outage_delay
from jumpd.core.causes import CUTS, REFUSALS, Cause, Failure
from jumpd.core.dial_budget import WINDOW, Need
from jumpd.links.dial_history import DialHistory
from jumpd.links.link import Link
from jumpd.links.reconcile import Demand
from jumpd.ssh.context import Run

SPARE_LINK_IDLE = 30.0
# Even a link that is not kept stays this long, so that a caller's next step can take it.
GRACE = 0.2
# How long `status` shows a hop that was never reached, such as a mistyped one.
NEVER_REACHED_SHOWN = 30.0


class Upkeep:
    def __init__(self, history: DialHistory, rng: Random, now: float) -> None:
        self._history, self._rng = history, rng
        # Why there is no link, if one is wanted.
        self.failure: Failure | None = None
        # The latest caller, for whom a redial is made. None after a logout.
        self.wanted: Demand | None = None
        self.wanted_at = now
        # Who has asked to keep the link: None for `jumpd login`, or a run for as long as it lasts.
        self.pinned: set[Run | None] = set()
        # Since when a lost link, or a way that a fallback stood in for, has been missed.
        self._missed_at: float | None = None
        self._redial_at = math.inf
        # The last sign of life on the link that is missed, or with none, when the first failed dial began.
        self._away_since = now
        invocation = history.chain[0].proxy and history.chain[0].proxy.invocation
        # Its ProxyCommand runs for one ssh, so nobody will want the link after that one's tunnels.
        self._single_use = bool(invocation and not invocation.lasting)

    # What happened.

    def want(self, demand: Demand, now: float) -> None:
        self.wanted, self.wanted_at = Demand(demand.context.unattended(), demand.settings, Need.SPARE), now
        self.pinned |= {demand.context.run} if demand.context.force else set()

    def retire(self, now: float) -> None:
        self.pinned, self.wanted, self.wanted_at = set(), None, now

    def connected(self) -> None:
        self.failure = self._missed_at = None

    def lost(self, failure: Failure, used_at: float, heard_at: float, now: float) -> None:
        """The last link has failed."""
        self.failure, self._missed_at, self.wanted_at = failure, now, max(self.wanted_at, used_at)
        self._away_since, self._redial_at = heard_at, now + self._rng.uniform(0.25, 0.5)

    def failed(self, failure: Failure, began: float) -> None:
        if self.failure is None:
            self._away_since = began
        self.failure = failure

    def passed_over(self, now: float) -> None:
        if self._missed_at is None:
            self._missed_at = now
            self.tried(now, by_caller=False)

    def tried(self, now: float, *, by_caller: bool) -> None:
        """A caller's try never puts the next redial off."""
        due = math.inf
        if self._missed_at is not None:
            due = now + 0.5 + outage_delay(now - self._missed_at, self._rng.random())
        self._redial_at = min(self._redial_at, due) if by_caller else due

    def network_changed(self, now: float) -> None:
        self._redial_at = now

    # What follows.

    @property
    def why_no_link(self) -> str | None:
        """A cut's advice is left out, since that is for the tunnels that it ended."""
        if self.failure is None:
            return None
        return self.failure.evidence if self.failure.cause in CUTS else self.failure.message

    @property
    def keeps_link_for(self) -> float:
        """In seconds since the link was last used."""
        if self.wanted is None or self._single_use:
            return 0.0
        return math.inf if self.pinned or self._history.needs_person else self.wanted.settings.link_idle

    def closes_at(
        self, link: Link, takers: list[Link], now: float, real: float, *, slow_lookups: bool
    ) -> float:
        """For an idle link. One of the `takers` of new tunnels is kept, and the others are spare."""
        idle = self.keeps_link_for if link in takers else 0.0
        if link is not max(takers, key=self._worth, default=link):
            # A name may lead to each of its addresses in turn, and a person's login is dear.
            spare = Supervise.link_idle if self._history.troubles_someone else SPARE_LINK_IDLE
            # Slow lookups make many links, and an open that is left on each would earn a ban when all land.
            idle = min(idle, 0.0 if link.opening and slow_lookups else spare)
        too_old = now + link.born + (self._history.chain[-1].max_age or math.inf) - real
        return max(link.used_at + GRACE, min(link.used_at + idle, too_old))

    def _worth(self, link: Link) -> tuple[bool, float]:
        """The idle link to keep is the oldest, or else the latest to have looked a later hop up."""
        follows = link.origin.looked_up_at < math.inf
        return self._history.addresses.lead_to(link), link.origin.dialled_at if follows else -math.inf

    @property
    def _waits_for_person(self) -> bool:
        return self._history.needs_person and self.wanted is not None and not self._single_use

    def expire(self, now: float) -> float:
        """Forget a failure that no longer concerns anyone. Returns when to look again."""
        if self.failure is None or self._waits_for_person:
            return math.inf
        shown = self.wanted.settings.link_idle if self.wanted else 0.0
        if self._single_use or (self._missed_at is None and self.failure.cause is not Cause.LOGIN_REQUIRED):
            shown = min(shown, NEVER_REACHED_SHOWN)
        if now < self.wanted_at + shown:
            return self.wanted_at + shown
        self.failure = self._missed_at = None
        return math.inf

    @property
    def redial_at(self) -> float:
        """When to find out whether the hop is back, if the dial budget allows."""
        failure, history = self.failure, self._history
        if failure is None or self._missed_at is None or history.troubles_someone:
            return math.inf
        # Another try would not mend a refusal, and a target that is gone has most likely been destroyed.
        pointless = failure.cause in REFUSALS or not failure.retryable or history.chain[-1].is_target
        return math.inf if pointless or self._single_use else self._redial_at

    def silence(self, now: float) -> float:
        """For how long the hop has been away. Zero with no redials, since it may have been back unseen."""
        return now - self._away_since if self.redial_at < math.inf else 0.0

    def remembers(self, now: float) -> bool:
        """A refusal must be remembered for as long as fail2ban remembers it."""
        spent = self._single_use and not self._history.restraint.refusal
        return now - self.wanted_at < (WINDOW if spent else BAN_WINDOW) or self._waits_for_person
