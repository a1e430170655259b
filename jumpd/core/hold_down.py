"""Which of a route's ways goes first: leave a troubled one at once, and return without flapping."""

import math

SETTLE = 10.0
LONGEST_SETTLE = 160.0
FORGIVEN_AFTER = 600.0


class HoldDown:
    """One way's recent behaviour. Each relapse doubles the time for which it must stay well."""

    def __init__(self) -> None:
        self._settle = SETTLE
        self._well_since: float | None = -math.inf

    def troubled(self, now: float) -> None:
        if self._well_since is not None:
            relapse = now - self._well_since < FORGIVEN_AFTER
            self._settle = min(2 * self._settle, LONGEST_SETTLE) if relapse else SETTLE
            self._well_since = None

    def well(self, now: float) -> None:
        if self._well_since is None:
            self._well_since = now

    def good(self, now: float) -> bool:
        return self._well_since is not None and now - self._well_since >= self._settle
