"""Prometheus metrics. Labels come from small fixed sets: never a target or a user."""

import platform
from collections import Counter as Tally
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from jumpd import __version__
from jumpd.core.causes import CUTS, Cause, Outage, Record
from jumpd.core.probing import ProbeResult
from jumpd.core.routes import DIRECT, DYNAMIC
from jumpd.report.outages import length

# For a tunnel that was cut while it opened, before it had a bastion.
UNKNOWN = "unknown"
TUNNEL_STATES = ("open", "held", "closing")
LINK_STATES = ("dialing", "up", "suspect", "down", "login_required")
DIAL_RESULTS = (
    "ok",
    Cause.BASTION_UNREACHABLE,
    Cause.AUTH_FAILED,
    Cause.LOGIN_REQUIRED,
    Cause.HOST_KEY_REJECTED,
)
OPEN_BUCKETS = (0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)


class _Totals(NamedTuple):
    bytes_up: float = 0
    bytes_down: float = 0
    held_seconds: float = 0


class _Collected(NamedTuple):
    families: list[Metric]

    def collect(self) -> list[Metric]:
        return self.families


def _holding_up(tunnel: dict[str, Any]) -> str | None:
    """The bastion that a held tunnel waits for."""
    return tunnel["outages"][-1]["bastion"] if tunnel["state"] == "held" and tunnel.get("outages") else None


