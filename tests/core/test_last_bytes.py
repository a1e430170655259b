"""What a run's end does with each connection, on a scripted clock."""

import math

from jumpd.core.last_bytes import MOST_QUEUED, LastBytes, Next
from jumpd.core.tunnel_state import LINGER


def play(taken=lambda now: 0, unsent=lambda now: 0, at_eof=False, confirmed=lambda now: math.inf):
    """The first step that is not a wait, and when it comes."""
    state = LastBytes(0, 0, drain=10)
    for now in (step / 20 for step in range(20 * 1000)):
        queued = unsent(now)
        step = state.look(
            now, taken(now), queued, delivering=queued > 0, at_eof=at_eof, confirmed=confirmed(now)
        )
        if step is not Next.WAIT:
            return step, round(now)
    return Next.WAIT, math.inf


def test_an_idle_client_is_dismissed_at_once():
    assert play() == (Next.DISMISS, 0)


def test_bytes_that_move_are_waited_for_however_long_they_take():
    assert play(unsent=lambda now: max(0, 900 - int(now)), at_eof=True) == (Next.DISMISS, 900)


def test_a_live_client_is_dismissed_only_once_its_bytes_are_confirmed():
    step = play(unsent=lambda now: now < 2, confirmed=lambda now: now - 5)
    assert step == (Next.DISMISS, 7)


def test_a_target_that_stops_reading_is_given_up():
    assert play(unsent=lambda now: 1, at_eof=True) == (Next.CUT_STUCK, LINGER)


def test_a_client_that_writes_on_is_cut_by_time_or_by_volume():
    assert play(taken=lambda now: int(100 * now)) == (Next.CUT_WRITER, 10)
    assert play(taken=lambda now: int(MOST_QUEUED * now / 50), unsent=lambda now: 1) == (Next.CUT_WRITER, 50)
