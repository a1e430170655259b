"""Plays one scenario, and words the result."""

from . import promises
from .plain import Plain
from .world import World


def play(scenario):
    """The world as it was left, and the promises that were broken in it."""
    world = World(scenario)
    world.run()
    problems = list(promises.broken(world))
    world.loop.errors = []  # What is collected later belongs to no run.
    return world, problems


def keeps_promises(scenario):
    world, problems = play(scenario)
    assert not problems, report(world, problems)
    return world


def report(world, problems):
    scenario = world.scenario
    return "\n".join(
        [
            ", ".join(f"{name}={value}" for name, value in vars(scenario).items() if name != "callers"),
            *(f"caller {number}: {spec}" for number, spec in enumerate(scenario.callers)),
            *(f"{at:9.3f}  {text}" for at, text in world.timeline),
            *_control(world),
            *(f"BROKEN: {problem}" for problem in problems),
        ]
    )


def _control(world):
    def when(moment):
        return f"at {moment - world.began:.3f}" if moment else "never"

    for caller in Plain(world.scenario).run().callers:
        end = f"finishes whole {when(caller.eof_at)}" if caller.whole else "does not finish"
        yield f"with plain ssh, caller {caller.number} opens {when(caller.talking_at)} and {end}"
