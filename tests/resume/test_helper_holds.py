"""The helper holds nothing for a client that can't come back, and its limits are named for what they are."""

import contextlib
import itertools
import os
import resource
import signal
import subprocess
import sys
import threading
from types import SimpleNamespace

import pytest

from jumpd.config.schema import Supervise
from jumpd.routing.plan import Plan
from tests.lab import echo, free_port, need, wait_for
from tests.lab.controls import (
    UserConfig,
    carries,
    comes_true,
    local_forward,
    remote_cat,
    stdio_tunnel,
    wait_held,
)
from tests.lab.processes import kill_group
from tests.lab.site import PIPES, ROOT
from tests.links.test_redials import BACK_WITHIN, alias
from tests.scenes import route
from tests.sim.manual import COMES_BACK, FAIL2BAN


def connecting(host):
    """How many of the host's connections still wait for an answer to their SYN."""
    return len(host.run(["ss", "-Htn", "state", "syn-sent"], check=True).stdout.splitlines())


def one_client_at_a_time():
    turn = threading.Lock()

    def serve(sock):
        with turn:
            echo(sock)

    return serve


@pytest.mark.parametrize("neighbour", ["alone", "beside a held tunnel"])
def test_an_open_that_a_reset_interrupts_is_closed_once_the_link_is_back(lab, neighbour):
    net = lab.network()
    gateway, target = net.bastions[0], net.targets[0]
    jumpd = lab.jumpd(route(gateway, resume="8h"))
    if neighbour != "alone":
        stdio_tunnel(lab, lab.server(echo, target.host), jumpd).working()
    ways = [(lab.server(one_client_at_a_time(), target.host), through) for through in (gateway, jumpd)]
    net.last_leg().drop_new()
    interrupted = [stdio_tunnel(lab, *way) for way in ways]
    wait_for(lambda: connecting(gateway.host) == len(ways), what="the opens to be in flight")
    # With redials kept out, the interrupted open is the first to reach the target.
    net.link.drop_new()
    net.link.reset()
    net.last_leg().restore()
    wait_for(lambda: not connecting(gateway.host), what="the opens to land")
    for client in interrupted:
        kill_group(client.process)
        client.sock.close()
    net.link.restore()
    control, client = (stdio_tunnel(lab, *way) for way in ways)
    control.working()
    assert client.answers(BACK_WITHIN), client.said()


def test_the_next_daemon_frees_the_remote_port_of_one_that_was_killed(lab):
    gateway, target = lab.sshd(), lab.sshd()
    jumpd = lab.jumpd(route(gateway, resume="8h"))

    def connect_again(through, kill):
        """The first ssh that gets the port back, or else the last that was refused it."""
        options = ["-R", f"127.0.0.1:{free_port()}:127.0.0.1:{target.port}", "-oExitOnForwardFailure=yes"]
        first, tries = remote_cat(lab, target, through, options=options).working(), []
        kill(first)
        first.process.wait(10)

        def gets_the_port():
            tries.append(lab.ssh(target, "true", through=through, options=options))
            return "port forwarding failed" not in tries[-1].stderr

        comes_true(gets_the_port, 10)
        return tries[-1]

    assert connect_again(gateway, lambda client: kill_group(client.process)).returncode == 0
    again = connect_again(jumpd, lambda _: os.kill(jumpd.pid, signal.SIGKILL))
    assert again.returncode == 0, again.stderr


def test_the_next_daemon_frees_the_connection_of_one_that_was_stopped_in_an_outage(lab):
    cable, server = lab.proxy(lab.sshd()), lab.server(one_client_at_a_time())
    jumpd = lab.jumpd(route(cable, resume="8h"))
    stdio_tunnel(lab, server, jumpd).working()
    cable.silence()
    cable.reset()
    wait_held(jumpd)
    jumpd.run("stop", "--now", check=True)
    jumpd.stop()
    cable.restore()
    jumpd.start()
    assert stdio_tunnel(lab, server, jumpd).answers() and not jumpd.events("daemon_died")


