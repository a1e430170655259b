"""A scenario's hosts, callers and fault: all that the run with jumpd and the control have in common."""

import math
from collections import defaultdict
from random import Random

from . import ssh
from .callers import PORT, Caller, Service
from .helper import HelperProcess
from .loop import Loop
from .scenario import FOR_GOOD, ON_LAST_LEG
from .tcp import Host, Line, Process

TARGET, TARGET_NAME, BASTION_NAME = "10.0.0.5", "app.internal", "bastion.example"
INNER_NAME = "inner.internal"
UFW_HITS, UFW_SECONDS = 6, 30
# Every tunnel must have ended this long after its caller finished.
HORIZON = 400.0


class _Laptop(Host):
    """Its kernel's timers stop while it sleeps."""

    def later(self, delay, callback):
        self.loop.call_later(delay, callback)


class Stage:
    """A subclass says how a caller gets to its target."""

    def __init__(self, scenario):
        self.scenario = scenario
        self.loop = loop = Loop()
        self.began, self.struck = loop.real, loop.real + scenario.strike
        self.finished, self.over = self.began + scenario.finish, self.struck + scenario.length
        if scenario.fault in ON_LAST_LEG:  # Only SSH targets are probed, so the rest would wait for ever.
            self.over = min(self.over, self.finished)
        self._undo = lambda: None
        self.timeline, self.helpers, self.bans = [], [], []
        self._build_network()
        self._start_sshds()
        self.callers = [Caller(number, spec, loop, self.note) for number, spec in enumerate(scenario.callers)]
        self.service = Service(self.target, self.callers)
        self.service.drops = scenario.target_drops

    def note(self, text):
        self.timeline.append((self.loop.real - self.began, text))

    def _build_network(self):
        scenario, loop = self.scenario, self.loop
        self.laptop, self.client, self.target = _Laptop(loop, "laptop"), Process(), Host(loop, TARGET)
        # The third is the first one's twin, which has the same name and host key.
        self.bastions = [Host(loop, f"192.0.2.{number}") for number in (1, 2, 3)]
        self.first_hop = BASTION_NAME if scenario.twins else self.bastions[0].address
        self.second_hop = INNER_NAME if scenario.inner_name else self.bastions[1].address
        self._twins = [host.address for host in self.bastions[::2]]
        self.up, self.down = (Line(loop, scenario.rtt / 2, scenario.rate) for _ in range(2))
        self.leg = Line(loop, 0.0005), Line(loop, 0.0005)
        for host in (*self.bastions, self.target):
            self.laptop.link_to(host, self.up, self.down)
            if scenario.ufw:
                self._guard(host)
        for host in self.bastions:
            host.link_to(self.target, *self.leg)
        self.between_hops = Line(loop, 0.002), Line(loop, 0.002)
        self.bastions[0].link_to(self.bastions[1], *self.between_hops)
        self.bastions[0].routes[INNER_NAME] = self.bastions[0].routes[self.bastions[1].address]
        self.target.link_to(self.target, Line(loop, 0.0), Line(loop, 0.0))
        for host in (self.laptop, *self.bastions, self.target):
            host.routes[TARGET_NAME] = host.routes[TARGET]

    def _start_sshds(self):
        scenario = self.scenario
        self.sshds = [ssh.Sshd(host, self._start_helper) for host in (*self.bastions, self.target)]
        for sshd in self.sshds:
            sshd.answers_keepalives, sshd.login_pause = scenario.answers_keepalives, scenario.login_pause
            sshd.forbids, sshd.lookup = scenario.forbids, scenario.lookup
        first, _, twin, target = self.sshds
        first.drops, twin.host_key = scenario.bastion_drops, first.host_key
        target.has_key_at = self.began + scenario.key_late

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

    def addresses(self, host):
        """What a lookup on the client's machine finds. The twins change places each time."""
        if host != BASTION_NAME:
            return [TARGET if host == TARGET_NAME else host]
        self._twins.reverse()
        return self._twins[::-1]

    def destination(self, caller):
        return TARGET_NAME if self.scenario.lookup else TARGET, PORT if caller.spec.ssh else PORT + 1

    # For subclasses.

    def call(self, caller):
        caller.began = self.loop.real
        self.note(f"caller {caller.number} connects")

    def _all_ended(self):
        raise NotImplementedError

    def _address_changed(self):
        pass

    def _point_at(self, address):
        self.first_hop = address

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

    def _lose(self, share):
        chance = Random(self.scenario.seed).random
        self.up.loses = self.down.loses = (lambda: chance() < share) if share else None
        return lambda: self._lose(0)

    def _blink(self, away):
        """The target leaves its network, so the bastion finds no route to it."""
        self._cut(*self.leg, mtu=0 if away else math.inf)
        self.leg[0].unreachable = away
        return lambda: self._blink(False)

    def _replace_bastion(self):
        """The first bastion dies for good, and the user's cure is to give its name to the second."""
        self._stop_sshd(reboot=True)
        return lambda: self.loop.call_soon(self._point_at, self.bastions[1].address)

    def _sleep(self, asleep):
        self.loop.asleep, self.laptop.up = asleep, not asleep
        return lambda: self._sleep(False)

    def _new_address(self):
        self.laptop.epoch += 1
        self.loop.call_later(0.1, self._address_changed)

    def _move(self):
        """From one network to another, with none in between."""
        restore = self._cut(self.up, self.down)
        return lambda: (restore(), self._new_address())

    def _reset(self):
        for sock in [sock for sock in self.client.sockets if sock.established]:
            sock.take_reset()
            if sock.peer:
                sock.peer.take_reset()

    def _stop_sshd(self, *, reboot):
        sshd = self.sshds[self.scenario.second_hop]
        sshd.host.up = not reboot
        sshd.kill(quietly=reboot)
        for helper in self.helpers if reboot else ():
            if helper.host is sshd.host:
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
        up, down = self.between_hops if scenario.second_hop else (self.up, self.down)
        faults = {
            "none": lambda: None,
            "slowdown": lambda: self._set_rate(32e3),
            "loss": lambda: self._lose(scenario.loss),
            "outage": lambda: self._cut(up, down),
            "outage up": lambda: self._cut(up),
            "outage down": lambda: self._cut(down),
            "mtu": lambda: self._cut(self.up, mtu=1400),
            "flapping": lambda: self._flap(self.loop.real + scenario.length),
            "sleep": lambda: self._sleep(True),
            "new address": self._new_address,
            "moved": self._move,
            "reset": self._reset,
            "sshd away": lambda: self._stop_sshd(reboot=False),
            "reboot": lambda: self._stop_sshd(reboot=True),
            "replaced": self._replace_bastion,
            "frozen sshd": lambda: self._freeze([self.sshds[scenario.second_hop].process]),
            "frozen helper": lambda: self._freeze(list(self.helpers)),
            "killed helper": lambda: [helper.kill() for helper in self.helpers] and None,
            "last leg": lambda: self._cut(*self.leg),
            "blink": lambda: self._blink(True),
        }
        self.note(f"FAULT: {scenario.fault}, for {scenario.length:.1f} s")
        undo = faults[scenario.fault]()
        self._undo = undo or (lambda: None)
        if undo and self.over != FOR_GOOD:
            self.loop.later(self.over - self.struck, lambda: (self.note("the fault is over"), undo()))

    # The run.

    def at_time(self, seconds, action, *arguments):
        """On the client's machine: that long after the start, or as soon as it is awake again."""
        self.loop.later(self.began + seconds - self.loop.real, self.loop.call_soon, action, *arguments)

    def invite_callers(self):
        for caller in self.callers:
            self.at_time(caller.spec.start, self.call, caller)
            if caller.spec.stay != FOR_GOOD:
                self.at_time(caller.spec.start + caller.spec.stay, caller.leave)

    def play(self):
        loop = self.loop
        loop.later(self.scenario.strike, self._strike)
        loop.run_until(self._all_ended, self.finished)
        self.note("the callers finish")
        for caller in self.callers:
            loop.call_soon(caller.finish)
        loop.run_until(self._all_ended, loop.real + HORIZON)
