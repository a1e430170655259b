"""From a target and its caller's options to a plan: the route's ways, and the settings in force."""

import math
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from jumpd.config.schema import Bastion, Config, Overrides, Route, Supervise
from jumpd.core.address import Address
from jumpd.core.causes import Cause, Failure
from jumpd.core.dial_budget import Need
from jumpd.core.patterns import Pattern
from jumpd.core.routes import DIRECT, Hops, parse_alias, parse_hops, parse_proxy_jump, parse_user
from jumpd.core.selection import Rule, Selection, means_here
from jumpd.openssh.arguments import sets_way
from jumpd.openssh.host import SshHost
from jumpd.ssh.context import DialContext

# jumpd gives up this long before ssh's ConnectTimeout, so that ssh can still show the cause.
SPEAKS_FIRST = 2


@dataclass(frozen=True)
class SshWay:
    """The route that ssh_config gives a host, and whether that takes precedence over jumpd's."""

    host: SshHost
    # None if only ssh can take it, as with most ProxyCommands. No hops means direct.
    hops: Hops | None
    # A proxy in ssh_config beats --via. A proxy on ssh's command line beats jumpd's routes too.
    beats_via: bool
    beats_routes: bool
    # --hosts names it, and not merely by a wildcard.
    named: bool

    @classmethod
    def of(cls, host: SshHost, env: Mapping[str, str], hosts: str = "") -> "SshWay":
        try:
            parse_alias(host.alias), parse_user(host.settings["user"])
            hops = None if host.hops is None else parse_proxy_jump(host.hops, str, env)
        except ValueError:
            hops = None  # ssh takes a name that jumpd does not.
        pinned, words = any(map(sets_way, host.options)), hosts.lower().split(",")
        # With -W, this ssh is a hop on the way to another host, and --via must not move that host.
        has_way = pinned or bool(host.jump or host.command) or "W" in dict(host.options)
        loopback = host.host.startswith("127.") and any(word.startswith("127.") for word in words)
        return cls(
            host, hops, has_way, pinned, loopback or bool({host.alias.lower(), host.host.lower()} & {*words})
        )

    def stays_here(self, target: Address) -> bool:
        """Is the target this machine, with no proxy and no --hosts entry that asks to send it elsewhere?"""
        here = means_here(target.host) or target.host == socket.gethostname().lower()
        return here and not (self.named or self.beats_via)

    def as_patient(self, settings: Supervise) -> Supervise:
        """The settings, raised to ssh's ConnectTimeout and ConnectionAttempts, which are a second apart."""
        timeout = max(settings.connect_timeout, self.host.number("connecttimeout") - SPEAKS_FIRST)
        return replace(
            settings,
            connect_timeout=timeout,
            wait=max(settings.wait, self.host.number("connectionattempts") - 1),
        )


@dataclass(frozen=True)
class TunnelOptions:
    """The OPTIONS of a command."""

    via: str | None = None
    overrides: Overrides = field(default_factory=dict)
    # Set if the caller is an ssh that has a way of its own to the target, if only the direct one.
    own: SshWay | None = None
    # The TARGETS of `run --capture` and `--proxy`. Its --via moves no other host off its own way.
    selection: Selection | None = None


@dataclass(frozen=True)
class Plan:
    label: str
    ways: tuple[Hops, ...]
    settings: Supervise
    target_login: Bastion = field(default_factory=Bastion)
    # The patterns by which the route was chosen.
    targets: tuple[Pattern, ...] = ()
    # `direct`, only because nothing says otherwise.
    implicit: bool = False
    guest: bool = False
    own: SshWay | None = None
    # The route comes from ssh_config, and not from jumpd. If only ssh can take it, `ways` is empty.
    is_own: bool = False
    context: DialContext = field(default_factory=DialContext, compare=False)
    # This try is jumpd's own repeat, which the caller's ssh would not have made.
    need: Need = Need.ASKED
    # It takes the place of a connection through `ssh -L` or `ssh -D`, which costs no login.
    hurried: bool = False
    # When its caller came, in real time.
    came: float = field(default=math.inf, compare=False)
    # When its forward, run or listener began. In their place, one ssh would have stayed logged in.
    started: float = field(default=math.inf, compare=False)

    @classmethod
    def of(cls, config: Config, route: Route) -> "Plan":
        return cls(route.label, route.ways, config.supervise.over(route.overrides), route.target_login)

    def helper_wait(self, real: float) -> float:
        """How long a tunnel lets the helper's start take. Its client's own timeout runs meanwhile."""
        allowed = max(self.settings.connect_timeout, Supervise.connect_timeout)
        if timeout := self.own and self.own.host.number("connecttimeout"):
            allowed = min(allowed, timeout, max(SPEAKS_FIRST, self.came + timeout - real))
        return allowed / 2

    @property
    def ssh_host(self) -> SshHost | None:
        """The host whose own way this is, if it is."""
        return self.own.host if self.own and self.is_own else None

    def under(self, *layers: TunnelOptions) -> "Plan":
        """With these options laid over it, the most specific last."""
        plan = self
        for overrides in (dict(layer.overrides) for layer in layers if layer.overrides):
            login = replace(plan.target_login, user=overrides.pop("target_user", plan.target_login.user))
            plan = replace(plan, settings=plan.settings.over(overrides), target_login=login)
        return plan


def named_plan(config: Config, via: str) -> Plan:
    if route := config.route_named(via):
        return Plan.of(config, route)
    try:
        hops = parse_hops(via)
    except ValueError as error:
        raise Failure(Cause.BAD_REQUEST, f"Bad route: {error}.") from None
    return Plan(",".join(map(str, hops)) or DIRECT, (hops,), config.supervise)


def make_plan(
    config: Config,
    defaults: TunnelOptions,
    target: Address,
    options: TunnelOptions,
    *,
    guest: bool = False,
    or_direct: bool = False,
) -> Plan:
    """With `or_direct`, a target that no route matches goes direct, as it would without jumpd."""
    via = options.via if options.via is not None or guest else defaults.via
    own = options.own
    if own and defaults.selection and not defaults.selection.takes(target):
        via = options.via
    route = config.route_for(target) if own or via is None else None
    if own and own.stays_here(target):
        # ssh would have stayed on this machine, and only a pattern that names the address moves it.
        rules = (Rule(one.targets, one.ports).naming_local_hosts() for one in config.routes)
        route = next(
            (one for one, rule in zip(config.routes, rules, strict=True) if rule.covers(target)), None
        )
        if not (route or (defaults.selection and defaults.selection.takes(target))):
            via = None
    if via is not None and not (own and own.beats_via):
        plan = named_plan(config, via)
    elif route and not (own and own.beats_routes):
        plan = replace(Plan.of(config, route), targets=route.targets)
    elif own:
        label = ",".join(map(str, own.hops or ())) or DIRECT
        plan = Plan(label, () if own.hops is None else (own.hops,), config.supervise, is_own=True)
    elif guest or (config.routes and not or_direct):
        advice = "Ask its owner to add one." if guest else f"Add one to {config.path}, or pass --via."
        raise Failure(Cause.NO_ROUTE, f"None of jumpd's [[routes]] matches {target}. {advice}")
    else:
        plan = Plan(DIRECT, ((),), config.supervise, implicit=not config.routes)
    plan = replace(plan, guest=guest, own=own).under(defaults, options)
    return replace(plan, settings=own.as_patient(plan.settings)) if own else plan