# Writes once more when it is told to, and is then ended by its job's timeout.
TIMES_OUT = """
import os, socket, subprocess, sys
host, port = subprocess.check_output(["jumpd", "forward", *sys.argv[1:]], text=True).split(":")
sock = socket.create_connection((host, int(port)))
sock.sendall(b"BEGIN")
print(sock.recv(9).decode(), flush=True)
input()
sock.sendall(b"UPDATE" * 1000)
input()
os._exit(124)
"""


def job_that_fails_in_an_outage(lab, net, jumpd, wrapper=()):
    """Returns a list that gets all that the target has read, once its connection has ended."""
    ended = []

    def serve(sock):
        data = b""
        with contextlib.suppress(OSError):
            while chunk := sock.recv(99):
                data += chunk
                sock.sendall(chunk)
        ended.append(data)

    server = lab.server(serve, net.targets[0].host)
    command = *wrapper, sys.executable, "-c", TIMES_OUT, server.address, server.port
    run = jumpd.spawn("run", "--", *command, stdin=subprocess.PIPE, **PIPES)
    assert run.stdout.readline() == "BEGIN\n"
    net.link.silence()
    print(file=run.stdin, flush=True)
    assert any("holding" in line for line in run.stderr)
    run.communicate("\n", 30)
    assert (run.returncode, ended) == (124, [])
    return ended


