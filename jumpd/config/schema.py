"""The config as values, with the defaults."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from jumpd.core.address import Address, as_ip
from jumpd.core.patterns import Pattern, any_covers
from jumpd.core.routes import HopName, Hops, parse_hops

DEFAULT_SSH = Address("127.0.0.1", 22022)
DEFAULT_METRICS = Address("127.0.0.1", 9722)

# Terraform gives up after 120 s, and jumpd must name the cause before that.
LONGEST_WAIT = 100.0

NO_HOLD_ON_DIRECT = (
    "a direct tunnel waits out a silence, but can't resume after a reset without a helper on that host; "
    'add helper = "target" or --helper target'
)

# Settings that a route, `jumpd run` or one tunnel lays over [supervise].
Overrides = Mapping[str, Any]


@dataclass(frozen=True)
class Supervise:
    keepalive_interval: float = 1.0
    # Users ask for failure within 30 s, and TCP's back-off turns an 8 s outage into 16 s of silence.
    dead_after: float = 20.0
    connect_timeout: float = 8.0
    wait: float = 0.0
    probe: bool = True
    helper: str | None = None
    resume: float = 0.0
    link_idle: float = 600.0
    # None is "auto".
    links: int | None = None
    # `resume` does not raise a `dead_after` that was set in the same place, or in a more specific one.
    dead_after_wins: bool = False

    def over(self, overrides: Overrides) -> "Supervise":
        # The example config spells out the default `dead_after`, so that value does not count as a choice.
        if "resume" in overrides:
            wins = overrides.get("dead_after", Supervise.dead_after) != Supervise.dead_after
        else:
            wins = self.dead_after_wins or "dead_after" in overrides
        return replace(self, **overrides, dead_after_wins=wins) if overrides else self

    @property
    def patience(self) -> float:
        """How long a tunnel that can't move to another link waits on a silent one, or on its own socket."""
        return self.dead_after if self.dead_after_wins else max(self.dead_after, self.resume)

    @property
    def open_patience(self) -> float:
        """How long a new tunnel waits for an outage to end."""
        return min(self.resume, LONGEST_WAIT)

    @property
    def target_patience(self) -> float:
        """How long a tunnel waits for a silent target behind a bastion that answers."""
        return max(self.dead_after, min(self.patience, LONGEST_WAIT))

    @property
    def patience_setting(self) -> str:
        return "resume" if self.patience > self.dead_after else "dead_after"

    @property
    def target_setting(self) -> str:
        """The setting to raise for more of `target_patience`."""
        if self.patience < LONGEST_WAIT:
            return self.patience_setting
        return "dead_after" if self.dead_after >= LONGEST_WAIT else f"dead_after past {LONGEST_WAIT:g} s"

    @property
    def ping_interval(self) -> float:
        """A short `--dead-after` must not mistake the gap between two pings for silence."""
        return min(self.keepalive_interval, self.dead_after / 4)

    @property
    def helper_on(self) -> str | None:
        return self.helper or ("bastion" if self.resume else None)

    @property
    def resume_needs_target_helper(self) -> bool:
        """A direct route has no bastion for the helper, and jumpd logs in to a target only if asked."""
        return bool(self.resume) and self.helper != "target"


@dataclass(frozen=True)
class Bastion:
    """What [bastions] or `target_login` says of a host. None leaves the choice to ssh_config."""

    name: str | None = None
    host: str | None = None
    user: str | None = None
    port: int | None = None
    identity_files: tuple[str, ...] | None = None
    identity_agent: str | None = None
    known_hosts: tuple[str, ...] | None = None
    host_key_policy: str | None = None
    proxy_command: str | None = None
    env: tuple[tuple[str, str], ...] = ()
    max_age: float = 0.0
    # Its keyboard-interactive step and its ProxyCommand ask nothing, so they need nobody at hand.
    unattended: bool = False
    # Its ProxyCommand leads to the same host from any folder and environment.
    share: bool = False
    # Who logs in: `auto`, `jumpd` or `ssh`.
    login: str | None = None


@dataclass(frozen=True)
class Route:
    label: str
    # `via`, then each fallback, with the names of other routes already spelt out.
    ways: tuple[Hops, ...]
    name: str | None = None
    targets: tuple[Pattern, ...] = ()
    ports: tuple[int, ...] = ()
    overrides: Overrides = field(default_factory=dict)
    target_login: Bastion = Bastion()

    def serves(self, target: Address) -> bool:
        return (not self.ports or target.port in self.ports) and any_covers(self.targets, target.host)


@dataclass(frozen=True)
class Forward:
    listen: Address
    to: Address
    via: str | None = None
    allow: str = "owner"
    options: tuple[tuple[str, float | str], ...] = ()


@dataclass(frozen=True)
class Listen:
    ssh: Address | None = DEFAULT_SSH
    metrics: Address | None = DEFAULT_METRICS
    proxy: Address | None = None
    authorized_keys: tuple[str, ...] = ()
    allow_via: str = "owner"
    # The keys that the file sets. A daemon started on demand opens no port without being told.
    explicit: frozenset[str] = frozenset()


@dataclass(frozen=True)
class Limits:
    tunnels: int = 4096
    unauthenticated: int = 512
    # New connections to one bastion in 30 s. `ufw limit` blocks the sixth.
    dials: int = 5
    drain: float = 10.0
    idle_exit: float = 3600.0
    # The keys that the file sets.
    explicit: frozenset[str] = field(default=frozenset(), compare=False)


@dataclass(frozen=True)
class Config:
    path: str
    exists: bool = False
    # A file, True for whatever ssh itself reads, or False for none.
    ssh_config: str | bool = True
    login: str = "auto"
    listen: Listen = Listen()
    supervise: Supervise = Supervise()
    limits: Limits = Limits()
    bastions: Mapping[str, Bastion] = field(default_factory=dict)
    routes: tuple[Route, ...] = ()
    forwards: tuple[Forward, ...] = ()

    @cached_property
    def ways(self) -> list[Hops]:
        """Each way that a route or a forward takes, and each bastion that is on none of those."""
        ways = [hops for route in self.routes for hops in route.ways]
        ways += [parse_hops(one.via) for one in self.forwards if one.via and not self.route_named(one.via)]
        used = {hop.host.lower() for hops in ways for hop in hops}
        return [*dict.fromkeys(ways), *((HopName(name),) for name in self.bastions if name not in used)]

    @cached_property
    def bastion_labels(self) -> frozenset[str]:
        """The bastions that the config names, which are few enough to label metrics by."""
        named = (hop.host.lower() for hops in self.ways for hop in hops if not as_ip(hop.host))
        return frozenset({*self.bastions, *named})

    def route_named(self, name: str) -> Route | None:
        return next((route for route in self.routes if route.name == name.strip().lower()), None)

    def route_for(self, target: Address) -> Route | None:
        return next((route for route in self.routes if route.serves(target)), None)
