import pytest

from tests.lab import Lab

from .estate import Estate


@pytest.fixture(scope="module")
def shared():
    with Lab() as lab:
        yield Estate(lab)


@pytest.fixture
def estate(shared):
    return shared.reset()
