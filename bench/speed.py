"""jumpd beside tuned OpenSSH, against its targets: `python -m bench.speed`."""

import argparse
from functools import cache, partial

from tests.lab import Lab

from . import capture, held, opening, samples, sharing
from .crowd import crowd
from .report import hardware, table_head, table_row
from .rig import CONNECT, JUMP, LISTENER, MASTER, RESUME, Rig
from .rows import compared, interleave, limited

HEAD = ["Measure", "jumpd", "Beside", "Ratio", "Target", "Result"]
DELAYS = (0, 50)
# The least share of the throughput of ssh -J, by round trip.
BULK_TARGETS = {CONNECT: {0: 0.9, 50: 1.0}, LISTENER: {0: 0.6, 50: 0.9}, RESUME: {0: 0.5, 50: 0.8}}
LISTENER_DOWN = 0.8
RESOURCES, FEW, MANY = 20, 200, 2000


def beside_openssh(name, unit, taken, way, targets):
    return compared(name, unit, taken[way], {other: taken[other] for other in (JUMP, MASTER)}, targets)


def login(rig, rounds=11):
    for delay in DELAYS:
        taken = interleave(rounds, [CONNECT, JUMP, MASTER], partial(samples.login, rig(delay)))
        targets = {JUMP: ("at most", 0.6), MASTER: ("at most", 1.05)} if delay else {}
        yield beside_openssh(f"`ssh target true`, warm, {rig(delay).label}", "ms", taken, CONNECT, targets)


def terraform(rig, rounds=2):
    taken = interleave(rounds, [LISTENER, JUMP], partial(samples.apply, rig(50), resources=RESOURCES))
    name, other = f"Terraform apply, {RESOURCES} resources in turn, 50 ms", "the bastion alone"
    yield compared(name, "s", taken[LISTENER], {other: taken[JUMP]}, {other: ("at most", 0.8)})


def startup(rig, rounds=41):
    other = '`python -c "import re"`'
    taken = interleave(rounds, ["jumpd", other], partial(samples.start_up, rig(0)))
    name = "start-up of `jumpd connect`"
    yield compared(name, "ms", taken["jumpd"], {other: taken[other]}, {other: ("at most", 1.5)})


def bulk(delay, congestion, rig, rounds=5):
    line = rig(delay, congestion)
    for direction in ("up", "down"):
        sample = partial(samples.bulk, line, direction=direction)
        taken = interleave(rounds, [JUMP, MASTER, *BULK_TARGETS], sample)
        for way, least in BULK_TARGETS.items():
            name = f"bulk {direction}, {way}, {line.label}"
            bound = LISTENER_DOWN if (way, direction, delay) == (LISTENER, "down", 0) else least[delay]
            yield beside_openssh(name, "MB/s", taken, way, {JUMP: ("at least", bound)})


def idle(rig, rounds=3):
    taken = interleave(rounds, [FEW, MANY], partial(crowd, rig(0)))
    few, many = ({key: [one[key] for one in taken[n]] for key in taken[n][0]} for n in (FEW, MANY))
    yield limited("daemon at rest, with a warm link", "MiB", few["rest"] + many["rest"], 70)
    yield limited(f"{MANY:,} idle tunnels: memory", "MiB", many["memory"], 150)
    yield limited(f"{MANY:,} idle tunnels: share of a core", "%", many["cpu"], 2)
    yield limited(f"{MANY:,} idle tunnels: from a reset to the last close", "s", many["cut"], 1)
    other = f"{FEW} tunnels"
    linear = {other: ("at most", MANY / FEW)}
    for key, what, unit, targets in [
        ("open", "time to open", "s", linear),
        ("work", "the daemon's CPU time to open", "s", linear),
        ("sshd", "the bastion's CPU time to open", "s", {}),
        ("cut", "time to cut", "s", linear),
        ("memory", "memory", "MiB", linear),
        # No target: free space in the heap hides an unsteady share of what the few tunnels take.
        ("added", "memory above rest", "MiB", {}),
    ]:
        yield compared(f"{MANY:,} tunnels: {what}", unit, many[key], {other: few[key]}, targets)


MEASURES = {
    "login": login,
    "terraform": terraform,
    "startup": startup,
    "bulk0": partial(bulk, 0, "bbr", rounds=13),
    "bulk50": partial(bulk, 50, "bbr"),
    "bulk50-cubic": partial(bulk, 50, "cubic", rounds=3),
    **sharing.MEASURES,
    **opening.MEASURES,
    "idle": idle,
    **capture.MEASURES,
    **held.MEASURES,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.speed", description=__doc__)
    parser.add_argument("--only", metavar="NAME,...", help=f"some of: {', '.join(MEASURES)}")
    parser.add_argument("--rounds", type=int, metavar="N", help="samples of each; the default is by measure")
    options = parser.parse_args()
    names = options.only.split(",") if options.only else MEASURES
    if unknown := set(names) - set(MEASURES):
        parser.error(f"no measure is named {', '.join(unknown)}; there are {', '.join(MEASURES)}")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")
    legend = (
        "Medians, with the least and the greatest sample. "
        "A ratio has its 90% confidence interval, or its whole range if it has under five rounds."
    )
    print(f"{hardware()}\n\n{legend}\n\n{table_head(HEAD)}")
    rounds = {"rounds": options.rounds} if options.rounds else {}
    for name in names:
        with Lab() as lab:  # afresh, so that no measure inherits another's links or queues
            for row in MEASURES[name](cache(partial(Rig, lab)), **rounds):
                print(table_row(row), flush=True)


if __name__ == "__main__":
    main()
