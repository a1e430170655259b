"""Builds a scenario's hosts and daemon, strikes the fault, and runs until all is quiet."""

import asyncio
import contextlib
import errno
import functools
import math
import os
from collections import defaultdict
from random import Random

import structlog

from jumpd.config.schema import Bastion, Config, Route, Supervise
from jumpd.core.patterns import Pattern
from jumpd.core.routes import parse_hops
from jumpd.net.clock import Clock
from jumpd.net.signal import Signal
from jumpd.net.tasks import Tasks
from jumpd.report import log
from jumpd.report.metrics import Metrics
from jumpd.routing.plan import TunnelOptions
from jumpd.routing.resolve import Resolver
from jumpd.ssh.context import DialContext
from jumpd.tunnel.registry import Tunnels
from jumpd.tunnel.request import Request
from jumpd.tunnel.wiring import wire

from . import ssh
from .callers import PORT, Caller, Service
from .helper import HelperProcess
from .loop import Loop
from .scenario import FOR_GOOD, STRIKE
from .tcp import Host, Line, Process

TARGET = "10.0.0.5"
VIA = {"one hop": ["a"], "chain": ["a,b"], "proxy": ["a"], "fallback": ["a", "b"], "direct": ["direct"]}
UFW_HITS, UFW_SECONDS = 6, 30
# Every tunnel must have ended this long after its caller finished.
HORIZON = 400.0
# A helper that holds nothing learns of a lost link when sshd's TCP gives up on it.
SSHD_GIVES_UP = 1500.0

_metrics = functools.cache(lambda: Metrics(dict))


class _Laptop(Host):
    """Its kernel's timers stop while it sleeps."""

    def later(self, delay, callback):
        self.loop.call_later(delay, callback)


