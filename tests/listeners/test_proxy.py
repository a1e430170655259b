"""`listen.proxy` and the private proxy of `jumpd run --proxy`, at the level of their protocols."""

import base64
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from urllib.parse import urlsplit

import pytest

from tests.lab import Lab, echo, echoes, free_port, need, read_all, receive, wait_for
from tests.lab.macos import as_on_macos
from tests.lab.site import PIPES, Site, as_nobody
from tests.scenes import blocks, digest, pieces, send_in_background

SUCCESS = b"\5\0\0\1" + bytes(6)


@pytest.fixture(scope="module")
def site():
    with Lab() as lab:
        port = free_port()
        listen = f'[listen]\nssh = false\nmetrics = false\nproxy = "127.0.0.1:{port}"\n'
        site = Site(lab, f"[limits]\nunauthenticated = 16\n{listen}")
        site.port = port
        yield site


def dial(site, port=None):
    return site.lab.local.connect("127.0.0.1", port or site.port)


def socks_request(port, host="127.0.0.1"):
    return b"\5\1\0\3" + bytes([len(host)]) + host.encode() + port.to_bytes(2)


def socks(site, port, host="127.0.0.1", early=b""):
    """The socket, and the reply to its request."""
    sock = dial(site)
    sock.sendall(b"\5\1\0" + socks_request(port, host) + early)
    assert receive(sock, 2) == b"\5\0"
    return sock, receive(sock, 10)


def exchange(site, request, port=None):
    with dial(site, port) as sock:
        sock.sendall(request)
        return read_all(sock)


def origin(site, response, until=b"\r\n\r\n", stays=False):
    """A server that keeps each request in `heard`, and answers with these bytes."""

    def serve(sock):
        request = b""
        while until not in request and (more := sock.recv(1 << 16)):
            request += more
        server.heard.append(request)
        sock.sendall(response)
        if stays and request:
            serve(sock)

    server = site.lab.server(serve)
    server.heard, server.url = [], f"http://127.0.0.1:{server.port}"
    return server


def test_socks_and_connect_carry_early_bytes_bulk_data_and_a_half_close(site):
    by_socks, reply = socks(site, site.echo.port, early=b"early")
    assert reply == SUCCESS
    by_http, established = dial(site), b"HTTP/1.1 200 Connection established\r\n\r\n"
    by_http.sendall(b"CONNECT 127.0.0.1:%d HTTP/1.0\r\n\r\nearly" % site.echo.port)
    assert receive(by_http, len(established)) == established
    for sock in (by_socks, by_http):
        assert receive(sock, 5) == b"early"
        send_in_background(sock, blocks(4 << 20))
        assert digest(pieces(sock)) == digest(blocks(4 << 20))
    record = site.jumpd.wait_cause("finished")
    assert record["route"] == "prod"


def test_a_failed_open_gives_the_protocols_error_and_in_http_the_sentence(site):
    port = free_port()
    for host, code, status, cause in [
        ("127.0.0.1", 5, 502, "target_refused"),
        ("127.0.0.2", 2, 403, "no_route"),
    ]:
        sock, reply = socks(site, port, host)
        assert (reply[:2], read_all(sock)) == (bytes([5, code]), b"")
        for line in (f"CONNECT {host}:{port}", f"GET http://{host}:{port}/"):
            said = exchange(site, f"{line} HTTP/1.0\r\n\r\n".encode()).decode()
            sentence = f"jumpd: {host}:{port} failed [{cause}]: "
            assert said.startswith(f"HTTP/1.1 {status} {sentence}") and f"\r\n\r\n{sentence}" in said


def test_a_plain_request_loses_what_was_for_the_proxy_and_one_for_another_host_goes_there(site):
    other = origin(site, b"HTTP/1.1 204 \r\nConnection: close\r\n\r\n")
    server = origin(
        site, b"HTTP/1.1 200 OK\r\nKeep-Alive: 5\r\nContent-Length: 2\r\n\r\nhi", b"0\r\n\r\n", True
    )
    said = exchange(
        site,
        f"POST {server.url}?q=1 HTTP/1.1\r\nHost: other\r\nProxy-Authorization: Basic eDp5\r\n"
        "Connection: X-Hop\r\nX-Hop: 1\r\nX-Kept: 2\r\nContent-Length: 3\r\n"
        "Transfer-Encoding: chunked\r\n\r\n"
        f"4\r\nbody\r\n0\r\n\r\nGET {other.url}/ HTTP/1.1\r\nHost: elsewhere\r\n\r\n".encode(),
    )
    assert said == b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhiHTTP/1.1 204 \r\nConnection: close\r\n\r\n"
    assert other.heard == [b"GET / HTTP/1.1\r\nHost: elsewhere\r\n\r\n"]
    assert server.heard[:1] == [
        b"POST /?q=1 HTTP/1.1\r\nHost: other\r\nX-Kept: 2\r\nTransfer-Encoding: chunked\r\n"
        b"\r\n4\r\nbody\r\n0\r\n\r\n"
    ]


