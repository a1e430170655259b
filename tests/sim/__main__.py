"""`python -m tests.sim [--seeds N] [--first N] [--seed N] [--draw NAME] [--jobs N]`"""

import argparse
import multiprocessing
import sys
import time
from collections import Counter
from functools import partial

from .runs import play, report
from .scenario import DRAWS


def _check(draw, seed):
    return seed, play(draw(seed))[1]


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.sim", description=sys.modules[__package__].__doc__)
    parser.add_argument("--seeds", type=int, default=10_000, help="how many to run")
    parser.add_argument("--first", type=int, default=0, help="the seed to start from")
    parser.add_argument("--seed", type=int, help="replay this one, and print its timeline")
    parser.add_argument("--jobs", type=int, help="how many processes; one for each core by default")
    parser.add_argument("--draw", choices=DRAWS, default="usual", help="the others are harder")
    options = parser.parse_args()
    draw = DRAWS[options.draw]
    if options.seed is not None:
        world, problems = play(draw(options.seed))
        print(report(world, problems))
        return bool(problems)
    began, seeds, failed = time.monotonic(), range(options.first, options.first + options.seeds), []
    with multiprocessing.Pool(options.jobs) as pool:
        for seed, problems in pool.imap(partial(_check, draw), seeds, 20):
            if problems:
                failed.append(seed)
                scenario = draw(seed)
                print(f"seed {seed} ({scenario.way}, {scenario.fault}): {problems[0]}", flush=True)
    if failed:
        world, problems = play(draw(failed[0]))
        replay = f"python -m tests.sim --draw {options.draw} --seed {failed[0]}"
        print(f"\n{report(world, problems)}\nreplay with: {replay}\n")
    faults = ", ".join(
        f"{fault} {count}" for fault, count in sorted(Counter(draw(seed).fault for seed in seeds).items())
    )
    print(f"faults: {faults}")
    print(f"{len(seeds) - len(failed)} passed, {len(failed)} failed in {time.monotonic() - began:.0f} s")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