@pytest.mark.parametrize(("daemon", "hops"), [("its own", 1), ("its own", 2), ("the user's", 1)])
def test_a_job_that_failed_in_an_outage_loses_its_locks_when_the_path_is_back(lab, daemon, hops):
    net = lab.network(bastions=hops, chain=hops > 1, delay_ms=300 // hops)
    jumpd = lab.jumpd(route(*net.bastions, resume="8h"), start=daemon == "the user's")
    ended = job_that_fails_in_an_outage(lab, net, jumpd)
    net.link.restore()
    wait_for(lambda: ended, COMES_BACK)


@pytest.mark.parametrize("leaves", ["true", "sleep 99"])
def test_a_failed_jobs_last_write_is_not_sent_on_a_new_link(lab, leaves):
    """Plain ssh loses it with its address. Here it could undo what the job's retry has done."""
    net = lab.network()
    jumpd = lab.jumpd(route(net.bastions[0], resume="8h"))
    wrapper = "sh", "-c", f'{leaves} >/dev/null 2>&1 & exec "$@"', "sh"
    ended = job_that_fails_in_an_outage(lab, net, jumpd, wrapper)
    net.link.change_address()
    net.link.restore()
    assert wait_for(lambda: ended, COMES_BACK) == [b"BEGIN"]


@pytest.mark.slow
def test_700_tunnels_open_under_a_hard_limit_of_1024_descriptors_on_the_bastion(lab):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    gateway, server = lab.sshd(), lab.server(echo)
    [listener] = gateway.pids()
    resource.prlimit(listener, resource.RLIMIT_NOFILE, (1024, 1024))
    jumpd = lab.jumpd(route(gateway, resume="8h"))

    def open_at_once(through):
        """How many of 700 open before the first failure, and still work then."""
        port = local_forward(lab, server, through)
        socks = list(itertools.takewhile(carries, (lab.local.connect("127.0.0.1", port) for _ in range(700))))
        working = sum(map(carries, socks))
        for sock in socks:
            sock.close()
        return working

    assert open_at_once(gateway) == 700
    assert open_at_once(jumpd) == 700


def notices_of_a_plain_tunnel(lab, gateway):
    server = lab.server(echo)
    stdio_tunnel(lab, server, gateway).working()
    client = stdio_tunnel(lab, server, lab.jumpd(route(gateway, resume="90s"))).working()
    assert client.finish() == 0
    return client.said()


def test_a_python_that_is_too_old_is_told_which_version_it_takes(lab):
    folder = lab.folder("bin")
    (folder / "python3").symlink_to(need("python35"))
    assert "3.6" in notices_of_a_plain_tunnel(lab, lab.sshd(env={"PATH": f"{folder}:/usr/bin:/bin"}))


def test_a_tunnel_goes_plain_where_the_helper_can_start_no_thread(lab):
    """Root has no limit on processes, so Python is given the error that one would cause."""
    python = lab.folder("bin") / "python3"
    at_limit = "import threading\ndef refuse(thread): raise RuntimeError\nthreading.Thread.start = refuse\n"
    python.write_text(f'#!/bin/sh\nexec {sys.executable} -I -S -c "{at_limit}$4" "$5"\n')
    python.chmod(0o755)
    gateway = lab.sshd(env={"PATH": f"{python.parent}:/usr/bin:/bin"})
    assert "limit on processes" in notices_of_a_plain_tunnel(lab, gateway)


@pytest.mark.parametrize(
    ("ours", "sshs", "used", "wait"),
    [
        (8, 0, 9, 4),
        (2, 0, 0, 4),
        (20, 0, 0, 10),
        (8, 5, 0, 2.5),
        (8, 5, 2, 1.5),
        (8, 5, 9, 1),
        (8, 1, 0, 0.5),
    ],
)
def test_a_tunnel_waits_for_the_helper_for_half_of_what_its_client_has_left(ours, sshs, used, wait):
    own = SimpleNamespace(host=SimpleNamespace(number={"connecttimeout": sshs}.get))
    assert Plan("", (), Supervise(connect_timeout=ours), own=own, came=0).helper_wait(used) == wait


def test_a_later_tunnel_gets_a_helper_that_was_too_slow_for_the_first(lab):
    python, go = lab.folder("bin") / "python3", lab.dir / "go"
    python.write_text(f'#!/bin/sh\nuntil [ -e {go} ]; do sleep 0.1; done\nexec {sys.executable} "$@"\n')
    python.chmod(0o755)
    gateway, server = lab.sshd(env={"PATH": f"{python.parent}:/usr/bin:/bin"}), lab.server(echo)
    jumpd = lab.jumpd(route(gateway, resume="90s", links=1))
    for _ in range(2):
        stdio_tunnel(lab, server, jumpd).working()
    go.touch()

    def last_guard():
        stdio_tunnel(lab, server, jumpd).working()
        return jumpd.status()["tunnels"][-1]["guard"]

    waits = [(one["guard"], one["open_seconds"] >= 4) for one in jumpd.status()["tunnels"]]
    assert waits == [("none", True), ("none", False)]
    wait_for(lambda: last_guard() == "helper")


@pytest.mark.slow
def test_a_slow_start_up_file_is_named(lab):
    gateway = lab.sshd()
    (gateway.home / ".bashrc").write_text("touch ~/was-read; sleep 12\n")
    said = notices_of_a_plain_tunnel(lab, gateway)
    if not (gateway.home / "was-read").exists():
        pytest.skip("this account's shell reads no .bashrc under sshd")
    assert "start-up files" in said


def test_a_session_that_the_target_ends_during_a_hold_names_its_setting(lab):
    target = lab.sshd(config="ClientAliveInterval 1\nClientAliveCountMax 2")
    cable = lab.proxy(lab.sshd())
    jumpd = lab.jumpd(route(cable, resume="8h"))
    client = remote_cat(lab, target, jumpd).working()
    cable.silence()
    cable.reset()
    wait_held(jumpd)
    wait_for(lambda: "Timeout, client not responding" in target.log(), what="the target to hang up")
    cable.restore()
    assert client.process.wait(BACK_WITHIN) == 255
    [record] = wait_for(jumpd.why, what="the tunnel's record")
    assert "ClientAliveInterval" in record["message"], record
    assert "ClientAliveInterval" in jumpd.run("why", "--failed").stdout


def test_a_target_that_hangs_up_in_answer_to_its_client_just_after_a_hold_gets_no_hint(lab):
    def sshd_until_told_to_disconnect(sock):
        sock.sendall(b"SSH-2.0-x\r\n")
        sock.recv(1)

    cable = lab.proxy(lab.sshd())
    jumpd = lab.jumpd(route(cable, resume="8h"))
    client = stdio_tunnel(lab, lab.server(sshd_until_told_to_disconnect), jumpd)
    assert client.sock.recv(99).startswith(b"SSH-")
    cable.reset()
    wait_for(lambda: jumpd.events("tunnel_resumed"), what="the resume")
    client.sock.sendall(b".")
    assert client.sock.recv(1) == b"" and client.finish() == 0
    assert "hung up" not in client.said()


def test_doctor_and_the_manual_say_that_a_helper_on_the_target_changes_the_clients_address(lab):
    net = lab.network()
    gateway, target = net.bastions[0], net.targets[0]
    target.authorized_keys.write_text(f'from="{gateway.host.links[1].address}" {lab.key.pub}\n')
    jumpd = lab.jumpd(route(gateway))
    assert lab.ssh(target, "true", through=gateway).returncode == 0
    done = jumpd.run("doctor", "--helper", "target", target.address, target.port)
    manual = (ROOT / "docs/helper.md").read_text()
    assert ("from=" in done.stdout, "from=" in manual) == (True, True), done.stdout + done.stderr


def take_every_new_connection(lab, host):
    """As sshuttle does for 0/0 while its own tunnel is held: it accepts, and nothing ever comes back."""

    def swallow(sock):
        while sock.recv(4096):
            pass

    port = lab.server(swallow, host, address="127.0.0.1").port
    rules = f"""table ip sshuttle {{
        chain output {{
            type nat hook output priority -100;
            ip daddr != 127.0.0.0/8 tcp flags & (syn | ack) == syn redirect to :{port}
        }}
    }}
    """
    host.run(["nft", "-f", "-"], input=rules, check=True)


@pytest.mark.slow
def test_a_hold_ends_within_a_minute_if_this_machine_answers_its_redials(lab):
    net = lab.network()
    gateway, target = net.bastions[0], net.targets[0]
    user = UserConfig(lab, alias("gw", gateway) + alias("app", target, "ProxyJump gw"), gateway, target)
    user.add_block("--resume", "8h")
    control, client = (user.cat(config, "app").working() for config in (user.plain, user.adopted))
    take_every_new_connection(lab, net.client)
    assert control.answers() and client.answers()
    net.link.reset()
    assert control.process.wait(5) == 255
    comes_true(lambda: client.process.poll() is not None, 60)
    ends = [(record["cause"], "this machine answers" in record["message"]) for record in user.jumpd.why()]
    assert ends == [("resume_failed", True)], client.said()


def test_a_connect_ends_with_its_client_as_it_does_with_plain_ssh(lab):
    net = lab.network()
    gateway, server = net.bastions[0], lab.server(echo, net.targets[0].host)
    jumpd = lab.jumpd(route(gateway, resume=90, connect_timeout=60))
    net.last_leg().drop_new()
    for through in (gateway, jumpd):
        client = stdio_tunnel(lab, server, through)
        wait_for(lambda: connecting(gateway.host), what="the open to be in flight")
        kill_group(client.process)
        client.sock.close()
        assert comes_true(lambda: not connecting(gateway.host), 10)


@pytest.mark.slow
def test_redials_to_a_silent_target_leave_too_few_connects_for_a_ban(lab):
    net = lab.network()
    gateway, server = net.bastions[0], lab.server(echo, net.targets[0].host)
    jumpd = lab.jumpd(route(gateway, resume=90, helper="target"))
    client = stdio_tunnel(lab, server, jumpd).working()
    net.last_leg().silence()
    assert not comes_true(lambda: connecting(gateway.host) >= FAIL2BAN, 60)
    net.last_leg().restore()
    assert client.answers(COMES_BACK), client.said()
