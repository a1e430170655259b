import pytest

from jumpd.core.windows import (
    LARGEST_WINDOW,
    LEAST_WINDOW,
    WINDOW,
    FirstWindow,
    RateMeter,
    WindowPool,
    path_rtt,
    window,
)


def meter(rate, rtt):
    inflow = RateMeter()
    for second in range(60):
        inflow.delivered(second, rate, rtt)
    return inflow


@pytest.mark.parametrize(
    ("rate", "rtt", "shared", "size"),
    [
        (100_000, 0.05, False, WINDOW),
        (100_000, 0.05, True, LEAST_WINDOW),
        (300_000_000, 0.0001, True, WINDOW),
        (30_000_000, 0.15, False, 6_000_000),
        (1_000_000_000, 0.15, False, LARGEST_WINDOW),
    ],
)
def test_a_window_follows_the_rate_and_the_round_trip(rate, rtt, shared, size):
    assert window(meter(rate, rtt), rtt, rtt, WINDOW, shared=shared) == size


@pytest.mark.parametrize("by_tcp", [0.4, 0.0001, None], ids=["a queue or a new path", "a proxy", "macOS"])
def test_a_window_that_is_the_limit_doubles_though_the_round_trip_has_grown(by_tcp):
    rtt = path_rtt(0.4, 0.02, by_tcp)
    assert window(meter(LEAST_WINDOW / 0.4, 0.02), rtt, 0.02, 0, shared=True) >= 2 * LEAST_WINDOW


@pytest.mark.parametrize("rate", [32_000, 250_000, 1_250_000, 100_000_000])
def test_a_first_window_is_seconds_of_the_line_and_never_what_limits_it(rate):
    first = FirstWindow()
    for step in range(1000):
        first.arrived(step / 100, rate // 100)
    assert min(2 * rate, WINDOW) <= first.size < 9 * rate


def test_a_queue_in_the_bastions_buffers_does_not_count():
    assert path_rtt(1.5, 0.05, 0.06) == 0.06


def test_windows_grow_only_as_far_as_the_pool_lasts_and_give_it_back():
    pool = WindowPool(100)
    assert pool.resize(WINDOW, WINDOW + 80) == WINDOW + 80
    assert pool.resize(WINDOW, WINDOW + 80) == WINDOW + 20
    assert pool.resize(WINDOW + 80, 0) == 0 and pool.free == 80
