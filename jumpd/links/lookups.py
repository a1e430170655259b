"""What a hop's name lookups have shown. sshd does them in turn, and their link stands still meanwhile."""

import math

from jumpd.links.link import Link

# How long a hop counts as slow, once a lookup has stalled one of its links.
SLOW_FOR = 600.0
# A tunnel that has its link sends its open within this time, unless its target has a queue.
OPENS_WITHIN = 0.1
# A slow lookup has made its link suspect by this time.
SHOWS_WITHIN = 3.0
# A reply to a ping that left this long after a burst's first open ends that burst.
BURST = 0.25


class Lookups:
    def __init__(self) -> None:
        self._slow_until = -math.inf
        # The link that was given the first lookup of the latest burst, and when.
        self._first: tuple[Link, float] | None = None

    def granted(self, link: Link, now: float) -> None:
        """A tunnel by name has been given this link."""
        first, at = self._first or (link, -math.inf)
        if first.life.proven_until > at + BURST or now > at + 2 * SHOWS_WITHIN:
            self._first = link, now

    def stalled(self, now: float) -> None:
        self._slow_until = now + SLOW_FOR

    def slow(self, now: float) -> bool:
        return now < self._slow_until

    @property
    def shares_at(self) -> float:
        """An open can't be taken back, so the rest of a burst waits to see how its first lookup goes."""
        if self._first is None or self._first[0].life.proven_until >= self._first[1]:
            return -math.inf
        link, at = self._first
        return at + (SHOWS_WITHIN if link.resolving else OPENS_WITHIN)
