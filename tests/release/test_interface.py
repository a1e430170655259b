"""Commands, flags, exit codes, causes, config keys, JSON fields and metrics may be added to, and no more."""

import tomllib

import pytest

from jumpd.config import load, schema
from tests.lab import JUMPD

from . import FIRST, FIXTURES, RELEASE, observe, recorded

EXAMPLE = RELEASE / "config.example.toml"


def missing(then, now):
    return sorted(set(then) - set(now))


# What has been broken on purpose, each with its upgrade step.
IN_THE_CHANGELOG = {"run exports all_proxy=socks5h://", "links"}


def test_every_command_flag_and_choice_remains(lab):
    assert missing(recorded("command_line"), observe.command_line(lab, JUMPD)) == []


@pytest.mark.parametrize("part", observe.PARTS)
def test_scripts_see_the_same_exit_codes_causes_fields_and_series(lab, part):
    then, now = recorded(part), observe.tour(lab, JUMPD, part)
    assert now["outcomes"] == then["outcomes"]
    # Each cause is a series of jumpd_tunnels_ended_total, whether or not the tour met it.
    gone = missing(then["fields"], now["fields"]) + missing(then["series"], now["series"])
    assert [one for one in gone if one not in IN_THE_CHANGELOG] == []


def test_connect_passes_ssh_a_socket(lab):
    done = lab.ssh(lab.sshd(), "echo in", through=lab.jumpd(start=False), connect_options=["--fdpass"])
    assert done.stdout == "in\n", done.stderr


@pytest.mark.parametrize(
    "path",
    [FIXTURES.with_name("every_key.toml"), EXAMPLE, FIRST / EXAMPLE.name],
    ids=["every key", "example", "first example"],
)
def test_every_config_key_is_accepted(lab, path):
    done = lab.jumpd(start=False).run("check", "--config", path)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("table", ["listen", "supervise", "limits"])
def test_the_defaults_are_the_same(table):
    """The released example spells out the defaults of these tables."""
    then, now = (getattr(config, table) for config in (load.load(str(EXAMPLE)), schema.Config("")))
    keys = tomllib.loads(EXAMPLE.read_text())[table].keys() - IN_THE_CHANGELOG
    assert {key: getattr(now, key) for key in keys} == {key: getattr(then, key) for key in keys}
