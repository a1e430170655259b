"""The helper and `resume`, with real sshds."""

import os
import random
import re
import shlex
import shutil
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest

from tests.lab import echo, echoes, keygen, need, wait_for
from tests.scenes import (
    answers,
    blocks,
    cuts,
    digest,
    drain,
    echo_tunnel,
    failure,
    flood,
    outage,
    pieces,
    route,
    script,
    seconds_to_exit,
    send_in_background,
    shell,
    tunnel,
)

slow = pytest.mark.slow
# By the manual: how long after `resume` a cut may come, and how much longer the helper keeps a tunnel.
LAST_TRY, HELPER_WAITS = 10, 15


def traces(sshd):
    """Our processes and files on a host."""
    found = [path.name for path in sshd.tmp.glob("jumpd-*")]
    for pid in sshd.pids():
        with suppress(OSError):
            found += [pid] * (b"jumpd-helper" in Path(f"/proc/{pid}/cmdline").read_bytes())
    return found


def helper_pid(sshd):
    return next(trace for trace in traces(sshd) if isinstance(trace, int))


def counting(lab, target, jumpd, ending="true"):
    """An apply whose script prints numbered lines until it is told to end."""
    loop = f"i=0; until [ -e {lab.dir}/stop ]; do i=$((i+1)); echo line-$i; sleep 0.1; done"
    return script(
        lab, target, jumpd, f"echo ran >> {lab.dir}/runs; {loop}; echo $i > {lab.dir}/last; {ending}"
    )


def assert_survived(lab, jumpd, apply):
    wait_for(lambda: jumpd.metric("jumpd_resumes_total", result="resumed"), 30, "the resume")
    (lab.dir / "stop").touch()
    done = apply.wait()
    assert done.returncode == 0, done.stdout
    last = int((lab.dir / "last").read_text())
    assert re.findall(r"\): line-(\d+)", done.stdout) == [str(number) for number in range(1, last + 1)]
    assert (lab.dir / "runs").read_text() == "ran\n"
    assert cuts(jumpd) == []


FAULTS = {
    "short outage": lambda net: outage(net.link, 6),
    "60 s outage": lambda net: outage(net.link, 60),
    "reset": lambda net: net.link.reset(),
    "dropped flow": lambda net: net.link.drop_flows(),
    "new address": lambda net: net.change_client_address(),
}


@pytest.mark.parametrize("helper", ["bastion", "target"])
@pytest.mark.parametrize("fault", [pytest.param(name, marks=[slow] * ("60" in name)) for name in FAULTS])
@pytest.mark.lengthy
def test_a_script_survives(lab, fault, helper):
    net = lab.network()
    dead_after = 3 if fault == "short outage" else 20
    jumpd = lab.jumpd(route(net.bastions[0], resume=90, helper=helper, dead_after=dead_after))
    apply = counting(lab, net.targets[0], jumpd)
    assert bool(traces(net.bastions[0])) == (helper == "bastion")
    FAULTS[fault](net)
    assert_survived(lab, jumpd, apply)
    jumpd.stop()
    wait_for(lambda: not traces(net.bastions[0]) + traces(net.targets[0]), 15, "the helper to leave")


def test_an_exit_status_from_during_the_outage_arrives(lab):
    net = lab.network()
    jumpd = lab.jumpd(route(net.bastions[0], resume=90))
    apply = counting(lab, net.targets[0], jumpd, "exit 7")
    net.link.drop_flows()
    (lab.dir / "stop").touch()
    assert "Process exited with status 7" in " ".join(apply.wait().stdout.split())
    assert jumpd.metric("jumpd_resumes_total", result="resumed") == 1


@pytest.mark.parametrize("comes_back", [True, False])
def test_a_helper_on_the_target_outlives_the_bastion(lab, comes_back):
    net = lab.network(bastions=2)
    fallback = "" if comes_back else f'fallback = "{net.bastions[1].hop}"\n'
    jumpd = lab.jumpd(route(net.bastions[0], resume=90, helper="target") + fallback)
    apply = counting(lab, net.targets[0], jumpd)
    net.reboot(net.bastions[0]) if comes_back else net.power_off(net.bastions[0])
    assert_survived(lab, jumpd, apply)
    assert net.bastions[1].logins() == (not comes_back)


