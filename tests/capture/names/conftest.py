import pytest

from tests.lab import Lab

from .zones import Zones


@pytest.fixture(scope="module")
def shared_zones():
    with Lab() as lab:
        zones = Zones(lab)
        for host, word in (
            (zones.target.host, b"inside"),
            (zones.other.host, b"other"),
            (zones.public.host, b"public"),
        ):
            for port in (7, 8):
                lab.server(lambda sock, word=word: sock.sendall(word), host, port)
        yield zones


@pytest.fixture
def zones(shared_zones):
    shared_zones.resolv_conf()
    return shared_zones
