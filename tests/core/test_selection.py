"""The TARGETS of `--capture` and `--proxy`, and the names that get stand-in addresses."""

import asyncio
import ipaddress
import socket

import pytest

from jumpd.capture.names import STAND_INS, Names
from jumpd.capture.resolvers import SearchList
from jumpd.config.schema import Route
from jumpd.core.address import parse_address
from jumpd.core.patterns import Pattern
from jumpd.core.selection import Selection

ROUTES = [Route("db", (), targets=(Pattern.parse("*.db"), Pattern.parse("!old.db")), ports=(5432,))]


@pytest.mark.parametrize(
    ("targets", "taken", "left"),
    [
        ("10.0.0.0/16", "10.0.3.4:22 [::ffff:10.0.3.4]:80", "10.1.0.1:22 db.internal:22"),
        ("10.0.0.0/16:22, *.internal:5432", "10.0.3.4:22 db.internal:5432", "10.0.3.4:80 db.internal:22"),
        ("fd00::22", "[fd00::22]:80", "[fd00::]:22"),
        (
            "[fd00::1]:22,fd01::/16:80,[fd02::/16]:81",
            "[fd00::1]:22 [fd01::5]:80 [fd02::5]:81",
            "[fd00::1]:80",
        ),
        ("!10.0.0.5,!*:443,10.0.0.0/8", "10.0.0.4:22", "10.0.0.5:22 10.0.0.4:443"),
        ("routes,!new.db", "a.db:5432", "a.db:22 old.db:5432 new.db:5432"),
        ("*:22", "192.0.2.1:22 any.name:22", "192.0.2.1:443"),
        (
            "*,0.0.0.0/0,::/0",
            "192.0.2.1:1",
            "127.0.0.1:1 [::1]:1 0.0.0.0:1 localhost:1 169.254.1.1:1 [fe80::1]:1",
        ),
        ("127.0.0.2,localhost:8", "127.0.0.2:1 localhost:8", "127.0.0.1:1"),
    ],
)
def test_what_is_taken(targets, taken, left):
    selection = Selection.parse([targets], ROUTES)
    assert [one for one in f"{taken} {left}".split() if selection.takes(parse_address(one))] == taken.split()


@pytest.mark.parametrize(
    ("targets", "complaint"),
    [
        ("10.0.0.0/33", "is not a network"),
        ("a.internal:ssh", "is not a port"),
        ("a:0", "is not a port"),
        ("a,,b", "is not one host"),
        ("a b", "is not one host"),
        ("!a", "nothing is taken"),
        ("routes", "has no"),
    ],
)
def test_bad_targets_are_explained(targets, complaint):
    with pytest.raises(ValueError, match=complaint):
        Selection.parse([targets])


def stand_in(targets, name, resolv_conf=""):
    """What a connection to the name's stand-in is taken to mean, or None if the name is left alone."""

    async def look_up(name):
        return [(socket.AF_INET, "192.0.2.1")] if name.startswith("known") else None if "slow" in name else []

    names = Names(Selection.parse([targets]), SearchList.parse(resolv_conf), look_up)
    address = asyncio.run(names.address_for(name))
    assert address is None or ipaddress.ip_address(address) in STAND_INS
    return address and tuple(names.stand_ins[address])


KUBERNETES = "search svc.cluster.local ec2.internal\noptions ndots:5\n"


@pytest.mark.parametrize(
    ("targets", "name", "resolv_conf", "meaning"),
    [
        ("*.internal", "known.internal", "", ("known.internal", None)),
        ("*.internal", "example.test", "", None),
        ("*.internal", "a\\032b.internal", "", None),
        ("*.internal:22", "known.internal", "", ("known.internal", "192.0.2.1")),
        ("*.internal", "db.ec2.internal", KUBERNETES, ("db.ec2.internal", None)),
        ("*.internal", "sts.amazonaws.com.ec2.internal", KUBERNETES, None),
        ("*:22", "known.test", "", None),
        ("*:22", "slow.test", "", None),
        ("*:22", "db", "search corp.test", ("db", None)),
        ("*:22", "db.corp.test", "search corp.test", None),
        ("*,!*.test", "known.test", "", ("known.test", "192.0.2.1")),
        ("*,!*.test", "other.test", "", None),
    ],
)
def test_which_names_get_a_stand_in(targets, name, resolv_conf, meaning):
    assert stand_in(targets, name, resolv_conf) == meaning
