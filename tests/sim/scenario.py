"""What one seed stands for."""

import math
from dataclasses import dataclass, replace
from random import Random

from .callers import Load

# The fault begins this long after the start, or else once the first dials have left the budget's 31 s.
STRIKE, LATE_STRIKE = 7.0, 34.0
FOR_GOOD = math.inf
IDLE = Load()

WAYS = ("one hop",) * 4 + ("chain", "chain", "proxy", "proxy", "fallback", "direct")

HARMLESS = ("none", "slowdown", "loss")
OUTAGES = ("outage", "outage up", "outage down")
ON_FIRST_BASTION = ("sshd away", "reboot", "frozen sshd", "replaced")
ON_HELPER = ("frozen helper", "killed helper")
ON_LAST_LEG = ("last leg", "blink")
ON_CLIENT = ("sleep", "new address", "moved")
FAULTS = (
    *(
        *HARMLESS,
        *OUTAGES,
        *ON_FIRST_BASTION,
        *ON_HELPER,
        *ON_LAST_LEG,
        *ON_CLIENT,
        "mtu",
        "flapping",
        "reset",
    ),
    *("outage", "outage", "sleep", "sshd away", "reset"),
)


@dataclass(frozen=True)
class CallerSpec:
    start: float = 0.0
    # The caller passes only those of these four settings that it sets.
    dead_after: float | None = None
    resume: float = 0.0
    helper: str | None = None
    wait: float = 0.0
    ssh: bool = True
    up: Load = IDLE
    down: Load = IDLE
    # It finishes this long after its start, if that is before the others do.
    stay: float = FOR_GOOD
    # It then goes without waiting for the end of the stream.
    hangs_up: bool = False


@dataclass(frozen=True)
class Scenario:
    way: str = "one hop"
    rtt: float = 0.05
    # In bytes a second.
    rate: float = 2.5e6
    fault: str = "none"
    strike: float = STRIKE
    length: float = 0.0
    callers: tuple[CallerSpec, ...] = (CallerSpec(),)
    # In a chain, an outage or a bastion's fault strikes the second hop and not the first.
    second_hop: bool = False
    # For flapping: seconds down, and seconds up.
    flaps: tuple[float, float] = (5.0, 2.0)
    # For loss: the share of packets.
    loss: float = 0.01

    # The config sets only those of these two that the scenario sets.
    links: int | None = None
    link_idle: float | None = None
    # When the config is reloaded with a change that concerns no caller.
    reload_at: float | None = None

    # Each host's port 22 is under `ufw limit`.
    ufw: bool = True
    # The first bastion's name has two addresses, which are two machines with one host key.
    twins: bool = False
    # A chain's second hop is given by a name, which the first looks up.
    inner_name: bool = False
    answers_keepalives: bool = True
    login_pause: float = 0.0
    bastion_drops: int = 0
    target_drops: int = 0
    # If this is set, callers give the target's name, and a bastion takes this long to look it up.
    lookup: float = 0.0
    # What keeps the helper from running: every sshd refuses channels of the kind "exec" or "unix".
    forbids: str | None = None
    # The target's sshd refuses jumpd's own login for this long after the start.
    key_late: float = 0.0

    # How long the callers go on once the fault is over and the last of them has come.
    aftermath: float = 4.0
    # Links are left to idle out, and lost ones to sshd's own timers.
    to_the_end: bool = False
    # For the daemon's own random choices, and for which packets are lost.
    seed: int = 0

    @property
    def finish(self):
        """When the callers finish. If the fault never ends, they stay until jumpd must have told them."""
        last = max(spec.start for spec in self.callers)
        if self.length != FOR_GOOD:
            return max(self.strike + self.length, last) + self.aftermath
        longest = max(max(spec.dead_after or 20, spec.resume, spec.wait) for spec in self.callers)
        return max(self.strike, last) + longest + 30


def _length(rng, fault):
    if fault.startswith(("outage", "frozen")) or fault in ON_LAST_LEG:
        return rng.choice(
            [rng.uniform(0.5, 8), rng.uniform(2, 35), rng.uniform(18, 29), rng.uniform(30, 89), FOR_GOOD]
        )
    return {
        "slowdown": rng.uniform(8, 25),
        "loss": rng.uniform(8, 25),
        "mtu": FOR_GOOD,
        "flapping": rng.uniform(15, 40),
        "sleep": rng.choice([3, 20, 45, rng.uniform(1, 100), rng.uniform(1, 100), rng.choice([600, 1200])]),
        "moved": rng.uniform(1, 40),
        "sshd away": rng.choice([0.5, 5, 14, rng.uniform(1, 45)]),
        "reboot": rng.choice([1, 10, 25]),
        "replaced": rng.uniform(2, 28),
    }.get(fault, 0.0)


