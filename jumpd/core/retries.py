"""Whether a failed try at opening a tunnel is followed by another, and when."""

import math

from jumpd.core.causes import NOT_CONNECTED, Cause, Failure
from jumpd.core.dial_budget import WINDOW
from jumpd.core.text import span

# How often a target is asked again. Dials to a bastion are spaced further by its budget.
WAIT_GAP = 0.75
# `ufw limit` counts refused connections too, so an SSH port gets at most five in 30 s. The last gap repeats.
REFUSED_GAPS = (1.0, 3.0, 6.0, 11.0)
MAX_LINKS_LOST = 2


class Retries:
    def __init__(self, now: float, wait: float = 0.0, patience: float = 0.0) -> None:
        """`wait` is for a host that is booting, and `patience` for an outage."""
        self.began, self.wait, self.patience = now, wait, patience
        self._links_lost = 0

    def deadline(self, failure: Failure) -> float:
        return self.began + max(self.wait * failure.retryable, self.patience * failure.outage)

    def time_left(self, now: float) -> float:
        return self.began + max(self.wait, self.patience) - now

    @property
    def last_dial_at(self) -> float:
        """The end of `wait`, whose last try the gaps between dials must not put off."""
        return self.began + self.wait if self.wait > self.patience else math.inf

    def pause(self, failure: Failure, began: float, now: float, chance: float) -> float | None:
        """The time until the next try, if there is one. The one that failed `began` then."""
        if failure.cause is Cause.CLOSED:  # `logout --now` closed the link, and spared this tunnel.
            return 0.0
        if failure.cause is Cause.BASTION_CLOSED:
            # A link that closed just as we used it says little about its bastion.
            self._links_lost += 1
            if self._links_lost <= MAX_LINKS_LOST:
                return 0.0
        # The last try begins when the time is up, except after a slow one under `wait`.
        is_followed = (self.patience and failure.outage) or now - began < WAIT_GAP
        if (began if is_followed else now) >= self.deadline(failure):
            return None
        return max(0.01, began + WAIT_GAP * (0.7 + 0.3 * chance) - now)

    def last_word(self, failure: Failure) -> Failure:
        """The failure as the caller hears of it."""
        if failure.cause in (Cause.BASTION_CLOSED, Cause.BASTION_SILENT):
            advice = "Check the bastion and your network, then try again."
            failure = Failure(
                Cause.BASTION_UNREACHABLE,
                failure.evidence,
                advice,
                hop=failure.hop,
                retryable=True,
                outage=True,
            )
        if allowed := self.deadline(failure) - self.began:
            setting = "resume" if failure.outage and self.patience > self.wait else "wait"
            return failure.adding(f"The {span(allowed)} that `{setting}` allows ran out.")
        if failure.retryable and failure.cause in NOT_CONNECTED:
            return failure.adding("If the host is still booting, use --wait.")
        if self.patience and failure.retryable and failure.cause is Cause.BASTION_UNREACHABLE:
            rule = "`resume` waits only for what looks like the outage of a bastion that has worked"
            return failure.adding(f"{rule}; `wait` waits for any.")
        return failure


class Refusals:
    """An SSH port that refuses connections is asked again by one retry at a time, for all who wait."""

    def __init__(self) -> None:
        self._latest: Failure | None = None
        self._asked_at = self._refused_at = -math.inf
        self._streak = 0

    def stands(self, now: float) -> Failure | None:
        """The refusal that a retry must make do with, unless it is time to ask again."""
        gap = REFUSED_GAPS[min(self._streak, len(REFUSED_GAPS)) - 1]
        return self._latest if now < self._asked_at + gap else None

    def asked(self, now: float) -> None:
        self._asked_at = now

    def answered(self, now: float, refusal: Failure | None) -> None:
        """`None` stands for any other outcome. That leaves the gap as it is, since ufw counts on."""
        self._latest = refusal
        if refusal:
            self._streak = self._streak + 1 if now - self._refused_at < WINDOW else 1
            self._refused_at = now
