"""`jumpd doctor`: tries the set-up step by step, from inside the daemon, and stops at the first failure."""

import contextlib
import sys
from dataclasses import replace

from jumpd.config import load
from jumpd.config.schema import NO_HOLD_ON_DIRECT, Supervise
from jumpd.control.client import CommandError
from jumpd.core.address import Address, as_reached, parse_target
from jumpd.core.causes import Cause, Failure
from jumpd.core.retries import Retries
from jumpd.core.text import printable, span
from jumpd.daemon.daemon import Daemon, Mode
from jumpd.daemon.doors import Doors
from jumpd.links.reconcile import Demand
from jumpd.listeners.peer import Peer
from jumpd.net import owners
from jumpd.net.network import missing_evidence
from jumpd.net.tasks import in_own_thread
from jumpd.openssh.host import SshHost
from jumpd.openssh.query import Query
from jumpd.routing.adoption import why_left, why_not_proxied
from jumpd.routing.plan import Plan, make_plan, named_plan
from jumpd.ssh.hop import Chain, chain_name
from jumpd.targets.replay import read_banner
from jumpd.tunnel.connectors import Connection
from jumpd.tunnel.request import Request
from jumpd.tunnel.ssh_routes import Adopter

BANNER_WITHIN = 2.0
_STEP_OF = {Cause.HOST_KEY_REJECTED: "host key", Cause.AUTH_FAILED: "login", Cause.LOGIN_REQUIRED: "login"}
# Any other failure belongs to the step after the last one that was done.
_STEP_AFTER = {"DNS": "TCP", "TCP": "host key", "host key": "login", "login": "login"}


class _Halt(Exception):
    pass


async def doctor(daemon: Daemon, doors: Doors, peer: Peer) -> None:
    try:
        host = peer.request.get("host")
        target = None if host is None else as_reached(parse_target(host, peer.request.get("port", 22)))
    except ValueError as error:
        raise CommandError(str(error), 2) from None
    with contextlib.suppress(_Halt):
        await _Examination(daemon, doors, peer).run(target)
    peer.say("done")


