"""When a hop counts as slow to look names up, and how long a burst waits to find out."""

import math
from types import SimpleNamespace

from jumpd.links.lookups import Lookups


def test_a_hop_is_slow_for_ten_minutes_after_a_stall():
    lookups = Lookups()
    assert not lookups.slow(0)
    lookups.stalled(100)
    assert [lookups.slow(now) for now in (699, 700)] == [True, False]


def test_a_burst_waits_for_its_first_lookup_and_no_longer():
    link, lookups = SimpleNamespace(resolving=True, life=SimpleNamespace(proven_until=9)), Lookups()
    for now in (10, 11):
        lookups.granted(link, now)
    assert lookups.shares_at == 13
    link.life.proven_until = 10.01
    assert lookups.shares_at == -math.inf
