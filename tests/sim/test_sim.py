"""A few hundred seeds, the scenes that deserve a name, and proof that the simulation can fail."""

import math
from dataclasses import replace
from functools import partial

import pytest

from jumpd.config.schema import Supervise
from jumpd.core.causes import Cause, Failure
from jumpd.core.dial_budget import DialBudget
from jumpd.core.liveness import Liveness
from jumpd.core.windows import WINDOW, WindowPool
from jumpd.resume import launcher
from jumpd.tunnel.connect import Opener

from . import manual
from .callers import Load
from .helper import HelperProcess
from .loop import Loop
from .promises import ABOUT
from .rare import RARE
from .runs import keeps_promises, play
from .scenario import FOR_GOOD, LATE_STRIKE, STRIKE, CallerSpec, Scenario, draw
from .world import World

HOUR = 3600
TYPING, PRINTING = Load(gap=0.3), Load(gap=1.0)


@pytest.mark.parametrize("first", range(0, 250, 50))
@pytest.mark.slow_except("0", "50")
def test_seeds(first):
    for seed in range(first, first + 50):
        keeps_promises(draw(seed))


def test_a_seed_replays_exactly():
    for seed in range(10):
        one, again = (play(draw(seed))[0].timeline for _ in range(2))
        assert one == again and len(one) > 4


def first_failure(faults, words, start=0):
    """`start` skips seeds that are known to show nothing."""
    seeds = (seed for seed in range(start, 3000) if draw(seed).fault in faults)
    return next(seed for seed in seeds if any(words in problem for problem in play(draw(seed))[1]))


def test_it_finds_the_one_way_stall(monkeypatch):
    monkeypatch.setattr(Liveness, "data_arrived", lambda self, now, count: self._heard(now))
    print("found at seed", first_failure(["mtu"], "it hangs", start=500))


def test_it_finds_that_late_callers_are_refused(monkeypatch):
    connect = Opener.connect

    async def refuse_late(self, *arguments):
        if self._clock.real() - Loop().real > LATE_STRIKE:
            raise Failure(Cause.BASTION_UNREACHABLE, "It is too late.")
        return await connect(self, *arguments)

    monkeypatch.setattr(Opener, "connect", refuse_late)
    print("found at seed", first_failure(["outage", "reset"], "should have opened"))


def test_it_finds_a_cut_at_20_seconds_with_no_helper(monkeypatch):
    monkeypatch.setattr(Supervise, "patience", property(lambda self: self.dead_after))
    print("found at seed", first_failure(["outage"], "should have survived, as plain ssh did", start=400))


def test_it_finds_redials_that_spend_the_budget(monkeypatch):
    delay = DialBudget.delay

    def at_once_while_there_is_room(self, *arguments, **options):
        self._failures = 0
        return delay(self, *arguments, **options)

    monkeypatch.setattr(DialBudget, "delay", at_once_while_there_is_room)
    print("found at seed", first_failure(["sshd away"], "too late"))


def test_it_finds_a_ban_from_ufw_limit(monkeypatch):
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
    keeps_promises(scenario)


def test_a_long_hold_logs_its_start_and_its_end_and_not_each_try():
    world = keeps_promises(laptop("one hop", "moved", HOUR))
    assert len([text for at, text in world.timeline if STRIKE + 60 < at < STRIKE + HOUR]) <= 2


@pytest.mark.parametrize("hold", [60, HOUR, pytest.param(24 * HOUR, marks=pytest.mark.slow)])
def test_a_hold_that_runs_out_names_resume_and_its_helper_leaves(hold):
    world = keeps_promises(laptop("one hop", "outage", FOR_GOOD, resume=hold))
    (caller,), (helper,) = world.callers, world.helpers
    assert "`resume`" in caller.record.message and "reboot" not in caller.record.message
    assert hold - 6 < helper.left_at - world.bastions[0].gave_up < hold + 20


@pytest.mark.parametrize("length", [5, 24, 25, 26])
def test_a_helper_that_a_reboot_has_ended_is_not_said_to_have_run_out_of_time(length):
    (caller,) = play(laptop("one hop", "reboot", length, resume=25))[0].callers
    assert caller.record.cause == "resume_failed" and "let the tunnel go" not in caller.record.message


