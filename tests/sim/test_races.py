"""Orders of events that a seed does not draw, each scripted step by step."""

import asyncio
import math
from contextlib import contextmanager
from dataclasses import replace

import pytest

from jumpd.config.schema import Limits
from jumpd.daemon import teardown
from jumpd.links import link
from jumpd.links.group import LinkGroup
from jumpd.ssh.context import DialContext

from . import manual, ssh
from .callers import PORT, Load
from .plain import Plain
from .runs import keeps_promises
from .scenario import CallerSpec, Scenario
from .tcp import Line
from .world import World

HOUR = 3600
# The test itself makes this caller's call.
LATER = CallerSpec(start=24 * HOUR)
ENV = {"PATH": "/nowhere"}
UPLOAD = 1_000_000


class Script(World):
    def until(self, seconds, done=lambda: False):
        return self.loop.run_until(done, self.began + seconds)

    def at(self, seconds, action=lambda: None):
        """Run up to that time, call `action` on the loop, and return its result."""
        result = []
        self.until(seconds)
        self.loop.call_soon(lambda: result.append(action()))
        self.loop.run_until(lambda: True, self.loop.real)
        assert not self.loop.errors
        return result[0]

    def log_out(self, *, now):
        self.tasks.spawn(teardown.log_out(self, "a", DialContext(ENV), now=bool(now)))

    @property
    def links(self):
        return [one for group in self.pool.groups.values() for one in group.links]


@contextmanager
def script(*callers, **scenario):
    with Script(Scenario(callers=callers, **scenario), 0).started() as world:
        yield world
        assert not world.loop.errors
        world.loop.errors = []


def leave(caller):
    caller.ours.write_eof()
    caller.stream.hang_up()


@contextmanager
def upload_to_a_slow_target(stall, **spec):
    """The client has written everything and left, while the target reads nothing for `stall` seconds."""
    with script(CallerSpec(ssh=False, up=Load(bulk=UPLOAD, bulk_at=2), **spec)) as world:
        (caller,) = world.callers
        world.at(1.9, lambda: caller.far.stream.pause())
        world.loop.later(stall, caller.far.stream.resume)
        world.at(6, lambda: leave(caller))
        yield world, caller


@pytest.mark.parametrize("spec", [{"helper": "bastion"}, {"resume": 30}], ids=["helper", "resume"])
@pytest.mark.parametrize("lost", ["before the target reads", "as the tunnel ends"])
def test_the_helper_delivers_a_whole_upload_though_the_link_is_then_lost(spec, lost):
    with upload_to_a_slow_target(60, **spec) as (world, caller):
        world.until(7 if lost == "before the target reads" else 100, lambda: caller.record)
        world.at(0, lambda: (world._cut(world.up, world.down), world._reset()))
        world.until(700)
        assert (caller.far.received, caller.far.got_eof) == (UPLOAD, True)


@pytest.mark.parametrize(("stall", "cause"), [(200, "finished"), (400, "target_silent")])
def test_a_helper_tunnel_has_finished_only_once_the_target_has_taken_its_last_bytes(stall, cause):
    with upload_to_a_slow_target(stall, helper="bastion") as (world, caller):
        world.until(700)
        assert (caller.record.cause, caller.far.received == UPLOAD) == (cause, cause == "finished")


def test_the_last_bytes_of_a_client_that_left_during_a_hold_wait_for_the_whole_hold():
    with script(CallerSpec(ssh=False, resume=HOUR)) as world:
        (caller,) = world.callers
        start_sshd = world.at(5.5, lambda: world._stop_sshd(reboot=False))
        world.at(10, lambda: (caller.talker.say(1000), leave(caller)))
        world.at(405, start_sshd)
        world.until(500)
        assert (caller.record.cause, caller.far.received) == ("finished", 1000)


@pytest.mark.parametrize("gap", [0, 2])
def test_held_tunnels_fill_a_new_link_and_go_on_to_the_next(monkeypatch, gap):
    monkeypatch.setattr(link, "MAX_CHANNELS", 20)
    with script(*(CallerSpec(start=n / 10, resume=60, ssh=False) for n in range(30))) as world:
        world.until(45)
        for number, sock in enumerate(reversed(list(world.network.sockets))):
            world.at(45 + gap * number, lambda sock=sock: (sock.take_reset(), sock.peer.take_reset()))
        world.until(125)
        assert [tunnel.life.state for tunnel in world.tunnels] == ["open"] * 30
        assert max(one.tunnels for one in world.links) <= 20


def test_a_way_that_was_idle_for_long_is_still_the_pools_when_a_new_fallback_joins_it():
    with script(LATER, CallerSpec(start=720), way="fallback") as world:
        world.at(0.1, lambda: world.call(world.callers[0], DialContext(ENV), via="a"))
        world.at(2, world.callers[0].finish)
        world.at(725, lambda: world.log_out(now=True))
        world.until(730)
        assert world.callers[1].record.cause == "closed"


