"""The relay is byte-exact, whichever way a tunnel goes."""

import socket
import struct
import subprocess
import threading
import time
from contextlib import suppress

import pytest

from tests.lab import echo, echoes, read_all, receive, wait_for
from tests.scenes import blocks, causes, digest, echo_tunnel, pieces, route, send_in_background, tunnel

MIB = 1 << 20


@pytest.fixture(params=["direct", "one hop", "two hops", "helper"])
def jumpd(lab, request):
    hops = {"direct": 0, "two hops": 2}.get(request.param, 1)
    # Every few megabytes the link makes new keys in mid-stream.
    bastions = [lab.sshd(config="RekeyLimit 4M") for _ in range(hops)]
    return lab.jumpd(route(*bastions, resume=60 * (request.param == "helper")))


def test_streams_arrive_whole(lab, jumpd):
    both_ways = tunnel(jumpd, lab.server(echo))
    send_in_background(both_ways.sock, blocks(24 * MIB))
    assert digest(pieces(both_ways.sock)) == digest(blocks(24 * MIB))
    assert both_ways.finish() == (0, "")
    assert [(r["bytes_up"], r["bytes_down"]) for r in jumpd.why()] == [(24 * MIB, 24 * MIB)]

    greets_and_closes = tunnel(jumpd, lab.server(lambda sock: sock.sendall(b"220 hello\r\n")))
    assert read_all(greets_and_closes.sock) == b"220 hello\r\n"
    greets_and_closes.sock.close()
    assert greets_and_closes.finish() == (0, "")

    answers_after_eof = tunnel(jumpd, lab.server(lambda sock: sock.sendall(read_all(sock)[::-1])))
    send_in_background(answers_after_eof.sock, [b"stressed"])
    assert read_all(answers_after_eof.sock) == b"desserts"
    assert answers_after_eof.finish() == (0, "")

    heard = []
    listens_after_eof = tunnel(
        jumpd, lab.server(lambda sock: (sock.shutdown(1), heard.append(read_all(sock))))
    )
    assert read_all(listens_after_eof.sock) == b""
    send_in_background(listens_after_eof.sock, [b"last words"])
    assert wait_for(lambda: heard) == [b"last words"]
    assert listens_after_eof.finish() == (0, "")
    assert causes(jumpd) == ["finished"]


