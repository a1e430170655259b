"""What a program sees of its sockets. test_capture.py runs this under capture, and sends the cases' names."""

import contextlib
import ctypes
import errno
import json
import os
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

CASES = {}
at = SimpleNamespace()


def case(function):
    CASES[function.__name__] = function
    return function


def echoes(sock):
    sock.settimeout(20)
    sock.sendall(b"ping")
    return sock.recv(4) == b"ping"


def start(address):
    sock = socket.socket()
    sock.setblocking(False)
    assert sock.connect_ex(address) == errno.EINPROGRESS
    return sock


def outcome(sock, timeout=20):
    """SO_ERROR once epoll has something to say, or None if it has not."""
    with select.epoll() as epoll:
        epoll.register(sock, select.EPOLLOUT)
        events = epoll.poll(timeout)
    if not events:
        return None
    error = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
    assert bool(error) == bool(events[0][1] & select.EPOLLERR)
    return error


def error_of(function, *arguments):
    try:
        function(*arguments)
    except OSError as error:
        return error.errno
    return 0


@case
def a_blocking_connect_works_and_the_socket_keeps_its_flags():
    for inheritable in (False, True):
        with socket.socket() as sock:
            sock.set_inheritable(inheritable)
            sock.connect(at.echo)
            assert os.get_blocking(sock.fileno()) and sock.get_inheritable() == inheritable
            assert sock.getpeername() == at.echo
            assert sock.connect_ex(at.echo) == errno.EISCONN
            assert echoes(sock)


@case
def a_non_blocking_connect_works():
    with start(at.echo) as sock:
        assert outcome(sock) == 0
        assert [sock.connect_ex(at.echo) for _ in range(2)] == [0, errno.EISCONN]
        assert sock.getpeername() == at.echo and echoes(sock)


@case
def ipv6_mapped_addresses_and_mptcp_work():
    mapped = (f"::ffff:{at.echo[0]}", at.echo[1])
    for address, only in [(at.echo6, 0), (at.echo6, 1), (mapped, 0)]:
        with socket.socket(socket.AF_INET6) as sock:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, only)
            sock.connect(address)
            assert sock.getpeername()[:2] == address and echoes(sock)
    if error_of(socket.socket, socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_MPTCP) == 0:
        with socket.socket(proto=socket.IPPROTO_MPTCP) as sock:
            sock.connect(at.echo)
            assert echoes(sock)


@case
def each_failure_has_its_errno():
    for address, error in [
        (at.refused, errno.ECONNREFUSED),
        (at.unreachable, errno.EHOSTUNREACH),
        (at.no_bastion, errno.ENETUNREACH),
    ]:
        with socket.socket() as sock:
            assert sock.connect_ex(address) == error, address
        with start(address) as sock:
            assert outcome(sock) == error, address
            assert error_of(sock.getpeername) == errno.ENOTCONN
        with start(address) as sock:
            select.select([], [sock], [], 20)
            assert sock.connect_ex(address) == error, address


@case
def a_refusal_does_not_wait_for_a_repeated_syn():
    took = []
    for _ in range(3):
        began = time.monotonic()
        with start(at.refused) as sock:
            assert outcome(sock) == errno.ECONNREFUSED
        took.append(time.monotonic() - began)
    assert min(took) < 0.5, took


@case
def a_socket_that_was_refused_can_be_used_again():
    for address in (at.echo, at.public):
        with socket.socket() as sock:
            assert sock.connect_ex(at.refused) == errno.ECONNREFUSED
            sock.connect(address)
            assert sock.getpeername() == address and echoes(sock)


@case
def a_slow_open_delays_nobody_and_ends_well():
    with start(at.late) as slow, ThreadPoolExecutor() as pool, socket.socket() as blocking:
        waiting = pool.submit(blocking.connect, at.late)
        for address in (at.echo, at.public):
            assert echoes(socket.create_connection(address))
        # Longer than it takes both sides to repeat their part of the handshake.
        assert outcome(slow, 1.3) is None and not waiting.done()
        assert slow.connect_ex(at.late) == errno.EALREADY
        assert error_of(slow.getpeername) == errno.ENOTCONN
        assert error_of(slow.send, b"early") == errno.EAGAIN
        socket.create_connection(at.starts_late).recv(1)
        waiting.result(20)
        assert outcome(slow) == 0 and echoes(slow) and echoes(blocking)


@case
def a_signal_interrupts_a_blocking_connect():
    def interrupt(*_):
        raise KeyboardInterrupt

    signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    began = time.monotonic()
    with socket.socket() as sock, contextlib.suppress(KeyboardInterrupt):
        sock.connect(at.never)
    assert 0.2 <= time.monotonic() - began < 3


@case
def a_connect_that_is_restarted_again_and_again_is_one_tunnel():
    signal.signal(signal.SIGALRM, lambda *_: None)
    signal.siginterrupt(signal.SIGALRM, False)
    signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
    try:
        for _ in range(20):
            with socket.create_connection(at.counted) as sock:
                count = int(sock.recv(9))
            at.first = getattr(at, "first", count)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
    assert count == at.first + 19


@case
def an_abandoned_open_is_given_up():
    start(at.never).close()
    deadline = time.monotonic() + 15
    while f":{at.never[1]}" in subprocess.check_output(["jumpd", "status", "--json"], text=True):
        assert time.monotonic() < deadline


