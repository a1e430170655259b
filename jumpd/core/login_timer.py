"""The deadline of one SSH handshake and login."""

# At the default connect_timeout this makes 120 s, when sshd's LoginGraceTime ends the login anyway.
TIMEOUTS_PER_LOGIN = 15


class LoginTimer:
    """The server has `timeout` for each reply, and `limit` for all of them together.

    A login takes a dozen round trips and two key look-ups or more, so one short deadline for the
    whole would always fail on a slow path. Time that a person takes counts towards neither bound.
    """

    def __init__(self, now: float, timeout: float) -> None:
        self.timeout, self.limit = timeout, TIMEOUTS_PER_LOGIN * timeout
        self._reply_due, self._end_due = now + timeout, now + self.limit
        self._paused_at: float | None = None
        # How long the wait that is under way may take.
        self.allowance = self._per_reply = timeout

    def progressed(self, now: float) -> None:
        """The server replied, or a wait for a person is over."""
        if self._paused_at is not None:
            self._end_due += now - self._paused_at
            self._paused_at = None
        self.allowance, self._reply_due = self._per_reply, now + self._per_reply

    def keys_exchanged(self) -> None:
        """Before its next answer, sshd looks up the account and, under UseDNS, our address."""
        self._per_reply = 4 * self.timeout

    def key_offered(self, now: float) -> None:
        """sshd hides how long a look-up took by waiting up to as long again."""
        self._per_reply = self.timeout
        self.allowance, self._reply_due = 2 * self.timeout, now + 2 * self.timeout

    def postpone(self, seconds: float) -> None:
        """The way to the server stood still for that long. The bound on the whole login stays."""
        self._reply_due += seconds

    def pause(self, now: float, allowance: float) -> None:
        """A person or an agent has the next move. A second call changes the allowance, not its start."""
        if self._paused_at is None:
            self._paused_at = now
        self.allowance = max(allowance, self.timeout)

    @property
    def paused(self) -> bool:
        return self._paused_at is not None

    @property
    def over_limit(self) -> bool:
        """It is the bound on the whole login that runs out next, and not that on one reply."""
        return not self.paused and self._end_due < self._reply_due

    @property
    def deadline(self) -> float:
        if self._paused_at is not None:
            return self._paused_at + self.allowance
        return min(self._reply_due, self._end_due)