def test_a_bastion_under_ufw_limit_is_resumed_through_and_never_blocks():
    callers = (CallerSpec(resume=90), *(CallerSpec(start=STRIKE + n / 2, wait=60) for n in range(6)))
    world = keeps_promises(Scenario(fault="sshd away", length=5, callers=callers, aftermath=40))
    assert [caller.record.cause for caller in world.callers] == ["finished"] * 7


@pytest.mark.parametrize("links", [3, 8])
def test_links_gives_as_many_as_it_asks_for(links):
    world = keeps_promises(Scenario(links=links, ufw=False, callers=(CallerSpec(),) * 8))
    assert len(world.sshds[0].logins) == links


WORKER = CallerSpec(resume=90, up=Load(gap=2.0))
SURVIVED = {
    "an outage between two tunnels": Scenario(
        fault="outage", length=30, callers=(replace(WORKER, stay=2), replace(WORKER, start=STRIKE + 1))
    ),
    "an outage with no helper": Scenario(fault="outage", length=28, forbids="unix", callers=(WORKER,)),
    "an outage with no key for the target": Scenario(
        fault="outage", length=28, key_late=HOUR, callers=(replace(WORKER, helper="target"),)
    ),
    "a target that blinks": Scenario(fault="blink", length=28, callers=(WORKER,)),
    "an idle target that blinks, with no helper": Scenario(
        fault="blink", length=26, forbids="unix", callers=(CallerSpec(resume=30),)
    ),
    "a target that is silent for most of the hold, with no helper": Scenario(
        fault="last leg", length=26, forbids="unix", callers=(replace(WORKER, resume=30),)
    ),
    "an sshd that is away for half of the hold": Scenario(
        fault="sshd away", strike=LATE_STRIKE, length=14, callers=(replace(WORKER, resume=30),)
    ),
    "a sleep longer than the hold": Scenario(fault="sleep", length=45, callers=(replace(WORKER, resume=30),)),
    "a reset at a name with two machines": Scenario(fault="reset", twins=True, callers=(WORKER,)),
    "a bastion that is replaced": Scenario(
        fault="replaced", length=10, callers=(replace(WORKER, helper="target"),)
    ),
}


@pytest.mark.parametrize("scenario", SURVIVED.values(), ids=SURVIVED)
def test_with_resume_every_caller_finishes_through(scenario):
    assert {caller.record.cause for caller in keeps_promises(scenario).callers} == {"finished"}


def test_a_new_tunnel_gets_past_all_the_links_that_a_reboot_has_left_dead():
    callers = (*[CallerSpec()] * 8, CallerSpec(start=LATE_STRIKE + 0.21))
    scenario = Scenario(fault="reboot", strike=LATE_STRIKE, length=0.2, links=8, ufw=False, callers=callers)
    assert keeps_promises(scenario).callers[-1].record.cause == "finished"


SLOW_NAMES = {
    "a crowd on one link": Scenario(lookup=5, links=1, callers=(CallerSpec(),) * 8, aftermath=45),
    "a crowd under a ProxyCommand": Scenario(
        way="proxy", lookup=5, callers=(CallerSpec(),) * 8, aftermath=45
    ),
    "a fallback": Scenario(
        way="fallback", lookup=5, callers=tuple(CallerSpec(start=7 * n) for n in range(6)), aftermath=10
    ),
    "a helper": Scenario(lookup=10, callers=(WORKER,), aftermath=30),
    "a target's own helper": Scenario(lookup=10, callers=(replace(WORKER, helper="target"),), aftermath=30),
    "three servers in turn": Scenario(
        lookup=15, callers=tuple(CallerSpec(start=25 * n) for n in range(6)), aftermath=20
    ),
    "a new link": Scenario(lookup=10, aftermath=10),
}


@pytest.mark.parametrize("scenario", SLOW_NAMES.values(), ids=SLOW_NAMES)
def test_a_bastion_whose_first_name_servers_are_down_fails_nobody(scenario):
    world = keeps_promises(scenario)
    assert {caller.record.cause for caller in world.callers} == {"finished"}


