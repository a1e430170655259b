"""The short form of `make soak`, and proof that its judge can convict."""

import sys

import pytest

from bench.soak.judge import problem
from bench.soak.mischief import Fault
from bench.soak.run import soak
from bench.soak.traffic import Trip


@pytest.mark.skipif(sys.platform != "linux", reason="the test lab needs Linux")
@pytest.mark.lab
@pytest.mark.slow
def test_short_soak():
    problems = soak(seconds=20, seed=13)
    assert not problems, "\n".join(problems)


@pytest.mark.parametrize(
    ("route", "result", "cause", "fault", "verdict"),
    [
        ("one-hop", "broken", "bastion_closed", ("reset", "a"), None),
        ("one-hop", "broken", "bastion_closed", ("reset", "b"), "a cut of a healthy tunnel"),
        ("one-hop", "broken", "bastion_silent", ("short outage", "a"), "a cut of a healthy tunnel"),
        ("resume", "broken", "resume_failed", ("reboot", "b"), None),
        ("resume", "broken", "resume_failed", ("reset", "b"), "a cut of a healthy tunnel"),
        ("one-hop", "broken", "finished", ("reboot", "target"), None),
        ("helper", "broken", "finished", ("reboot", "target"), "a cut without a cause"),
        ("one-hop", "hang", "client_gone", ("reset", "a"), "a hang"),
        ("one-hop", "wrong byte", "client_gone", ("reset", "a"), "a wrong byte"),
    ],
)
def test_judge(route, result, cause, fault, verdict):
    record = {"cause": cause, "seconds": 10}
    trip = Trip(route, "forward", began=0, opened=1, ended=10, result=result, record=record)
    assert problem(trip, [Fault(*fault, began=5, ended=6)]) == verdict
