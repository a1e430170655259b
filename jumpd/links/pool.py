"""Every link of the daemon, and the choice among a route's ways."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from jumpd.config.schema import Supervise
from jumpd.core.address import Address
from jumpd.core.backoff import BAN_WINDOW
from jumpd.core.causes import Cause, Failure
from jumpd.links.dialer import Surroundings
from jumpd.links.group import LinkGroup
from jumpd.links.link import Link
from jumpd.net.clock import Clock
from jumpd.net.stream import Stream, drop
from jumpd.net.tasks import Tasks, Work, staggered
from jumpd.report.metrics import Metrics
from jumpd.ssh.context import DialContext
from jumpd.ssh.hop import Chain, chain_name, way
from jumpd.ssh.keyring import Keyring
from jumpd.targets.gate import TargetGate

# Longer than most logins, so that a healthy first choice is the only one dialled.
STAGGER = 1.0
MAX_SLOTS = 4096
MAX_APPROACHES = 65536
SWEEP = 30.0


class Pool:
    def __init__(self, clock: Clock, metrics: Metrics, state: str, defaults: Callable[[], Supervise]) -> None:
        self.around = Surroundings(clock, Tasks(), metrics, Keyring(), state, defaults, self.approach)
        self._clock = clock
        self._slots: dict[Chain, LinkGroup] = {}
        self._approaches: dict[tuple[str, Address], TargetGate] = {}
        self._swept = clock.now()
        clock.subscribe(self._tick)

    def slot(self, chain: Chain) -> LinkGroup:
        if (slot := self._slots.get(chain)) is None:
            if len(self._slots) >= MAX_SLOTS:
                raise Failure(
                    Cause.OVERLOADED, f"jumpd is tracking {MAX_SLOTS} routes. Try again in 10 minutes."
                )
            parent = self.slot(chain[:-1]) if len(chain) > 1 else None
            slot = self._slots[chain] = LinkGroup(chain, parent, self.around)
        return slot

    def approach(self, chain: Chain, target: Address) -> TargetGate:
        key = (way(chain), target)
        if key not in self._approaches:
            if len(self._approaches) >= MAX_APPROACHES:
                raise Failure(
                    Cause.OVERLOADED, f"jumpd is tracking {MAX_APPROACHES} targets. Try again later."
                )
            self._approaches[key] = TargetGate(target, self._clock, self.around.tasks)
        return self._approaches[key]

    async def link(self, chains: Sequence[Chain], context: DialContext, settings: Supervise) -> Link:
        reached = await self.reach(chains, context, settings)
        assert isinstance(reached, Link)
        return reached

    async def reach(
        self,
        chains: Sequence[Chain],
        context: DialContext,
        settings: Supervise,
        direct: Callable[[], Work[Stream]] | None = None,
    ) -> Link | Stream:
        """A link along the best of the chains. The empty chain has none, and stands for `direct`."""
        slots = [self.slot(chain) if chain else None for chain in chains]
        for slot in slots:
            while slot:
                slot.want(context, settings)
                slot = slot.parent

        async def attempt(slot: LinkGroup | None) -> Link | Stream:
            if slot:
                return await slot.acquire(context, settings)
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


def _prompting(slot: LinkGroup | None) -> bool:
    return slot is not None and (slot.prompter.prompting or _prompting(slot.parent))


def _all_failed(slots: list[LinkGroup | None], errors: dict[LinkGroup | None, Exception]) -> Exception:
    """The first choice's cause, with a word on the others."""
    failures = []
    for slot in slots:
        if not isinstance(error := errors[slot], Failure):
            return error
        failures.append((chain_name(slot.chain if slot else ()), error))
    others = ", ".join(f"{name} [{failure.cause}]" for name, failure in failures[1:])
    combined = failures[0][1].adding(f"The fallback failed too: {others}.")
    combined.retryable = any(failure.retryable for _, failure in failures)
    return combined