class _Network:
    def __init__(self, laptop):
        self._laptop, self._process, self.changed = laptop, Process(), Signal()
        self.sockets = self._process.sockets

    async def connect(self, address, options):
        if options.resolved:
            await options.resolved([address.host])
        result = asyncio.Future()
        sock = self._laptop.connect(
            *address, self._process, lambda error: result.done() or result.set_result(error)
        )
        try:
            if error := await result:
                raise OSError(error, os.strerror(error))
        except BaseException:
            sock.abort()
            raise
        sock.blame, sock.path, sock.send_buffer = options.blame, sock, 64 * 1024
        sock.persist(options.dead_after)
        if not options.is_link:
            sock.keep_alive(max(1, options.dead_after // 20))
        if sock.is_closed:
            raise OSError(errno.ECONNRESET, "reset at once")
        return sock

    def through_proxy(self, address):
        """The command has a socket of its own: large, with no cap on its back-off, and hidden from jumpd."""
        sock = self._laptop.connect(*address, self._process, lambda error: error and sock.abort())
        sock.send_buffer = 2 << 20
        return sock


class World:
    def __init__(self, scenario, seed):
        self.scenario, self._seed = scenario, seed
        self.loop = loop = Loop()
        self.began, self.struck = loop.real, loop.real + STRIKE
        self._undo = lambda: None
        self.timeline, self.helpers, self.bans = [], [], []
        self.laptop, self.target = _Laptop(loop, "laptop"), Host(loop, TARGET)
        self.bastions = [Host(loop, "192.0.2.1"), Host(loop, "192.0.2.2")]
        self.up, self.down = (Line(loop, scenario.rtt / 2, scenario.rate) for _ in range(2))
        self.leg = Line(loop, 0.0005), Line(loop, 0.0005)
        for host in (*self.bastions, self.target):
            self.laptop.link_to(host, self.up, self.down)
            self._guard(host)
        for host in self.bastions:
            host.link_to(self.target, *self.leg)
        self.bastions[0].link_to(self.bastions[1], Line(loop, 0.002), Line(loop, 0.002))
        self.target.link_to(self.target, Line(loop, 0.0), Line(loop, 0.0))
        self.sshds = [ssh.Sshd(host, self._start_helper) for host in (*self.bastions, self.target)]
        for sshd in self.sshds:
            sshd.answers_keepalives, sshd.login_pause = scenario.answers_keepalives, scenario.login_pause
        self.sshds[0].drops = scenario.bastion_drops
        self.callers = [Caller(number, spec, loop, self.note) for number, spec in enumerate(scenario.callers)]
        self.service = Service(self.target, self.callers)
        self.service.drops = scenario.target_drops

    def note(self, text):
        self.timeline.append((self.loop.real - self.began, text))

    def _guard(self, host):
        """As `ufw limit ssh`: the sixth connection in 30 s is rejected, and rejected ones count too."""
        hits = defaultdict(list)

        def admit(source, port):
            if port == 22:
                hits[source].append(self.loop.real)
                if sum(self.loop.real - at < UFW_SECONDS for at in hits[source]) >= UFW_HITS:
                    self.bans.append(host.address)
                    self.note(f"{host.address} blocks us")
            return port != 22 or host.address not in self.bans

        host.on_syn = admit

    def _start_helper(self, sshd, stdio):
        self.helpers.append(HelperProcess(sshd, stdio, f"helper{len(self.helpers)}"))

    def _start_daemon(self):
        scenario, rng = self.scenario, Random(self._seed)
        bastions = {
            name: Bastion(
                name, host.address, "ops", proxy_command="nc %h %p" if scenario.way == "proxy" else None
            )
            for name, host in zip("ab", self.bastions, strict=True)
        }
        route = Route(
            "route",
            tuple(map(parse_hops, VIA[scenario.way])),
            targets=(Pattern.parse("*"),),
            target_login=Bastion(user="app", port=22),
        )
        settings = Supervise(link_idle=3.0, links=scenario.links)
        config = Config("", ssh_config=False, supervise=settings, bastions=bastions, routes=(route,))
        self.clock, self.network, self.tasks = Clock(lambda: self.loop.real), _Network(self.laptop), Tasks()
        self.config, self.resolver = config, Resolver(lambda: config, lambda: None)
        client = ssh.Client(self.network, self.clock)
        opener, self.pool, _ = wire(
            lambda: config,
            self.resolver,
            self.network,
            client,
            lambda port: False,
            _metrics(),
            self.clock,
            self.tasks,
            rng,
        )

        async def save(record):
            pass

        self.tunnels = Tunnels(lambda: config, opener, save, _metrics(), self.clock, rng)
        context = DialContext({"PATH": "/nowhere"})
        for caller in self.callers:
            self.loop.call_later(caller.spec.start, self.call, caller, context)

    def call(self, caller, context, via=None):
        spec = caller.spec
        caller.began, caller.began_awake = self.loop.real, self.loop.time()
        overrides = {
            "dead_after": spec.dead_after,
            "resume": spec.resume,
            "helper": spec.helper,
            "wait": spec.wait,
        }
        port = PORT if spec.ssh else PORT + 1
        self.note(f"caller {caller.number} connects")
        self.tunnels.start(Request(TARGET, port, "sim", TunnelOptions(via, overrides), context), caller)

    # Faults. Each returns what ends it.

    def _cut(self, *lines, mtu=0):
        for line in lines:
            line.mtu = mtu
        return lambda: self._cut(*lines, mtu=math.inf)

    def _flap(self, until):
        down, up = self.scenario.flaps
        if self.loop.real + down <= until:
            self.loop.later(down, self._cut(self.up, self.down))
            self.loop.later(down + up, self._flap, until)

    def _set_rate(self, rate):
        self.up.rate = self.down.rate = rate
        return lambda: self._set_rate(self.scenario.rate)

    def _sleep(self, asleep):
        self.loop.asleep, self.laptop.up = asleep, not asleep
        return lambda: self._sleep(False)

    def _new_address(self):
        self.laptop.epoch += 1
        self.loop.call_later(0.1, self.network.changed.fire)

    def _move(self):
        """From one network to another, with none in between."""
        restore = self._cut(self.up, self.down)
        return lambda: (restore(), self._new_address())

    def _reset(self):
        for sock in list(self.network.sockets):
            sock.take_reset()
            if sock.peer:
                sock.peer.take_reset()

    def _stop_sshd(self, *, reboot):
        sshd = self.sshds[0]
        sshd.host.up = not reboot
        sshd.kill(quietly=reboot)
        for helper in self.helpers if reboot else ():
            if helper._host is sshd.host:
                helper.kill(quietly=True)

        def start():
            sshd.host.up = True
            sshd.start()

        return start

    def _freeze(self, processes):
        for process in processes:
            process.frozen = True
        return lambda: [process.thaw() for process in processes]

    def _strike(self):
        scenario = self.scenario
        faults = {
            "none": lambda: None,
            "slowdown": lambda: self._set_rate(32e3),
            "outage": lambda: self._cut(self.up, self.down),
            "outage up": lambda: self._cut(self.up),
            "outage down": lambda: self._cut(self.down),
            "mtu": lambda: self._cut(self.up, mtu=1400),
            "flapping": lambda: self._flap(self.loop.real + scenario.length),
            "sleep": lambda: self._sleep(True),
            "new address": self._new_address,
            "moved": self._move,
            "reset": self._reset,
            "sshd away": lambda: self._stop_sshd(reboot=False),
            "reboot": lambda: self._stop_sshd(reboot=True),
            "frozen sshd": lambda: self._freeze([self.sshds[0].process]),
            "frozen helper": lambda: self._freeze(list(self.helpers)),
            "killed helper": lambda: [helper.kill() for helper in self.helpers] and None,
            "last leg": lambda: self._cut(*self.leg),
        }
        self.note(f"FAULT: {scenario.fault}, for {scenario.length:.1f} s")
        undo = faults[scenario.fault]()
        self._undo = undo or (lambda: None)
        if undo and scenario.length != FOR_GOOD:
            self.loop.later(scenario.length, lambda: (self.note("the fault is over"), undo()))

    # The run.

    def _log(self, _logger, _level, event):
        self.note(
            " ".join([event["event"], *(f"{key}={value}" for key, value in event.items() if key != "event")])
        )
        if "exc_info" in event:
            self.loop.errors.append({"message": event["event"], "exception": event["exc_info"]})
        raise structlog.DropEvent

    @contextlib.contextmanager
    def started(self):
        """Start the daemon and its callers, with the log going to the timeline."""
        log._warned.clear()
        before = structlog.get_config()
        structlog.configure(processors=[self._log], cache_logger_on_first_use=False)
        try:
            self.loop.call_soon(self._start_daemon)
            yield self
        finally:
            structlog.configure(**before)

    def run(self):
        scenario, loop = self.scenario, self.loop
        with self.started():
            loop.later(STRIKE, self._strike)
            last_start = self.began + max(spec.start for spec in scenario.callers)
            # With a fault that never ends, the callers stay until jumpd must have told them.
            longest = max(max(spec.dead_after, spec.resume) for spec in scenario.callers) + 20
            over = self.struck + (longest if scenario.length == FOR_GOOD else scenario.length)
            loop.run_until(self._all_told, max(over, last_start) + scenario.aftermath)
            self.finished = loop.real
            self.note("the callers finish")
            if scenario.fault == "last leg":  # Only SSH targets are probed, so the rest would wait for ever.
                loop.later(0, self._undo)
            for caller in self.callers:
                loop.call_soon(caller.finish)
            loop.run_until(self._all_told, loop.real + HORIZON)
            if scenario.fault.startswith("frozen"):
                loop.later(0, self._undo)
            self.quiet = loop.run_until(self._is_quiet, loop.real + longest + SSHD_GIVES_UP)

    def _all_told(self):
        return all(caller.record for caller in self.callers)

    def _is_quiet(self):
        return not (
            self.network.sockets
            or len(self.tasks)
            or len(self.tunnels.tasks)
            or any(helper.running for helper in self.helpers)
            or self.clock._heartbeat
        )
