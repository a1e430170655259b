"""How many connections a target is sent, and how many targets are remembered."""

import pytest

from jumpd.core.address import Address
from jumpd.core.admission import Admission
from jumpd.core.causes import Cause, Failure
from jumpd.core.dial_budget import Need
from jumpd.net.clock import Clock
from jumpd.net.tasks import Tasks
from jumpd.targets import gate

from ..sim.loop import Loop


@pytest.mark.parametrize(
    ("speaks_ssh", "need", "gaps"),
    [
        (True, Need.ASKED, [0, 0, 8, 8, 23]),
        (True, Need.LAST_TRY, [0, 0, 8, 8, 23]),
        (True, Need.RETRY, [0, 23, 23]),
        (True, Need.SPARE, [0, 23, 23]),
        (False, Need.ASKED, [0, 0, 0.25, 0.25, 0.25]),
        (False, Need.RETRY, [0, 23, 23]),
    ],
)
def test_opens_at_a_silent_target_are_spaced_by_how_many_are_outstanding(speaks_ssh, need, gaps):
    admission = Admission(speaks_ssh=speaks_ssh)
    admission.sent(100)
    for outstanding, gap in enumerate(gaps):
        assert admission.has_room(100 + gap, outstanding, (), need)
        assert not (gap and admission.has_room(100 + gap - 0.1, outstanding, (), need))


def test_retries_leave_at_most_three_opens_outstanding():
    admission = Admission(speaks_ssh=True)
    admission.sent(100)
    assert not admission.has_room(160, 3, (), Need.RETRY)


@pytest.mark.parametrize(
    ("answers", "away"),
    [([(3, 0), (3.01, 2.5), (7, 4)], True), ([(0.1, 0), (4, 1)], False)],
    ids=["nobody answers ARP", "a firewall that then limits its rate"],
)
def test_no_route_is_an_outage_unless_it_has_come_at_once(answers, away):
    admission = Admission(speaks_ssh=True)
    assert {admission.no_route(now, asked_at) for now, asked_at in answers} == {away}


def test_opens_that_take_long_keep_no_other_from_logging_in():
    admission = Admission(speaks_ssh=True)
    admission.answered(100)
    assert [admission.has_room(100 + after, 0, [100] * 8, Need.ASKED) for after in (0.5, 1)] == [False, True]


def test_after_a_port_scan_idle_targets_give_way_and_busy_ones_do_not(monkeypatch):
    def scan():
        gates = gate.Gates(Clock(lambda: loop.real), Tasks())
        (busy := gates.gate(None, Address("10.0.0.1", 22))).tunnels = 1
        for port in range(1000, 1300):
            gates.gate(None, Address("10.0.0.2", port))
        seen.append(gates.gate(None, Address("10.0.0.1", 22)) is busy)
        with pytest.raises(Failure) as refusal:
            for port in range(2000, 2300):
                gates.gate(None, Address("10.0.0.2", port)).tunnels = 1
        seen.append(refusal.value.cause)

    monkeypatch.setattr(gate, "MAX_GATES", 100)
    loop, seen = Loop(), []
    loop.call_soon(scan)
    loop.run_until(lambda: seen, loop.real + 1)
    assert (seen, loop.errors) == ([True, Cause.OVERLOADED], [])