def test_no_redial_outlives_a_logout():
    with script(CallerSpec(), rtt=0.15) as world:
        world.at(40, world._reset)
        world.at(40, lambda: (world.network.changed.fire(), world.clock.woke.fire()))
        world.at(40.2, lambda: world.log_out(now=True))
        world.until(45)
        assert len(world.sshds[0].logins) == 1


def test_a_link_whose_login_was_under_way_at_a_logout_closes_with_its_last_tunnel(monkeypatch):
    monkeypatch.setattr(ssh._Login, "needed_person", True)
    with script(CallerSpec()) as world:
        world.at(0.1, lambda: world.log_out(now=False))
        world.at(1, world.callers[0].finish)
        world.until(3)
        assert (world.callers[0].record.cause, world.links) == ("finished", [])


def test_an_open_that_is_pending_at_a_logout_goes_on_if_its_route_has_another_way():
    with script(CallerSpec(start=1), way="fallback") as world:
        restore = world._cut(*world.leg)
        world.at(3, lambda: world.log_out(now=True))
        world.at(4, restore)
        world.at(20, world.callers[0].finish)
        world.until(30)
        assert world.callers[0].record.cause == "finished"


def test_callers_who_wait_on_two_silent_links_do_not_wake_each_other(monkeypatch):
    waits, serve = [], LinkGroup._serve

    def counted(*arguments):
        waits.append(None)
        assert len(waits) < 1000
        return serve(*arguments)

    async def ask(*_):
        return "123456"

    monkeypatch.setattr(ssh.Session, "agent_key", b"key")
    monkeypatch.setattr(ssh._Login, "needed_person", True)
    monkeypatch.setattr(LinkGroup, "_serve", counted)
    with script(*[LATER] * 4) as world:

        def call(number):
            """Callers with different agents get a link each."""
            context = DialContext(ENV | {"SSH_AUTH_SOCK": f"/nowhere/{number % 2}"}, ask=ask)
            world.call(world.callers[number], context)

        world.at(0.1, lambda: call(0))
        world.at(1, lambda: call(1))
        world.at(2, lambda: [caller.finish() for caller in world.callers[:2]])
        world.at(2.3, lambda: world._cut(world.up, world.down))
        assert world.until(9, lambda: [one.late for one in world.links] == [True, True])
        world.at(0, lambda: (call(2), call(3)))
        world.until(40)
        assert waits and all(caller.record for caller in world.callers)


def test_a_callers_timers_leave_with_it(monkeypatch):
    monkeypatch.setattr(ssh._Login, "needed_person", True)
    with script(CallerSpec(dead_after=0.5, stay=2), CallerSpec(start=20)) as world:
        restore = world.at(10, lambda: world._cut(world.up, world.down))
        (only,) = world.links
        assert only.life.interval == 1
        world.at(14, restore)
        world.at(22, world.callers[1].finish)
        world.until(25)
        assert (world.callers[1].record.cause, world.links) == ("finished", [only])


async def a_code(*_):
    return "123456"


@contextmanager
def logged_in_with_a_code(monkeypatch, *callers):
    """The first caller has a terminal. The rest come when their specs say."""
    monkeypatch.setattr(ssh._Login, "needed_person", True)
    with script(*callers) as world:
        world.at(0.1, lambda: world.call(world.callers[0], DialContext(ENV, ask=a_code)))
        yield world


@pytest.mark.parametrize(("outage", "cause"), [(40, "finished"), (300, "login_required")])
def test_a_new_tunnel_waits_on_a_silent_link_that_needed_a_person(monkeypatch, outage, cause):
    first, late = replace(LATER, resume=HOUR), CallerSpec(start=10, resume=90, stay=150)
    with logged_in_with_a_code(monkeypatch, first, late) as world:
        world.at(5, lambda: world.loop.later(outage, world._cut(world.up, world.down)))
        world.until(200)
        assert (world.callers[1].record.cause, len(world.sshds[0].logins)) == (cause, 1)


@pytest.mark.parametrize(("outage", "asked"), [(10, False), (40, True)])
def test_a_hold_asks_for_a_login_only_once_its_link_has_had_dead_after(monkeypatch, outage, asked):
    with logged_in_with_a_code(monkeypatch, replace(LATER, resume=HOUR)) as world:
        world.at(5, lambda: world.loop.later(outage, world._cut(world.up, world.down)))
        world.until(100)
        events = [event for _, event, _ in world.callers[0].notices]
        assert events == ["held", *["login_needed"] * asked, "resumed"]


