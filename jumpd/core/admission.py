"""How many new connections one target may be sent at a time.

A bastion can't cancel an open. It sends SYNs for a minute, ever further apart, and they all land when the
host returns, each a connection without a login that counts towards a ban. So while a target is silent,
opens are spaced, and retries leave at most three outstanding. And sshd drops connections once ten are
logging in (MaxStartups), so new SSH connections take turns.
"""

import math
from collections.abc import Collection, Hashable

from jumpd.core.dial_budget import Need

WHILE_SILENT = 2
# An open that is older than this can no longer land, since Linux sends its last SYN at 63 or 67 s.
LAST_SYN = 68.0
# A host waits longer than this for an answer to ARP, before it says "no route to host".
AT_ONCE = 2.0
# The least time between further opens to a silent target. At this pace, sshd's penalties don't add up.
SSH_GAP = 8.0
OTHER_GAP = 0.25
# With retries this far apart, one of their SYNs leaves at least every 8 s.
RETRIES_OUTSTANDING, RETRY_GAP = 3, 23.0
# Under sshd's MaxStartups of 10, with room for someone else.
LOGGING_IN = 8
OTHER_PROTOCOLS = 32
ANSWERING_FOR = 1.0
# A login is encrypted, so its end is inferred: from the server's turn that a key login ends on,
# or from a pause. If that is wrong, sshd drops someone, and their opening is replayed.
LOGIN_TURNS = 7
LOGIN_PAUSE = 1.0
# After a drop, a pause more likely means a busy machine than a finished login.
CROWDED_PAUSE = 10.0
CROWDED_FOR = 60.0


class Admission:
    def __init__(self, *, speaks_ssh: bool) -> None:
        self.speaks_ssh = speaks_ssh
        self.banner_at = self._sent_at = self.answered_at = self._dropped_at = self._away_at = -math.inf
        # A firewall or a router refuses connections to it with "no route to host".
        self._filtered = False
        # When each login in progress last moved.
        self._logins: dict[Hashable, float] = {}

    # What happened.

    def sent(self, now: float) -> None:
        self._sent_at = now

    def answered(self, now: float) -> None:
        """The target accepted a connection, or refused one."""
        self.answered_at = now

    def no_route(self, now: float, asked_at: float) -> bool:
        """True if the target is away. A firewall says the same at once, until it limits its rate.

        `asked_at` is when the oldest open was sent. Those that wait for one neighbour fail together.
        """
        if now - asked_at >= AT_ONCE:
            self._away_at = now
        self._filtered |= now - self._away_at > ANSWERING_FOR
        return self.answered_at > -math.inf or not self._filtered

    def banner_seen(self, now: float) -> None:
        self.speaks_ssh, self.banner_at = True, now

    def dropped(self, now: float, *, said_so: bool) -> None:
        """sshd dropped a connection before its banner, so more were logging in than we thought."""
        self.speaks_ssh |= said_so
        self._dropped_at = now

    def login_moved(self, now: float, connection: Hashable) -> None:
        if self.speaks_ssh:
            self._logins[connection] = now

    def login_ended(self, connection: Hashable) -> bool:
        """True if that makes room."""
        return self._logins.pop(connection, None) is not None

    # What follows.

    def _silent(self, now: float) -> bool:
        return now - self.answered_at > ANSWERING_FOR

    @property
    def _next_try(self) -> float:
        return self._sent_at + (SSH_GAP if self.speaks_ssh else OTHER_GAP)

    @property
    def _next_retry(self) -> float:
        return self._sent_at + RETRY_GAP

    def _login_ends(self, now: float, awaited: Collection[float] = ()) -> list[float]:
        """When each login in progress will be taken to have ended, unless it moves again."""
        self._logins = {login: at for login, at in self._logins.items() if now - at < CROWDED_PAUSE}
        pause = CROWDED_PAUSE if now - self._dropped_at < CROWDED_FOR else LOGIN_PAUSE
        return [at + pause for at in (*self._logins.values(), *awaited) if at + pause > now]

    def has_room(self, now: float, outstanding: int, awaited: Collection[float], need: Need) -> bool:
        """`awaited` says when each open that still has a client was sent. Its login begins then."""
        if need in (Need.ASKED, Need.LAST_TRY):
            may_add = need is Need.ASKED or outstanding <= RETRIES_OUTSTANDING
            its_turn = outstanding < WHILE_SILENT or (may_add and now >= self._next_try)
        else:
            its_turn = not outstanding or (outstanding < RETRIES_OUTSTANDING and now >= self._next_retry)
        if self._silent(now) and not its_turn:
            return False
        if self.speaks_ssh:
            return len(self._login_ends(now, awaited)) < LOGGING_IN
        return len(awaited) < OTHER_PROTOCOLS

    def queue_moving(self, now: float) -> bool:
        """While logins progress, queueing does not count towards `connect_timeout`."""
        return not self._silent(now) or bool(self._login_ends(now))

    def next_change(self, now: float, awaited: Collection[float]) -> float:
        changes = (*self._login_ends(now, awaited), self._next_try, self._next_retry)
        return min((at for at in changes if at > now), default=math.inf)
