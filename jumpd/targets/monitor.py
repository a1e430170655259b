"""Watches targets behind a bastion: gathers their tunnels' traffic, sends probes, and cuts on a verdict."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from jumpd.config.schema import Supervise
from jumpd.core.causes import target_silent
from jumpd.core.liveness import ProvenTimer
from jumpd.core.patience import LAST_TRY
from jumpd.core.probing import OWED_SILENCE, ProbeResult
from jumpd.core.text import span
from jumpd.links.link import Link
from jumpd.net.clock import Alarm, Clock
from jumpd.net.stream import Stall, Stream
from jumpd.report.log import log
from jumpd.report.metrics import Metrics
from jumpd.targets.gate import TargetGate

# The time between two looks at the targets, which is less for a `dead_after` below the default.
ROUND, SHORTEST_ROUND = 0.25, 0.05


# Shows a text for an event to a person at a remote shell. If there is none, it calls its last argument.
TellPerson = Callable[[str, str, Callable[[], None] | None], None]


@dataclass
class Probed:
    client: Stream
    link: Link
    settings: Supervise
    tell_person: TellPerson | None
    # The target was convicted while idle, and a person was told instead of being cut off.
    spared: bool = False
    # When a client first wrote after that.
    typed_at: float | None = None
    # It runs once `resume` has run out, for the last try.
    last_try: ProvenTimer | None = None


class TargetMonitor:
    """One target. Relays only raise the two flags, so that a byte costs no look at the clock."""

    def __init__(self, gate: TargetGate, metrics: Metrics) -> None:
        self.heard = self.wrote = False
        self._gate, self._watch, self._metrics = gate, gate.watch, metrics
        # The tunnels that are probed for, by their upstream.
        self.probed: dict[Stream, Probed] = {}
        # Their links and timers, counted, so that a round costs the same for any number of them.
        self._kinds: Counter[tuple[Link, float]] = Counter()
        self._probe_link: Link | None = None
        self._convicted = False

    def add(self, upstream: Stream, tunnel: Probed) -> None:
        kind = tunnel.link, tunnel.settings.dead_after

        def remove() -> None:
            del self.probed[upstream]
            self._kinds -= Counter([kind])

        self.probed[upstream] = tunnel
        self._kinds[kind] += 1
        upstream.on_close.append(remove)

    def guards(self, upstream: Stream) -> bool:
        return upstream in self.probed and not self._watch.blind

    @property
    def dead_after(self) -> float:
        return min(dead_after for _, dead_after in self._kinds)

    def round(self, now: float) -> None:
        watch = self._watch
        proven = self._probe_link.life.proven_until if self._probe_link else 0.0
        # In this order, a write and its answer in the same round cancel out. A write that may be stuck
        # on one link must not have the target probed through another.
        if self.wrote and len({link.late for link, _ in self._kinds}) == 1:
            watch.client_wrote(now)
        if self.heard:
            watch.target_spoke(now, proven)
        self.heard = self.wrote = False
        soonest = self.dead_after
        reason = watch.probe_wanted(now, soonest)
        if reason or watch.spare_wanted(now, soonest, proven):
            if link := next((link for link, _ in self._kinds if not link.late), None):
                self._probe_link = link
                if reason:
                    self._gate.probe(link, reason, self._answered)
                else:
                    self._gate.probe_spare_port(link, self._answered)
        elif watch.accused and self._probe_link:
            self._probe_link.used_at = now  # Its own tunnels may have ended, but it is not idle.
            if not (self._probe_link.late or self._convicted):
                self._probe_link.ping()  # The target's silence is counted only up to the link's last reply.
        if watch.convicts(now, soonest, proven):
            self._convicted = True
            self._cut(now, proven)
        elif self._convicted and not watch.accused:
            self._convicted = False
            self._acquit()

    def _answered(self, answer: ProbeResult) -> None:
        self._metrics.probes.labels(answer.value).inc()
        log.info("probe", target=str(self._gate.target), result=answer.value)

    def _cut(self, now: float, proven: float) -> None:
        target, silence = self._gate.target, now - self._watch.last_life
        away = self._watch.away_for(now, self.dead_after)
        for upstream, tunnel in list(self.probed.items()):
            dead_after, patience = tunnel.settings.dead_after, tunnel.settings.target_patience
            # A client that is not reading may have all the rest of its stream waiting at the bastion.
            if tunnel.client.full or not self._watch.convicts(now, dead_after, proven):
                continue
            if not tunnel.spared:
                upstream.stalled(Stall(away, patience))
            # In a wait longer than the default, the probe's SYNs are too far apart to see a return.
            if patience > min(dead_after, Supervise.dead_after):
                if away >= patience and not (tunnel.last_try or tunnel.link.late):
                    tunnel.last_try = ProvenTimer(now)
                    self._gate.last_try(tunnel.link)
                if not tunnel.last_try or tunnel.last_try.elapsed(now, proven) < LAST_TRY:
                    continue
            what = f"{target} has been silent for {span(silence)}, and {tunnel.link.hop} can't connect to it"
            cut = partial(upstream.abort, target_silent(f"{what}.", tunnel.settings.target_setting))
            if tunnel.spared:
                if self._watch.owed and tunnel.typed_at is None:
                    tunnel.typed_at = now
                if tunnel.typed_at is not None and proven - tunnel.typed_at >= OWED_SILENCE * dead_after:
                    cut()
            elif tunnel.tell_person and not self._watch.owed:
                tunnel.spared = True
                tunnel.tell_person(f"{what}; press a key to find out if it is still there", "silent", cut)
            else:
                cut()

    def _acquit(self) -> None:
        for upstream, tunnel in self.probed.items():
            upstream.stalled(None)
            if tunnel.spared and tunnel.tell_person:
                tunnel.tell_person(f"{self._gate.target} answers again", "resumed", None)
            tunnel.spared, tunnel.typed_at, tunnel.last_try = False, None, None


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

    def probe_for(self, monitor: TargetMonitor, upstream: Stream, tunnel: Probed) -> None:
        if not upstream.is_closed:
            monitor.add(upstream, tunnel)
            self._probing[monitor] = None
            self._alarm.set_by(self._clock.now() + ROUND)

    def _round(self) -> None:
        self._probing = {monitor: None for monitor in self._probing if monitor.probed}
        if self._probing:
            now = self._clock.now()
            scale = min(1.0, *(monitor.dead_after / Supervise.dead_after for monitor in self._probing))
            # With very many targets, rounds are spaced out to keep an idle daemon idle.
            self._alarm.set(now + max(scale * ROUND, SHORTEST_ROUND, len(self._probing) / 2000))
            for monitor in list(self._probing):
                if monitor.probed:
                    monitor.round(now)
