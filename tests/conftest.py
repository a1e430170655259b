"""Fixtures and rules for the whole suite."""

import os
import signal
import sys

import pytest

from tests.lab import Lab

# A suite started with & inherits SIGINT as ignored, and would hand that on to every program that it tests.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def lab():
    if sys.platform != "linux":
        pytest.skip("the test lab needs Linux")
    with Lab() as lab:
        yield lab
        print(lab.logs())  # pytest shows this only for a test that failed


def _fail_skip_in_ci(report):
    """CI installs every tool, so a skip there means that a test has quietly stopped running."""
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        report.outcome = "failed"
        report.longrepr = f"A skip is a failure in CI. {report.longrepr[2]}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _fail_skip_in_ci((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_skip_in_ci((yield))
