"""How many new connections one target may be sent at a time.

A bastion can't cancel an open. It sends SYNs for a minute, ever further apart, and they all land when the
host returns, each a connection without a login that counts towards a ban. So while a host is silent, few
opens are outstanding, and its first answer lets the rest go. And sshd drops connections once ten are
logging in (MaxStartups), so new SSH connections take turns.
"""

import math
from collections.abc import Collection, Hashable

from jumpd.core.dial_budget import Need

# At a silent host, callers' tries go out at once until this many are outstanding.
WHILE_SILENT = 2
# The least time between further tries. At this pace, sshd's penalties don't add up.
SSH_GAP, OTHER_GAP = 8.0, 0.25
# With this many outstanding at an SSH port, tries are as far apart as retries.
MOST_TRIES = 4
# Retries are this far apart. Three of them then send a SYN at least every 8 s, so no more are added.
RETRY_GAP, MOST_RETRIES = 23.0, 3
# An open that is older than this can no longer land, since Linux sends its last SYN at 63 or 67 s.
LAST_SYN = 68.0
# A host waits longer than this for an answer to ARP, before it says "no route to host".
AT_ONCE = 2.0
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
        return self.has_answered or not self._filtered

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

    @property
    def has_answered(self) -> bool:
        return self.answered_at > -math.inf

    def _silent(self, now: float) -> bool:
        return now - self.answered_at > ANSWERING_FOR

    def _gap(self, outstanding: int, need: Need) -> float:
        is_try = need in (Need.ASKED, Need.LAST_TRY)
        if outstanding < (WHILE_SILENT if is_try else 1):
            return 0.0
        if not is_try:
            return RETRY_GAP if outstanding < MOST_RETRIES else math.inf
        if not self.speaks_ssh:
            return OTHER_GAP
        return SSH_GAP if outstanding < MOST_TRIES else RETRY_GAP

    def _login_ends(self, now: float, awaited: Collection[float] = ()) -> list[float]:
        """When each login in progress will be taken to have ended, unless it moves again."""
        self._logins = {login: at for login, at in self._logins.items() if now - at < CROWDED_PAUSE}
        pause = CROWDED_PAUSE if now - self._dropped_at < CROWDED_FOR else LOGIN_PAUSE
        return [at + pause for at in (*self._logins.values(), *awaited) if at + pause > now]

    def has_room(self, now: float, outstanding: int, awaited: Collection[float], need: Need) -> bool:
        """`awaited` says when each open that still has a client was sent. Its login begins then."""
        if self._silent(now) and now < self._sent_at + self._gap(outstanding, need):
            return False
        if self.speaks_ssh:
            return len(self._login_ends(now, awaited)) < LOGGING_IN
        return len(awaited) < OTHER_PROTOCOLS

    def queue_moving(self, now: float) -> bool:
        """While logins progress, queueing does not count towards `connect_timeout`."""
        return not self._silent(now) or bool(self._login_ends(now))

    def next_change(self, now: float, awaited: Collection[float]) -> float:
        changes = (
            *self._login_ends(now, awaited),
            *(self._sent_at + gap for gap in (OTHER_GAP, SSH_GAP, RETRY_GAP)),
        )
        return min((at for at in changes if at > now), default=math.inf)