@case
def half_close_and_bulk_data_arrive_whole():
    data = os.urandom(8 << 20)
    with socket.create_connection(at.echo) as sock:
        sender = threading.Thread(target=lambda: (sock.sendall(data), sock.shutdown(socket.SHUT_WR)))
        sender.start()
        assert sock.makefile("rb").read() == data


@case
def two_hundred_at_once_all_work():
    crowd = [start(at.echo) for _ in range(200)]
    assert [outcome(sock, 60) for sock in crowd] == [0] * 200
    for number, sock in enumerate(crowd):
        sock.settimeout(60)
        sock.sendall(b"%03d" % number)
    assert [int(sock.recv(3)) for sock in crowd] == list(range(200))


@case
def what_does_not_match_is_untouched():
    with socket.create_connection(at.public) as sock:
        assert sock.getsockname()[0].startswith("10.200.") and echoes(sock)
    for family, address in [(socket.AF_INET, ("127.0.0.1", 0)), (socket.AF_UNIX, "")]:
        with socket.socket(family) as server, socket.socket(family) as client:
            server.bind(address)
            server.listen()
            client.connect(server.getsockname())
            assert server.accept()[1] == client.getsockname()
    # The client has no route to these, so the kernel's own error shows that they were left to it.
    assert socket.socket(type=socket.SOCK_DGRAM).connect_ex(at.echo) == errno.ENETUNREACH
    assert socket.socket().connect_ex(at.excepted) == errno.ENETUNREACH


@case
def bad_calls_get_the_kernels_own_errors():
    libc = ctypes.CDLL(None, use_errno=True)
    good = struct.pack("H", socket.AF_INET) + at.echo[1].to_bytes(2) + socket.inet_aton(at.echo[0]) + bytes(8)
    with socket.socket() as sock, open(os.devnull) as file:
        for arguments, error in [
            ((sock.fileno(), None, 16), errno.EFAULT),
            ((sock.fileno(), ctypes.c_void_p(-1), 16), errno.EFAULT),
            ((sock.fileno(), good, 4), errno.EINVAL),
            ((sock.fileno(), good, -1), errno.EINVAL),
            ((-1, good, 16), errno.EBADF),
            ((file.fileno(), good, 16), errno.ENOTSOCK),
        ]:
            assert (libc.connect(*arguments), ctypes.get_errno()) == (-1, error), arguments


@case
def a_name_that_only_the_bastion_knows_works():
    assert echoes(socket.create_connection(("App.Internal", at.echo[1])))
    assert error_of(socket.create_connection, ("none.internal", at.echo[1])) == errno.EHOSTUNREACH


@case
def other_names_get_the_name_servers_own_reply():
    import dns.message

    assert socket.gethostbyname("www.example.test") == at.public[0]
    assert error_of(socket.getaddrinfo, "none.example.test", 80) == socket.EAI_NONAME
    # dig and c-ares reject a reply that comes from any other address.
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        sock.connect((at.public[0], 53))
        sock.settimeout(5)
        sock.send(dns.message.make_query("www.example.test", "A").to_wire())
        assert sock.recvfrom(512)[1] == (at.public[0], 53)


@case
def a_name_that_is_taken_on_one_port_goes_direct_on_another():
    with socket.create_connection(("both.split.test", at.public[1])) as sock:
        assert sock.getsockname()[0].startswith("10.200.") and echoes(sock)
    with socket.create_connection(("both.split.test", at.public[1]), 20) as sock:
        assert sock.getsockname()[0].startswith("10.200.") and echoes(sock)
    with socket.create_connection(("both.split.test", at.echo[1])) as sock:
        assert sock.getsockname()[0] == "127.0.0.1" and echoes(sock)


def what_was_set_before_connect_survives():
    with socket.socket() as sock, sock.dup() as copy, select.epoll() as epoll:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 77)
        sock.bind((at.client[0], 0))
        bound = sock.getsockname()
        epoll.register(sock, select.EPOLLOUT | select.EPOLLET)
        epoll.poll(0)
        assert sock.connect_ex(at.echo) == errno.EINPROGRESS
        assert epoll.poll(5) == [(sock.fileno(), select.EPOLLOUT)]
        assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == 77
        assert sock.getsockname() == bound and echoes(copy)
    with socket.socket() as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, struct.pack("ll", 0, 100_000))
        assert sock.connect_ex(at.never) in (errno.EINPROGRESS, errno.EALREADY)


def connect_from_an_epoll_set():
    with socket.socket() as sock, select.epoll() as epoll:
        epoll.register(sock)
        sock.connect(at.echo)


def print_the_ports_of_an_abandoned_open():
    with start(at.never) as sock:
        port = sock.getsockname()[1]
        rows = [row.split() for row in open("/proc/net/tcp").readlines()[1:]]  # noqa: SIM115
        [other] = (int(row[2][-4:], 16) for row in rows if row[1].endswith(f":{port:04X}"))
    return f"{port} {other}"


if __name__ == "__main__":
    vars(at).update({name: tuple(address) for name, address in json.loads(sys.argv[1]).items()})
    for line in sys.stdin:
        try:
            said = globals()[line.strip()]() or "ok"
        except Exception:
            said = traceback.format_exc()
        print(json.dumps(said), flush=True)
