"""When a run's command has ended: what becomes of each connection that it left behind.

A client that has closed can't be told from one that is still there, while its last bytes are queued ahead of
its FIN. So a connection is left alone for as long as bytes move, and is dismissed once it has gone quiet.
"""

from enum import Enum, auto

from jumpd.core.tunnel_state import LINGER

# A closed client's kernel hands over the rest of its bytes with shorter pauses than this.
QUIET = 0.1
# More than a closed client's kernel can still hold.
MOST_QUEUED = 32 * 1024 * 1024


class Next(Enum):
    WAIT = auto()
    DISMISS = auto()
    # The client lives on and keeps writing.
    CUT_WRITER = auto()
    # The target has stopped reading.
    CUT_STUCK = auto()


class LastBytes:
    def __init__(self, now: float, taken: int, drain: float) -> None:
        """`taken` counts the bytes read from the client. One that lives on may write for `drain` seconds."""
        self._first, self._drain = taken, drain
        self._seen, self._moved_at = (taken, 0), now
        self._looked_at, self._writing_for = now, 0.0

    def look(
        self, now: float, taken: int, unsent: int, *, delivering: bool, at_eof: bool, confirmed: float
    ) -> Next:
        """The far end is known to have all that left before the moment `confirmed`."""
        elapsed, self._looked_at = now - self._looked_at, now
        if (taken, unsent) != self._seen:
            self._seen, self._moved_at = (taken, unsent), now
        if taken - self._first > MOST_QUEUED:
            return Next.CUT_WRITER
        if delivering:
            return Next.CUT_STUCK if now - self._moved_at > LINGER else Next.WAIT
        if at_eof:
            return Next.DISMISS
        if now - self._moved_at >= QUIET:
            return Next.DISMISS if confirmed >= self._moved_at else Next.WAIT
        self._writing_for += elapsed
        return Next.CUT_WRITER if self._writing_for > max(self._drain, 2 * QUIET) else Next.WAIT
