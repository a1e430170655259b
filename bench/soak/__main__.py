"""Run tunnels of every kind under faults of every kind, and fail on any broken promise."""

import argparse
import secrets
import sys

from .run import soak

parser = argparse.ArgumentParser(prog="python -m bench.soak", description=__doc__)
parser.add_argument("--minutes", type=float, default=20, help="how long faults go on (default: 20)")
parser.add_argument("--seed", type=int, default=secrets.randbelow(10**6), help="default: a random one")
options = parser.parse_args()
print(f"Soaking for {options.minutes:g} minutes with --seed {options.seed}", flush=True)
problems = soak(options.minutes * 60, options.seed)
print("\n".join(f"FAILED: {problem}" for problem in problems) or "Passed.")
sys.exit(bool(problems))