def test_a_lost_helper_is_a_cut_at_once_and_the_target_is_not_dialled_again(lab):
    net = lab.network()
    jumpd = lab.jumpd(route(net.bastions[0], resume=90))
    server = lab.server(echo, host=net.targets[0].host)
    stream = tunnel(jumpd, server)
    assert echoes(stream.sock)
    net.reboot(net.bastions[0])
    status, said = stream.finish(10)
    assert status == 1 and "cut [resume_failed]" in said
    assert server.accepted == 1
    assert jumpd.metric("jumpd_resumes_total", result="failed") == 1


@pytest.mark.parametrize("fault", ["silent", "refused"])
@pytest.mark.lengthy
def test_a_hold_is_shown_and_runs_out(lab, fault):
    bastion = lab.sshd()
    cable = lab.proxy(bastion)
    jumpd = lab.jumpd(route(cable, dead_after=2))
    stream = echo_tunnel(lab, jumpd, "--resume", "6s")
    began = time.monotonic()
    cable.silence() if fault == "silent" else (cable.refuse(), cable.reset())
    (held,) = wait_for(lambda: [one for one in jumpd.status()["tunnels"] if one["state"] == "held"])
    assert 0 < held["hold_left_seconds"] <= 6 and held["guard"] == "helper"
    status, said = stream.finish()
    assert 5 < time.monotonic() - began < 6 + LAST_TRY
    assert status == 1 and "holding the tunnel" in said and "cut [resume_failed]" in said
    cable.reset()
    wait_for(lambda: not traces(bastion), 6 + HELPER_WAITS + 5, "the orphan to leave")


@pytest.mark.lengthy
def test_an_orphan_leaves_after_jumpd_is_killed(lab):
    bastion, closed = lab.sshd(), threading.Event()
    jumpd = lab.jumpd(route(bastion, resume=3))

    def until_closed(sock):
        with suppress(OSError):
            echo(sock)
        closed.set()

    assert echoes(tunnel(jumpd, lab.server(until_closed)).sock)
    (folder,) = bastion.tmp.glob("jumpd-*")
    assert folder.stat().st_mode & 0o777 == 0o700
    jumpd.process.kill()
    assert not closed.wait(2)
    assert closed.wait(1 + HELPER_WAITS + 4)
    wait_for(lambda: not traces(bastion), 5, "the orphan to leave")