def test_a_connection_lasts_as_long_as_its_client_and_its_target_keep_it(site):
    response = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi"
    keeps, closes = origin(site, response, stays=True), origin(site, response)
    with dial(site) as sock:
        for server in (keeps, keeps, keeps, closes):
            sock.sendall(f"GET {server.url}/ HTTP/1.1\r\nHost: a\r\n\r\n".encode())
            assert receive(sock, len(response)) == response
        assert (keeps.accepted, read_all(sock)) == (1, b"")


def test_a_large_upload_and_a_large_download_arrive_whole(site):
    body = b"".join(blocks(4 << 20)) + b"THE END"
    server = origin(site, b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.0 200 OK\r\n\r\n" + body, b"THE END")
    client = http.client.HTTPConnection("127.0.0.1", site.port, timeout=30)
    client.request("PUT", f"{server.url}/file", body)
    assert client.getresponse().read() == body and server.heard[0].endswith(body)


def test_a_response_that_is_not_http_is_a_502_and_one_that_stops_short_is_a_reset(site):
    for response in (b"SSH-2.0-OpenSSH\r\n\r\n", b""):
        said = exchange(site, f"GET {origin(site, response).url}/ HTTP/1.0\r\n\r\n".encode())
        assert said.startswith(b"HTTP/1.1 502 jumpd: the target gave no HTTP/1 answer")
    short = origin(site, b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n4\r\nhalf\r\n")
    with pytest.raises(ConnectionResetError):
        exchange(site, f"GET {short.url}/ HTTP/1.0\r\n\r\n".encode())


@pytest.mark.parametrize(
    ("request_bytes", "reply"),
    [
        (b"GET /metrics HTTP/1.0\r\n\r\n", b"HTTP/1.1 400 jumpd: this is a proxy"),
        (b"CONNECT host HTTP/1.0\r\n\r\n", b"HTTP/1.1 400 jumpd: 'host' has no port"),
        (b"GET http://a;b/ HTTP/1.0\r\n\r\n", b"HTTP/1.1 400 jumpd: 'a;b' is not a host name"),
        (b"\x16\x03\x01\x02\x00\x01", b"HTTP/1.1 400 jumpd: that is not HTTP/1 or SOCKS5"),
        (b"GET http://a/ HTTP/1.1\r\nX: " + b"x" * 70_000, b"HTTP/1.1 431 "),
        (b"\4\1\0\x16\x7f\0\0\1\0", b"\0\x5b"),
        (b"\5\1\1", b"\5\xff"),
        (b"\5\1\0\5\3\0\1" + bytes(6), b"\5\0\5\7"),
    ],
    ids=["not for a proxy", "no port", "bad host", "TLS", "huge head", "SOCKS4", "GSSAPI", "UDP"],
)
def test_a_bad_request_is_refused_at_once(site, request_bytes, reply):
    assert exchange(site, request_bytes).startswith(reply)


def test_idle_clients_can_not_lock_the_owner_out(site):
    idlers = [dial(site) for _ in range(20)]
    assert socks(site, site.echo.port)[1] == SUCCESS
    with pytest.raises(ConnectionResetError):
        idlers[0].recv(1)
    for sock in idlers:
        sock.close()


def test_another_user_is_refused(site):
    server = origin(site, b"HTTP/1.0 200 OK\r\n\r\nsecret")
    argv = [need("curl"), "-q", "-sS", "--proxy", f"127.0.0.1:{site.port}", server.url]
    said = site.lab.local.run(argv, cwd="/", **as_nobody()).stdout
    assert "[denied]: The client is user 65534, and this proxy serves only its owner" in said
    assert server.accepted == 0 and site.lab.local.run(argv).stdout == "secret"


def test_a_cut_is_a_reset_and_the_proxy_lives_on(site):
    sock, _ = socks(site, site.echo.port)
    assert echoes(sock)
    site.cable.reset()
    with pytest.raises(ConnectionResetError):
        sock.recv(1)
    assert echoes(socks(site, site.echo.port)[0])


class Run:
    """A `jumpd run --proxy` that takes one port, and whose proxy the test uses from outside."""

    def __init__(self, site):
        script = "import json, os; print(json.dumps(dict(os.environ)), flush=True); input()"
        arguments = ["run", "--proxy", f"127.0.0.1:{site.echo.port}", "--", sys.executable, "-c", script]
        self.process = site.jumpd.spawn(*arguments, env={"NO_PROXY": ".mine"}, stdin=subprocess.PIPE, **PIPES)
        self.env, self._site = json.loads(self.process.stdout.readline()), site
        self.url = urlsplit(self.env["HTTPS_PROXY"])

    def connect(self, port, host="127.0.0.1", password=None):
        """The socket, and the reply's status line."""
        token = base64.b64encode(f"{self.url.username}:{password or self.url.password}".encode()).decode()
        sock = dial(self._site, self.url.port)
        sock.sendall(f"CONNECT {host}:{port} HTTP/1.0\r\nProxy-Authorization: Basic {token}\r\n\r\n".encode())
        head = b""
        while not head.endswith(b"\r\n\r\n"):
            head += receive(sock, 1) or pytest.fail(f"the reply was {head}")
        return sock, head.decode().splitlines()[0]


def test_a_runs_proxy_needs_its_password_and_carries_only_its_targets(site):
    run, other = Run(site), site.lab.server(echo)
    authority = run.url.netloc
    for name, scheme in [("ALL_PROXY", "socks5h"), ("HTTPS_PROXY", "http"), ("HTTP_PROXY", "http")]:
        assert run.env[name] == f"{scheme}://{authority}"
        assert run.env[name.lower()] == ("" if scheme == "socks5h" else run.env[name])
    assert run.env["NO_PROXY"] == ".mine" and len(run.url.password) >= 32

    assert run.connect(site.echo.port, password="wrong")[1].startswith("HTTP/1.1 407 ")
    assert exchange(site, b"GET http://a/ HTTP/1.0\r\n\r\n", run.url.port).startswith(b"HTTP/1.1 407 ")
    assert exchange(site, b"\5\1\0", run.url.port) == b"\5\xff"
    assert exchange(site, b"\5\1\2\1\5jumpd\1x" + socks_request(other.port), run.url.port) == b"\5\2\1\1"
    assert other.accepted == 0

    for host in ("127.0.0.1", "localhost"):
        with run.connect(site.echo.port, host)[0] as sock:
            assert echoes(sock)
    direct, _ = run.connect(other.port)
    send_in_background(direct, blocks(4 << 20))
    assert digest(pieces(direct)) == digest(blocks(4 << 20))
    assert "can't be reached from this machine: Connection refused" in run.connect(free_port())[1]
    assert run.process.communicate("\n", 30)[1] == "jumpd: 2 tunnels, no network fault seen\n"
    assert run.url.password not in site.jumpd.log()


def test_a_direct_hosts_reset_and_the_daemons_death_reach_the_client_as_resets(site):
    run, go = Run(site), threading.Event()

    def reset(sock):
        go.wait(30)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, b"\1\0\0\0\0\0\0\0")

    direct, tunnel = (run.connect(server.port)[0] for server in (site.lab.server(reset), site.echo))
    go.set()
    with pytest.raises(ConnectionResetError):
        direct.recv(1)
    status = site.jumpd.run("status", "--json", env={"JUMPD_SOCKET": run.env["JUMPD_SOCKET"]}, check=True)
    os.kill(json.loads(status.stdout)["daemon"]["pid"], signal.SIGKILL)
    with pytest.raises(ConnectionResetError):
        tunnel.recv(1)
    run.process.communicate("\n", 30)


def test_what_was_written_to_a_direct_host_before_the_run_ended_still_arrives(site):
    run, ended, heard = Run(site), threading.Event(), []
    server = site.lab.server(lambda sock: (ended.wait(30), heard.append(len(read_all(sock)))))
    with run.connect(server.port)[0] as sock:
        sock.sendall(bytes(500_000))
    print(file=run.process.stdin, flush=True)
    # The run says that it waits, or it ends, if the target's kernel had room for everything.
    run.process.stderr.readline()
    ended.set()
    assert run.process.wait(30) == 0
    assert wait_for(lambda: heard) == [500_000]


def test_run_refuses_to_override_a_proxy_and_does_not_print_it(site):
    done = site.jumpd.run("run", "--proxy", "*", "--", "echo", env={"https_proxy": "http://me:secret@gate"})
    assert (done.returncode, done.stdout) == (2, "")
    assert "--proxy would override https_proxy" in done.stderr and "secret" not in done.stderr


def test_on_macos_a_client_that_half_closes_gets_a_late_answer(lab):
    def late(sock):
        request = read_all(sock)
        time.sleep(2.5)
        sock.sendall(request)

    site, server = Site(lab, start=False), lab.server(late)
    site.jumpd.start(as_on_macos(lab))
    port = site.jumpd.run("forward", "--allow", "all", "127.0.0.1", server.port).stdout.split(":")[1]
    with lab.local.connect("127.0.0.1", int(port)) as sock:
        sock.sendall(b"ping")
        sock.shutdown(socket.SHUT_WR)
        assert read_all(sock) == b"ping"


def test_on_macos_a_slow_client_that_half_closes_gets_the_whole_answer(lab):
    """The answer is still in the daemon's kernel buffer when the daemon closes its socket."""
    answer = os.urandom(12_000)

    def answers(sock):
        read_all(sock)
        sock.sendall(answer)

    site, server = Site(lab, start=False), lab.server(answers)
    site.jumpd.start(as_on_macos(lab))
    port = site.jumpd.run("forward", "--allow", "all", "127.0.0.1", server.port).stdout.split(":")[1]
    with lab.local.socket() as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
        sock.settimeout(10)
        sock.connect(("127.0.0.1", int(port)))
        sock.shutdown(socket.SHUT_WR)
        wait_for(site.jumpd.why, what="the tunnel to end")
        assert read_all(sock) == answer
