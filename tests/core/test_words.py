"""What users and peers write: addresses, routes, durations and free text."""

import re
import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jumpd.core.address import Address, parse_listen, parse_target
from jumpd.core.causes import connect_failure
from jumpd.core.durations import parse_duration
from jumpd.core.routes import HopName, parse_hops
from jumpd.core.text import printable

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)


@pytest.mark.parametrize(
    ("text", "seconds"),
    [(2, 2), (0.5, 0.5), ("15", 15), ("500ms", 0.5), ("2m", 120), ("1m30s", 90), ("1.5 H", 5400)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


def test_hops():
    assert parse_hops("a, me@corp@b:2222+[::1]:23+::1") == (
        HopName("a"),
        HopName("b", "me@corp", 2222),
        HopName("::1", None, 23),
        HopName("::1"),
    )


def test_addresses_get_one_spelling():
    assert str(parse_target("[FD00:0::1]", "22")) == "[fd00::1]:22"
    assert str(parse_target("App.Internal", 22)) == "app.internal:22"
    assert [str(parse_listen(text)) for text in ("80", "localhost:80", "[::1]:0")] == ["127.0.0.1:80"] * 2 + [
        "[::1]:0"
    ]


@pytest.mark.parametrize(
    ("text", "hop"),
    [
        (r"CORP\ann@gw", HopName("gw", r"CORP\ann")),
        ("root@db1:SSH:ann@gw:2222", HopName("gw", "root@db1:SSH:ann", 2222)),
        ("ssh://ann%2Bops@gw/", HopName("gw", "ann+ops")),
        ("ann#corp%eu@prod/gw", HopName("prod/gw", "ann#corp%eu")),
        ("Zoë Ann@gw", HopName("gw", "Zoë Ann")),
        ("build$@gw", HopName("gw", "build$")),
    ],
)
def test_hops_take_the_names_that_ssh_takes(text, hop):
    assert parse_hops(text) == (hop,)


@seeded
@given(
    st.text("ab1-.:@,+[]%$;`' \n\\é*~(", max_size=12), st.sampled_from(["", "a", "ssh://a%2"]), st.booleans()
)
def test_no_route_can_reach_a_shell_or_pass_for_an_option(text, start, with_host):
    """Unquoted, as in a `Match exec`, a name runs nothing, expands no variable and yields no option."""
    try:
        hops = parse_hops(start + text + "@gw" * with_host)
    except ValueError:
        return
    assert parse_hops(",".join(map(str, hops))) == hops
    for name in (name for hop in hops for name in (hop.host, hop.user) if name is not None):
        assert not re.search(r"""[;`'"(\n]|\$.""", name)
        assert not any(word.startswith(("-", "*", "~", "[")) for word in shlex.split(name))


@seeded
@given(st.text())
def test_any_text_becomes_one_printable_line(text):
    assert printable(text).isprintable()


@pytest.mark.parametrize(
    ("reason", "advice"),
    [
        ("Name or service not known", "DNS"),
        ("Temporary failure in name resolution", "DNS"),
        ("No address associated with hostname", "DNS"),
        ("Connection timed out", "firewall"),
    ],
)
def test_a_failed_connect_gives_advice_that_fits(reason, advice):
    assert advice in connect_failure(Address("db", 22), reason, "gate").advice