def test_an_idle_helper_starts_no_back_off_at_a_bastion_that_cannot_be_redialled(monkeypatch):
    """Plain ssh's bastion has nothing to resend, so it answers the client's next retransmission."""
    keeps_alive = replace(LATER, resume=90, up=Load(gap=2.0))
    for phase in (0.4, 0.9, 1.4, 1.9):
        with logged_in_with_a_code(monkeypatch, keeps_alive) as world:
            world.at(10 + phase, lambda: world.loop.later(70, world._cut(world.up, world.down)))
            world.until(80 + phase + manual.OWN_BACK_OFF + 1)
            assert world.callers[0].notices[-1][1] == "resumed", phase


@pytest.mark.parametrize(("outage", "cause"), [(85, "finished"), (math.inf, "resume_failed")])
def test_a_hold_allows_for_back_off_that_it_can_neither_see_nor_dial_past(monkeypatch, outage, cause):
    monkeypatch.setattr(ssh._Login, "needed_person", True)
    with script(CallerSpec(resume=90, up=Load(gap=2.0), stay=20), way="proxy") as world:
        world.at(10, lambda: world.loop.later(outage, world._cut(world.up, world.down)))
        world.until(10 + 2 * 90 + manual.LAST_TRY)
        assert world.callers[0].record.cause == cause


def test_a_hold_that_has_run_out_asks_no_question_that_it_would_withdraw(monkeypatch):
    """The bastion is still backing off then, so the tunnel waits on for its old link."""
    asked, prepare = [], ssh.Client.prepare

    async def unanswered(self, chain, context, prompter, step):
        if prompter.attended and world.sshds[0].logins:
            asked.append(world.loop.real - world.began)
            await asyncio.Future()
        return await prepare(self, chain, context, prompter, step)

    monkeypatch.setattr(ssh._Login, "needed_person", True)
    monkeypatch.setattr(ssh.Client, "prepare", unanswered)
    with script(replace(LATER, resume=90, down=Load(gap=1.0))) as world:
        world.at(0.1, lambda: world.call(world.callers[0], DialContext(ENV, ask=a_code, ask_run=a_code)))
        world.at(5, lambda: world.loop.later(85, world._cut(world.up, world.down)))
        world.until(200)
        assert world.callers[0].notices[-1][1] == "resumed"
        assert asked and max(asked) < 4 + 90


def test_a_hold_after_a_logout_tries_no_login_that_needs_a_person(monkeypatch):
    with logged_in_with_a_code(monkeypatch, replace(LATER, resume=HOUR)) as world:
        world.at(2, lambda: world.log_out(now=False))
        world.at(5, world._reset)
        world.until(60)
        assert len(world.laptop.dials) == 1


def test_a_crowd_that_waits_for_a_person_reads_its_keys_once_a_second(monkeypatch):
    prepared, prepare = [], ssh.Client.prepare
    monkeypatch.setattr(ssh.Client, "prepare", lambda *given: prepared.append(None) or prepare(*given))
    crowd = [CallerSpec(start=1, resume=HOUR, ssh=False)] * 100
    with logged_in_with_a_code(monkeypatch, LATER, *crowd) as world:
        world.at(10, world._reset)
        world.until(70)
        assert len(prepared) <= 62


def test_a_new_tunnel_does_not_follow_a_hold_to_an_address_that_the_name_has_lost():
    with script(CallerSpec(resume=HOUR), CallerSpec(start=20), twins=True) as world:
        world.until(2)
        (first,) = [one.origin.address for one in world.links]
        world._twins[:] = [address for address in world._twins if address != first]
        world.at(5, world._reset)
        world.until(25)
        held, new = (tunnel.connection.carrier.origin.address for tunnel in world.tunnels)
        assert (held, new) == (first, world._twins[0])


def test_a_caller_that_has_waited_for_its_turn_gets_a_whole_try():
    with script(*[CallerSpec(start=2 * n, stay=0.9) for n in range(3)], link_idle=0.2) as world:
        world.until(0.01)
        world.config = replace(world.config, limits=Limits(dials=2, explicit=frozenset({"dials"})))
        world.until(50)
        assert [caller.record.cause for caller in world.callers] == ["finished"] * 3
        assert world.callers[2].opened_at - world.began > 31


@pytest.mark.parametrize("way", ["one hop", "proxy", "chain"])
@pytest.mark.parametrize("flaps", [(30, 15), (40, 20), (60, 15)])
def test_a_hold_with_no_helper_outlasts_outages_that_are_each_shorter_than_it(way, flaps):
    caller = CallerSpec(resume=90, up=Load(gap=2.0), down=Load(gap=1.0))
    scenario = Scenario(way, fault="flapping", flaps=flaps, length=200, forbids="unix", callers=(caller,))
    world = World(scenario)
    world.run()
    assert Plain(scenario).run().callers[0].whole
    assert world.callers[0].whole


