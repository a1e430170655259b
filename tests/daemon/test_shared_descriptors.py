"""Nothing that a client does to its copies of the descriptors that it handed over may stop the daemon."""

import asyncio
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress

import pytest

from jumpd.net import nonblocking
from jumpd.net.descriptors import DescriptorStream
from tests.lab import JUMPD, Lab, echo, echoes, read_all, wait_for
from tests.scenes import blocks, digest, echo_tunnel

MIB = 1 << 20
KINDS = ["pipe", "named pipe", "unix socket", "tcp socket"]


class Scene:
    """A daemon with a neighbour's tunnel, whose echo shows that the loop still turns."""

    def __init__(self, lab):
        self.lab, self.jumpd = lab, lab.jumpd()
        self.neighbour = echo_tunnel(lab, self.jumpd)
        self.neighbour.sock.settimeout(5)
        self.files = ExitStack()

    def ends(self, kind):
        """A descriptor to read, and the one that writes to it, as unbuffered files."""
        if kind == "pipe":
            fds = os.pipe()
        elif kind == "named pipe":
            os.mkfifo(path := self.lab.folder("fifo") / "fifo")
            fds = os.open(path, os.O_RDONLY | os.O_NONBLOCK), os.open(path, os.O_WRONLY)
            os.set_blocking(fds[0], True)
        elif kind == "unix socket":
            fds = [sock.detach() for sock in socket.socketpair()]
        else:
            with self.lab.local.listen() as listener:
                fds = socket.create_connection(listener.getsockname()).detach(), listener.accept()[0].detach()
        return [
            self.files.enter_context(open(fd, mode, 0)) for fd, mode in zip(fds, ["rb", "wb"], strict=True)
        ]

    def connect(self, handler, program=JUMPD, **streams):
        """A `connect` whose tunnel is open, to a server of its own."""
        server = self.lab.server(handler)
        streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE} | streams
        argv = [program, "connect", server.address, server.port]
        client = self.lab.local.spawn(argv, env=self.jumpd.env, **streams)
        wait_for(lambda: server.accepted, what="the tunnel")
        return client

    def daemon_stays_alive(self):
        for _ in range(20):
            assert echoes(self.neighbour.sock)
            time.sleep(0.005)  # The daemon needs some turns to reach the call that would wait.


@pytest.fixture(scope="module")
def scenes():
    """One daemon serves every case, unless a case freezes it."""
    with Lab() as lab:
        yield [Scene(lab)]


@pytest.fixture
def scene(scenes):
    with scenes[-1].files:
        yield scenes[-1]
        try:
            assert echoes(scenes[-1].neighbour.sock)
        except OSError:
            scenes[-1].jumpd.process.kill()
            scenes.append(Scene(scenes[-1].lab))


def sends_when(go, size):
    def handler(sock):
        go.wait()
        for block in blocks(size):
            sock.sendall(block)

    return handler


def read_exactly(file, size):
    while size:
        assert select.select([file], [], [], 10)[0], f"{size} bytes never came"
        yield (piece := file.read(min(size, MIB)))
        assert piece, f"the last {size} bytes were lost"
        size -= len(piece)


def test_two_connects_share_stdout_and_one_exits_while_the_reader_stalls(scene):
    go = threading.Event()
    reader, shared = scene.ends("pipe")
    first = scene.connect(echo, stdout=shared)
    scene.connect(sends_when(go, 8 * MIB), stdout=shared)
    first.stdin.close()
    assert first.wait(10) == 0
    go.set()
    scene.daemon_stays_alive()
    assert digest(read_exactly(reader, 8 * MIB)) == digest(blocks(8 * MIB))


@pytest.mark.parametrize("kind", KINDS)
def test_an_output_is_made_blocking_and_not_read(scene, kind):
    go, (reader, shared) = threading.Event(), scene.ends(kind)
    scene.connect(sends_when(go, 24 * MIB), stdout=shared)
    os.set_blocking(shared.fileno(), True)
    go.set()
    scene.daemon_stays_alive()

    def meddling():
        for piece in read_exactly(reader, 24 * MIB):
            os.set_blocking(shared.fileno(), True)
            yield piece

    assert digest(meddling()) == digest(blocks(24 * MIB))


