"""From a target and its caller's options to a plan: the route's ways, and the settings in force."""

from dataclasses import dataclass, field, replace

from jumpd.config.schema import Bastion, Config, Overrides, Route, Supervise
from jumpd.core.address import Address
from jumpd.core.causes import Cause, Failure
from jumpd.core.dial_budget import Need
from jumpd.core.patterns import Pattern
from jumpd.core.routes import DIRECT, Hops, parse_hops
from jumpd.core.selection import Rule, Selection
from jumpd.routing.own_way import OwnWay
from jumpd.ssh.context import DialContext


@dataclass(frozen=True)
class TunnelOptions:
    """The OPTIONS of a command."""

    via: str | None = None
    overrides: Overrides = field(default_factory=dict)
    # Set if the caller is an ssh that has a way of its own to the target, if only the direct one.
    own: OwnWay | None = None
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
    own: OwnWay | None = None
    # The way is the host's own, and not one of jumpd's. If only ssh can take it, `ways` is empty.
    is_own: bool = False
    context: DialContext = field(default_factory=DialContext, compare=False)
    # This try is jumpd's own repeat, which the caller's ssh would not have made.
    need: Need = Need.ASKED

    @classmethod
    def of(cls, config: Config, route: Route) -> "Plan":
        return cls(route.label, route.ways, config.supervise.over(route.overrides), route.target_login)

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
    return replace(plan, guest=guest, own=own).under(defaults, options)
