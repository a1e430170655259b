"""Which of ssh's hosts jumpd takes. It takes only those whose connections it makes better."""

from jumpd.config.schema import Bastion, Config
from jumpd.core.address import as_reached, parse_target
from jumpd.openssh.host import SshHost
from jumpd.openssh.query import Query
from jumpd.routing.plan import Plan, TunnelOptions, make_plan

NO_BASTION = "it has no bastion"


def why_left(config: Config, defaults: TunnelOptions, options: TunnelOptions, *, asked: bool = False) -> str:
    """Why the host of `options` is best left to ssh, or nothing. It is `asked` for if --hosts covers it."""
    assert options.own is not None
    own, host = options.own, options.own.host
    try:
        target = as_reached(parse_target(host.host, host.port))
    except ValueError:
        return "its HostName is no name or address"
    plan = make_plan(config, defaults, target, options)
    if not plan.ways:
        if host.command or host.jump:
            return "its proxy is not a plain `ssh -W`, so jumpd can't ping through it"
        return "it has BindAddress, BindInterface or AddressFamily"
    if any(plan.ways):
        return "it is one of the bastions" if _is_first_hop(config, plan, host) else ""
    if not (asked or plan.settings.helper_on == "target"):
        return NO_BASTION
    if own.stays_here(target):
        return "it is this machine"
    if host.settings.get("checkhostip") == "yes" or host.settings.get("verifyhostkeydns", "false") != "false":
        return "ssh would skip CheckHostIP or VerifyHostKeyDNS under a proxy"
    if host.number("connectionattempts") > 1 and host.number("connecttimeout"):
        return "under a proxy, ssh's ConnectTimeout would end its ConnectionAttempts"
    return ""


def why_not_proxied(host: SshHost, query: Query) -> str:
    """Why the block must leave a host that is otherwise worth taking, or nothing."""
    if host.master_depends_on_jump(query):
        return "its ControlPath depends on its ProxyJump (%C or %j); write it as ~/.ssh/%r@%n:%p"
    setting = host.needs_no_proxy(query)
    return f"its {setting} works only without a proxy" if setting else ""


def _is_first_hop(config: Config, plan: Plan, host: SshHost) -> bool:
    """A route's patterns often match its own bastion, which is not behind itself."""
    for first, *_ in filter(None, () if plan.is_own else plan.ways):
        entry = config.bastions.get(first.host.lower()) or Bastion()
        name, port = (entry.host or first.host).lower(), first.port or entry.port
        if name == host.alias.lower() and port in (None, int(host.port)):
            return True
        if (name, port or 22) == (host.host.lower(), int(host.port)):
            return True
    return False
