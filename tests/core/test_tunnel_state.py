"""A tunnel's states, and the outcome that each order of events leaves."""

import pytest

from jumpd.core.causes import Cause, Outcome
from jumpd.core.tunnel_state import Departure, TunnelLife, TunnelState

CUT = Outcome(Cause.BASTION_CLOSED, "It closed the link.")


@pytest.fixture
def life():
    life = TunnelLife()
    life.opened()
    return life


def test_a_tunnel_has_finished_only_once_its_last_bytes_have_arrived(life):
    life.client_closed(Departure(client_finished=True, target_finished=False))
    assert (life.state, life.outcome) == (TunnelState.CLOSING, None)
    life.upstream_closed(None)
    assert (life.state, life.outcome.cause) == (TunnelState.ENDED, Cause.FINISHED)


def test_a_cut_while_the_last_bytes_move_is_the_outcome(life):
    life.client_closed(Departure(client_finished=True, target_finished=False))
    life.upstream_closed(CUT)
    assert life.outcome == CUT


def test_a_client_that_leaves_in_a_silence_is_told_of_it(life):
    life.client_closed(Departure(True, False, "gate", 12.0))
    assert (life.outcome.cause, life.silent_for) == (Cause.CLIENT_GONE, 12)
    assert "gate had not answered for 12 s" in life.outcome.message


def test_the_first_outcome_stands(life):
    life.end(CUT)
    life.client_closed(Departure(True, True))
    life.upstream_closed(Outcome(Cause.SHUTDOWN, "It stopped."))
    assert life.outcome == CUT


def test_an_event_that_the_state_does_not_allow_is_an_error(life):
    with pytest.raises(ValueError):
        life.opened()
    life.reopening()
    with pytest.raises(ValueError):
        life.reopening()


@pytest.mark.parametrize(
    "before, by_itself",
    [
        (lambda life: None, True),
        (lambda life: life.end(CUT), False),
        (lambda life: life.dismissed(CUT), False),
    ],
)
def test_a_client_that_jumpd_has_cut_or_dismissed_has_not_left_by_itself(life, before, by_itself):
    before(life)
    life.client_closed(Departure(client_finished=True, target_finished=False))
    assert life.client_left is by_itself
