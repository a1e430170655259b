"""What users and peers write: addresses, routes, durations and free text."""

import shlex

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jumpd.core.address import parse_listen, parse_target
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


@seeded
@given(st.text("ab1-.:@,+[]%$;`' \n\\é", max_size=12))
def test_no_route_can_reach_a_shell_or_pass_for_an_option(text):
    try:
        hops = parse_hops(text)
    except ValueError:
        return
    for word in (word for hop in hops for word in (hop.host, hop.user) if word is not None):
        assert shlex.quote(word) == word and not word.startswith("-")


@seeded
@given(st.text())
def test_any_text_becomes_one_printable_line(text):
    assert printable(text).isprintable()