def test_in_a_first_burst_by_name_nobody_waits_out_anothers_lookup():
    world = keeps_promises(Scenario(lookup=5, ufw=False, callers=(CallerSpec(),) * 10, aftermath=20))
    assert max(caller.talking_at - caller.began for caller in world.callers) < 2 * 5


@pytest.mark.parametrize("callers", [1, 4, 12])
def test_an_open_to_a_silent_target_fails_before_ansible_gives_up(callers):
    late = (CallerSpec(), *(CallerSpec(start=STRIKE + 2 + n / 20) for n in range(callers)))
    world = keeps_promises(Scenario(fault="last leg", length=FOR_GOOD, ufw=False, callers=late))
    assert all(8 <= caller.ended_at - caller.began < 10 for caller in world.callers[1:])


@pytest.mark.parametrize(
    ("by_name", "links", "ssh", "logins"),
    [(True, None, True, 3), (False, None, True, 1), (True, 1, True, 1), (True, None, False, 1)],
    ids=["by name", "by address", "one link is asked for", "a forward"],
)
def test_a_later_hops_name_costs_one_login_in_each_window(by_name, links, ssh, logins):
    callers = tuple(CallerSpec(start=at, stay=1, ssh=ssh) for at in range(0, 3 * manual.NAME_TRUSTED, 4))
    world = keeps_promises(Scenario(way="chain", inner_name=by_name, links=links, callers=callers))
    outer, inner = (len(sshd.logins) for sshd in world.sshds[:2])
    assert outer <= inner == logins


def test_following_a_later_hops_name_at_a_dead_resolver_cuts_nothing_and_fails_nobody():
    callers = (
        *[CallerSpec(start=n, down=PRINTING) for n in range(4)],
        CallerSpec(start=manual.NAME_TRUSTED + 5),
    )
    world = World(Scenario(way="chain", inner_name=True, ufw=False, callers=callers, aftermath=60))
    world.at_time(20, setattr, world.sshds[0], "lookup", manual.LOOKUP + 10)
    world.run()
    assert all(caller.whole and not caller.record.outages for caller in world.callers[:4])
    late = world.callers[-1]
    assert late.whole and late.talking_at - late.began < manual.CONNECT_TIMEOUT + ABOUT


def test_a_helper_on_the_target_adds_no_login_at_a_later_hop_that_is_given_by_name():
    starts = (0, manual.NAME_TRUSTED + 5)
    callers = tuple(CallerSpec(start=at, resume=60, helper="target", stay=2) for at in starts)
    world = keeps_promises(Scenario(way="chain", inner_name=True, callers=callers))
    assert [len(sshd.logins) for sshd in world.sshds[:2]] == [len(callers)] * 2


def test_once_a_later_hops_name_is_served_stale_a_login_at_a_target_does_not_wait_for_it():
    at_target, stale_at = partial(CallerSpec, resume=60, helper="target", stay=2), manual.NAME_TRUSTED + 5
    callers = (at_target(), CallerSpec(start=stale_at), at_target(start=stale_at + 12))
    world = World(Scenario(way="chain", inner_name=True, callers=callers, aftermath=60))
    world.at_time(20, setattr, world.sshds[0], "lookup", manual.LOOKUP + 10)
    world.run()
    last = world.callers[-1]
    assert last.whole and last.talking_at - last.began < ABOUT


def test_no_further_link_is_made_to_a_later_hop_whose_name_is_slow_to_look_up():
    callers = tuple(CallerSpec(start=at, down=PRINTING) for at in (0, 10, 12, 14))
    world = World(Scenario(way="chain", inner_name=True, callers=callers))
    world.at_time(0, setattr, world.sshds[0], "lookup", 5)
    world.run()
    assert all(caller.whole for caller in world.callers) and len(world.sshds[1].logins) == 1


def test_a_redial_that_nobody_waits_for_leaves_the_last_dial_to_a_caller():
    callers = (*[CallerSpec()] * 5, CallerSpec(start=STRIKE + 2))
    late = keeps_promises(Scenario(fault="sshd away", length=0.5, callers=callers)).callers[-1]
    assert late.record.cause == "finished" and late.talking_at - late.began < ABOUT


