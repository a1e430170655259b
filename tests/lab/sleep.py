"""A laptop's sleep, as far as its programs and its peers can tell."""

import signal
from contextlib import contextmanager


@contextmanager
def asleep(host, link):
    """Stop all of a host's processes and silence its link. The link is back by the time they run again."""
    for family in host._families:
        family.freeze()
    link.silence()
    try:
        yield
    finally:
        link.restore()
        for family in host._families:
            family.signal(signal.SIGCONT)
