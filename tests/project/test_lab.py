"""The lab's faults do what they say. Other tests' verdicts rest on that, so jumpd takes no part here."""

import os
import socket
import time
from pathlib import Path

import pytest

from tests.lab import Lab, echo, echoes, read_all, remote_exec, wait_for


def dial(host, server, timeout=10):
    sock = host.connect(server.address, server.port, timeout)
    assert echoes(sock)
    return sock


def assert_silent(sock):
    sock.settimeout(0.3)
    sock.sendall(b"!")
    with pytest.raises(TimeoutError):
        sock.recv(1)
    sock.settimeout(10)


def seconds_to_echo(sock, size):
    started = time.monotonic()
    sock.sendall(bytes(size))
    sock.shutdown(socket.SHUT_WR)
    assert len(read_all(sock)) == size
    return time.monotonic() - started


@pytest.fixture(params=["proxy", "link", "delayed link", "last leg"])
def path(request, lab):
    """Something that makes faults, with a client and an echo server on either side of it."""
    if request.param == "proxy":
        proxy = lab.proxy(lab.server(echo))
        return proxy, lab.local, proxy
    net = lab.network(delay_ms=20 if request.param == "delayed link" else 0)
    if request.param == "last leg":
        return net.last_leg(0), net.bastions[0].host, lab.server(echo, net.targets[0].host)
    return net.link, net.client, lab.server(echo, net.bastions[0].host)


def test_silence_reset_and_limit(path):
    faults, client, server = path
    sock = dial(client, server)
    faults.silence()
    assert_silent(sock)
    faults.restore()
    assert sock.recv(1) == b"!"

    faults.reset()
    with pytest.raises(ConnectionResetError):
        sock.recv(1)

    faults.limit(400_000)
    assert seconds_to_echo(dial(client, server), 30_000) > 0.5
    faults.limit(None)
    wait_for(lambda: seconds_to_echo(dial(client, server), 30_000) < 0.5, what="full speed")


def test_proxy_refuses_only_new_connections(lab):
    proxy = lab.proxy(lab.server(echo))
    sock = dial(lab.local, proxy)
    proxy.refuse()
    with pytest.raises(ConnectionRefusedError):
        dial(lab.local, proxy)
    assert echoes(sock)
    proxy.restore()
    dial(lab.local, proxy).close()
    assert proxy.connections == 2


def test_faults_that_tell_old_flows_from_new(lab):
    net = lab.network()
    server = lab.server(echo, net.direct_target().host)
    sock = dial(net.client, server)
    net.link.drop_new()
    with pytest.raises(TimeoutError):
        dial(net.client, server, timeout=0.3)
    assert echoes(sock)
    net.link.restore()

    for fault in net.link.drop_flows, net.link.drop_flows, net.change_client_address:
        fault()
        assert_silent(sock)
        sock = dial(net.client, server)


def test_delay_is_the_round_trip(lab):
    net = lab.network(delay_ms=50)
    server = lab.server(echo, net.bastions[0].host)
    assert seconds_to_echo(dial(net.client, server), 1) >= 0.05
    wait_for(lambda: seconds_to_echo(dial(net.client, server), 1) < 0.09, what="an unhindered round trip")


def test_a_reboot_says_nothing_until_the_old_flow_speaks(lab):
    net = lab.network()
    bastion = net.bastions[0]
    sock = net.client.connect(bastion.address, 22)
    assert sock.recv(100).startswith(b"SSH-")
    net.power_off(bastion)
    assert not bastion.pids()
    with pytest.raises(TimeoutError):
        net.client.connect(bastion.address, 22, timeout=0.3)
    net.power_on(bastion)
    assert lab.ssh(bastion, "true").returncode == 0
    with pytest.raises(BlockingIOError):
        os.read(sock.fileno(), 1)
    with pytest.raises(ConnectionResetError):
        assert echoes(sock)


def test_a_chain_is_the_only_way_in(lab):
    net = lab.network(bastions=2, chain=True)
    target = net.targets[0]
    for host, beyond in (net.client, target), (net.client, net.bastions[1]), (net.bastions[0].host, target):
        with pytest.raises(OSError, match="unreachable"):
            host.connect(beyond.address, 22)
    assert lab.ssh(target, "echo $HOME", through=net.bastions).stdout == f"{target.home}\n"
    assert [sshd.logins() for sshd in [*net.bastions, target]] == [1, 1, 1]


def test_names_are_private_to_a_host(lab):
    host = lab.namespace()
    host.set_hosts({"near.test": "127.0.0.2"})
    assert host.run(["getent", "hosts", "near.test"]).stdout.startswith("127.0.0.2")
    assert host.run(["getent", "hosts", "far.test"]).returncode != 0
    lab.slow_dns(host, {"far.test": "127.0.0.3"}, delay=0.2)
    started = time.monotonic()
    assert host.run(["getent", "hosts", "far.test"]).stdout.startswith("127.0.0.3")
    assert time.monotonic() - started > 0.2


@pytest.mark.parametrize("program", ["sshd", "sshd10", "dropbear"])
def test_sessions_outlive_a_restart_and_a_freeze(lab, program):
    sshd = lab.sshd(program=program)
    ours, theirs = socket.socketpair()
    with ours, theirs:
        ours.settimeout(10)
        lab.ssh(sshd, "cat", wait=False, stdin=theirs, stdout=theirs)
        assert echoes(ours)
        sshd.restart()
        sshd.freeze()
        assert_silent(ours)
        sshd.thaw()
        assert ours.recv(1) == b"!"
    old_key = sshd.host_key.pub
    sshd.replace_host_key()
    assert sshd.host_key.pub != old_key
    assert lab.ssh(sshd, "ulimit -n; echo $TMPDIR").stdout.split() == ["1024", str(sshd.tmp)]
    assert sshd.logins() == 2


@pytest.mark.usefixtures("lab")  # for its skip where the lab can't run
def test_teardown_ends_detached_processes():
    with Lab() as lab:
        pid = int(lab.ssh(lab.sshd(), "setsid sleep 600 >/dev/null 2>&1 & echo $!").stdout)
        assert Path(f"/proc/{pid}").exists()
    wait_for(lambda: not Path(f"/proc/{pid}/cwd").exists())
    assert not lab.dir.exists()


@pytest.mark.parametrize("program", ["terraform", "tofu", "terraform011"])
def test_terraform_applies_through_a_plain_bastion(lab, program):
    bastion, target = lab.sshd(), lab.sshd()
    hcl = remote_exec(target, "echo ran-${count.index}", through=bastion, count=2, program=program)
    done = lab.terraform(hcl, program).apply()
    assert done.returncode == 0, done.stdout
    assert "ran-0" in done.stdout and "ran-1" in done.stdout
    assert bastion.logins() >= 2