@pytest.mark.parametrize(("size", "count"), [(64 << 20, 3), pytest.param(1 << 30, 18, marks=slow)])
@pytest.mark.lengthy
def test_bulk_data_arrives_whole_through_many_cuts(lab, size, count):
    cable = lab.proxy(lab.sshd())
    jumpd = lab.jumpd(route(cable, resume=90))
    stream, chance = tunnel(jumpd, lab.server(echo)), random.Random(1)
    stream.sock.settimeout(60)
    send_in_background(stream.sock, blocks(size))
    points = sorted(chance.sample(range(size // 50, size - (16 << 20)), count), reverse=True)

    def read_and_cut():
        received = 0
        for piece in pieces(stream.sock):
            received += len(piece)
            yield piece
            if points and received >= points[-1]:
                links = cable.connections
                points.pop()
                cable.reset()
                # Every third cut is followed by one during the resume.
                if len(points) % 3 == 0:
                    wait_for(lambda: cable.connections > links, 45)  # noqa: B023
                    time.sleep(chance.uniform(0, 0.15))
                    cable.reset()
                wait_for(lambda: not jumpd.metric("jumpd_tunnels_held"), 45)

    assert digest(read_and_cut()) == digest(blocks(size))
    assert stream.finish()[0] == 0
    assert points == [] and cable.connections > count


@pytest.mark.crowd
def test_fifty_tunnels_resume_together_on_one_login(lab):
    bastion = lab.sshd()
    cable, server = lab.proxy(bastion), lab.server(echo)
    jumpd = lab.jumpd(route(cable, resume=90))
    streams = [tunnel(jumpd, server) for _ in range(50)]
    assert all(echoes(one.sock) for one in streams)
    logins, files = bastion.logins(), set(traces(bastion))
    cable.reset()
    assert all(echoes(one.sock) for one in streams)
    wait_for(lambda: jumpd.metric("jumpd_resumes_total", result="resumed") == 50)
    assert (bastion.logins(), server.accepted) == (logins + 1, 50)
    assert set(traces(bastion)) <= files, "a new helper was started"
    streams[0].sock.close()
    assert "resumed through" in streams[0].finish()[1]


@pytest.mark.parametrize("fault", ["silent", "dropped flow", "reboot"])
def test_the_helper_sees_every_last_leg_fault_without_probes(lab, fault):
    net = lab.network()
    target, jumpd = net.targets[0], lab.jumpd(route(net.bastions[0], helper="bastion", dead_after=4))
    idle, busy = (echo_tunnel(lab, jumpd, host=target.host) for _ in range(2))
    {
        "silent": net.last_leg().silence,
        "dropped flow": net.last_leg().drop_flows,
        "reboot": lambda: net.reboot(target),
    }[fault]()
    with suppress(OSError):
        busy.sock.sendall(b"anyone there?")
    assert max(seconds_to_exit(idle.process, busy.process)) < 4 + 2
    cause = "target_reset" if fault == "reboot" else "target_silent"
    assert [record["cause"] for record in jumpd.why()] == [cause] * 2
    assert jumpd.metric("jumpd_probes_total") == 0


def test_a_frozen_helper_is_no_hang(lab):
    bastion = lab.sshd()
    stream = echo_tunnel(lab, lab.jumpd(route(bastion, helper="bastion", dead_after=2)))
    os.kill(helper_pid(bastion), signal.SIGSTOP)
    status, said = stream.finish()
    assert status == 1 and "has stopped answering" in said


def test_nor_is_one_that_never_answers_a_resume(lab):
    bastion = lab.sshd()
    cable = lab.proxy(bastion)
    stream = echo_tunnel(lab, lab.jumpd(route(cable, resume=3, dead_after=3)))
    os.kill(helper_pid(bastion), signal.SIGSTOP)
    cable.reset()
    status, said = stream.finish(20)
    assert status == 1 and "cut [resume_failed]" in said


@pytest.mark.parametrize(
    "obstacle",
    ["no python", "ForceCommand /bin/true", "PermitOpen", "AllowStreamLocalForwarding no", "MaxSessions 0"],
)
def test_where_the_helper_cannot_run_tunnels_are_plain(lab, obstacle):
    target = lab.sshd()
    config = {"no python": "", "PermitOpen": f"PermitOpen {target.address}:{target.port}"}.get(
        obstacle, obstacle
    )
    (bare := lab.folder("bin")).joinpath("prlimit").symlink_to(shutil.which("prlimit"))  # The lab needs it.
    bastion = lab.sshd(config=config, env={"PATH": str(bare)} if obstacle == "no python" else None)
    jumpd = lab.jumpd(route(bastion, resume=90))
    clients = [shell(lab, target, jumpd) for _ in range(2)]
    assert [(one["guard"], "no helper" in one["note"]) for one in jumpd.status()["tunnels"]] == [
        ("probe", True)
    ] * 2
    assert ["no helper" in client.communicate()[1] for client in clients] == [True, False]
    assert len(jumpd.events("helper_unavailable")) == 1
    wait_for(lambda: not traces(bastion))


@pytest.mark.parametrize("helper", ["bastion", "target"])
def test_doing_what_the_notice_says_brings_a_forbidden_helper_back(lab, helper):
    net = lab.network(**{helper: {"config": "AllowStreamLocalForwarding no"}})
    jumpd, target = lab.jumpd(route(net.bastions[0], resume=90, helper=helper)), net.targets[0]
    command = re.search("`jumpd (.*)`", shell(lab, target, jumpd).communicate()[1])[1]
    host = target if helper == "target" else net.bastions[0]
    host.config = ""
    host.restart()
    jumpd.run(*shlex.split(command), check=True)
    client = shell(lab, target, jumpd)
    assert [one["guard"] for one in jumpd.status()["tunnels"]] == ["helper"] and answers(client)


@pytest.mark.parametrize("helper", ["bastion", "target"])
@pytest.mark.parametrize("rule", ["config", "key"])
def test_the_helper_gets_round_no_forwarding_rule(lab, helper, rule):
    target, secret = lab.sshd(), lab.server(echo)
    allowed = f"{target.address}:{target.port}"
    if rule == "config":
        bastion = lab.sshd(config=f"PermitOpen {allowed}")
    else:
        bastion = lab.sshd(authorized=[f'permitopen="{allowed}" {lab.key.pub}'])
    jumpd = lab.jumpd(route(bastion, helper=helper) + f"target_login = {{ port = {target.port} }}\n")
    assert "[forward_prohibited]" in failure(jumpd, secret.address, secret.port)
    assert secret.accepted == 0


def test_a_refused_login_on_the_target_is_restrained(lab):
    stranger = keygen(lab.dir / "stranger")
    target = lab.sshd(config="PasswordAuthentication no\nKbdInteractiveAuthentication no")
    login = f'target_login = {{ identity_files = "{stranger.path}" }}\n'
    jumpd = lab.jumpd(route(lab.sshd(), helper="target") + login)
    for _ in range(4):
        assert lab.ssh(target, "echo plain", through=jumpd).stdout == "plain\n"
    assert jumpd.metric("jumpd_link_dials_total", result="auth_failed") == 1
    assert len(jumpd.events("helper_unavailable")) == 1


def test_no_command_runs_unless_a_helper_is_asked_for(lab):
    bastion = lab.sshd(config="LogLevel VERBOSE")
    jumpd = lab.jumpd(route(bastion))
    echo_tunnel(lab, jumpd)
    assert "Starting session" not in bastion.log()
    echo_tunnel(lab, jumpd, "--resume", "10s")
    assert bastion.log().count("Starting session") == 1


def test_the_oldest_python_and_noisy_start_up_files_will_do(lab):
    folder = lab.folder("bin")
    noise = "yes 'Welcome! jumpd-helper 1 {' | head -c 300000; echo oops >&2; printf 'no newline'"
    (folder / "python3").write_text(f'#!/bin/sh\n{noise}\nexec {need("python36")} "$@"\n')
    (folder / "python3").chmod(0o755)
    bastion = lab.sshd(env={"PATH": f"{folder}:/usr/bin:/bin"})
    cable = lab.proxy(bastion)
    one, other = (lab.jumpd(route(cable, resume=30)) for _ in range(2))
    clients = [shell(lab, lab.sshd(), jumpd) for jumpd in (one, other)]
    assert "3.6" in os.readlink(f"/proc/{helper_pid(bastion)}/exe")
    assert len(traces(bastion)) == 4
    cable.reset()
    assert all(map(answers, clients))


def test_the_banner_deadline_outlasts_a_resume(lab):
    cable, heard = lab.proxy(lab.sshd()), []
    jumpd = lab.jumpd(route(cable, resume=6, connect_timeout=3))
    stream = tunnel(jumpd, lab.server(lambda sock: (heard.append(sock.recv(99)), sock.recv(1))))
    stream.sock.sendall(b"SSH-2.0-test\r\n")
    wait_for(lambda: heard)
    cable.reset()
    assert "[target_no_banner]" in stream.finish(15)[1]


@pytest.mark.parametrize(
    ("upward", "reset"), [(True, False), *(pytest.param(False, reset, marks=slow) for reset in (False, True))]
)
@pytest.mark.lengthy
def test_a_crowded_slow_link_costs_no_tunnel_its_helper(lab, upward, reset):
    """Each tunnel's turn, and so the answer to its resume, takes longer than `resume` or `dead_after`."""
    net = lab.network()
    jumpd = lab.jumpd(route(net.bastions[0], resume=6, dead_after=6))

    def serve(sock):
        sock.sendall(sock.recv(4))
        sock.recv(1)
        drain(sock) if upward else flood(sock)

    def resumed():
        return {event["tunnel"] for event in jumpd.events("tunnel_resumed")}

    server = lab.server(serve, host=net.targets[0].host)
    streams = [tunnel(jumpd, server) for _ in range(12)]
    assert all(echoes(one.sock) for one in streams)
    net.link.limit(256_000)
    for stream in streams:
        stream.sock.sendall(b"!")
        threading.Thread(target=flood if upward else drain, args=[stream.sock], daemon=True).start()
    time.sleep(3 if reset else 25)
    if reset:
        net.link.reset()
        wait_for(lambda: jumpd.events("tunnel_ended") or len(resumed()) == 12, 120, "every tunnel to resume")
    assert jumpd.why() == []
