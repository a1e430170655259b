"""Measuring programs that run in the test lab: `bench.speed`, `bench.faults` and `bench.soak`."""

import warnings

warnings.filterwarnings("ignore", "DSA is deprecated")  # importing asyncssh says so five times
