"""What is believed of a hop's name, as lookups and dials end."""

from types import SimpleNamespace

import pytest

from jumpd.core.address import Address
from jumpd.core.causes import Cause, Failure, Place, connect_failure
from jumpd.links.addresses import Addresses
from jumpd.links.link import Origin
from jumpd.links.staleness import dial_failed, is_fresh, serve_stale

OUTER, INNER = Place("outer", "outer"), Place("inner", "inner")


def link_made(at):
    return SimpleNamespace(origin=Origin(at, looked_up_at=at), root=SimpleNamespace(), dead_ends={})


@pytest.mark.parametrize(
    ("failure", "serves"),
    [
        (connect_failure(Address("inner", 22), "Temporary failure in name resolution", "outer"), True),
        (Failure(Cause.AUTH_FAILED, "It refused the key."), True),
        (Failure(Cause.BASTION_UNREACHABLE, "It refused.", hop=OUTER), True),
        (Failure(Cause.BASTION_UNREACHABLE, "It refused.", hop=INNER), False),
        (Failure(Cause.HOST_KEY_REJECTED, "It has another key."), False),
    ],
    ids=["lookup", "our key", "first hop", "that hop", "its key"],
)
def test_only_a_failure_at_the_named_hop_itself_may_show_a_move(failure, serves):
    dial_failed([link := link_made(0)], failure, OUTER, 200)
    assert is_fresh(link, 200) == serves


def test_only_the_latest_answer_is_served_stale():
    links = [link_made(0), link_made(100)]
    serve_stale(links, 200)
    assert [is_fresh(link, 200) for link in links] == [False, True]


def test_a_slow_answer_does_not_replace_that_to_a_later_question():
    addresses = Addresses()
    addresses.answered(["192.0.2.2"], asked_at=2, real=2.1)
    addresses.answered(["192.0.2.1"], asked_at=0, real=4)
    assert addresses.found == ["192.0.2.2"]
