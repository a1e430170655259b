"""Plays one scenario, and words the result."""

from . import promises
from .world import World


def play(scenario, seed=0):
    """The world as it was left, and the promises that were broken in it."""
    world = World(scenario, seed)
    world.run()
    problems = list(promises.broken(world))
    world.loop.errors = []  # What is collected later belongs to no run.
    return world, problems


def report(world, seed, problems):
    scenario = world.scenario
    settings = ", ".join(f"{name}={value}" for name, value in vars(scenario).items() if name != "callers")
    return "\n".join(
        [
            f"seed {seed}: {settings}",
            *(f"caller {number}: {spec}" for number, spec in enumerate(scenario.callers)),
            *(f"{at:9.3f}  {text}" for at, text in world.timeline),
            *(f"BROKEN: {problem}" for problem in problems),
            f"replay with: python -m tests.sim --seed {seed}",
        ]
    )
