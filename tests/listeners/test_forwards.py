"""Local ports: `[[forwards]]`, `jumpd forward`, and SOCKS through the SSH listener."""

import asyncio
import json
import os
import re
import signal
import socket
import struct
from contextlib import suppress

import psutil
import pytest

from jumpd.core.causes import Failure
from jumpd.listeners.owner_only import owner_only
from jumpd.net import owners
from tests.lab import echo, echoes, free_port, need, read_all, wait_for
from tests.lab.site import Site, as_nobody


def forward(jumpd, *arguments):
    host, port = jumpd.run("forward", *arguments, check=True).stdout.split(":")
    return host, int(port)


def test_a_configured_forward_goes_through_the_bastion_and_outlives_a_cut(lab):
    site, port = Site(lab, start=False), free_port()
    site.jumpd.write_config(
        f'{site.config}[[forwards]]\nlisten = "{port}"\nto = "127.0.0.1:{site.echo.port}"'
    )
    site.jumpd.start()
    assert site.jumpd.status()["forwards"][0]["listen"] == f"127.0.0.1:{port}"
    sock = lab.local.connect("127.0.0.1", port)
    assert echoes(sock)
    site.cable.reset()
    with pytest.raises(ConnectionResetError):
        sock.recv(1)
    assert site.jumpd.wait_cause("bastion_closed")["route"] == "prod"
    assert echoes(lab.local.connect("127.0.0.1", port))
    assert site.bastion.logins() == 2


def test_a_partial_reply_ends_in_a_reset_and_a_whole_one_in_eof(lab):
    def reply(sock):
        sock.sendall(b"half")
        sock.sendall(read_all(sock))

    site = Site(lab)
    address = forward(site.jumpd, "127.0.0.1", lab.server(reply).port)
    whole, partial = lab.local.connect(*address), lab.local.connect(*address, timeout=20)
    whole.sendall(b" and half")
    whole.shutdown(socket.SHUT_WR)
    assert read_all(whole) == b"half and half"
    assert partial.recv(9) == b"half"
    site.cable.silence()
    with pytest.raises(ConnectionResetError):
        partial.recv(1)
    assert [record["cause"] for record in site.jumpd.why()] == ["bastion_silent", "finished"]


def test_a_daemon_that_is_killed_resets_its_clients(lab):
    site = Site(lab)
    client = lab.local.connect(*forward(site.jumpd, "127.0.0.1", site.echo.port))
    assert echoes(client)
    site.jumpd.process.kill()
    with pytest.raises(ConnectionResetError):
        client.recv(1)


def test_asking_twice_gives_the_same_port_even_after_a_reload(lab):
    site = Site(lab, start=False, listen=False)
    host, port = forward(site.jumpd, "127.0.0.1", site.echo.port)
    assert host == "127.0.0.1"
    assert forward(site.jumpd, "--via", "direct", "127.0.0.1", site.echo.port) != (host, port)
    site.jumpd.run("reload", check=True)
    again = json.loads(site.jumpd.run("forward", "--json", "127.0.0.1", site.echo.port).stdout)
    to = f"127.0.0.1:{site.echo.port}"
    assert again == {"version": 1, "listen": f"{host}:{port}", "host": host, "port": port, "to": to}
    assert echoes(lab.local.connect(host, port))


def test_another_local_user_is_refused_unless_allowed(lab):
    jumpd, server = lab.jumpd(), lab.server(lambda sock: sock.sendall(b"secret"))

    def read_as_nobody(host, port):
        return lab.local.run([need("bash"), "-c", f"cat </dev/tcp/{host}/{port}"], cwd="/", **as_nobody())

    done = read_as_nobody(*forward(jumpd, "127.0.0.1", server.port))
    assert (done.returncode, done.stdout, server.accepted) == (1, "", 0)
    assert "only its owner" in jumpd.wait_cause("denied")["message"]
    assert read_as_nobody(*forward(jumpd, "--allow", "all", "127.0.0.1", server.port)).stdout == "secret"


@pytest.fixture
def accepted():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()),
        server.accept()[0] as sock,
    ):
        yield sock


