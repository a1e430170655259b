"""Where a first hop's name leads now. It can move to another machine while a link to the old one lives.

Times are real ones. `came` is when a caller's own ssh would have looked the name up.
"""

import math
from dataclasses import dataclass, field

from jumpd.links.link import Link
from jumpd.net.signal import Signal

JUST_FOUND = 0.5


@dataclass
class Addresses:
    # The latest answer, if there has been one.
    found: list[str] | None = None
    found_at: float = -math.inf
    # When the latest lookup ended, and when the one that is under way began.
    ended_at: float = -math.inf
    asked_at: float | None = None
    changed: Signal = field(default_factory=Signal)

    def answered(self, found: list[str] | None, real: float) -> None:
        """None is a lookup that failed, which does not show that the name has moved."""
        if found:
            self.found, self.found_at = found, real
        self.ended_at = real
        self.changed.fire()

    def lead_to(self, link: Link, came: float = math.inf) -> bool:
        """A dial that followed the name after the caller came will do, whatever DNS has said since."""
        origin = link.root.origin
        followed = origin.dialled_at >= came and origin.address != origin.replaces
        return followed or self.found is None or origin.address in (*self.found, None)

    def known_since(self, came: float, real: float) -> list[str]:
        """The answer that a caller has just had, if any, so that its dial need not ask again."""
        is_its_own = came > -math.inf and self.found_at >= max(came, real - JUST_FOUND)
        return self.found if self.found and is_its_own else []

    def awaited_since(self, came: float) -> float:
        """When the lookup began whose answer that caller still lacks."""
        return self.asked_at if self.asked_at is not None and self.ended_at < came else -math.inf