def test_a_target_whose_sshd_is_filtered_seldom_delays_the_tunnels_to_its_other_ports():
    callers = [CallerSpec(start=10 * n, resume=90, helper="target", ssh=False, stay=1) for n in range(60)]
    with script(*callers, ufw=False) as world:
        take_syn = world.target.take_syn
        world.target.take_syn = lambda sock, port, back: port == 22 or take_syn(sock, port, back)
        world.until(610)
        assert {caller.record.cause for caller in world.callers} == {"finished"}
        assert sum(caller.opened_at - caller.began > 1 for caller in world.callers[30:]) <= 1


@pytest.mark.parametrize("length", [1.5, 2.5, 4])
def test_an_open_outlasts_a_blip_though_the_fallback_has_no_path_to_its_target(length):
    callers = CallerSpec(stay=1), CallerSpec(start=7.01, stay=20)
    with script(*callers, way="fallback") as world:
        fallback, nowhere = world.bastions[1], Line(world.loop, 0.001)
        world.laptop.link_to(fallback, Line(world.loop, 0.025), Line(world.loop, 0.025))
        fallback.link_to(world.target, nowhere, nowhere)
        world._cut(nowhere)
        world.at(7, lambda: world.loop.later(length, world._cut(world.up, world.down)))
        world.until(100)
        assert world.callers[1].whole


def test_a_second_of_loss_on_one_link_of_two_leaves_no_open_behind():
    crowd = [CallerSpec(start=20, stay=3)] * 8
    with script(CallerSpec(ssh=False), CallerSpec(ssh=False), *crowd, links=2, ufw=False) as world:
        world.until(19.99)
        sock, own = next(iter(world.network.sockets)), Line(world.loop, world.up.delay)
        sock.line = own
        world.loop.later(1, world._cut(own))
        world.until(40)
        assert all(caller.whole for caller in world.callers[2:]) and not world.service.mute


def test_a_refusal_that_wait_remembers_fails_no_other_caller():
    callers = CallerSpec(stay=1), CallerSpec(start=5, wait=60), CallerSpec(start=18, stay=5)
    with script(*callers, ufw=False) as world:
        listener = world.at(4, lambda: world.target.listeners.pop(PORT))
        world.at(17, lambda: world.target.listeners.update({PORT: listener}))
        world.at(18.01, world._reset)
        world.until(40)
        assert world.callers[2].whole


@pytest.mark.parametrize("wait", [2, 9, 20, 60])
def test_wait_finds_an_ssh_port_that_opens_just_before_its_time_is_up(wait):
    with script(CallerSpec(stay=1), CallerSpec(start=40, wait=wait, stay=wait + 5)) as world:
        listener = world.at(4, lambda: world.target.listeners.pop(PORT))
        world.at(40 + wait - 0.1, lambda: world.target.listeners.update({PORT: listener}))
        world.until(200)
        assert world.callers[1].whole


@pytest.mark.parametrize("resume", [0, 60])
def test_an_open_moves_again_if_the_fallbacks_link_goes_silent_too(resume):
    with script(CallerSpec(stay=1), CallerSpec(start=7.01, resume=resume), way="fallback") as world:

        def silence_links_to(bastion):
            for sock in world.client.sockets:
                if sock.peer_address == bastion.address:
                    sock.line = sock.peer.line = Line(world.loop, world.up.delay)
                    world._cut(sock.line)

        def first_syn(*syn):
            del world.target.take_syn
            silence_links_to(world.bastions[1])
            world.target.take_syn(*syn)

        world.at(7, lambda: silence_links_to(world.bastions[0]))
        world.target.take_syn = first_syn
        world.until(7 + 3 * manual.SUSPECT)
        assert world.callers[1].talking_at


def test_callers_who_wait_out_a_refused_login_share_their_looks_at_the_keys(monkeypatch):
    looks, prepare = [], ssh.Client.prepare
    monkeypatch.setattr(ssh.Client, "prepare", lambda *given: looks.append(None) or prepare(*given))
    with script(*(CallerSpec(start=1 + number / 30, wait=60) for number in range(50))) as world:
        world.sshds[0].has_key_at = math.inf
        world.until(100)
        assert len(looks) < 2 * 60 / manual.QUICK_RETRY


def test_an_outage_of_the_first_hop_holds_a_tunnel_whose_upload_would_excuse_the_second():
    caller = CallerSpec(resume=90, up=Load(bulk=1 << 20, bulk_at=6))
    world = keeps_promises(Scenario(way="chain", rate=125e3, fault="outage", length=10, callers=(caller,)))
    assert [event for _, event, _ in world.callers[0].notices] == ["held", "resumed"]
    assert [outage["hop"] for outage in world.callers[0].record.outages] == ["a"]
