"""A soak from start to end: a calm round, the storm, another calm round, and the count of what is left."""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from tests.lab import Lab, wait_for
from tests.lab.processes import is_running

from . import judge, mischief
from .entries import entries_for
from .traffic import script, travel
from .world import HANG, World

# A healthy daemon grows by about 12 MiB and then levels off: cut tunnels and lost links wait for
# Python's first full collection, about four minutes in, and later ones reuse their space.
MEMORY_SLACK_MIB = 18
MOST_PROBLEMS = 10


def soak(seconds, seed):
    """Print a tally and return the problems. The seed fixes each thread's choices, but not their timing."""
    with Lab() as lab:
        return Soak(World(lab), seed).run(seconds)


class Soak:
    def __init__(self, world, seed):
        self.world, self.seed = world, seed
        self.trips, self.faults, self.chores, self.problems = [], [], [], []
        self._began = time.monotonic()
        self._over = threading.Event()

    def run(self, seconds):
        self._in_lanes(self._calm)
        before = self._at_rest()
        with ThreadPoolExecutor() as threads:
            others = [threads.submit(self._in_lanes, self._drive), threads.submit(self._pester, seconds)]
            try:
                self._storm(time.monotonic() + seconds)
            finally:
                self._over.set()
            for other in others:
                other.result()
        self._in_lanes(self._calm)
        after = self._at_rest(before | {"MiB": before["MiB"] + MEMORY_SLACK_MIB})
        daemons = [event["pid"] for event in self.world.jumpd.events("ready")]
        self.problems += [f"the old daemon {pid} is still there" for pid in daemons[:-1] if is_running(pid)]
        log = self.world.jumpd.log().splitlines()
        errors = [line for line in log if "Traceback" in line or "internal_error" in line]
        self.problems += [f"an internal error: {line}" for line in errors[:MOST_PROBLEMS]]
        self._print_tally(before, after)
        return self.problems

    def _rng(self, name):
        return random.Random(f"{self.seed} {name}")

    def _in_lanes(self, work):
        lanes = self.world.lanes
        with ThreadPoolExecutor(len(lanes)) as threads:
            list(threads.map(work, lanes, map(self._rng, range(len(lanes)))))

    def _travel(self, lane, route, entry, chunks, vanish=False):
        trip = travel(self.world, lane, route, entry, chunks, vanish)
        self.trips.append(trip)
        if problem := judge.problem(trip, self.faults):
            self.problems.append(f"{problem}: {self._describe(trip)}")
        return trip

    def _calm(self, lane, rng):
        """Every way in must work. The judge bounds the retries, since it excuses only a recent fault."""
        for entry in entries_for(lane):
            route = rng.choice(lane.routes)
            while self._travel(lane, route, entry, script(rng, 1)).result != "intact" and not self.problems:
                time.sleep(1)

    def _drive(self, lane, rng):
        while not self._over.wait(rng.uniform(0, 1)):
            route, entry = rng.choice(lane.routes), rng.choice(entries_for(lane))
            self._travel(lane, route, entry, script(rng, rng.randint(1, 30)), vanish=rng.random() < 0.2)

    def _storm(self, until):
        """One fault at a time. They are dealt like cards, so even the shortest run has every kind."""
        rng, deck = self._rng("faults"), []
        while len(self.faults) < len(mischief.KINDS) or time.monotonic() < until:
            if len(self.problems) >= MOST_PROBLEMS:
                return
            deck = deck or rng.sample(mischief.KINDS, len(mischief.KINDS))
            time.sleep(rng.uniform(2.5, 4))
            mischief.strike(self.world, deck.pop(), rng, self.faults)

    def _pester(self, seconds):
        """Restarts come in the first third, so that the last daemon lives long enough to show a leak."""
        rng, restarts_until = self._rng("chores"), time.monotonic() + seconds / 3
        while not self._over.wait(rng.uniform(0.2, 1)):
            chore = mischief.reload if len(self.chores) % 8 == 4 else mischief.garbage
            if len(self.chores) % 24 == 2 and time.monotonic() < restarts_until:
                chore = mischief.restart
            chore(self.world, rng)
            self.chores.append(chore.__name__)

    def _usage(self):
        jumpd = self.world.jumpd
        return {
            "descriptors": len(jumpd.descriptors()),
            "MiB": jumpd.rss() >> 20,
            "tasks": int(jumpd.metric("jumpd_tasks")),
        }

    def _at_rest(self, most=None):
        """What the daemon holds once its links have closed. It has HANG seconds to come down to `most`."""
        jumpd = self.world.jumpd
        with suppress(AssertionError):
            wait_for(lambda: not jumpd.metric("jumpd_links", state="up"), HANG)
        deadline = time.monotonic() + HANG
        while True:
            time.sleep(1)
            usage = self._usage()
            grown = [name for name in most or () if usage[name] > most[name]]
            if not grown or time.monotonic() > deadline:
                self.problems += [f"growth: {usage[name]} {name}, not {most[name]}" for name in grown]
                return usage

    def _describe(self, trip):
        def span(event):
            return f"{event.began - self._began:.1f} to {event.ended - self._began:.1f} s"

        recent = [f for f in self.faults if f.ended > trip.began - judge.RECOVERY and f.began < trip.ended]
        faults = "; ".join(f"{fault.kind} at {fault.place}, {span(fault)}" for fault in recent)
        return (
            f"{trip.entry} by {trip.route}, {span(trip)}, {trip.result} after {trip.echoed} bytes\n"
            f"  faults: {faults}\n  client: {trip.status} {trip.stderr!r}\n  record: {trip.record}"
        )

    def _print_tally(self, before, after):
        tallies = {
            "ways in": [trip.entry for trip in self.trips],
            "routes": [trip.route for trip in self.trips],
            "clients saw": [trip.result for trip in self.trips],
            "causes": [trip.record["cause"] for trip in self.trips if trip.record],
            "faults": [fault.kind for fault in self.faults] + self.chores,
        }
        echoed = sum(trip.echoed for trip in self.trips) / 2**20
        resumed = len(self.world.jumpd.events("tunnel_resumed"))
        print(f"{len(self.trips)} tunnels, {echoed:.0f} MiB checked, {resumed:.0f} resumes")
        for title, names in tallies.items():
            print(f"{title}: " + ", ".join(f"{n} {name}" for name, n in Counter(names).most_common()))
        print("at rest: " + ", ".join(f"{before[name]} then {after[name]} {name}" for name in before))
