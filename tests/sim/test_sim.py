"""A few hundred seeds, the scenes that deserve a name, and proof that the simulation can fail."""

import math
from dataclasses import replace

import pytest

from jumpd.core.dial_budget import DialBudget
from jumpd.core.liveness import Liveness
from jumpd.core.pacing import WINDOW, WindowPool

from .callers import Load
from .rare import RARE
from .runs import play, report
from .scenario import FOR_GOOD, STRIKE, CallerSpec, Scenario, draw

HOUR = 3600
TYPING, PRINTING = Load(gap=0.3), Load(gap=1.0)


def keeps_promises(scenario, seed=0):
    world, problems = play(scenario, seed)
    assert not problems, report(world, seed, problems)
    return world


@pytest.mark.parametrize("first", range(0, 250, 50))
def test_seeds(first):
    for seed in range(first, first + 50):
        keeps_promises(draw(seed), seed)


def test_a_seed_replays_exactly():
    for seed in range(10):
        one, again = (play(draw(seed), seed)[0].timeline for _ in range(2))
        assert one == again and len(one) > 4


def first_failure(faults, words):
    seeds = (seed for seed in range(3000) if draw(seed).fault in faults)
    return next(seed for seed in seeds if any(words in problem for problem in play(draw(seed), seed)[1]))


def test_it_finds_the_one_way_stall(monkeypatch):
    monkeypatch.setattr(Liveness, "data_arrived", lambda self, now, count: self._heard(now))
    print("found at seed", first_failure(["mtu"], "it hangs"))


def test_it_finds_the_redial_storm(monkeypatch):
    monkeypatch.setattr(DialBudget, "delay", lambda *_, **__: 0.0)
    print("found at seed", first_failure(["sshd away"], "blocked us"))


def test_it_finds_the_cut_after_waking(monkeypatch):
    monkeypatch.setattr(Liveness, "_peer_backing_off", lambda *_: False)
    print("found at seed", first_failure(["sleep"], "should have survived"))


def laptop(way, fault, length, resume=25 * HOUR):
    helper = "target" if way == "direct" else None
    caller = CallerSpec(
        resume=resume, helper=helper, ssh=False, down=PRINTING if length < HOUR else Load(gap=60)
    )
    return Scenario(
        way=way, fault=fault, length=length, callers=(replace(caller, up=Load(gap=60)),), aftermath=5
    )


@pytest.mark.parametrize("way", ["one hop", "chain", "proxy", "direct"])
@pytest.mark.parametrize("fault", ["sleep", "moved"])
@pytest.mark.parametrize("length", [12, 30, 600, pytest.param(24 * HOUR, marks=pytest.mark.slow)])
def test_data_flows_within_two_seconds_of_waking_or_of_a_new_address(way, fault, length):
    world = keeps_promises(laptop(way, fault, length))
    (caller,), back = world.callers, world.struck + length
    assert min(at for at in caller.arrivals if at > back) - back < 2
    assert caller.record.duration_seconds > length and caller.record.held_seconds > length - 1


@pytest.mark.parametrize("scenario", RARE.values(), ids=RARE)
def test_rare_scenarios(scenario):
    keeps_promises(scenario, scenario.seed)


def test_a_long_hold_logs_its_start_and_its_end_and_not_each_try():
    world = keeps_promises(laptop("one hop", "moved", HOUR))
    assert len([text for at, text in world.timeline if STRIKE + 60 < at < STRIKE + HOUR]) <= 2


@pytest.mark.parametrize("hold", [60, HOUR, pytest.param(24 * HOUR, marks=pytest.mark.slow)])
@pytest.mark.parametrize("fault", ["outage", "sleep"])
def test_a_hold_that_runs_out_names_resume_and_its_helper_leaves(fault, hold):
    world = keeps_promises(
        laptop("one hop", fault, FOR_GOOD if fault == "outage" else hold + 100, resume=hold)
    )
    (caller,), (helper,) = world.callers, world.helpers
    assert "`resume`" in caller.record.message and "reboot" not in caller.record.message
    assert hold - 6 < helper.left_at - world.struck < hold + 20


def test_a_bastion_under_ufw_limit_is_resumed_through_and_never_blocks():
    callers = (CallerSpec(resume=90), *(CallerSpec(start=STRIKE + n / 2, wait=60) for n in range(6)))
    world = keeps_promises(Scenario(fault="sshd away", length=5, callers=callers, aftermath=40))
    assert [caller.record.cause for caller in world.callers] == ["finished"] * 7


def test_links_spreads_tunnels_within_the_dial_budget():
    world = keeps_promises(Scenario(links=3, callers=(CallerSpec(),) * 6))
    assert world.sshds[0].logins == 3
    assert keeps_promises(Scenario(links=8, callers=(CallerSpec(),) * 8)).sshds[0].logins == 4


def test_a_window_grows_to_fill_a_long_line(monkeypatch):
    def seconds():
        download = CallerSpec(ssh=False, down=Load(bulk=150 << 20))
        (caller,) = keeps_promises(Scenario(rtt=0.15, rate=100e6, callers=(download,), aftermath=10)).callers
        assert caller.talker.received == 150 << 20
        return caller.arrivals[-1] - caller.arrivals[0]

    grown = seconds()
    monkeypatch.setattr(WindowPool, "resize", lambda self, window, wanted: min(wanted, WINDOW))
    assert grown < 0.6 * seconds()


@pytest.mark.parametrize("direction", ["up", "down"])
def test_bulk_data_leaves_a_short_queue_beside_typing_and_keeps_its_speed(direction):
    bulk = CallerSpec(start=2, ssh=False, **{direction: Load(bulk=1 << 30)})
    world = keeps_promises(Scenario(rate=1.25e6, callers=(CallerSpec(up=TYPING), bulk), aftermath=10))
    typist, loader = world.callers
    echoes = [at for at in typist.arrivals if world.struck < at < world.finished]
    delays = sorted((at - typist.talking_at) % TYPING.gap for at in echoes)
    assert delays[math.ceil(0.9 * len(delays))] < 2 * 0.05
    assert max(loader.talker.received, loader.far.received) > 0.85 * 1.25e6 * (
        loader.ended_at - loader.talking_at
    )