def test_a_client_that_writes_and_leaves_loses_nothing(lab, jumpd):
    heard, go = [], threading.Event()
    stream = tunnel(jumpd, lab.server(lambda sock: (go.wait(), heard.append(digest(pieces(sock))))))
    send_in_background(stream.sock, blocks(MIB // 2)).join()
    stream.process.terminate()
    stream.sock.close()
    go.set()
    assert wait_for(lambda: heard) == [digest(blocks(MIB // 2))]


@pytest.mark.parametrize("size", [96 * MIB, pytest.param(1024 * MIB, marks=pytest.mark.slow)])
def test_stalled_and_crawling_readers_cost_little_and_stall_nobody(lab, jumpd, size):
    neighbour = echo_tunnel(lab, jumpd)
    before = peak = jumpd.rss()
    stream = tunnel(jumpd, lab.server(echo))
    send_in_background(stream.sock, blocks(size))

    def moved():
        return sum(one["bytes_up"] for one in jumpd.status()["tunnels"])

    wait_for(lambda: MIB < moved() == moved(), 60, "back-pressure to stop the sender")

    def read():
        nonlocal peak
        for _ in range(100):
            yield receive(stream.sock, 20_000)
            assert echoes(neighbour.sock)
            time.sleep(0.005)
        for number, piece in enumerate(pieces(stream.sock)):
            yield piece
            peak = max(peak, jumpd.rss()) if number % 50 == 0 else peak

    assert digest(read()) == digest(blocks(size))
    assert peak - before < 16 * MIB


def test_the_listener_relays_with_half_close_and_back_pressure(lab):
    jumpd, server = lab.jumpd(route(lab.sshd())), lab.server(echo)
    ours, theirs = socket.socketpair()
    ours.settimeout(30)
    options = ["-oRekeyLimit=4M", "-W", f"{server.address}:{server.port}"]
    before = jumpd.rss()
    with theirs:
        client = lab.ssh(jumpd.listener(), options=options, wait=False, stdin=theirs, stdout=theirs)
    sender = send_in_background(ours, blocks(64 * MIB))
    sender.join(3)
    assert sender.is_alive()
    assert jumpd.rss() - before < 16 * MIB
    with ours:
        assert digest(pieces(ours)) == digest(blocks(64 * MIB))
    assert client.wait(10) == 0


@pytest.mark.parametrize("helper", [False, "bastion"])
def test_a_reset_is_a_cut_where_it_can_be_seen(lab, helper):
    def reply_in_part(sock):
        sock.recv(1)
        sock.sendall(b"half a reply")
        sock.recv(1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    jumpd = lab.jumpd(route(*[lab.sshd()] if helper else [], helper=helper))
    stream = tunnel(jumpd, lab.server(reply_in_part))
    stream.sock.sendall(b"?")
    assert receive(stream.sock, 12) == b"half a reply"
    stream.sock.sendall(b"!")
    status, said = stream.finish()
    assert status == 1 and "cut [target_reset]" in said


def test_what_arrived_before_a_cut_is_delivered(lab):
    cable = lab.proxy(lab.sshd())
    jumpd = lab.jumpd(route(cable))
    server = lab.server(lambda sock: (sock.sendall(bytes(MIB)), sock.recv(1)))
    client = jumpd.spawn(
        "connect", server.address, server.port, stdin=subprocess.PIPE, stdout=subprocess.PIPE
    )
    wait_for(lambda: [one for one in jumpd.status()["tunnels"] if one["bytes_down"] == MIB])
    cable.reset()
    assert len(client.stdout.read()) == MIB
    assert client.wait(5) == 1


def test_last_bytes_that_never_arrive_are_a_cut(lab):
    cable = lab.proxy(lab.sshd())
    jumpd = lab.jumpd(route(cable))
    stream = echo_tunnel(lab, jumpd)
    cable.silence()
    stream.sock.sendall(bytes(50_000))
    stream.process.kill()
    stream.sock.close()
    wait_for(lambda: jumpd.metric("jumpd_tunnel_bytes_total", direction="up") == 50_004)
    cable.reset()
    assert wait_for(jumpd.why)[0]["cause"] == "bastion_closed"


def test_a_word_that_only_begins_like_ssh_is_passed_on(lab):
    stream = tunnel(lab.jumpd(), lab.server(echo))
    stream.sock.sendall(b"SS")
    assert receive(stream.sock, 2) == b"SS"


def test_a_clients_reset_reaches_a_direct_target(lab):
    endings = []

    def listen(sock):
        sock.sendall(b"!")
        try:
            endings.append(read_all(sock))
        except ConnectionResetError:
            endings.append("reset")

    server, jumpd = lab.server(listen), lab.jumpd()
    port = jumpd.run("forward", server.address, str(server.port)).stdout.split(":")[1]
    with lab.local.connect("127.0.0.1", int(port)) as sock:
        assert sock.recv(1) == b"!"
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    assert wait_for(lambda: endings) == ["reset"]


def test_a_tampered_bulk_packet_ends_the_link_and_is_not_delivered(lab):
    bastion = lab.sshd()

    def meddle(near):
        far = lab.local.connect(bastion.address, bastion.port)
        threading.Thread(target=copy, args=[near, far], daemon=True).start()
        with far:
            copy(far, near, flip_at=MIB)

    def copy(source, sink, flip_at=-1):
        with suppress(OSError):
            for piece in map(bytearray, pieces(source)):
                if 0 <= flip_at < len(piece):
                    piece[flip_at] ^= 1
                flip_at -= len(piece)
                sink.sendall(piece)

    middle, source = lab.server(meddle), lab.server(lambda sock: sock.sendall(bytes(4 * MIB)))
    stream = tunnel(lab.jumpd(), source, "--via", f"127.0.0.1:{middle.port}")
    received = read_all(stream.sock)
    assert 0 < len(received) < MIB and not any(received)
    assert "cut [bastion_closed]" in stream.finish()[1]
