"""Fixtures and rules for the whole suite."""

import gc
import inspect
import os
import signal
import sys

import pytest

from tests.lab import Lab, forks
from tests.lab.sshd import Sshd

# A suite started with & inherits SIGINT as ignored, and would hand that on to every program that it tests.
signal.signal(signal.SIGINT, signal.default_int_handler)
# So does one under nohup with SIGHUP. A handler ignores it just as well, and is not inherited.
if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:
    signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.fixture
def lab():
    if sys.platform != "linux":
        pytest.skip("the test lab needs Linux")
    with Lab() as lab:
        yield lab
        print(lab.logs())  # pytest shows this only for a test that failed


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """The recipes take no short cut, and tests of jumpd's own processes run the installed script."""
    forks.commands = forks.CLIENTS if item.get_closest_marker("unforked") else forks.ALL
    Sshd.spares_cpu = True
    if item.nodeid.startswith("tests/recipes/"):
        forks.commands, Sshd.spares_cpu = set(), False


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    _mark_slow_cases(items, are_whole=not any("[" in argument for argument in config.args))
    _mark_lab_tests(items)
    yield  # `-m` and `-k` choose here.
    if hasattr(config, "workerinput"):
        items[:] = _in_order_of_waiting(items, config.workerinput["workercount"])


def _mark_slow_cases(items, are_whole):
    """`are_whole` says that each test came with all its cases, so that a mistyped id can be told."""
    collected = {item.nodeid for item in items}
    for item in items:
        if quick := item.get_closest_marker("slow_except"):
            named = {f"{item.nodeid.partition('[')[0]}[{case}]" for case in quick.args}
            if are_whole and named - collected:
                raise pytest.UsageError(f"slow_except names no such case: {', '.join(named - collected)}")
            if item.nodeid not in named:
                item.add_marker(pytest.mark.slow)


def _mark_lab_tests(items):
    for item in items:
        # A test uses the lab through `lab`, or through a fixture of its module's that makes one.
        fixtures = [made[-1].func for made in item._fixtureinfo.name2fixturedefs.values()]
        if any(
            "Lab" in inspect.unwrap(function).__code__.co_names for function in [item.function, *fixtures]
        ):
            item.add_marker(pytest.mark.lab)


def _in_order_of_waiting(items, workers):
    """A third of the workers start with the lengthy tests, and each ends with tests that need no lab.

    That keeps the cores busy at both ends of a run. xdist gives each worker an equal run of the list.
    """
    lengthy = [item for item in items if item.get_closest_marker("lengthy")]
    others = [item for item in items if item not in lengthy]
    in_lab = [item for item in others if item.get_closest_marker("lab")]
    busy = [item for item in others if not item.get_closest_marker("lab")]
    waiters, ordered = max(1, workers // 3), []

    def share(some, worker):
        return some[worker * len(some) // workers : (worker + 1) * len(some) // workers]

    for worker in range(workers):
        first = lengthy[worker::waiters] if worker < waiters else []
        ordered += [*first, *share(in_lab, worker), *share(busy, worker)]
    return ordered


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What is collected stays for good, so the garbage collector need not walk it."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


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
