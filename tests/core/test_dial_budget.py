"""The dial budget, on a scripted clock."""

from itertools import pairwise

import pytest

from jumpd.core.dial_budget import DialBudget, Need

LIMIT = 5


def dial(budget, now, need, *, logged_in):
    entry = budget.began(now, need)
    budget.answered(entry, now)
    budget.ended(entry, logged_in=logged_in)
    return entry


def tries(budget, need, *, logged_in, start=0, seconds=200):
    """When a caller who always wants a dial gets one."""
    times = []
    for now in (start + tenth / 10 for tenth in range(10 * seconds)):
        if budget.delay(now, LIMIT, need) <= 0:
            dial(budget, now, need, logged_in=logged_in)
            times.append(now)
    return times


def most_in_30_seconds(times):
    return max(sum(at <= other < at + 30 for other in times) for at in times)


@pytest.mark.parametrize("logged_in", [True, False])
@pytest.mark.parametrize("need", [Need.RETRY, Need.LAST_TRY, Need.SPARE])
def test_jumpds_own_dials_stay_under_ufw_limit(need, logged_in):
    assert most_in_30_seconds(tries(DialBudget(), need, logged_in=logged_in)) <= LIMIT - 2 * (
        need is Need.SPARE
    )


def test_callers_are_not_held_back_while_dials_succeed():
    assert len(tries(DialBudget(), Need.ASKED, logged_in=True, seconds=2)) == 20


def test_callers_stay_under_ufw_limit_while_dials_fail():
    assert most_in_30_seconds(tries(DialBudget(), Need.ASKED, logged_in=False)) <= LIMIT


def test_a_limit_that_the_user_set_binds_callers_too():
    budget = DialBudget()
    for _ in range(LIMIT):
        dial(budget, 0, Need.ASKED, logged_in=True)
    assert (budget.delay(1, LIMIT, Need.ASKED), budget.delay(1, LIMIT, Need.ASKED, binds_all=True)) == (0, 30)


def test_a_caller_does_not_add_a_sixth_connection_to_jumpds_own():
    budget = DialBudget()
    for need in (*[Need.ASKED] * 3, Need.RETRY, Need.RETRY):
        dial(budget, 0, need, logged_in=True)
    assert budget.delay(1, LIMIT, Need.ASKED) == 30


@pytest.mark.parametrize(("sessions", "redial_waits"), [(4, 0), (5, 30), (6, 0)])
def test_a_redial_waits_for_sessions_logins_unless_they_show_that_there_is_no_limit(sessions, redial_waits):
    budget = DialBudget()
    for _ in range(sessions):
        dial(budget, 0, Need.ASKED, logged_in=True).per_session = True
    assert (budget.delay(1, LIMIT, Need.RETRY), budget.delay(1, LIMIT, Need.LAST_TRY)) == (redial_waits, 0)
    dial(budget, 1, Need.RETRY, logged_in=True)
    assert budget.delay(1, LIMIT, Need.ASKED) == 0


def shut_out_gaps(*, by_firewall):
    budget, times = DialBudget(), [0]
    while len(times) < 9:
        entry = budget.began(times[-1], Need.RETRY)
        entry.shut_out, entry.by_firewall = True, by_firewall
        budget.answered(entry, times[-1])
        budget.ended(entry)
        times.append(times[-1] + budget.delay(times[-1], LIMIT, Need.RETRY))
    return [later - earlier for earlier, later in pairwise(times)]


def test_redials_at_a_closed_port_end_up_at_three_in_30_seconds_which_lets_ufw_limit_open():
    gaps = shut_out_gaps(by_firewall=False)
    assert gaps[0] == 1 and all(10 < gap <= 15 for gap in gaps[3:])


def test_redials_that_a_firewall_keeps_rejecting_leave_it_a_whole_window():
    assert shut_out_gaps(by_firewall=True) == [11, 11, *[31] * 6]


def test_failing_redials_are_never_more_than_15_seconds_apart():
    times = tries(DialBudget(), Need.RETRY, logged_in=False)
    assert times[1] == 1
    assert max(later - earlier for earlier, later in pairwise(times)) <= 15


def test_a_dial_that_a_change_of_network_cuts_short_does_not_delay_the_next():
    budget = DialBudget()
    dial(budget, 0, Need.ASKED, logged_in=True)
    pending = budget.began(3, Need.RETRY)
    budget.network_changed()
    budget.ended(pending)
    assert budget.delay(3.5, LIMIT, Need.RETRY) == 0


def test_a_dial_that_never_left_this_machine_is_free():
    budget = DialBudget()
    for _ in range(2 * LIMIT):
        budget.never_sent(entry := budget.began(0, Need.RETRY))
        budget.ended(entry)
    assert budget.delay(0, LIMIT, Need.RETRY) == 0


def test_dials_that_fail_side_by_side_still_get_the_quick_retry():
    budget = DialBudget()
    for entry in [budget.began(0, Need.FURTHER) for _ in range(2)]:
        budget.ended(entry)
    assert budget.delay(0, LIMIT, Need.RETRY) == 1
