"""Holds jumpd to its release: what the manual showed, and what users stored or pasted, must keep working.

`observe` drives a jumpd and notes what a user could depend on. `python -m tests.release.record` runs that
on the released commit and writes its folder of fixtures/. The tests run it on the current code, and allow
only additions. The other folder has what the stored format's first commit wrote, and is never written again.
It leaves out what `setup` printed alike in both.
"""

import json
from pathlib import Path

from tests.lab.release import COMMIT

FIXTURES = Path(__file__).with_name("fixtures")
RELEASE, FIRST = FIXTURES / COMMIT, FIXTURES / "b19d990"


def recorded(name):
    return json.loads((RELEASE / f"{name}.json").read_text())


def short(path):
    """A fixture's name in a test's id."""
    return str(path.relative_to(FIXTURES))


def blanked(text, values):
    """Replace what differs from run to run, such as a port or a folder, with @NAME@."""
    for name, value in values.items():
        text = text.replace(str(value), f"@{name}@")
    return text


def filled(path, values):
    """A fixture's text, with this run's values in its blanks."""
    text = path.read_text()
    for blank, value in values.items():
        text = text.replace(f"@{blank}@", str(value))
    return text
