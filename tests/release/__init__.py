"""Holds jumpd to its release: what users scripted against, stored or pasted then must keep working.

`observe` drives a jumpd and notes what a user could depend on. `python -m tests.release.record` runs that
on the released commit and writes fixtures/. The tests run it on the current code, and allow only additions.
"""

import json
from pathlib import Path

FIXTURES = Path(__file__).with_name("fixtures")


def recorded(name):
    return json.loads((FIXTURES / f"{name}.json").read_text())


def blanked(text, values):
    """Replace what differs from run to run, such as a port or a folder, with @NAME@."""
    for name, value in values.items():
        text = text.replace(str(value), f"@{name}@")
    return text


def filled(name, values):
    """A fixture's text, with this run's values in its blanks."""
    text = (FIXTURES / name).read_text()
    for blank, value in values.items():
        text = text.replace(f"@{blank}@", str(value))
    return text
