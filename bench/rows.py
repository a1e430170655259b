"""Takes samples in turn, and makes a table's rows of them."""

import operator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import accumulate
from math import comb
from statistics import median

from tests.lab import Lab

RELATIONS = {"at most": operator.le, "at least": operator.ge, "under": operator.lt}


def interleave(rounds, ways, sample):
    """{way: its samples}. Each round starts one way later, so that none always follows the same one."""
    taken = {way: [] for way in ways}
    for turn in range(rounds):
        for way in ways[turn % len(ways) :] + ways[: turn % len(ways)]:
            taken[way].append(sample(way))
    return taken


def side_by_side(rounds, ways, prepare, at_once=1):
    """The same, where the line sets the pace and not the CPU. `prepare(lab, way)` returns the sampler.

    Each sample has a network of its own, or it would inherit the last one's backlog and congestion window.
    So all the ways of `at_once` rounds can be measured together, once all are prepared.
    """
    taken = {way: [] for way in ways}
    for first in range(0, rounds, at_once):
        batch = ways * min(at_once, rounds - first)
        with ExitStack() as labs, ThreadPoolExecutor(len(batch)) as threads:
            samplers = list(threads.map(prepare, [labs.enter_context(Lab()) for _ in batch], batch))
            for way, sample in zip(batch, threads.map(operator.call, samplers), strict=True):
                taken[way].append(sample)
    return taken


def figure(values, unit):
    middle = median(values)
    digits = 0 if middle >= 100 else 1 if middle >= 10 else 2
    return f"{middle:.{digits}f} {unit} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def verdict(value, relation, bound):
    return "met" if RELATIONS[relation](value, bound) else "**missed**"


def ratios(ours, theirs):
    """Each round's own ratio, in order of size. The machine's speed drifts less within a round."""
    return sorted(one / other for one, other in zip(ours, theirs, strict=True))


def with_spread(values):
    """The median, and the range that holds the true median 9 times in 10, or else the whole range."""
    count = len(values)
    tail = accumulate(comb(count, below) / 2**count for below in range(count))
    outside = max(0, sum(share <= 0.05 for share in tail) - 1)
    return f"{median(values):.2f} ({values[outside]:.2f} to {values[-1 - outside]:.2f})"


def compared(name, unit, ours, others, targets):
    """A row for samples beside `others`. `targets` gives (relation, bound) for the ratio to some of them."""
    found = {other: ratios(ours, values) for other, values in others.items()}
    return [
        name,
        figure(ours, unit),
        "; ".join(f"{other}: {figure(values, unit)}" for other, values in others.items()),
        "; ".join(map(with_spread, found.values())),
        "; ".join(f"{relation} {bound:g} of {other}" for other, (relation, bound) in targets.items()),
        "; ".join(verdict(median(found[other]), *target) for other, target in targets.items()),
    ]


def limited(name, unit, ours, bound):
    return [name, figure(ours, unit), "", "", f"under {bound} {unit}", verdict(median(ours), "under", bound)]