class _Examination:
    def __init__(self, daemon: Daemon, doors: Doors, peer: Peer) -> None:
        self._daemon, self._doors, self._scope = daemon, doors, doors.scope
        self._peer, self._clock, self._options = peer, daemon.clock, peer.options()
        caller, base = peer.context(), doors.scope.context.anew()
        # Terraform's tunnels get the environment of a service or a run. On demand, callers bring their own.
        if daemon.mode is Mode.ON_DEMAND and not base.run:
            daemon.keyring.note_agent((base := caller).agent)
        self._context = replace(
            base, ask=caller.ask, confirms=caller.confirms, notify=peer.notify, warn=peer.notify, trial=True
        )
        self._since, self._left_to_ssh = self._clock.now(), False

    def _step(self, result: str, name: str, detail: str, seconds: float | None = None) -> None:
        now = self._clock.now()
        took, self._since = now - self._since if seconds is None else seconds, now
        self._peer.say("step", result=result, name=name, seconds=took, detail=printable(detail, 1500))
        if result == "failed":
            raise _Halt

    def _fail(self, name: str, failure: Failure, seconds: float | None = None) -> None:
        self._step("failed", name, f"[{failure.cause}] {failure.message}", seconds)

    async def run(self, target: Address | None) -> None:
        self._reach_inner_hop_by_its_route()
        self._config()
        self._ports()
        for refusal in self._scope.turned_away:
            self._step("note", "clients", f"{refusal.ended_at}: {refusal.message}")
        self._system()
        plans: list[Plan] = []
        try:
            plans, target = await self._of_alias() or (self._plans(target), target)
        except Failure as failure:
            self._fail("route", failure)
        for plan in plans:
            await self._route(plan)
            if not target and () in plan.ways and plan.settings.resume_needs_target_helper:
                self._note_no_hold(plan)
            opened = await self._target(plan, target) if target else None
            helped = opened.helper is not None if opened else _would_be_helped(plan)
            speaks_ssh = opened.gate.admission.speaks_ssh if opened else True
            if self._left_to_ssh:
                continue
            for fault in blind_spots(
                plan.settings, direct=not any(plan.ways), helped=helped, speaks_ssh=speaks_ssh
            ):
                self._peer.say("blind", text=fault)

    def _reach_inner_hop_by_its_route(self) -> None:
        """Alerts name a bastion alone. If the config only ever reaches it through others, so does this."""
        config, via = self._scope.config(), (self._options.via or "").lower()
        names = ([hop.host.lower() for hop in hops] for hops in config.ways)
        ways = [
            hops[: its.index(via) + 1] for hops, its in zip(config.ways, names, strict=True) if via in its
        ]
        if ways and not config.route_named(via):
            shortest = min(ways, key=len)
            self._options = replace(self._options, via=",".join(map(str, shortest)))

    def _config(self) -> None:
        if not self._scope.run and (problem := self._daemon.config_problem()):
            self._step("failed", "config", problem)
        config = self._scope.config()
        self._step("ok", "config", config.path if config.exists else "none, so the defaults apply")
        for warning in load.warnings(config):
            self._step("note", "config", warning)

    def _ports(self) -> None:
        doors, listen = self._doors, self._scope.config().listen
        ours = [port.address for port in (*doors.ports.open.values(), *doors.forwards.ports.open.values())]
        wanted = [] if self._scope.run else [("ssh", listen.ssh), ("metrics", listen.metrics)]
        self._step("ok", "ports", f"jumpd holds {', '.join(map(str, ours)) or 'none'}")
        for key, address in wanted:
            if address and address.port and address not in ours:
                if holder := owners.listener_on(address.port):
                    result = "failed" if key in listen.explicit else "note"
                    self._step(
                        result, "ports", f"{address} is held by {holder}. Stop it, or change listen.{key}."
                    )
                elif key == "ssh":
                    self._step(
                        "note",
                        "ports",
                        f"nothing listens on {address}. Terraform needs `jumpd serve` or `run`.",
                    )

    def _system(self) -> None:
        if missing := missing_evidence():
            what = f"this system does not show {' or '.join(missing)}, so links are judged by pings alone"
            self._step("note", "system", f"{what}, and direct tunnels by TCP keepalive")
        if sys.platform == "linux" and not owners.can_tell_users():
            what = "this system does not say whose a connection is, so forwards refuse everyone"
            self._step("note", "system", f'{what} unless they have allow = "all"')
        if not self._daemon.route_monitor.listening:
            self._step(
                "note",
                "system",
                "this system does not report a new address, so a held tunnel notices it at its next try",
            )

    def _plans(self, target: Address | None) -> list[Plan]:
        config, defaults = self._scope.config(), self._scope.defaults
        if target:
            return [make_plan(config, defaults, target, self._options)]
        via = self._options.via or defaults.via
        plans = [named_plan(config, via)] if via else [Plan.of(config, route) for route in config.routes]
        plans = plans or [named_plan(config, name) for name in config.bastions]
        if not plans:
            self._step("note", "route", "no bastion is configured. Try `jumpd doctor --via BASTION HOST`.")
        return [plan.under(defaults, self._options) for plan in plans]

    async def _of_alias(self) -> tuple[list[Plan], Address] | None:
        """The plan for a host of which ssh_config has something to say, and its address."""
        daemon, fields, defaults = self._daemon, self._peer.request, self._scope.defaults
        aliases = self._scope.aliases(self._context)
        request = Request(fields.get("host", ""), fields.get("port", ""), "doctor", self._options)
        if (host := await aliases.find(request, any_proxy=True)) is None:
            return None
        request = aliases.applied(request, host)
        target, options = Address(request.host.lower(), int(request.port)), request.options
        what = f"{host.alias} is {target}"
        if not options.own:
            self._step("ok", "alias", what)
            return [make_plan(self._scope.config(), defaults, target, options)], target
        if reason := why_left(self._scope.config(), defaults, options, asked=bool(host.block)):
            self._step("note", "alias", f"{what}, and is left to ssh: {reason}. Try `ssh -v {host.alias}`.")
            return [], target
        plan, _ = await Adopter(self._scope, daemon.resolver, daemon.pool).plan(
            target, options, self._context
        )
        way = "by its own way in ssh_config" if plan.is_own else f"by the route {plan.label}"
        self._step("ok", "alias", f"{what}, {way}")
        if not host.block:
            await self._note_not_in_block(host)
        return [plan], target

    async def _note_not_in_block(self, host: SshHost) -> None:
        query = Query(host.program, self._context.env, self._context.folder)
        reason = await in_own_thread(lambda: why_not_proxied(host, query))
        reason = reason or "ssh_config has no `Host` line of jumpd's for it; run `jumpd setup ssh --install`"
        self._step("note", "alias", f"outside `jumpd run`, {host.alias} is left to ssh: {reason}")
        self._left_to_ssh = True

    async def _route(self, plan: Plan) -> None:
        chains, resolver = [], self._daemon.resolver
        try:
            for hops in plan.ways:
                chains.append(await resolver.chain(hops, self._context, plan.ssh_host))
        except Failure as failure:
            self._fail("route", failure)
        ways = ", else ".join(" > ".join(map(str, chain)) or "direct" for chain in chains)
        self._step("ok", "route", ways if ways == plan.label else f"{plan.label}: {ways}")
        for chain in chains:
            for length in range(1, len(chain) + 1):
                await self._hop(chain[:length], plan.settings)

    async def _hop(self, chain: Chain, settings: Supervise) -> None:
        group, failure = self._daemon.pool.group(chain), None
        demand, reused = Demand(self._context, settings, came=self._clock.real()), ""
        try:
            async with await self._daemon.pool.lease([chain], demand) as link:
                reused = ", when its link was made" if link.born < demand.came else ""
        except Failure as error:
            failure = error
        took = self._clock.now() - self._since
        for name, seconds, detail in group.history.steps:
            if not (failure and name == "login"):
                took -= seconds
                self._step(
                    "ok", name, f"{chain_name(chain)}: {detail}{reused if name == 'login' else ''}", seconds
                )
        if failure:
            done = [name for name, _, _ in group.history.steps]
            first = "TCP" if len(chain) > 1 or group.hop.proxy else "DNS"
            unfinished = _STEP_AFTER[done[-1]] if done else first
            self._fail(_STEP_OF.get(failure.cause, unfinished), failure, max(0.0, took))

    async def _target(self, plan: Plan, target: Address) -> Connection | None:
        plan = replace(plan, context=self._context)
        try:
            opened = await self._daemon.opener.connect(plan, target, Retries(self._clock.now()))
        except Failure as failure:
            self._fail("forward" if failure.cause is Cause.FORWARD_PROHIBITED else "target", failure)
            return None
        gate, link = opened.gate, opened.link
        try:
            for note in opened.passed_over:
                self._step("note", "route", note)
            self._step("ok", "forward", f"{link.hop if link else 'this machine'} reaches {target}")
            timeout = plan.settings.connect_timeout if target.port == 22 else BANNER_WITHIN
            if said := await read_banner(opened.stream, gate, timeout, self._clock):
                gate.watch.budget.charge(self._clock.now(), None)
                self._step("ok", "target", said.splitlines()[0][:100].decode("utf-8", "replace"))
            elif gate.admission.speaks_ssh:
                self._fail(
                    "target", Failure(Cause.TARGET_NO_BANNER, f"{target} sent no SSH banner. Check its sshd.")
                )
            else:
                self._step("ok", "target", "it accepts connections, and is not an SSH server")
        finally:
            opened.stream.abort()
        if opened.no_helper == NO_HOLD_ON_DIRECT:
            self._note_no_hold(plan)
        elif opened.no_helper:
            self._step("failed", "helper", opened.no_helper)
        elif opened.helper and link:
            self._step("ok", "helper", f"it runs on {link.hop}")
            if link.hop.is_target:
                what = "clients come from the target's own address, which from= and AllowUsers must admit"
                self._step("note", "helper", what)
        else:
            self._step("ok", "helper", "off, so no command runs on any host")
        return opened

    def _note_no_hold(self, plan: Plan) -> None:
        """The config's step may have said it already."""
        if f"route {plan.label}: {NO_HOLD_ON_DIRECT}" not in load.warnings(self._scope.config()):
            self._step("note", "helper", NO_HOLD_ON_DIRECT)


