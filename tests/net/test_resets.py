"""Sockets that are kept until their path returns."""

import contextlib
import socket
import subprocess
import sys

import pytest

from jumpd.net import tcp
from tests.lab import wait_for


@pytest.fixture
def connection():
    with socket.create_server(("127.0.0.1", 0)) as server:
        ours, peer = socket.create_connection(server.getsockname()), server.accept()[0]
    with ours, peer:
        ours.setblocking(False)
        peer.settimeout(10)
        yield ours, peer


def test_a_whole_stream_is_delivered_if_the_path_is_back_before_the_process_has_started(connection):
    (ours, peer), sent = connection, 0
    with contextlib.suppress(BlockingIOError):
        while True:
            sent += ours.send(bytes(1 << 16))
    command = [sys.executable, "-m", "jumpd.net.resets", str(ours.fileno())]
    with subprocess.Popen(command, pass_fds=[ours.fileno()]) as keeper:
        ours.close()
        with contextlib.suppress(subprocess.TimeoutExpired):  # This is its time to reset too early.
            keeper.wait(2)
        with peer.makefile("rb") as stream:
            assert len(stream.read()) == sent
        wait_for(lambda: keeper.poll() == 0)


def test_a_target_whose_answer_is_dropped_gets_a_reset_though_it_has_had_our_fin(connection):
    ours, target = connection
    tcp.send_eof(ours)
    target.sendall(b"answer")
    wait_for(lambda: not any(map(tcp.unacknowledged, connection)))
    resets = tcp.Resets()
    resets.waiting[ours] = 0
    resets.sweep(0)
    wait_for(lambda: target.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))
