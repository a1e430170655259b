"""Commands, flags, exit codes, causes, config keys, JSON fields and metrics may be added to, and no more."""

import tomllib

import pytest

from tests.lab import JUMPD, Lab
from tests.lab.site import ROOT

from . import FIXTURES, observe, recorded


def missing(name, present):
    return sorted(set(recorded(name)) - set(present))


def test_every_command_flag_and_choice_remains(lab):
    assert missing("command_line", observe.command_line(lab, JUMPD)) == []


def test_scripts_see_the_same_exit_codes_causes_fields_and_series():
    """One test, so that the tour runs once however the suite is spread over workers."""
    with Lab() as lab:
        tour = observe.Tour(lab, JUMPD, JUMPD).whole()
    assert tour.outcomes == recorded("outcomes")
    # Each cause is a series of jumpd_tunnels_ended_total, whether or not the tour met it.
    assert missing("fields", tour.fields) + missing("series", tour.series) == []


@pytest.mark.parametrize("path", ["every_key.toml", "fixtures/config.example.toml"])
def test_every_config_key_is_accepted(lab, path):
    done = lab.jumpd(start=False).run("check", "--config", FIXTURES.parent / path)
    assert done.returncode == 0, done.stderr


def test_the_defaults_are_the_same():
    """test_config.py holds the current example to the code's defaults."""
    then, now = (tomllib.loads((folder / "config.example.toml").read_text()) for folder in (FIXTURES, ROOT))
    for table in ("listen", "supervise", "limits"):
        assert {key: now[table].get(key) for key in then[table]} == then[table]