@pytest.mark.parametrize("length", range(9, 40, 3))
def test_tunnels_get_the_helper_on_their_target_in_and_after_its_outage(length):
    caller = CallerSpec(resume=60, helper="target", ssh=False)
    later = (replace(caller, start=STRIKE + at) for at in (0.5, 1, length + 2, length + 10))
    callers = (replace(caller, stay=2), *later)
    world = keeps_promises(
        Scenario(fault="last leg", length=length, link_idle=2, callers=callers, aftermath=20)
    )
    assert all(isinstance(one.came_from, HelperProcess) for one in world.callers)


@pytest.mark.parametrize("length", [38, 55])
def test_a_raised_dead_after_outlasts_a_shorter_outage_of_a_probed_target(length):
    caller = CallerSpec(dead_after=60, up=Load(gap=1.0))
    world = keeps_promises(
        Scenario(fault="last leg", strike=30, length=length, callers=(caller,), aftermath=70)
    )
    assert world.callers[0].whole


@pytest.mark.parametrize("way", ["one hop", "direct"])
def test_a_crowd_with_helpers_on_a_silent_target_asks_once_whether_it_is_back(way):
    caller, fault = CallerSpec(resume=60, helper="target"), "outage" if way == "direct" else "last leg"
    callers = (replace(caller, stay=2), *[replace(caller, start=STRIKE + 0.5)] * 8)
    keeps_promises(Scenario(way=way, fault=fault, length=10, link_idle=2, ufw=False, callers=callers))


SILENT_FOR_A_MINUTE = {
    "a target with a helper": Scenario(fault="last leg", callers=(replace(WORKER, helper="target"),)),
    "an inner hop": Scenario(way="chain", fault="outage", second_hop=True, callers=(WORKER,)),
    "a target that is booting": Scenario(fault="last leg", strike=0, callers=(CallerSpec(wait=120),)),
}


@pytest.mark.parametrize("scenario", SILENT_FOR_A_MINUTE.values(), ids=SILENT_FOR_A_MINUTE)
def test_retries_find_a_host_soon_after_its_return_and_earn_no_ban_there(scenario):
    for length in range(42, 88, 9):
        world = keeps_promises(replace(scenario, length=length, aftermath=40))
        (caller,) = world.callers
        back = min(at for at in (caller.talking_at, *caller.arrivals) if at > world.over)
        assert back - world.over < manual.COMES_BACK


@pytest.mark.parametrize("length", [46, 58, 70, 94])
@pytest.mark.parametrize("period", [3, 9])
def test_a_client_that_polls_a_silent_sshd_gets_in_within_10_s_and_earns_no_ban(period, length):
    polls = (CallerSpec(start=at, stay=period, hangs_up=True) for at in range(8, length + 20, period))
    callers = (CallerSpec(stay=1), *polls)
    world = keeps_promises(Scenario(fault="last leg", length=length, callers=callers, aftermath=70))
    assert min(one.talking_at for one in world.callers[1:] if one.talking_at) - world.over < 10
    assert len(world.service.mute) < manual.FAIL2BAN


@pytest.mark.parametrize("beside", [0, 1])
@pytest.mark.parametrize("after", [0.9, 4, 22, 30])
def test_a_new_tunnel_gives_a_silent_inner_hop_one_connect_timeout(beside, after):
    callers = (CallerSpec(stay=1), *[CallerSpec()] * beside, CallerSpec(start=STRIKE + after))
    scenario = Scenario(way="chain", fault="outage", second_hop=True, length=FOR_GOOD, callers=callers)
    late = keeps_promises(scenario).callers[-1]
    assert late.ended_at - late.began < manual.CONNECT_TIMEOUT + manual.SUSPECT


def crowd(caller, size, **scenario):
    """One caller has been and gone, or is still there, and the others come together."""
    first = replace(caller, start=0, stay=2 if caller.helper else FOR_GOOD)
    return Scenario(callers=(first, *[caller] * size), ufw=False, **scenario)


