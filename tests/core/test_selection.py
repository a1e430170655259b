"""The TARGETS of `--capture` and `--proxy`, and the names that get stand-in addresses."""

import pytest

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


@pytest.mark.parametrize(
    ("targets", "taken", "excepted"),
    [
        ("*.internal", {0}, set()),
        ("*.test", set(), set()),
        ("*.internal:22,db.internal:5432", {22, 5432}, set()),
        ("*:22,*.internal", {0}, set()),
        ("*,!*.internal", set(), {0}),
        ("*,!*:443", {0}, {443}),
        ("*:443,!db.internal:443", set(), {443}),
    ],
)
def test_the_ports_on_which_a_name_is_taken(targets, taken, excepted):
    assert Selection.parse([targets]).claim("db.internal") == (taken, excepted)
