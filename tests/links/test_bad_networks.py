"""Networks that half work: jumpd ends what plain ssh would leave hanging, and keeps what ssh keeps."""

import threading
import time
from functools import partial

import pytest

from tests.lab import echo, echoes, netcat, wait_for
from tests.lab.trips import Trips, bastion
from tests.scenes import (
    answers,
    drain,
    echo_tunnel,
    flood,
    route,
    seconds_to_exit,
    shell,
    tunnel,
)

slow = pytest.mark.slow
PRINTS = "i=0; until [ -e {stop} ]; do i=$((i+1)); echo $i; sleep 0.2; done; echo end $i"


def in_background(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


def printing(lab, target, through):
    return shell(lab, target, through, PRINTS.format(stop=lab.dir / "stop"))


def assert_printed_everything(lab, *clients, timeout):
    (lab.dir / "stop").touch()
    seconds_to_exit(*clients, timeout=timeout)
    for client in clients:
        assert client.returncode == 0, client.stderr.read()
        *lines, end = client.stdout.read().splitlines()
        assert lines == [str(number) for number in range(1, int(end.removeprefix("end ")) + 1)]


# Large packets are lost in one direction.


@pytest.mark.parametrize(
    ("settings", "within"),
    [
        ({"dead_after": 3, "connect_timeout": 2}, 3 + 3),
        pytest.param({}, 20 + 3, marks=slow),
        pytest.param({"helper": "bastion"}, 20 + 3, marks=slow),
        pytest.param({"resume": 30}, 30 + 8, marks=slow),
    ],
    ids=["short timers", "default", "helper", "resume"],
)
def test_an_upload_that_stalls_is_cut_though_a_neighbour_still_prints(lab, settings, within):
    net = lab.network()
    target, jumpd = net.targets[0], lab.jumpd(route(net.bastions[0], links=1, **settings))
    server = lab.server(echo, host=target.host)
    printing(lab, target, jumpd)
    control, upload = shell(lab, target, net.bastions[0]), tunnel(jumpd, server)
    assert echoes(upload.sock)

    net.link.drop_large(sent=True)
    control.stdin.write("x" * 20_000)
    control.stdin.close()
    in_background(flood, upload.sock)
    assert seconds_to_exit(upload.process, timeout=within + 20)[0] < within
    status, said = upload.finish()
    assert status == 1
    if "resume" in settings:
        assert "[resume_failed]" in said
    else:
        assert "[bastion_silent]" in said and "MTU" in said
    assert control.poll() is None, "plain ssh hangs"

    trips = Trips(lab, jumpd, server)
    if "resume" not in settings:  # With it, a new tunnel waits.
        assert trips.take(None).cause in ("finished", "bastion_unreachable")
    net.link.pass_large()
    wait_for(lambda: trips.take(None).cause == "finished", 35, "a new tunnel")


@slow
def test_a_download_that_stalls_is_cut(lab):
    net = lab.network()
    stream = echo_tunnel(lab, lab.jumpd(route(net.bastions[0])), host=net.targets[0].host)
    net.link.drop_large(sent=False)
    stream.sock.sendall(bytes(20_000))
    assert 19 < seconds_to_exit(stream.process)[0] < 20 + 3
    assert "[bastion_silent]" in stream.finish()[1]


@slow
@pytest.mark.parametrize("mended", [True, False], ids=["mended", "for good"])
def test_a_download_is_resumed_only_where_its_large_packets_pass(lab, mended):
    """In this direction a login has only small packets, so each redial works."""
    net, data = lab.network(), bytes(range(250)) * 80
    jumpd = lab.jumpd(route(net.bastions[0], resume=30))
    stream = echo_tunnel(lab, jumpd, host=net.targets[0].host)
    net.link.drop_large(sent=False)
    stream.sock.sendall(data)
    if mended:
        wait_for(lambda: jumpd.metric("jumpd_link_dials_total", result="ok") >= 3, 25, "two new links")
        net.link.pass_large()
        stream.sock.settimeout(30)
        assert stream.sock.makefile("rb").read(len(data)) == data
        assert jumpd.metric("jumpd_resumes_total", result="resumed") == 1
    else:
        assert 29 < seconds_to_exit(stream.process, timeout=60)[0] < 30 + 10
        said = stream.finish()[1]
        assert "[resume_failed]" in said and "MTU" in said and "resumed" not in said


@slow
@pytest.mark.parametrize("way", ["helper", "direct"])
def test_large_packets_lost_on_the_way_to_a_target_are_seen(lab, way):
    net = lab.network()
    host = net.targets[0].host if way == "helper" else net.bastions[0].host
    jumpd = lab.jumpd(
        route(*net.bastions[: way == "helper"], dead_after=3, helper=way == "helper" and "bastion")
    )

    def chatter(sock):
        while True:
            sock.sendall(b".")
            time.sleep(0.2)

    stream = tunnel(jumpd, lab.server(chatter, host=host))
    assert stream.sock.recv(1) == b"."
    host.links[0].drop_large(sent=False)
    stream.sock.sendall(bytes(20_000))
    assert seconds_to_exit(stream.process, timeout=15)[0] < 3 + 3
    assert "[target_silent]" in stream.finish()[1]


@slow
def test_large_packets_lost_on_the_way_from_a_target_look_like_its_silence(lab):
    """This is a documented limit. The target still answers keepalives, and only it knows what it has sent."""
    net = lab.network()
    target, jumpd = net.targets[0], lab.jumpd(route(net.bastions[0], dead_after=3, helper="bastion"))
    command = "read go; head -c 20000 /dev/zero; cat"
    plain, ours = (shell(lab, target, through, command) for through in (net.bastions[0], jumpd))
    pinging = shell(lab, target, jumpd, command, options=["-oServerAliveInterval=2"])
    net.last_leg().drop_large(sent=True)
    for client in plain, ours, pinging:
        client.stdin.write("go\n")
        client.stdin.flush()
    assert pinging.wait(15) == 255
    assert plain.poll() is None and ours.poll() is None


# The bastion blocks an address at its sixth connection in 30 s.


def guarded(lab, **options):
    net = lab.network(**options)
    net.link_to().limit_connections()
    return net, net.bastions[0]


def assert_never_blocked(lab, net):
    assert lab.ssh(net.targets[0], "echo in", through=net.bastions[0]).stdout == "in\n"
    assert net.link_to().blocked() == 0


@slow
def test_the_labs_limit_locks_out_a_plain_ssh_that_retries(lab):
    net, sshd = guarded(lab, targets=0)
    assert [lab.ssh(sshd, "true").returncode for _ in range(7)] == [0] * 5 + [255] * 2
    assert net.link_to().blocked() >= 2


@pytest.mark.parametrize("helper", ["bastion", pytest.param("target", marks=slow)])
def test_a_tunnel_resumes_after_sshd_was_away_and_its_user_is_not_locked_out(lab, helper):
    net, sshd = guarded(lab)
    jumpd = lab.jumpd(route(sshd, resume=90, helper=helper))
    ssh = shell(lab, net.targets[0], jumpd)
    sshd.stop_listener()
    net.link.reset()
    time.sleep(5)
    sshd.start()
    wait_for(lambda: jumpd.metric("jumpd_resumes_total", result="resumed") or net.link_to().blocked(), 45)
    assert net.link_to().blocked() == 0
    assert answers(ssh)
    assert_never_blocked(lab, net)


@slow
@pytest.mark.parametrize("away", [5, 40])
def test_wait_outlasts_an_absent_sshd_and_its_user_is_not_locked_out(lab, away):
    net, sshd = guarded(lab, bastion={"start": False})
    jumpd, server = lab.jumpd(route(sshd, wait=90)), lab.server(echo, host=net.targets[0].host)
    streams = [tunnel(jumpd, server) for _ in range(3)]
    time.sleep(away)
    sshd.start()
    assert net.link_to().blocked() == 0
    for stream in streams:
        stream.sock.settimeout(35)
        assert echoes(stream.sock)
    assert_never_blocked(lab, net)


@slow
@pytest.mark.parametrize("callers", [False, True], ids=["background redial", "callers who retry"])
def test_retries_earn_no_ban_and_redials_leave_room_for_the_users_own_ssh(lab, callers):
    net, sshd = guarded(lab)
    trips = Trips(lab, lab.jumpd(route(sshd)), lab.server(echo, host=net.targets[0].host))
    trips.hold(None)
    sshd.kill()
    back_at = time.monotonic() + 15
    while time.monotonic() < back_at:
        if callers:
            trips.fail("bastion_unreachable", None)
        time.sleep(0.3)
    sshd.start()
    if not callers:  # Callers may take the whole budget, as their own ssh would have.
        assert_never_blocked(lab, net)
    wait_for(lambda: trips.take(None).cause == "finished", 35, "a new tunnel")
    assert net.link_to().blocked() == 0


# Outages that plain ssh rides out.


def printing_on_each_way(lab, net, *, proxy_command):
    """Plain ssh, and a daemon for each way, since one way's traffic would be evidence for another."""
    outer, inner = net.bastions
    ways = [
        (inner, route(outer)),
        (inner, route(outer, resume=90)),
        (net.targets[0], route(outer, inner)),
        (outer, route()),
    ]
    if proxy_command:
        proxied = bastion(outer, proxy_command=f"{netcat.COMMAND} %h %p")
        ways.append((inner, f'{proxied}[[routes]]\ntargets = "*"\nvia = "b"\n'))
    return [printing(lab, inner, outer), *(printing(lab, host, lab.jumpd(config)) for host, config in ways)]


@slow
def test_a_sleep_while_the_remote_command_prints_cuts_nothing(lab):
    """The bastion's TCP has backed off, and says nothing for 40 s after the laptop has woken."""
    net = lab.network(bastions=2, chain=True)
    clients = printing_on_each_way(lab, net, proxy_command=True)
    net.sleep_client(60)
    assert_printed_everything(lab, *clients, timeout=70)


@slow
def test_a_flapping_link_cuts_nothing(lab):
    net = lab.network(bastions=2, chain=True, delay_ms=50)
    clients = printing_on_each_way(lab, net, proxy_command=False)
    idle = shell(lab, net.bastions[1], lab.jumpd(route(net.bastions[0])))
    net.flap(times=8)
    assert_printed_everything(lab, *clients, timeout=75)
    assert answers(idle)


@slow
def test_a_resumable_upload_through_a_proxy_command_flows_when_the_line_turns_slow(lab):
    net = lab.network()
    sshd, arrived = net.bastions[0], []
    jumpd = lab.jumpd(bastion(sshd, proxy_command=f"{netcat.COMMAND} %h %p"))
    server = lab.server(partial(drain, seen=arrived.append), host=net.targets[0].host)
    net.link.limit(20_000_000)
    stream = tunnel(jumpd, server, "--via", "b", "--resume", "90s")
    in_background(flood, stream.sock)
    wait_for(lambda: sum(arrived) > 12 << 20, 30, "the upload to reach full speed")

    net.link.limit(256_000)
    total, until = 0, time.monotonic() + 75
    while time.monotonic() < until:
        arrived.clear()
        total += wait_for(lambda: sum(arrived), 10, "more of the upload")
    assert total > 75 * 32_000 * 0.7
    assert sshd.logins() == 1
    stream.process.kill()
    assert stream.finish()[1] == ""
