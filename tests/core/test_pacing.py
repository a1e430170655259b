import pytest

from jumpd.core.loss import REMEMBERED, LossWatch, Segments
from jumpd.core.pacing import (
    LARGEST_WINDOW,
    SHARED_WINDOW,
    WINDOW,
    Pacer,
    RateMeter,
    Typing,
    WindowPool,
    roomy_window,
)

RTT, RATE = 0.05, 1_250_000


def ping_for(pacer, seconds, rtts, rate=RATE, since=0.0):
    for number in range(int(seconds * 100)):
        pacer.ping_answered(since + number / 100, rtts[number % len(rtts)], RTT, int(rate / 100))


def test_replies_that_only_waited_for_nagle_are_no_queue():
    pacer = Pacer(RTT)
    ping_for(pacer, 2, [0.09, 0.08, 0.07, 0.06, RTT])
    assert pacer.pace is None


def test_a_queue_slows_an_upload_but_never_below_half_and_a_clear_line_frees_it():
    pacer = Pacer(RTT)
    ping_for(pacer, 1, [0.5])
    assert pacer.pace == pytest.approx(RATE / 2, rel=0.05)
    pacer.sent(1.0, RATE // 2)
    assert not pacer.may_send(1.9) and pacer.may_send(2.1)
    ping_for(pacer, 2, [RTT], since=1)
    assert pacer.pace is None


def meter(rate, rtt):
    inflow = RateMeter()
    for second in range(3):
        inflow.delivered(second, rate, rtt)
    return inflow


@pytest.mark.parametrize(
    ("rate", "rtt", "shared", "window"),
    [
        (100_000, 0.05, False, WINDOW),
        (100_000, 0.05, True, SHARED_WINDOW),
        (300_000_000, 0.0001, True, WINDOW),
        (30_000_000, 0.15, False, 6_000_000),
        (1_000_000_000, 0.15, False, LARGEST_WINDOW),
    ],
)
def test_a_window_follows_the_rate_and_the_round_trip(rate, rtt, shared, window):
    assert roomy_window(meter(rate, rtt), rtt, shared=shared) == window


def test_windows_grow_only_as_far_as_the_pool_lasts_and_give_it_back():
    pool = WindowPool(100)
    assert pool.resize(WINDOW, WINDOW + 80) == WINDOW + 80
    assert pool.resize(WINDOW, WINDOW + 80) == WINDOW + 20
    assert pool.resize(WINDOW + 80, 0) == 0 and pool.free == 80


@pytest.mark.parametrize(
    ("gap", "between", "typed"), [(0.2, 100, True), (5, 100, False), (0.2, 1 << 20, False)]
)
def test_keys_are_typing_and_keepalives_and_acknowledgements_are_not(gap, between, typed):
    typing = Typing()
    for number in range(5):
        typing.short_write(number * gap, number * between)
    assert typing.interactive(4 * gap, 4 * between) is typed


@pytest.mark.parametrize(("total", "lost", "losing"), [(1000, 5, True), (100, 1, False), (100_000, 5, False)])
def test_loss_needs_a_share_of_the_segments_and_more_than_a_stray_one(total, lost, losing):
    watch = LossWatch(0)
    watch.counted(3, Segments(total, lost))
    assert watch.losing is losing


def test_only_several_busy_tunnels_suffer_and_not_for_ever():
    watch = LossWatch(0)
    watch.shared(1, 1)
    assert not watch.sufferers(1)
    watch.shared(2, 3)
    assert watch.sufferers(3) == 3 and not watch.sufferers(2 + REMEMBERED)
