"""Many logins at once, and hosts that are still booting."""

import asyncio
import os
import resource
import socket
import subprocess
import time

import asyncssh
import pytest

from tests.lab import echo, echoes, free_port, read_all, receive, remote_exec, wait_for
from tests.lab.controls import comes_true
from tests.lab.daemon import but_for_host_keys
from tests.scenes import cuts, failure, route, tunnel

VERSION = b"SSH-2.0-test\r\n"


@pytest.mark.crowd
def test_200_simultaneous_logins_all_succeed_behind_ufw_limit(lab):
    net = lab.network()
    net.link_to(0).limit_connections()
    target, jumpd = net.targets[0], lab.jumpd(route(net.bastions[0]))
    ssh = " ".join(lab.ssh_argv(target, through=jumpd))
    done = net.client.run(["sh", "-c", f"for i in $(seq 200); do {ssh} echo $i & done; wait"], timeout=300)
    assert sorted(map(int, done.stdout.split())) == list(range(1, 201)), done.stderr
    assert (cuts(jumpd), net.link_to(0).blocked()) == ([], 0)


@pytest.mark.crowd
def test_fifty_terraform_resources_on_one_target_all_succeed(lab):
    net = lab.network()
    jumpd = lab.jumpd(route(net.bastions[0]))
    hcl = remote_exec(
        net.targets[0], "echo mine-${count.index}.", through=jumpd.listener(), count=50, timeout="5m"
    )
    done = lab.terraform(hcl).apply("-parallelism=50", timeout=300)
    assert done.returncode == 0, done.stdout
    assert all(f"run[{number}] (remote-exec): mine-{number}." in done.stdout for number in range(50))
    assert cuts(jumpd) == []


def test_a_tight_max_startups_is_hidden_by_replay(lab):
    target, jumpd = lab.sshd(config="MaxStartups 2"), lab.jumpd(route(lab.sshd()))
    clients = [lab.ssh(target, f"echo {n}", through=jumpd, wait=False) for n in range(16)]
    said = [client.communicate(timeout=90) for client in clients]
    assert [(out, but_for_host_keys(err)) for out, err in said] == [(f"{n}\n", "") for n in range(16)]
    assert jumpd.events("opening_replayed")


@pytest.mark.parametrize("brush_off", [b"", b"Exceeded MaxStartups\r\n", b"Not allowed at this time\r\n"])
def test_only_an_ssh_opening_is_replayed(lab, brush_off):
    def crowded(sock):
        opening = sock.recv(100)
        sock.sendall(brush_off if server.accepted % 3 else b"SSH-2.0-real\r\n" + opening)

    server, jumpd = lab.server(crowded), lab.jumpd(route(lab.sshd()))
    ssh = tunnel(jumpd, server)
    ssh.sock.sendall(VERSION)
    assert read_all(ssh.sock) == b"SSH-2.0-real\r\n" + VERSION
    assert server.accepted == 3

    other = tunnel(jumpd, server)
    other.sock.sendall(b"DELETE /everything")
    assert read_all(other.sock) == brush_off
    assert server.accepted == 4


def test_replay_ends_in_bounded_time(lab):
    stream = tunnel(lab.jumpd(route(lab.sshd(), connect_timeout=3)), lab.server(lambda sock: None))
    stream.sock.sendall(VERSION)
    status, said = stream.finish()
    assert status == 1 and "[target_no_banner]" in said


def test_more_tunnels_than_one_sshd_has_descriptors_for(lab):
    bastion = lab.sshd()
    jumpd = lab.jumpd(route(bastion, links=1))

    async def greet(reader, writer):
        writer.write(b"hi")
        await reader.read()
        writer.close()

    async def crowd():
        server = await asyncio.start_server(greet, "127.0.0.1", 0, backlog=1024)
        options = {"client_keys": [lab.key.path], "known_hosts": None, "config": None, "agent_path": None}
        async with server, asyncssh.connect("127.0.0.1", jumpd.ssh_port, **options) as conn:
            streams = await asyncio.gather(
                *(conn.open_connection(*server.sockets[0].getsockname()) for _ in range(1100))
            )
            assert {await reader.readexactly(2) for reader, _ in streams} == {b"hi"}
            return [link["tunnels"] for link in jumpd.status()["links"]]

    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    counts = asyncio.run(asyncio.wait_for(crowd(), 60))
    assert sum(counts) == 1100 and max(counts) <= 900
    assert bastion.logins() == 2
    # They all ended at once, and are more than the history keeps in memory.
    assert jumpd.stop() == 0
    assert len(jumpd.why()) == len(jumpd.events("tunnel_ended")) == 1100


