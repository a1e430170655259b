"""The queue of a channel's unsent bytes."""

import random
import tracemalloc

from hypothesis import given, settings
from hypothesis import strategies as st

from jumpd.net.byte_queue import SMALL, ByteQueue

sizes = st.integers(0, 3 * SMALL)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(sizes, sizes)))
def test_bytes_leave_as_they_came(steps):
    backlog, model, rng = ByteQueue(), b"", random.Random(0)
    for added, wanted in steps:
        backlog.add(data := rng.randbytes(added))
        model += data
        count = min(wanted, len(model))
        assert b"".join(backlog.take(count)) == model[:count]
        model = model[count:]
        assert backlog.size == len(model)


def test_a_trickle_takes_about_the_memory_that_it_counts_for():
    backlog = ByteQueue()
    tracemalloc.start()
    try:
        for _ in range(50_000):
            backlog.add(b"k")
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert backlog.size <= held < 2 * backlog.size
