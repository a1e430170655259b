"""Every link of the daemon, and the choice among a route's ways."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from jumpd.config.schema import Supervise
from jumpd.core.address import Address
from jumpd.core.backoff import BAN_WINDOW
from jumpd.core.causes import Cause, Failure
from jumpd.net.clock import Clock
from jumpd.net.end import End, drop
from jumpd.net.tasks import Tasks, Work, staggered
from jumpd.report.metrics import Metrics
from jumpd.upstream.approach import Approach
from jumpd.upstream.caller import Caller
from jumpd.upstream.dialer import Surroundings
from jumpd.upstream.hop import Chain, chain_name, way
from jumpd.upstream.keyring import Keyring
from jumpd.upstream.link import Link
from jumpd.upstream.slot import Slot

# Longer than most logins, so that a healthy first choice is the only one dialled.
STAGGER = 1.0
MAX_SLOTS = 4096
MAX_APPROACHES = 65536
SWEEP = 30.0


class Pool:
    def __init__(self, clock: Clock, metrics: Metrics, state: str, defaults: Callable[[], Supervise]) -> None:
        self.around = Surroundings(clock, Tasks(), metrics, Keyring(), state, defaults, self.approach)
        self._clock = clock
        self._slots: dict[Chain, Slot] = {}
        self._approaches: dict[tuple[str, Address], Approach] = {}
        self._swept = clock.now()
        clock.subscribe(self._tick)

    def slot(self, chain: Chain) -> Slot:
        if (slot := self._slots.get(chain)) is None:
            if len(self._slots) >= MAX_SLOTS:
                raise Failure(
                    Cause.OVERLOADED, f"jumpd is tracking {MAX_SLOTS} routes. Try again in 10 minutes."
                )
            parent = self.slot(chain[:-1]) if len(chain) > 1 else None
            slot = self._slots[chain] = Slot(chain, parent, self.around)
        return slot

    def approach(self, chain: Chain, target: Address) -> Approach:
        key = (way(chain), target)
        if key not in self._approaches:
            if len(self._approaches) >= MAX_APPROACHES:
                raise Failure(
                    Cause.OVERLOADED, f"jumpd is tracking {MAX_APPROACHES} targets. Try again later."
                )
            self._approaches[key] = Approach(target, self._clock, self.around.tasks)
        return self._approaches[key]

    async def link(self, chains: Sequence[Chain], caller: Caller, settings: Supervise) -> Link:
        reached = await self.reach(chains, caller, settings)
        assert isinstance(reached, Link)
        return reached

    async def reach(
        self,
        chains: Sequence[Chain],
        caller: Caller,
        settings: Supervise,
        direct: Callable[[], Work[End]] | None = None,
    ) -> Link | End:
        """A link along the best of the chains. The empty chain has none, and stands for `direct`."""
        slots = [self.slot(chain) if chain else None for chain in chains]
        for slot in slots:
            while slot:
                slot.want(caller, settings)
                slot = slot.parent

        async def attempt(slot: Slot | None) -> Link | End:
            if slot:
                return await slot.acquire(caller, settings)
            assert direct is not None
            return await direct()

        # A way that has only just recovered waits its turn, unless no other has a link to offer.
        spare = any(slot and slot.ready() and not slot.troubled for slot in slots)
        order = sorted(slots, key=lambda slot: bool(slot and slot.troubled and (spare or not slot.ready())))
        if len(order) == 1 or (order[0] and order[0].ready()):
            return await attempt(order[0])
        try:
            starts = [partial(attempt, slot) for slot in order]
            reached = await staggered(starts, STAGGER, discard=drop, hold=lambda: any(map(_prompting, slots)))
        except ExceptionGroup as group:
            raise _all_failed(slots, dict(zip(order, group.exceptions, strict=True))) from None
        for slot in order:
            if (slot.chain if slot else ()) == (reached.chain if isinstance(reached, Link) else ()):
                break
            if slot:
                slot.missed()
        return reached

    def _tick(self, now: float) -> None:
        alive = [slot for slot in list(self._slots.values()) if slot.tick(now)]
        if len(alive) < len(self._slots):
            kept = {slot.chain[:length] for slot in alive for length in range(1, len(slot.chain) + 1)}
            self._slots = {chain: slot for chain, slot in self._slots.items() if chain in kept}
        if now - self._swept > SWEEP:
            self._swept = now
            # A target's ration must outlast its tunnels, or each new tunnel would get a fresh one.
            for key, approach in list(self._approaches.items()):
                if approach.busy:
                    approach.used_at = now
                elif now - approach.used_at > BAN_WINDOW + SWEEP:
                    del self._approaches[key]

    @property
    def held_open(self) -> bool:
        """A link that a person logged in to is worth keeping a daemon for."""
        return any(slot.dialer.needs_person and slot.links for slot in self._slots.values())

    def describe(self) -> list[dict[str, Any]]:
        return [row for slot in self._slots.values() for row in slot.describe()]

    def close(self) -> None:
        self._clock.unsubscribe(self._tick)
        for slot in sorted(self._slots.values(), key=lambda slot: -len(slot.chain)):
            for link in list(slot.links):
                link.close(Failure(Cause.SHUTDOWN, "jumpd is stopping."), politely=True)


def _prompting(slot: Slot | None) -> bool:
    return slot is not None and (slot.audience.prompting or _prompting(slot.parent))


def _all_failed(slots: list[Slot | None], errors: dict[Slot | None, Exception]) -> Exception:
    """The first choice's cause, with a word on the others."""
    failures = []
    for slot in slots:
        if not isinstance(error := errors[slot], Failure):
            return error
        failures.append((chain_name(slot.chain if slot else ()), error))
    others = ", ".join(f"{name} [{failure.cause}]" for name, failure in failures[1:])
    combined = failures[0][1].adding(f"The fallback failed too: {others}.")
    combined.passing = any(failure.passing for _, failure in failures)
    return combined