def _would_be_helped(plan: Plan) -> bool:
    return plan.settings.helper_on == "target" or bool(plan.settings.helper_on and any(plan.ways))


def blind_spots(settings: Supervise, *, direct: bool, helped: bool, speaks_ssh: bool) -> list[str]:
    """What a tunnel with these settings would not notice, or would not survive."""
    spots = []
    cure = 'helper = "bastion" sees it'
    if not (direct or helped):
        if settings.probe and speaks_ssh:
            spots.append(
                f"a dead target under an idle tunnel, for up to 6 min: {cure}, as does ServerAliveInterval"
            )
            spots.append(f"an idle target's quick reboot, or a firewall that forgets one flow: {cure}")
        else:
            why = "only SSH targets are probed" if settings.probe else "probes are off"
            spots.append(f"a dead target, since {why}: {cure}")
    if not settings.resume:
        spots.append(
            f"an outage of over {span(settings.dead_after)} is noticed, but cuts: set resume to survive it"
        )
    elif not helped:
        cure = 'helper = "target"' if direct else "a helper"
        spots.append(f"a reset or a new address is noticed, but cuts: {cure} survives it")
    elif settings.helper_on == "bastion":
        spots.append('a bastion\'s reboot is noticed, but cuts: helper = "target" survives it')
    spots.append("a remote command that hangs on a healthy connection")
    return spots
