"""Where a first hop's name leads now. It can move to another machine while a link to the old one lives."""

import math
from dataclasses import dataclass, field

from jumpd.links.link import Link
from jumpd.links.reconcile import Demand
from jumpd.net.signal import Signal

# `ssh -L` looks nothing up, so a connection in its place takes an answer of this age, and waits only briefly.
HURRIED_AGE, HURRIED_WAIT = 1.0, 0.25


@dataclass
class Addresses:
    """Its times are real ones."""

    # The latest answer, if there has been one.
    found: list[str] | None = None
    found_at: float = -math.inf
    # When the latest lookup ended, and when the one that is under way began.
    ended_at: float = -math.inf
    asked_at: float | None = None
    changed: Signal = field(default_factory=Signal)

    def answered(self, found: list[str] | None, real: float) -> None:
        """None is a lookup that failed, which does not show that the name has moved."""
        if found is not None:
            self.found, self.found_at = found, real
        self.ended_at = real
        self.changed.fire()

    def lead_to(self, link: Link, preferred: str | None) -> bool:
        """A link to an address that the name has lost is only for the holds that ask for that address."""
        return self.found is None or link.root.origin.address in (*self.found, preferred, None)

    def known_to(self, demand: Demand) -> list[str]:
        """The answer that this caller has just had, if any, so that its dial need not ask again."""
        return self.found if self.found and self.found_at >= demand.came > -math.inf else []

    def too_old_for(self, demand: Demand) -> bool:
        return self.ended_at < demand.came - HURRIED_AGE * demand.hurried

    def wait_left(self, demand: Demand, real: float) -> float:
        """For how much longer that caller waits for the answer, before it takes a link."""
        if self.asked_at is None or not self.too_old_for(demand):
            return 0.0
        return self.asked_at + (HURRIED_WAIT if demand.hurried else demand.settings.connect_timeout) - real