def test_wait_connects_soon_after_the_bastion_and_then_the_target_come_up(lab):
    bastion, port = lab.sshd(start=False), free_port()
    jumpd = lab.jumpd(route(bastion))
    assert "[bastion_unreachable]" in failure(jumpd, "127.0.0.1", port)
    terminal, theirs = os.openpty()
    ours, stream = socket.socketpair()
    ours.settimeout(10)
    jumpd.spawn("connect", "--wait", "5m", "127.0.0.1", port, stdin=stream, stdout=stream, stderr=theirs)
    assert (
        b"waiting up to 5 min" in (shown := os.read(terminal, 1000)) and str(bastion.port).encode() in shown
    )
    bastion.start()
    wait_for(lambda: f"127.0.0.1:{port} refused".encode() in os.read(terminal, 1000), 30, "the next notice")
    lab.server(lambda sock: sock.sendall(b"up"), port=port)
    began = time.monotonic()
    assert receive(ours, 2) == b"up"
    assert time.monotonic() - began < 2
    for fd in (terminal, theirs, ours.detach(), stream.detach()):
        os.close(fd)


@pytest.mark.slow
@pytest.mark.parametrize("clients", [1, 3])
def test_wait_gets_into_a_booting_target_that_is_behind_ufw_limit(lab, clients):
    net = lab.network()
    target, jumpd = net.targets[0], lab.jumpd(route(net.bastions[0], wait=90))
    target.stop_listener()
    net.last_leg().limit_connections()
    waiting = [net.client.spawn(lab.ssh_argv(target, "true", through=jumpd)) for _ in range(clients)]
    assert not comes_true(net.last_leg().blocked, 8)
    target.start()
    assert [client.wait(90) for client in waiting] == [0] * clients


def test_wait_covers_a_name_that_is_not_in_dns_yet_and_a_silent_target(lab):
    net = lab.network()
    bastion, target = net.bastions[0], net.targets[0]
    bastion.host.set_hosts({})
    jumpd = lab.jumpd(route(bastion, wait=60, connect_timeout=1))
    net.last_leg().silence()
    stream = jumpd.connect("app.internal", lab.server(echo, host=target.host).port)
    time.sleep(1.5)
    bastion.host.set_hosts({"app.internal": target.address})
    time.sleep(2.5)
    net.last_leg().restore()
    assert echoes(stream.sock)


def test_wait_ends_with_its_time_or_its_client(lab):
    jumpd = lab.jumpd(route(lab.sshd()))
    said = failure(jumpd, "127.0.0.1", free_port(), "--wait", "1s")
    assert "[target_refused]" in said and "The 1 s that `wait` allows ran out" in said
    assert "waiting" not in said and "use --wait" not in said
    for leave in (lambda stream: stream.process.kill(), lambda stream: stream.sock.close()):
        stream = jumpd.connect("127.0.0.1", free_port(), "--wait", "5m")
        wait_for(lambda: jumpd.status()["tunnels"])
        leave(stream)
        wait_for(lambda: not jumpd.status()["tunnels"])
        assert jumpd.why()[0]["cause"] == "client_gone"


def test_why_says_what_a_client_that_gave_up_was_waiting_for(lab):
    jumpd, target = lab.jumpd(route(lab.sshd(), wait=60)), lab.sshd()
    target.stop_listener()
    ssh, *rest = lab.ssh_argv(target, "true", through=jumpd)
    assert subprocess.run([ssh, "-oConnectTimeout=3", *rest], capture_output=True).returncode == 255
    wait_for(jumpd.why)
    said = jumpd.run("why", "--failed").stdout
    assert "client_gone" in said and f"{target.port} refused a connection" in said


def test_wait_obeys_the_restraint_on_failed_logins(lab):
    cable = lab.proxy(
        lab.sshd(authorized=[], config="PasswordAuthentication no\nKbdInteractiveAuthentication no")
    )
    assert "[auth_failed]" in failure(lab.jumpd(route(cable)), "127.0.0.1", free_port(), "--wait", "4s")
    assert cable.connections == 1
