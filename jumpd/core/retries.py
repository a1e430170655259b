"""Whether a failed try at opening a tunnel is followed by another, and when."""

from jumpd.core.causes import Cause, Failure
from jumpd.core.text import span

# How often `wait` asks a booting target. Dials to a bastion are spaced further by its budget.
WAIT_GAP = 0.75
MAX_LINKS_LOST = 2


class Retries:
    def __init__(self, deadline: float, wait: float) -> None:
        self._deadline, self._wait = deadline, wait
        self._links_lost = 0

    def after(
        self, failure: Failure, began: float, now: float, chance: float
    ) -> tuple[Failure, float | None]:
        """The failure as its caller should hear of it, and the pause before the next try, if there is one."""
        if failure.cause is Cause.CLOSED:  # `logout --now` closed the link, and spared this tunnel.
            return failure, 0.0
        if failure.cause in (Cause.BASTION_CLOSED, Cause.BASTION_SILENT):
            # A link that closed just as we used it, such as an idle one, says little about its bastion.
            self._links_lost += 1
            if failure.cause is Cause.BASTION_CLOSED and self._links_lost <= MAX_LINKS_LOST:
                return failure, 0.0
            what = f"{failure.evidence}. Check the bastion and your network, then try again."
            failure = Failure(Cause.BASTION_UNREACHABLE, what, retryable=True)
        if not failure.retryable:
            return failure, None
        if now < self._deadline:
            return failure, max(0.01, began + WAIT_GAP * (0.7 + 0.3 * chance) - now)
        if self._wait:
            failure = failure.adding(f"jumpd kept trying for {span(self._wait)}, as `wait` allows.")
        return failure, None
