"""How long a tunnel waits, open or new, on a scripted clock."""

import pytest

from jumpd.config.schema import Supervise
from jumpd.core.causes import Cause, Failure, Place
from jumpd.core.patience import Patience, Trouble, backoff_allowance
from jumpd.core.retries import Refusals, Retries

FIRST, SECOND = Place("a", "a"), Place("b", "b")
SILENT = Failure(Cause.BASTION_UNREACHABLE, "It is silent.", retryable=True, outage=True)
REFUSED = Failure(Cause.TARGET_REFUSED, "It refused.", retryable=True)
DENIED = Failure(Cause.AUTH_FAILED, "It refused the key.")


def troubled(patience, trouble, place, since, real_since, allowed):
    patience.troubled(trouble, place, since, real_since)
    patience.hold(allowed)


def spans(patience):
    return [(one.place, one.began, one.ended) for one in patience.outages]


def test_a_hold_runs_from_the_last_sign_of_life_and_is_recorded():
    patience = Patience()
    troubled(patience, Trouble.LINK_AWAY, FIRST, 10, 10, 90)
    assert (patience.held, patience.deadline, patience.time_held(13)) == (True, 100, 3)
    assert patience.recovered(40, 40) == 30
    assert (patience.state, patience.resumes, spans(patience)) == (Trouble.CARRIED, 1, [(FIRST, 10, 40)])


def test_a_sleep_counts_in_the_record_and_not_against_the_deadline():
    patience = Patience()
    troubled(patience, Trouble.LINK_AWAY, FIRST, 10, 10, 30)
    assert (patience.recovered(12, 3612), patience.resumes) == (3602, 1)


def test_an_outage_with_no_hold_is_recorded_and_is_no_resume():
    patience = Patience()
    troubled(patience, Trouble.LINK_AWAY, FIRST, 10, 10, 0)
    assert not patience.held
    patience.recovered(18, 18)
    assert (patience.resumes, patience.time_held(20), spans(patience)) == (0, 0, [(FIRST, 10, 18)])


def test_an_outage_that_moves_to_another_hop_is_two():
    patience = Patience()
    troubled(patience, Trouble.LINK_AWAY, FIRST, 10, 10, 90)
    troubled(patience, Trouble.STALLED, SECOND, 25, 25, 90)
    assert spans(patience) == [(FIRST, 10, 25), (SECOND, 25, None)]
    assert patience.time_held(30) == 20


def test_an_event_that_the_state_does_not_allow_is_an_error():
    patience = Patience()
    with pytest.raises(ValueError):
        patience.recovered(0, 0)
    with pytest.raises(ValueError):
        patience.hold(30)
    troubled(patience, Trouble.STALLED, FIRST, 0, 0, 30)
    with pytest.raises(ValueError):
        troubled(patience, Trouble.STALLED, FIRST, 1, 1, 30)


@pytest.mark.parametrize(("silence", "allowed"), [(3, 20), (30, 60), (3600, 122)])
def test_a_link_gets_twice_its_silence_once_the_path_works(silence, allowed):
    assert backoff_allowance(silence, 20) == allowed


@pytest.mark.parametrize(
    ("layers", "waits"),
    [
        ([{}], 20),
        ([{"resume": 90}], 90),
        ([{"resume": 5}], 20),
        ([{"resume": 90, "dead_after": 8}], 8),
        ([{"resume": 90, "dead_after": 20}], 90),
        ([{"dead_after": 8}, {"resume": 90}], 90),
        ([{"resume": 90}, {"dead_after": 20}], 20),
    ],
)
def test_resume_decides_unless_dead_after_is_set_more_specifically(layers, waits):
    settings = Supervise()
    for overrides in layers:
        settings = settings.over(overrides)
    assert settings.patience == waits


@pytest.mark.parametrize(
    ("wait", "patience", "failure", "tries_again"),
    [
        (0, 0, SILENT, False),
        (0, 90, SILENT, True),
        (0, 90, REFUSED, False),
        (60, 0, REFUSED, True),
        (60, 90, DENIED, False),
    ],
)
def test_resume_waits_for_an_outage_and_wait_for_a_boot(wait, patience, failure, tries_again):
    assert (Retries(0, wait, patience).pause(failure, 0, 8, 0.5) is not None) == tries_again


def test_a_new_tunnels_last_try_begins_when_its_time_is_up():
    retries = Retries(0, patience=30)
    assert retries.pause(SILENT, 29, 37, 0.5) is not None
    assert retries.pause(SILENT, 30, 38, 0.5) is None
    assert "The 30 s that `resume` allows ran out" in retries.last_word(SILENT).message


@pytest.mark.parametrize(("wait", "patience", "is_advised"), [(0, 0, True), (0, 90, True), (5, 0, False)])
def test_wait_is_advised_only_to_a_caller_who_has_not_used_it(wait, patience, is_advised):
    assert ("--wait" in Retries(0, wait, patience).last_word(REFUSED).message) == is_advised


def test_a_link_that_closes_under_an_open_is_replaced_twice():
    retries, closed = Retries(0), Failure(Cause.BASTION_CLOSED, "It closed the link.")
    assert [retries.pause(closed, 0, 0, 0.5) for _ in range(3)] == [0, 0, None]


def test_an_outage_never_begins_before_the_last_one_was_over():
    """The last sign of life can be the very reply that ended the hold before."""
    patience = Patience()
    troubled(patience, Trouble.LINK_AWAY, FIRST, 10, 10, 90)
    patience.recovered(15, 15)
    troubled(patience, Trouble.LINK_AWAY, FIRST, 14, 14, 90)
    patience.recovered(20, 20)
    assert (spans(patience), patience.time_held(30)) == ([(FIRST, 10, 15), (FIRST, 15, 20)], 10)


def test_retries_ask_a_refusing_port_at_most_five_times_in_30_s():
    refusals, asked = Refusals(), []
    for now in (quarter / 4 for quarter in range(400)):
        if not refusals.stands(now):
            asked.append(now)
            refusals.asked(now)
            refusals.answered(now, Failure(Cause.TARGET_REFUSED, "It refused."))
    assert asked[:7] == [0, 1, 4, 10, 21, 32, 43]
    refusals.answered(asked[-1], None)
    assert not refusals.stands(asked[-1])


@pytest.mark.parametrize(("began", "tries_again"), [(29.99, True), (22, False), (30, False)])
def test_wait_ends_with_a_try_that_began_when_its_time_was_up_or_was_a_slow_one(began, tries_again):
    away = Failure(Cause.BASTION_UNREACHABLE, "It refused.", retryable=True, outage=True)
    assert (Retries(0, wait=30).pause(away, began, 30.01, 0.5) is not None) == tries_again
