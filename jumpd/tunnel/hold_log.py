"""Logs the start and end of holds. One outage holds all of a link's tunnels, so a crowd shares a line."""

from jumpd.net.clock import Alarm, Clock
from jumpd.report.log import log

# In each period, this many tunnels get a line of their own for each event. The rest are listed by id.
PERIOD = 1.0
OWN_LINES = 20
IDS_IN_A_LINE = 1000


class HoldLog:
    def __init__(self, clock: Clock) -> None:
        self._clock, self._alarm = clock, Alarm(clock, self._flush)
        # The ids of this period's tunnels, by event.
        self._seen: dict[str, list[str]] = {}

    def write(self, event: str, tunnel: str, target: str, message: str) -> None:
        seen = self._seen.setdefault(event, [])
        seen.append(tunnel)
        if len(seen) <= OWN_LINES:
            log.info(f"tunnel_{event}", tunnel=tunnel, target=target, message=message)
        self._alarm.set_by(self._clock.now() + PERIOD)

    def _flush(self) -> None:
        for event, seen in self._seen.items():
            for start in range(OWN_LINES, len(seen), IDS_IN_A_LINE):
                log.info(f"more_tunnels_{event}", tunnels=seen[start : start + IDS_IN_A_LINE])
        self._seen.clear()