CROWDS = {
    "a move, with helpers on the target": crowd(
        CallerSpec(start=STRIKE + 0.5, resume=60, helper="target"), 4, fault="moved", length=3
    ),
    "a helper that thaws": crowd(replace(WORKER, start=STRIKE + 1), 8, fault="frozen helper", length=21),
    "a target that is back for the last try": crowd(
        CallerSpec(start=STRIKE + 1, resume=60), 8, way="proxy", fault="last leg", length=61.5
    ),
    "a link that is back just after a new one": crowd(
        CallerSpec(start=STRIKE + 0.2), 8, way="proxy", rtt=0.004, fault="outage", length=4
    ),
}


@pytest.mark.parametrize("scenario", CROWDS.values(), ids=CROWDS)
def test_a_crowd_leaves_at_most_two_opens_behind_in(scenario):
    assert len(keeps_promises(scenario).service.mute) <= 2


def test_tunnels_at_a_name_with_two_machines_are_all_resumed_by_one_redial():
    world = keeps_promises(Scenario(fault="reset", twins=True, callers=(WORKER,) * 4))
    assert max(caller.record.held_seconds for caller in world.callers) < ABOUT


@pytest.mark.parametrize("many", [{"links": 8}, {"lookup": 2.5}], ids=str)
def test_many_links_to_a_name_with_two_machines_earn_no_ban_at_either(many):
    callers = tuple(CallerSpec(start=at) for at in range(8))
    assert not keeps_promises(Scenario(twins=True, callers=callers, aftermath=30, **many)).bans


@pytest.mark.parametrize("length", [15, 26, 37, 61])
def test_a_caller_does_not_wait_behind_a_retry_for_an_inner_hop_that_is_back(length):
    callers = WORKER, CallerSpec(start=STRIKE + length + 0.01)
    scenario = Scenario(way="chain", fault="outage", second_hop=True, length=length, callers=callers)
    late = keeps_promises(replace(scenario, aftermath=14)).callers[-1]
    assert late.talking_at - late.began < manual.CONNECT_TIMEOUT / 2 + ABOUT


def test_after_a_redial_callers_are_not_held_back_if_plain_ssh_would_have_dialled_as_often():
    later = [CallerSpec(start=at, stay=3) for at in (STRIKE - 0.1, STRIKE + 5.3) for _ in range(3)]
    world = World(Scenario(fault="new address", ufw=False, callers=(*[WORKER] * 3, *later), aftermath=40))
    world.loop.later(STRIKE + 5, world._new_address)
    world.run()
    assert all(one.talking_at - one.began < manual.SUSPECT + ABOUT for one in world.callers)


def test_under_slow_lookups_callers_in_turn_share_a_spare_link():
    callers = (CallerSpec(), *(CallerSpec(start=4 * n, stay=3) for n in range(1, 8)))
    assert not keeps_promises(Scenario(lookup=2.5, callers=callers)).bans


@pytest.mark.parametrize("length", [14, 20, 26])
def test_clients_that_give_up_under_slow_lookups_leave_no_opens_behind(length):
    crowd = (CallerSpec(start=13 + n / 20, stay=10, hangs_up=True) for n in range(12))
    callers = (CallerSpec(stay=8), *crowd, CallerSpec(start=60))
    scenario = Scenario(fault="last leg", lookup=5, strike=12, length=length, ufw=False, callers=callers)
    assert len(keeps_promises(replace(scenario, aftermath=10)).service.mute) < manual.FAIL2BAN


def test_a_dead_target_is_cut_though_slow_lookups_never_let_up():
    callers = (CallerSpec(up=TYPING), *(CallerSpec(start=4 + 2 * n, ssh=False) for n in range(40)))
    scenario = Scenario(fault="last leg", strike=12, length=FOR_GOOD, lookup=2, links=1, callers=callers)
    world, _ = play(scenario)
    assert world.callers[0].record.cause == "target_silent"
    assert world.callers[0].ended_at < world.callers[-1].began