@pytest.mark.parametrize("is_owner", [True, False])
def test_a_client_that_writes_and_closes_at_once_is_served_only_if_known(lab, accepted, is_owner):
    """The kernel shows whose it was for about 40 ms, which a busy machine may miss, so there are 20."""
    got, cgroup = [], owners._ask_kernel(owners.Ends.of(accepted)).cgroup
    release = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
    known = is_owner and (release >= (6, 17) or owners.is_own_cgroup(cgroup) or owners._closed_keeps_uid())
    jumpd, server = lab.jumpd(), lab.server(lambda sock: got.append(read_all(sock)))
    host, port = forward(jumpd, "127.0.0.1", server.port)
    script = f"for n in {{1..20}}; do echo hello >/dev/tcp/{host}/{port}; sleep 0.02; done"
    lab.local.run([need("bash"), "-c", script], cwd="/", check=True, **({} if is_owner else as_nobody()))
    wait_for(lambda: len(jumpd.events("tunnel_ended")) == 20, what="all to end")
    if known:
        assert (len(got) > 10, set(got)) == (True, {b"hello\n"})
    else:
        assert jumpd.wait_cause("denied") and (is_owner or not got)


@pytest.mark.parametrize("client", ["the owner's", "beside another user's program", "elsewhere", "forgotten"])
def test_an_older_kernel_tells_a_closed_client_by_its_cgroup(lab, monkeypatch, tmp_path, accepted, client):
    (session := tmp_path / "session-1.scope").mkdir()
    pids = [os.getpid()]
    if client.startswith("beside"):
        pids.append(lab.local.spawn([need("sleep"), "60"], cwd="/", **as_nobody()).pid)
        wait_for(lambda: psutil.Process(pids[-1]).uids().effective != os.geteuid(), what="it to start")
    (session / "cgroup.procs").write_text("".join(f"{pid}\n" for pid in pids))
    cgroup = {"elsewhere": 1, "forgotten": None}.get(client, session.stat().st_ino)
    monkeypatch.setattr(owners, "_SLICE", str(tmp_path))
    monkeypatch.setattr(owners, "_closed_keeps_uid", lambda: False)
    monkeypatch.setattr(owners, "_ask_kernel", lambda _: owners._Socket(0, 0, cgroup))
    check = owner_only(accepted, "this port is the owner's")
    if client == "the owner's":
        asyncio.run(check())
    else:
        with pytest.raises(Failure, match="another user's, or has closed"):
            asyncio.run(check())


def test_the_owner_is_known_over_ipv6_and_a_client_that_resets_at_once_does_no_harm(lab):
    host = lab.namespace()
    jumpd, server = lab.jumpd(host=host), lab.server(echo, host=host)
    jumpd.run("forward", "--listen", "[::1]:15986", "127.0.0.1", server.port, check=True)
    jumpd.process.send_signal(signal.SIGSTOP)
    with host.connect("::1", 15986) as hasty:
        hasty.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    jumpd.process.send_signal(signal.SIGCONT)
    assert echoes(host.connect("::1", 15986))
    assert server.accepted == 1


def test_a_port_that_is_public_taken_or_in_other_use_is_refused(lab):
    host = lab.namespace()
    jumpd, taken = lab.jumpd(host=host), host.listen().getsockname()[1]
    _, ours = forward(jumpd, "127.0.0.1", 5986)
    for listen, status, text in [
        ("0.0.0.0:15986", 2, "add --allow all"),
        (taken, 1, "the port is taken by"),
        (ours, 1, "already forwards to 127.0.0.1:5986"),
    ]:
        done = jumpd.run("forward", "--listen", listen, "127.0.0.1", 5432)
        assert (done.returncode, done.stdout) == (status, "")
        assert text in done.stderr
    assert len(jumpd.status()["forwards"]) == 1


def test_ssh_d_through_the_listener_is_a_socks_proxy_that_ends_on_a_cut(lab):
    site, port = Site(lab), free_port()
    options = ["-N", "-D", f"127.0.0.1:{port}"]
    ssh = lab.ssh(site.jumpd.listener(), options=options, wait=False)

    def dial():
        with suppress(ConnectionRefusedError):
            return lab.local.connect("127.0.0.1", port, timeout=20)

    sock = wait_for(dial, 20, "ssh to listen")
    sock.sendall(b"\5\1\0")
    assert sock.recv(2) == b"\5\0"
    sock.sendall(b"\5\1\0\1" + socket.inet_aton("127.0.0.1") + struct.pack(">H", site.echo.port))
    assert sock.recv(10, socket.MSG_WAITALL)[:2] == b"\5\0"
    assert echoes(sock)
    assert site.jumpd.status()["tunnels"][0]["route"] == "prod"
    site.cable.silence()
    assert sock.recv(1) == b""
    assert "cut [bastion_silent]" in ssh.communicate(timeout=10)[1]
