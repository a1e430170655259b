"""Watches targets behind a bastion: gathers their tunnels' traffic, sends probes, and cuts on a verdict."""

from collections import Counter
from dataclasses import dataclass

from jumpd.core.causes import STILL_RUNNING, Cause, Failure
from jumpd.core.probing import Answer
from jumpd.core.text import span
from jumpd.links.link import Link
from jumpd.net.clock import Clock
from jumpd.net.stream import Stream
from jumpd.report.log import log
from jumpd.report.metrics import Metrics
from jumpd.targets.gate import TargetGate

ROUND = 0.25


@dataclass(frozen=True, slots=True)
class _Ward:
    client: Stream
    link: Link
    dead_after: float


class Sentry:
    """One target. Relays only raise the two flags, so that a byte costs no look at the clock."""

    def __init__(self, approach: TargetGate, metrics: Metrics) -> None:
        self.heard = self.wrote = False
        self.tunnels = 0
        self._approach, self._watch, self._metrics = approach, approach.watch, metrics
        self._wards: dict[Stream, _Ward] = {}
        # The wards' links and timers, counted, so that a round costs the same for any number of them.
        self._kinds: Counter[tuple[Link, float]] = Counter()
        self._probe_link: Link | None = None

    def protect(self, upstream: Stream, client: Stream, link: Link, dead_after: float) -> None:
        def release() -> None:
            del self._wards[upstream]
            self._kinds -= Counter([(link, dead_after)])

        if not upstream.is_closed:
            self._wards[upstream] = _Ward(client, link, dead_after)
            self._kinds[link, dead_after] += 1
            upstream.on_close.append(release)

    def guards(self, upstream: Stream) -> bool:
        return upstream in self._wards and not self._watch.blind

    def round(self, now: float) -> None:
        watch = self._watch
        self._approach.used_at = now
        proven = self._probe_link.life.proven_until if self._probe_link else 0.0
        # In this order, a write and its answer in the same round cancel out.
        if self.wrote:
            watch.client_wrote(now)
        if self.heard:
            watch.target_spoke(now, proven)
        self.heard = self.wrote = False
        if not self._kinds:
            return
        soonest = min(dead_after for _, dead_after in self._kinds)
        if reason := watch.probe_wanted(now, soonest):
            if link := next((link for link, _ in self._kinds if not link.late), None):
                self._probe_link = link
                self._approach.probe(link, reason, self._probed)
        elif watch.accused and self._probe_link and not self._probe_link.late:
            self._probe_link.ping()  # The verdict's clock only moves with replies.
        if watch.convicts(now, soonest, proven):
            self._cut(now, proven)

    def _probed(self, answer: Answer) -> None:
        self._metrics.probes.labels(answer.value).inc()
        log.info("probe", target=str(self._approach.target), result=answer.value)

    def _cut(self, now: float, proven: float) -> None:
        target, silence = self._approach.target, span(now - self._watch.last_life)
        for upstream, ward in list(self._wards.items()):
            # A client that is not reading may have all the rest of its stream waiting at the bastion.
            if not ward.client.full and self._watch.convicts(now, ward.dead_after, proven):
                what = f"{target} has been silent for {silence}, and {ward.link.hop} can't connect to it."
                upstream.abort(
                    Failure(Cause.TARGET_SILENT, f"{what} Check that host and its network; {STILL_RUNNING}.")
                )


class Sentries:
    def __init__(self, clock: Clock, metrics: Metrics) -> None:
        self._metrics = metrics
        self._sentries: dict[TargetGate, Sentry] = {}
        self._last_round = 0.0
        clock.subscribe(self._tick)

    def join(self, approach: TargetGate, upstream: Stream) -> Sentry:
        """Every tunnel's bytes count as life, also those of tunnels that are not themselves probed."""
        sentry = self._sentries.get(approach) or self._sentries.setdefault(
            approach, Sentry(approach, self._metrics)
        )

        def leave() -> None:
            sentry.tunnels -= 1

        if not upstream.is_closed:
            sentry.tunnels += 1
            upstream.on_close.append(leave)
        return sentry

    def _tick(self, now: float) -> None:
        # With very many targets, rounds are spaced out to keep an idle daemon idle.
        if now - self._last_round >= max(ROUND, len(self._sentries) / 2000):
            self._last_round = now
            for approach, sentry in list(self._sentries.items()):
                sentry.round(now)
                if not sentry.tunnels:
                    del self._sentries[approach]