def test_a_hop_is_not_held_while_its_upload_waits_its_turn_on_a_slow_line():
    own = CallerSpec(resume=30, helper="target", ssh=False, up=Load(bulk=300_000, bulk_at=8))
    other = CallerSpec(start=4, ssh=False, up=Load(bulk=266_666, bulk_at=8))
    keeps_promises(Scenario(way="proxy", rate=32e3, ufw=False, callers=(own, *[other] * 6), aftermath=60))


def test_the_time_that_the_helpers_source_spends_on_the_line_is_not_a_slow_start(monkeypatch):
    monkeypatch.setattr(launcher, "START_WITHIN", 1.0)
    (caller,) = play(Scenario(rtt=0.6, rate=8e3, callers=(CallerSpec(resume=90),), aftermath=30))[0].callers
    assert caller.whole and not [text for _, _, text in caller.notices if "no helper" in text]


def test_a_tunnel_whose_close_arrives_ahead_of_a_pings_reply_has_seen_the_end_of_its_outage():
    callers = (CallerSpec(stay=7, down=Load(bulk=200_000, bulk_at=6)),)
    scenario = Scenario(fault="outage down", rate=64e3, strike=8, length=7, callers=callers, aftermath=20)
    (outage,) = keeps_promises(scenario).callers[0].record.outages
    assert outage["ended_at"]


def test_a_clients_reset_shows_no_end_of_an_outage():
    callers = (CallerSpec(resume=90, ssh=False),)
    world = World(Scenario(fault="outage", strike=10, length=FOR_GOOD, ufw=False, callers=callers))
    (caller,) = world.callers

    def reset():
        caller.stream.was_reset = True
        caller.stream.abort()

    world.at_time(8, lambda: caller.far.finish())
    world.at_time(18, reset)
    world.run()
    assert [outage["ended_at"] for outage in caller.record.outages] == [None]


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
def test_on_one_link_bulk_data_keeps_its_speed_and_queues_far_less_than_sshs_window(direction):
    bulk = CallerSpec(start=2, ssh=False, **{direction: Load(bulk=1 << 30)})
    typing = CallerSpec(up=replace(TYPING, gap=1.0))
    world = keeps_promises(Scenario(links=1, rate=1.25e6, callers=(typing, bulk), aftermath=10))
    typist, loader = world.callers
    echoes = [at for at in typist.arrivals if world.struck < at < world.finished]
    delays = sorted((at - typist.talking_at) % 1.0 for at in echoes)
    assert delays[math.ceil(0.9 * len(delays)) - 1] < (2 << 20) / 1.25e6 / 2
    assert max(loader.talker.received, loader.far.received) > 0.85 * 1.25e6 * (
        loader.ended_at - loader.talking_at
    )


@pytest.mark.parametrize("drops", [1, 2])
def test_a_bastion_that_drops_a_few_connections_fails_only_as_many_callers_of_a_crowd(drops):
    callers = tuple(CallerSpec(start=number / 100) for number in range(10))
    world, _ = play(Scenario(bastion_drops=drops, ufw=False, callers=callers))
    assert sum(not caller.whole for caller in world.callers) <= drops


@pytest.mark.parametrize("length", [7, 15])
def test_a_held_tunnel_does_not_slow_the_retransmissions_of_one_beside_it(length):
    callers = CallerSpec(resume=90), CallerSpec(up=TYPING)
    world = keeps_promises(
        Scenario(rtt=0.15, fault="outage", length=length, links=1, aftermath=0.1, callers=callers)
    )
    assert world.callers[1].whole and world.callers[1].eof_at < world.over + manual.OWN_BACK_OFF


def test_a_dial_that_dies_with_the_link_before_it_does_not_delay_the_next():
    helped = CallerSpec(resume=30, helper="target")
    forwards = (replace(helped, start=at, ssh=False) for at in (0.29, STRIKE + 0.25))
    callers = helped, CallerSpec(start=0.21, resume=30), *forwards
    scenario = Scenario(way="chain", rtt=0.15, fault="reboot", length=1, second_hop=True, links=3)
    world = keeps_promises(replace(scenario, ufw=False, callers=callers))
    assert world.callers[-1].talking_at < world.over + manual.SUSPECT + ABOUT
