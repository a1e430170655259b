"""What one seed stands for."""

import math
from dataclasses import dataclass, field
from random import Random

from .callers import Load

# The fault begins this long after the start. Most callers are under way by then.
STRIKE = 7.0
FOR_GOOD = math.inf
IDLE = Load()

WAYS = ("one hop",) * 4 + ("chain", "chain", "proxy", "proxy", "fallback", "direct")
FAULTS = (
    *(
        "none",
        "slowdown",
        "outage",
        "outage",
        "outage up",
        "outage down",
        "mtu",
        "flapping",
        "sleep",
        "sleep",
    ),
    *(
        "new address",
        "reset",
        "sshd away",
        "frozen sshd",
        "reboot",
        "frozen helper",
        "killed helper",
        "last leg",
    ),
)


@dataclass(frozen=True)
class CallerSpec:
    start: float = 0.0
    dead_after: float = 20.0
    resume: float = 0.0
    helper: str | None = None
    wait: float = 0.0
    ssh: bool = True
    up: Load = IDLE
    down: Load = IDLE


@dataclass(frozen=True)
class Scenario:
    way: str = "one hop"
    rtt: float = 0.05
    # In bytes a second.
    rate: float = 2.5e6
    fault: str = "none"
    length: float = 0.0
    callers: tuple[CallerSpec, ...] = (CallerSpec(),)
    links: int = 1
    answers_keepalives: bool = True
    login_pause: float = 0.0
    bastion_drops: int = 0
    target_drops: int = 0
    # For flapping: seconds down, and seconds up.
    flaps: tuple[float, float] = field(default=(5.0, 2.0), repr=False)
    # How long the callers go on once the fault is over.
    aftermath: float = 4.0


def _caller(rng, way, rate, fault, late):
    resume = rng.choice([0, 0, 0, 30, 60] if "helper" not in fault else [0, 30, 60])
    helper = rng.choice([None, None, "target"] if resume else [None] * 4 + ["bastion"])
    if way == "direct" and resume:
        helper = "target"
    bulk = Load(bulk=int(min(rate * rng.uniform(1, 12), 1 << 20)), bulk_at=STRIKE + rng.uniform(-1.5, 0.5))
    up = rng.choice([Load(), Load(gap=2.0), Load(gap=2.0), Load(gap=0.6), bulk])
    down = rng.choice([Load(), Load(), Load(gap=1.0), bulk if rng.random() < 0.5 else Load(gap=0.7)])
    start = STRIKE + rng.uniform(-0.3, 8) if late else rng.choice([0.0, rng.uniform(0, 1)])
    wait = rng.choice([0, 0, 20]) if late else 0
    return CallerSpec(start, rng.choice([8, 12, 20, 20]), resume, helper, wait, rng.random() < 0.7, up, down)


def draw(seed):
    rng = Random(seed)
    way, fault, rate = rng.choice(WAYS), rng.choice(FAULTS), rng.choice([125e3, 2.5e6, 2.5e6, 12e6])
    if way == "direct" and fault in ("sshd away", "frozen sshd", "reboot", "last leg"):
        fault = "outage"
    length = {
        "none": 0.0,
        "slowdown": rng.uniform(8, 25),
        "mtu": FOR_GOOD,
        "flapping": rng.uniform(15, 40),
        "sleep": rng.choice([3, 20, 60, rng.uniform(1, 100), 600]),
        "sshd away": rng.choice([0.5, 5, 12]),
        "reboot": rng.choice([1, 10]),
    }.get(fault, 0.0)
    if fault.startswith(("outage", "frozen", "last")):
        length = rng.choice([rng.uniform(0.5, 8), rng.uniform(2, 35), FOR_GOOD])
    callers = [_caller(rng, way, rate, fault, late=False) for _ in range(rng.choice([1, 1, 2, 3]))]
    callers += [_caller(rng, way, rate, fault, late=True) for _ in range(rng.choice([0, 0, 1, 2]))]
    if fault == "mtu":
        callers.append(CallerSpec(up=Load(bulk=200_000, bulk_at=STRIKE + 0.5)))
    return Scenario(
        way=way,
        rtt=rng.choice([0.004, 0.02, 0.05, 0.15]),
        rate=rate,
        fault=fault,
        length=length,
        callers=tuple(callers),
        links=rng.choice([1] * 5 + [3]),
        answers_keepalives=rng.random() > 0.1,
        login_pause=rng.choice([0.0] * 5 + [0.3]),
        bastion_drops=rng.choice([0] * 12 + [1]),
        target_drops=rng.choice([0] * 5 + [3]),
        flaps=(rng.uniform(2, 5), rng.uniform(2, 3)),
    )
