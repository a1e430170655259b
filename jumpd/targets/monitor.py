"""Watches targets behind a bastion: gathers their tunnels' traffic, sends probes, and cuts on a verdict."""

from collections import Counter
from typing import NamedTuple

from jumpd.core.causes import STILL_RUNNING, Cause, Failure
from jumpd.core.probing import Answer
from jumpd.core.text import span
from jumpd.links.link import Link
from jumpd.net.clock import Alarm, Clock
from jumpd.net.stream import Stream
from jumpd.report.log import log
from jumpd.report.metrics import Metrics
from jumpd.targets.gate import TargetGate

ROUND = 0.25


class _Probed(NamedTuple):
    client: Stream
    link: Link
    dead_after: float


class TargetMonitor:
    """One target. Relays only raise the two flags, so that a byte costs no look at the clock."""

    def __init__(self, gate: TargetGate, metrics: Metrics) -> None:
        self.heard = self.wrote = False
        self._gate, self._watch, self._metrics = gate, gate.watch, metrics
        # The tunnels that are probed for, by their upstream.
        self.probed: dict[Stream, _Probed] = {}
        # Their links and timers, counted, so that a round costs the same for any number of them.
        self._kinds: Counter[tuple[Link, float]] = Counter()
        self._probe_link: Link | None = None

    def add(self, upstream: Stream, client: Stream, link: Link, dead_after: float) -> None:
        def remove() -> None:
            del self.probed[upstream]
            self._kinds -= Counter([(link, dead_after)])

        self.probed[upstream] = _Probed(client, link, dead_after)
        self._kinds[link, dead_after] += 1
        upstream.on_close.append(remove)

    def guards(self, upstream: Stream) -> bool:
        return upstream in self.probed and not self._watch.blind

    def round(self, now: float) -> None:
        watch = self._watch
        proven = self._probe_link.life.proven_until if self._probe_link else 0.0
        # In this order, a write and its answer in the same round cancel out.
        if self.wrote:
            watch.client_wrote(now)
        if self.heard:
            watch.target_spoke(now, proven)
        self.heard = self.wrote = False
        soonest = min(dead_after for _, dead_after in self._kinds)
        if reason := watch.probe_wanted(now, soonest):
            if link := next((link for link, _ in self._kinds if not link.late), None):
                self._probe_link = link
                self._gate.probe(link, reason, self._answered)
        elif watch.accused and self._probe_link:
            self._probe_link.used_at = now  # Its own tunnels may have ended, but it is not idle.
            if not self._probe_link.late:
                self._probe_link.ping()  # The verdict's clock only moves with replies.
        if watch.convicts(now, soonest, proven):
            self._cut(now, proven)

    def _answered(self, answer: Answer) -> None:
        self._metrics.probes.labels(answer.value).inc()
        log.info("probe", target=str(self._gate.target), result=answer.value)

    def _cut(self, now: float, proven: float) -> None:
        target, silence = self._gate.target, span(now - self._watch.last_life)
        for upstream, tunnel in list(self.probed.items()):
            # A client that is not reading may have all the rest of its stream waiting at the bastion.
            if not tunnel.client.full and self._watch.convicts(now, tunnel.dead_after, proven):
                what = f"{target} has been silent for {silence}, and {tunnel.link.hop} can't connect to it."
                advice = f"Check that host and its network, or raise dead_after; {STILL_RUNNING}."
                upstream.abort(Failure(Cause.TARGET_SILENT, f"{what} {advice}"))


class Monitors:
    def __init__(self, clock: Clock, metrics: Metrics) -> None:
        self._clock, self._metrics = clock, metrics
        self._monitors: dict[TargetGate, TargetMonitor] = {}
        self._probing: dict[TargetMonitor, None] = {}
        self._alarm = Alarm(clock, self._round)

    def join(self, gate: TargetGate, upstream: Stream) -> TargetMonitor:
        """Every tunnel's bytes count as life, also those of tunnels that are not themselves probed."""

        def leave() -> None:
            gate.tunnels, gate.used_at = gate.tunnels - 1, self._clock.now()
            if not gate.tunnels:
                del self._monitors[gate]

        monitor = self._monitors.get(gate) or TargetMonitor(gate, self._metrics)
        if not upstream.is_closed:
            self._monitors[gate] = monitor
            gate.tunnels += 1
            upstream.on_close.append(leave)
        return monitor

    def probe_for(
        self, monitor: TargetMonitor, upstream: Stream, client: Stream, link: Link, dead_after: float
    ) -> None:
        if not upstream.is_closed:
            monitor.add(upstream, client, link, dead_after)
            self._probing[monitor] = None
            self._alarm.set_by(self._clock.now() + ROUND)

    def _round(self) -> None:
        self._probing = {monitor: None for monitor in self._probing if monitor.probed}
        if self._probing:
            now = self._clock.now()
            # With very many targets, rounds are spaced out to keep an idle daemon idle.
            self._alarm.set(now + max(ROUND, len(self._probing) / 2000))
            for monitor in list(self._probing):
                if monitor.probed:
                    monitor.round(now)
