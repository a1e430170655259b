"""How often new connections may be made to one bastion, whoever wants them.

`ufw limit` blocks an address at its sixth connection in 30 s. It counts refused ones too, and stays
shut while they go on, so a client that retries quickly locks itself and its user out.
"""

from dataclasses import dataclass

# ufw's 30 s, and a margin for a connection that is counted later there than here.
WINDOW = 31.0
# While dials fail, the gap before the next one, by how many fifths of the budget are spent.
# They keep a quick series of tries from spending it all before a restarting sshd is back.
GAPS = (0.25, 1.0, 3.0, 8.0, 8.0)


@dataclass(eq=False)
class Dial:
    began: float
    # When the bastion can last have counted it. None while its SYN may still land.
    counted: float | None = None
    answered: bool = False
    # The network has changed since it began, so its failure says nothing of the new one.
    stale: bool = False


class DialBudget:
    def __init__(self) -> None:
        self._dials: list[Dial] = []
        self.failing = False

    # What happened.

    def began(self, now: float) -> Dial:
        self._dials.append(dial := Dial(now))
        return dial

    def answered(self, dial: Dial, now: float) -> None:
        """The bastion accepted the connection, or refused it."""
        dial.counted, dial.answered = now, True

    def ended(self, dial: Dial, *, worked: bool) -> None:
        """A SYN that got no answer is counted from when it was sent, in case only the answer was lost."""
        if dial in self._dials and (worked or not dial.stale):
            self.failing = not worked
        if dial.counted is None:
            dial.counted = dial.began

    def checked(self, dial: Dial) -> None:
        """A check of the bastion's health costs a dial, and its failure holds no caller back."""
        dial.stale = True
        self.ended(dial, worked=False)

    def never_sent(self, dial: Dial) -> None:
        """It failed on this machine, for want of an address or a route."""
        self._dials.remove(dial)

    def network_changed(self) -> None:
        """Earlier failures say nothing of the new network, and SYNs lost on the old one cost nothing."""
        self._dials = [dial for dial in self._dials if dial.answered or dial.counted is None]
        for dial in self._dials:
            dial.stale = True
        self.failing = False

    # What follows.

    def spent(self, now: float) -> int:
        self._dials = [dial for dial in self._dials if dial.counted is None or now - dial.counted < WINDOW]
        return len(self._dials)

    def delay(self, now: float, limit: int, *, optional: bool = False) -> float:
        """Seconds until the next dial may begin.

        While dials fail, one is left for the user's own ssh. An `optional` dial, for which nobody
        is waiting, leaves one more for a caller.
        """
        spent, room = self.spent(now), max(1, limit - self.failing - optional)
        ready = now
        if spent >= room:
            ready = (
                sorted(now if dial.counted is None else dial.counted for dial in self._dials)[-room] + WINDOW
            )
        if self.failing and spent:
            gap = GAPS[min(spent * len(GAPS) // limit, len(GAPS) - 1)]
            ready = max(ready, self._dials[-1].began + gap)
        return ready - now
