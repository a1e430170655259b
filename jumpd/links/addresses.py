"""Where a first hop's name leads now. It can move to another machine while a link to the old one lives.

Times are real ones. `came` is when a caller's own ssh would have looked the name up.
"""

import math
from dataclasses import dataclass, field

from jumpd.links.link import Link, Origin
from jumpd.net.signal import Signal

# A caller's dial goes by its own lookup's answer, if that is no older than this.
JUST_FOUND = 0.5
MAX_SEEN = 64


@dataclass
class Addresses:
    # The answer to the latest question that has had one, when it came, and when that was asked.
    found: list[str] | None = None
    found_at: float = -math.inf
    _asked_at: float = -math.inf
    # When the latest lookup ended, and how many are under way.
    ended_at: float = -math.inf
    asking: int = 0
    changed: Signal = field(default_factory=Signal)
    # When each address was last given, the most recent last.
    _seen: dict[str | None, float] = field(default_factory=dict)

    def answered(self, found: list[str] | None, asked_at: float, real: float) -> None:
        """None is a lookup that failed, which does not show that the name has moved."""
        if found and asked_at >= self._asked_at:
            self.found, self.found_at, self._asked_at = found, real, asked_at
            older = [item for item in self._seen.items() if item[0] not in found]
            self._seen = dict(older[-MAX_SEEN:]) | dict.fromkeys(found, real)
        self.ended_at = real
        self.changed.fire()

    def lead_to(self, link: Link) -> bool:
        return self.found is None or link.root.origin.address in (*self.found, None)

    def choose(self, links: list[Link], came: float) -> list[Link]:
        """The links to where the name leads now, or else to where it has led since that caller came."""

        def led_to(origin: Origin) -> bool:
            followed = origin.dialled_at >= came and origin.address != origin.replaces
            return followed or self._seen.get(origin.address, -math.inf) >= came

        return list(filter(self.lead_to, links)) or [link for link in links if led_to(link.root.origin)]

    def known_since(self, came: float, real: float) -> list[str]:
        """The answer that a caller has just had, if any, so that its dial need not ask again."""
        is_its_own = came > -math.inf and self.found_at >= max(came, real - JUST_FOUND)
        return self.found if self.found and is_its_own else []

    def awaited(self, came: float) -> bool:
        """That caller lacks an answer, and one is on its way."""
        return self.asking > 0 and self.ended_at < came