@pytest.mark.parametrize("kind", KINDS)
def test_an_input_is_made_blocking_and_another_reader_takes_what_was_announced(scene, kind):
    """Two tunnels wake for the same byte in one turn of the loop, and the second finds none."""
    shared, writer = scene.ends(kind)
    clients = [scene.connect(echo, stdin=shared) for _ in range(2)]
    os.set_blocking(shared.fileno(), True)
    writer.write(b"x")
    assert select.select([client.stdout for client in clients], [], [], 5)[0]
    scene.daemon_stays_alive()


@pytest.mark.parametrize("kind", KINDS)
def test_an_input_is_left_blocking_and_open_by_a_command_that_is_killed(scene, kind):
    """The daemon then reads on, for whatever the client wrote last."""
    shared, _writer = scene.ends(kind)
    client = scene.connect(echo, stdin=shared)
    os.set_blocking(shared.fileno(), True)
    client.kill()
    client.wait()
    scene.daemon_stays_alive()


def test_the_daemon_makes_the_last_close_of_a_lingering_socket(scene):
    go, (reader, shared) = threading.Event(), scene.ends("tcp socket")
    with socket.socket(fileno=os.dup(shared.fileno())) as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 60))
    client = scene.connect(sends_when(go, 24 * MIB), stdout=shared)
    go.set()
    wait_for(lambda: not select.select([], [shared], [], 0)[1], what="the socket to fill")
    shared.close()
    client.kill()
    client.wait()
    scene.daemon_stays_alive()
    delivered = b"".join(iter(lambda: reader.read(MIB), b""))
    assert delivered and b"".join(blocks(24 * MIB)).startswith(delivered)


@pytest.mark.parametrize("kind", ["pipe", "named pipe"])
def test_a_pipe_whose_writer_has_already_left_still_ends(scene, kind):
    shared, writer = scene.ends(kind)
    writer.write(b"stressed")
    writer.close()
    client = scene.connect(lambda sock: sock.sendall(read_all(sock)[::-1]), stdin=shared)
    assert (client.wait(10), client.stdout.read()) == (0, b"desserts")


def test_a_pipe_stays_blocking_for_the_other_programs_that_use_it(scene):
    _reader, shared = scene.ends("pipe")
    scene.connect(echo, stdout=shared)
    assert os.get_blocking(shared.fileno())


@pytest.mark.parametrize("kind", ["pipe", "unix socket"])
def test_other_systems_get_by_with_the_alarm(scene, kind, monkeypatch):
    """Linux stands in for them here."""
    monkeypatch.setattr(sys, "platform", "darwin")
    ends = [end.fileno() for end in scene.ends(kind)]
    reading, writing = map(nonblocking.shared, ends)
    timeout_handler = signal.getsignal(signal.SIGALRM)
    try:
        for call, fd in ((lambda: reading.read(1), ends[0]), (lambda: writing.write([bytes(MIB)]), ends[1])):
            with pytest.raises(BlockingIOError):
                for _ in range(10):
                    os.set_blocking(fd, True)
                    call()
    finally:
        signal.signal(signal.SIGALRM, timeout_handler)


class MacPoll:
    """A stand-in for poll(2) on macOS, which ignores a descriptor that asks for no event."""

    def __init__(self, real=select.poll):
        self._real = real()
        self.poll = self._real.poll

    def register(self, fd, events):
        if events:
            self._real.register(fd, events)


@pytest.mark.parametrize("kind", ["pipe", "unix socket"])
def test_a_client_that_died_after_its_eof_is_found_with_the_poll_of_macos(scene, kind, monkeypatch):
    monkeypatch.setattr(select, "poll", MacPoll)
    (source, _), (reader, sink) = scene.ends(kind), scene.ends(kind)

    async def check():
        stream = DescriptorStream(os.dup(source.fileno()), os.dup(sink.fileno()))
        assert stream.alive()
        with suppress(BlockingIOError):
            while True:
                os.set_blocking(sink.fileno(), False)
                os.write(sink.fileno(), bytes(MIB))
        assert stream.alive(), "a full pipe is no hang-up"
        reader.close()
        assert not stream.alive()
        stream.abort()

    asyncio.run(check())
