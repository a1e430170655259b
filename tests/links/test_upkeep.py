"""What a link group keeps and redials while nobody waits."""

import math
from random import Random
from types import SimpleNamespace

import pytest

from jumpd.config.schema import Supervise
from jumpd.core.causes import Cause, Failure
from jumpd.core.dial_budget import DialBudget
from jumpd.links.dial_history import DialHistory, Restraint
from jumpd.links.link import Origin
from jumpd.links.reconcile import Demand
from jumpd.links.upkeep import Upkeep
from jumpd.ssh.context import DialContext

RESET = Failure(Cause.BASTION_CLOSED, "It closed the link.", retryable=True)
REFUSED = Failure(Cause.BASTION_UNREACHABLE, "Connection refused.", retryable=True)
DENIED = Failure(Cause.AUTH_FAILED, "It refused the key.", retryable=True)


def wanted(*, is_target=False, by_login=False, max_age=None, **shown):
    hop = SimpleNamespace(proxy=None, is_target=is_target, max_age=max_age)
    upkeep = Upkeep(DialHistory((hop,), DialBudget(), Restraint(), **shown), Random(0), now=0)
    upkeep.want(Demand(DialContext({}, force=by_login), Supervise(link_idle=600)), now=0)
    return upkeep


def test_a_link_is_kept_for_link_idle_or_for_good_if_a_person_made_it_and_never_after_a_logout():
    upkeeps = wanted(), wanted(by_login=True), wanted(needs_person=True)
    assert [upkeep.keeps_link_for for upkeep in upkeeps] == [600, math.inf, math.inf]
    for upkeep in upkeeps:
        upkeep.retire(now=1)
        assert upkeep.keeps_link_for == 0


@pytest.mark.parametrize(
    ("way", "slow_lookups", "closes"),
    [({}, False, [600, 30]), ({}, True, [600, 0]), ({"max_age": 100}, False, [100, 30])],
    ids=["usually", "with an open left at a slow resolver", "with a greatest age"],
)
def test_the_oldest_idle_link_is_kept_and_a_spare_soon_closed(way, slow_lookups, closes):
    links = [SimpleNamespace(born=at, used_at=0, opening=1, origin=Origin(at)) for at in (0, 1)]
    found = [wanted(**way).closes_at(link, links, 5, 5, slow_lookups=slow_lookups) for link in links]
    assert list(map(round, found)) == closes


def test_a_lost_link_is_redialled_until_it_would_have_idled_out():
    upkeep = wanted()
    upkeep.lost(RESET, used_at=50, heard_at=100, now=100)
    assert 100 < upkeep.redial_at < 101
    assert upkeep.expire(649) == 650 and upkeep.failure is RESET
    assert upkeep.expire(650) == upkeep.redial_at == math.inf and upkeep.failure is None


def test_redials_slow_down_as_an_outage_lasts_and_only_their_own_failures_put_them_off():
    upkeep = wanted()
    upkeep.lost(RESET, used_at=0, heard_at=0, now=0)
    upkeep.tried(400, by_caller=True)
    assert upkeep.redial_at < 1
    upkeep.tried(400, by_caller=False)
    assert 410 < upkeep.redial_at < 431
    upkeep.network_changed(401)
    assert upkeep.redial_at == 401
    upkeep.connected()
    assert upkeep.redial_at == math.inf


@pytest.mark.parametrize(
    ("failure", "way"),
    [
        (DENIED, {}),
        (RESET, {"needs_person": True}),
        (RESET, {"needs_touch": True}),
        (RESET, {"is_target": True}),
    ],
)
def test_no_redial_risks_a_ban_troubles_a_person_or_looks_for_a_destroyed_target(failure, way):
    upkeep = wanted(**way)
    upkeep.lost(failure, used_at=0, heard_at=0, now=0)
    assert upkeep.redial_at == math.inf


def test_a_hop_that_was_never_reached_is_soon_forgotten_unless_a_fallback_stands_in_for_it():
    mistyped, passed_over = wanted(), wanted()
    mistyped.failure = passed_over.failure = REFUSED
    passed_over.passed_over(now=1)
    assert (mistyped.expire(1), mistyped.redial_at) == (30, math.inf)
    assert passed_over.expire(1) == 600 and passed_over.redial_at < 2


@pytest.mark.parametrize(("way", "silence"), [({}, 50), ({"needs_person": True}, 0)])
def test_a_lost_links_silence_goes_on_only_while_redials_watch_its_hop(way, silence):
    upkeep = wanted(**way)
    upkeep.lost(RESET, used_at=0, heard_at=10, now=30)
    assert upkeep.silence(60) == silence
    upkeep.connected()
    assert upkeep.silence(60) == 0