def _settings(rng, way, fault):
    resume = rng.choice(
        [0, 0, 30, 30, 60, 90] if fault in (*ON_HELPER, "replaced") else [0] * 4 + [30, 30, 60, 90]
    )
    on_target = 0.6 if way == "direct" or fault == "replaced" else 0.3
    helper = "target" if resume and rng.random() < on_target else None
    if not resume and way != "direct" and rng.random() < 0.2:
        helper = "bastion"
    return {"resume": resume, "helper": helper, "dead_after": rng.choice([None] * 10 + [8, 12])}


def _caller(rng, start, settings, bulk):
    up = rng.choice([IDLE, IDLE, Load(gap=2.0), Load(gap=2.0), Load(gap=2.0), Load(gap=0.6), bulk])
    down = rng.choice([IDLE] * 5 + [Load(gap=1.0), Load(gap=3.0), bulk])
    stay = rng.choice([FOR_GOOD] * 4 + [rng.uniform(0, 5), rng.uniform(5, 20)])
    hangs_up = stay != FOR_GOOD and rng.random() < 0.25
    return CallerSpec(
        start, **settings, ssh=rng.random() < 0.7, up=up, down=down, stay=stay, hangs_up=hangs_up
    )


def _callers(rng, way, rate, fault, strike, length):
    """Some are under way at the fault, and others come during it or after it."""
    shared = _settings(rng, way, fault)

    def settings():
        """Most callers belong to one job, and have its settings."""
        return shared if rng.random() < 0.6 else _settings(rng, way, fault)

    callers = []
    for _ in range(rng.choice([1, 1, 2, 3])):
        bulk = Load(bulk=int(min(rate * rng.uniform(1, 8), 1 << 20)), bulk_at=strike + rng.uniform(-1.5, 0.5))
        callers.append(_caller(rng, rng.choice([0.0, rng.uniform(0, 1)]), settings(), bulk))
    lasts = 10 if length == FOR_GOOD else length
    for _ in range(rng.choice([0, 1, 1, 2])):
        after = rng.choice([rng.uniform(-0.5, 3), rng.uniform(0, lasts), lasts + rng.uniform(0, 10)])
        late = settings() | {"wait": rng.choice([0] * 5 + [30])}
        callers.append(_caller(rng, strike + after, late, Load(bulk=100_000, bulk_at=0.5)))
    if fault == "mtu":
        callers.append(CallerSpec(up=Load(bulk=200_000, bulk_at=strike + 0.5)))
    return tuple(callers)


def draw(seed):
    rng = Random(seed)
    way, fault, rate = rng.choice(WAYS), rng.choice(FAULTS), rng.choice([125e3, 2.5e6, 2.5e6, 12e6])
    if way == "direct" and fault in (*ON_FIRST_BASTION, *ON_LAST_LEG):
        fault = "outage"
    if fault == "replaced":
        way = "one hop"
    strike, length = rng.choice([STRIKE, STRIKE, LATE_STRIKE]), _length(rng, fault)
    return Scenario(
        way=way,
        rtt=rng.choice([0.004, 0.02, 0.05, 0.15]),
        rate=rate,
        fault=fault,
        strike=strike,
        length=length,
        callers=_callers(rng, way, rate, fault, strike, length),
        flaps=(rng.uniform(2, 5), rng.uniform(2, 3)),
        loss=rng.choice([0.005, 0.02]),
        links=rng.choice([None] * 4 + [1, 3]),
        reload_at=rng.choice([None] * 5 + [strike + rng.uniform(-5, 10)]),
        ufw=rng.random() < 0.5,
        twins=way == "one hop" and fault not in ON_FIRST_BASTION and rng.random() < 0.25,
        answers_keepalives=rng.random() > 0.1,
        login_pause=rng.choice([0.0] * 5 + [0.3]),
        bastion_drops=rng.choice([0] * 12 + [1]),
        target_drops=rng.choice([0] * 7 + [3]),
        lookup=rng.choice([0.0] * 4 + [0.05, 0.6]),
        forbids=rng.choice([None] * 6 + ["exec", "unix"]),
        key_late=rng.choice([0.0] * 5 + [rng.uniform(1, 6)]),
        to_the_end=rng.random() < 0.01,
        second_hop=way == "chain" and fault in (*OUTAGES, *ON_FIRST_BASTION) and rng.random() < 0.4,
        inner_name=way == "chain" and rng.random() < 0.5,
        seed=seed,
    )


def _with_slow_lookups(seed):
    return replace(draw(seed), lookup=5.0)


def _with_a_crowd(seed):
    scenario = draw(seed)
    return replace(scenario, callers=scenario.callers + scenario.callers[-1:] * 8)


DRAWS = {"usual": draw, "slow-lookups": _with_slow_lookups, "crowd": _with_a_crowd}
