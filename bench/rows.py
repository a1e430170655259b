"""Takes samples in turn, and makes a table's rows of them."""

import operator
from statistics import median

RELATIONS = {"at most": operator.le, "at least": operator.ge, "under": operator.lt}


def interleave(rounds, ways, sample):
    """{way: its samples}. Each round starts one way later, so that none always follows the same one."""
    taken = {way: [] for way in ways}
    for turn in range(rounds):
        for way in ways[turn % len(ways) :] + ways[: turn % len(ways)]:
            taken[way].append(sample(way))
    return taken


def figure(values, unit):
    middle = median(values)
    digits = 0 if middle >= 100 else 1 if middle >= 10 else 2
    return f"{middle:.{digits}f} {unit} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def verdict(value, relation, bound):
    return "met" if RELATIONS[relation](value, bound) else "**missed**"


def compared(name, unit, ours, others, targets):
    """A row for samples beside `others`. `targets` gives (relation, bound) for the ratio to some of them."""
    ratios = {other: median(ours) / median(values) for other, values in others.items()}
    return [
        name,
        figure(ours, unit),
        "; ".join(f"{other}: {figure(values, unit)}" for other, values in others.items()),
        "; ".join(f"{ratio:.2f}" for ratio in ratios.values()),
        "; ".join(f"{relation} {bound:g} of {other}" for other, (relation, bound) in targets.items()),
        "; ".join(verdict(ratios[other], *target) for other, target in targets.items()),
    ]


def limited(name, unit, ours, bound):
    return [name, figure(ours, unit), "", "", f"under {bound} {unit}", verdict(median(ours), "under", bound)]
