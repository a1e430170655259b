"""Sockets that are kept until their path returns."""

import contextlib
import socket
import subprocess
import sys

from jumpd.net import tcp
from tests.lab import wait_for


def test_a_whole_stream_is_delivered_if_the_path_is_back_before_the_process_has_started():
    with socket.create_server(("127.0.0.1", 0)) as server:
        ours = socket.create_connection(server.getsockname())
        peer = server.accept()[0]
    with ours, peer:
        ours.setblocking(False)
        sent = 0
        with contextlib.suppress(BlockingIOError):
            while True:
                sent += ours.send(bytes(1 << 16))
        command = [sys.executable, "-m", "jumpd.net.resets", str(ours.fileno())]
        with subprocess.Popen(command, pass_fds=[ours.fileno()]) as keeper:
            ours.close()
            with contextlib.suppress(subprocess.TimeoutExpired):  # This is its time to reset too early.
                keeper.wait(2)
            peer.settimeout(10)
            with peer.makefile("rb") as stream:
                assert len(stream.read()) == sent
            wait_for(lambda: keeper.poll() == 0)


def test_a_target_whose_answer_is_dropped_gets_a_reset_though_it_has_had_our_fin():
    with socket.create_server(("127.0.0.1", 0)) as server:
        ours = socket.create_connection(server.getsockname())
        target = server.accept()[0]
    with ours, target:
        ours.setblocking(False)
        tcp.send_eof(ours)
        target.sendall(b"answer")
        resets = tcp.Resets()
        resets.waiting[ours] = 0
        wait_for(lambda: not tcp.unacknowledged(ours) and not tcp.unacknowledged(target))
        resets.sweep(0)
        wait_for(lambda: target.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR))