class Metrics:
    """Counters are counted as things happen. Gauges are read off the snapshot that `status` shows."""

    def __init__(self, snapshot: Callable[[], dict[str, Any]]) -> None:
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._snapshot = snapshot
        self._bastions = self._shown = {DYNAMIC}
        # Whether each bastion can be reached, where that is known.
        self.health: Callable[[], dict[str, bool]] = dict
        self._registry = registry = prometheus.CollectorRegistry()
        # First, since `collect` brings the counters of open tunnels up to date.
        registry.register(self)
        # How much of each open tunnel's totals has been counted, by its id.
        self._counted: dict[str, _Totals] = {}

        def counter(name: str, text: str, label: str, values: Iterable[str]) -> prometheus.Counter:
            made = prometheus.Counter(name, text, [label], registry=registry)
            for value in values:
                made.labels(value)
            return made

        self.ended = counter("jumpd_tunnels_ended", "Tunnels that ended or never opened.", "cause", Cause)
        results = [answer.value for answer in ProbeResult]
        self.probes = counter("jumpd_probes", "Probes of targets.", "result", results)
        self.resumes = counter("jumpd_resumes", "Held tunnels, by outcome.", "result", ("resumed", "failed"))
        self.reloads = counter("jumpd_config_reloads", "Reloads of the config.", "result", ("ok", "failed"))
        self.logins_refused = prometheus.Counter(
            "jumpd_listener_logins_refused",
            "Clients that the SSH listener did not let in.",
            registry=registry,
        )
        self._abandoned = prometheus.Counter(
            "jumpd_opens_abandoned", "Opens that a client gave up after a second or more.", registry=registry
        )
        self.dials = prometheus.Counter(
            "jumpd_link_dials", "Attempts to log in to a hop.", ["bastion", "result"], registry=registry
        )
        self.open_duration = prometheus.Histogram(
            "jumpd_tunnel_open_duration_seconds",
            "Time from a request to its open tunnel.",
            buckets=OPEN_BUCKETS,
            registry=registry,
        )

        def by_bastion(name: str, text: str, *labels: str) -> prometheus.Counter:
            return prometheus.Counter(f"jumpd_bastion_{name}", text, ["bastion", *labels], registry=registry)

        self._cuts = by_bastion("cuts", "Tunnels that were cut.", "cause")
        self._bytes = by_bastion("bytes", "Bytes relayed; up is from clients.", "direction")
        self._held = by_bastion("held_seconds", "Time that tunnels have spent held, added up.")
        self._opens = prometheus.Histogram(
            "jumpd_bastion_open_duration_seconds",
            "Time from a request to its open tunnel.",
            ["bastion"],
            buckets=OPEN_BUCKETS,
            registry=registry,
        )
        self._last_cut = prometheus.Gauge(
            "jumpd_bastion_last_cut_timestamp_seconds",
            "When a tunnel was last cut.",
            ["bastion"],
            registry=registry,
        )

        def gauge(name: str, text: str) -> prometheus.Gauge:
            return prometheus.Gauge(name, text, registry=registry)

        self.config_valid = gauge("jumpd_config_valid", "1 if the config on disk can be used.")
        self.crashed = gauge(
            "jumpd_last_crash_timestamp_seconds", "When a daemon was last found to have died."
        )
        gauge("jumpd_start_timestamp_seconds", "When this daemon started.").set_to_current_time()
        prometheus.ProcessCollector(registry=registry)

    def expect(self, bastions: Iterable[str]) -> None:
        """Start each bastion's series at zero, so that its first failure shows as an increase."""
        self._bastions = {DYNAMIC, *bastions}
        for bastion in self._bastions:
            for result in DIAL_RESULTS:
                self.dials.labels(bastion, result)
        for bastion in (*self._bastions, DIRECT):
            self._opens.labels(bastion)
            self._count(bastion, _Totals(), _Totals())
        for bastion in (*self._bastions, DIRECT, UNKNOWN):
            for cause in sorted({*CUTS, Cause.CLIENT_GONE}):
                self._cuts.labels(bastion, cause)

    def take_on(self, tunnels: list[dict[str, Any]]) -> None:
        """Start each inherited tunnel from the totals that the previous daemon has counted."""
        for tunnel in tunnels:
            self._counted.setdefault(tunnel["id"], _Totals(*(tunnel[field] for field in _Totals._fields)))

    def tunnel_opened(self, bastion: str, seconds: float) -> None:
        self.open_duration.observe(seconds)
        self._opens.labels(bastion).observe(seconds)

    def tunnel_ended(self, record: Record) -> None:
        self.ended.labels(record.cause).inc()
        if record.cause == Cause.RESUME_FAILED and record.held_seconds:
            self.resumes.labels("failed").inc()
        if record.bastion:
            totals = _Totals(record.bytes_up, record.bytes_down, record.held_seconds)
            self._count(record.bastion, self._counted.pop(record.id, _Totals()), totals, record.outages)
        if record.cause in CUTS or record.silent_seconds:
            bastion = record.blamed or (record.route if record.route in self._bastions else UNKNOWN)
            self._cuts.labels(bastion, record.cause).inc()
            self._last_cut.labels(bastion).set_to_current_time()
        elif record.ordinary and record.failed:
            self._abandoned.inc()

    def _count(self, bastion: str, before: _Totals, now: _Totals, outages: Sequence[Outage] = ()) -> _Totals:
        """Add what is new of one tunnel's totals, and return how much has been counted."""
        now = _Totals(*map(max, before, now))
        self._bytes.labels(bastion, "up").inc(now.bytes_up - before.bytes_up)
        self._bytes.labels(bastion, "down").inc(now.bytes_down - before.bytes_down)
        # What is new may span several outages. The earliest takes whatever the later ones leave.
        held = now.held_seconds - before.held_seconds
        for outage in reversed(outages[1:]) if held else ():
            self._held.labels(outage["bastion"]).inc(share := min(held, length(outage)))
            held -= share
        self._held.labels(outages[0]["bastion"] if outages else bastion).inc(held)
        return now

    def _collect_tunnels(self, tunnels: list[dict[str, Any]]) -> Metric:
        """A tunnel may last for hours, so its totals are counted at each scrape and not only at its end."""
        placed = [tunnel for tunnel in tunnels if tunnel["bastion"]]
        for tunnel in placed:
            before = self._counted.get(tunnel["id"], _Totals())
            if (totals := _Totals(*(tunnel[field] for field in _Totals._fields))) != before:
                self._counted[tunnel["id"]] = self._count(
                    tunnel["bastion"], before, totals, tunnel.get("outages", ())
                )
        tally = Tally((_holding_up(tunnel) or tunnel["bastion"], tunnel["state"]) for tunnel in placed)
        family = GaugeMetricFamily("jumpd_bastion_tunnels", "Tunnels, by state.", labels=["bastion", "state"])
        for bastion in sorted({*self._bastions, DIRECT, *(bastion for bastion, _ in tally)}):
            for state in TUNNEL_STATES:
                family.add_metric([bastion, state], tally[bastion, state])
        return family

    def collect(self) -> Iterable[Metric]:
        now = self._snapshot()
        states = Tally(tunnel["state"] for tunnel in now["tunnels"])
        yield GaugeMetricFamily(
            "jumpd_tunnels_open", "Open tunnels, held or not.", states.total() - states["opening"]
        )
        yield GaugeMetricFamily("jumpd_tunnels_held", "Tunnels that wait to be resumed.", states["held"])
        yield GaugeMetricFamily("jumpd_tasks", "Tasks in the daemon's event loop.", now["tasks"])
        yield GaugeMetricFamily(
            "jumpd_predecessors", "Replaced daemons that still have tunnels.", len(now["predecessors"])
        )
        yield self._collect_tunnels(now["tunnels"])
        up = GaugeMetricFamily(
            "jumpd_bastion_up", "1 if it can be reached. Absent if unknown.", labels=["bastion"]
        )
        for bastion, reachable in sorted(self.health().items()):
            up.add_metric([bastion], reachable)
        yield up
        self._shown = {DIRECT, UNKNOWN, *self._bastions, *(one["bastion"] for one in now["tunnels"])}

        moved = CounterMetricFamily(
            "jumpd_tunnel_bytes", "Bytes relayed; up is from clients.", labels=["direction"]
        )
        for direction in ("up", "down"):
            moved.add_metric([direction], now[f"bytes_{direction}"])
        yield moved

        links = GaugeMetricFamily("jumpd_links", "Links, by state.", labels=["bastion", "state"])
        rtt = GaugeMetricFamily(
            "jumpd_link_rtt_seconds", "The slowest link's last round trip.", labels=["bastion"]
        )
        for bastion in sorted(self._bastions | {link["bastion"] for link in now["links"]}):
            its = [link for link in now["links"] if link["bastion"] == bastion]
            for state in LINK_STATES:
                links.add_metric([bastion, state], sum(link["state"] == state for link in its))
            if trips := [link["rtt_seconds"] for link in its if link["rtt_seconds"] is not None]:
                rtt.add_metric([bastion], max(trips))
        yield links
        yield rtt

        build = GaugeMetricFamily("jumpd_build_info", "The running version.", labels=["version", "python"])
        build.add_metric([__version__, platform.python_version()], 1)
        yield build

    def render(self) -> bytes:
        """A bastion that the config no longer names is left out, once its tunnels have ended."""
        families = list(self._registry.collect())
        for family in families:
            family.samples = [
                one for one in family.samples if one.labels.get("bastion", DIRECT) in self._shown
            ]
        return prometheus.generate_latest(_Collected(families))
