"""Dead targets behind a healthy bastion, with nothing installed anywhere."""

import math
import shlex
import subprocess
import time

import pytest

from tests.lab import read_all, remote_exec, wait_for
from tests.scenes import answers, cuts, route, script, seconds_to_exit, shell, tunnel

slow = pytest.mark.slow
TIMERS = pytest.mark.parametrize("dead_after", [4, pytest.param(20, marks=slow)])
VERSION = b"SSH-2.0-test\r\n"


def probes(jumpd):
    return jumpd.metric("jumpd_probes_total")


def guards(jumpd):
    return [one["guard"] for one in jumpd.status()["tunnels"]]


@pytest.mark.parametrize("fault", ["silent", pytest.param("powered off", marks=pytest.mark.slow)])
@pytest.mark.lengthy
def test_a_dead_target_fails_its_own_clients_on_default_settings(lab, fault):
    net = lab.network(targets=3)
    jumpd = lab.jumpd(route(net.bastions[0]))
    bystander = shell(lab, net.targets[2], jumpd)
    apply = script(lab, net.targets[0], jumpd, "sleep 900")
    ssh = shell(lab, net.targets[1], jumpd, "sleep 900")
    time.sleep(3)
    assert guards(jumpd) == ["probe"] * 3
    for number in (0, 1):
        net.last_leg(number).silence() if fault == "silent" else net.power_off(net.targets[number])
    terraform_took, ssh_took = seconds_to_exit(apply.process, ssh)
    assert 18 < terraform_took < 25 and 16 < ssh_took < 30
    assert apply.process.returncode == 1
    assert "cut [target_silent]" in ssh.stderr.read()
    assert [record["cause"] for record in jumpd.why()] == ["target_silent"] * 2
    assert answers(bystander)

    net.last_leg(1).restore() if fault == "silent" else net.power_on(net.targets[1])
    assert lab.ssh(net.targets[1], "echo back", through=jumpd).stdout == "back\n"


@pytest.mark.parametrize("fault", ["link", "last leg"])
def test_terraform_0_11_fails_in_bounded_time(lab, fault):
    net = lab.network()
    jumpd = lab.jumpd(route(net.bastions[0], dead_after=4))
    apply = script(lab, net.targets[0], jumpd, "sleep 900", program="terraform011")
    (net.link if fault == "link" else net.last_leg()).silence()
    assert seconds_to_exit(apply.process)[0] < 9
    assert apply.process.returncode == 1
    assert jumpd.why()[0]["cause"] == ("bastion_silent" if fault == "link" else "target_silent")


@TIMERS
def test_quiet_but_healthy_targets_are_not_cut(lab, dead_after):
    net = lab.network(targets=4)
    jumpd = lab.jumpd(route(net.bastions[0], dead_after=dead_after))
    silent, restarted, unlistening = (shell(lab, target, jumpd) for target in net.targets[:3])
    upload = shell(lab, net.targets[3], jumpd, "wc -l")
    net.targets[1].restart()
    net.targets[2].stop_listener()
    for _ in range(20):
        upload.stdin.write("one way\n")
        upload.stdin.flush()
        time.sleep(dead_after / 8)
    assert upload.communicate()[0] == "20\n"
    assert answers(silent) and answers(restarted) and answers(unlistening)
    assert cuts(jumpd) == []
    assert jumpd.metric("jumpd_probes_total", result="refused") >= 1
    assert jumpd.metric("jumpd_probes_total", result="connected") >= 3


@pytest.mark.slow
def test_a_healthy_apply_is_never_probed_so_a_closing_firewall_cuts_nothing(lab):
    net = lab.network(targets=2)
    jumpd = lab.jumpd(route(net.bastions[0]))
    # One resource ends early, and Terraform leaves its connection open until it exits.
    hcl = remote_exec(net.targets[0], ["echo under-way", "sleep 28"], through=jumpd.listener())
    hcl += remote_exec(net.targets[1], "true", through=jumpd.listener(), name="early")
    apply = lab.terraform(hcl).apply(wait=False)
    apply.wait_output("): under-way")
    net.last_leg(0).drop_new()
    assert apply.wait().returncode == 0
    assert probes(jumpd) == 0 and cuts(jumpd) == []
    assert "[preauth]" not in net.targets[0].log() and "kex_exchange" not in net.targets[0].log()


@pytest.mark.lengthy
def test_bytes_during_an_unanswered_probe_turn_the_guard_off(lab):
    net = lab.network()
    jumpd = lab.jumpd(route(net.bastions[0], dead_after=8))
    ssh = shell(lab, net.targets[0], jumpd, "sleep 8; echo tick; cat")
    net.last_leg().drop_new()
    assert ssh.stdout.readline() == "tick\n"
    wait_for(lambda: guards(jumpd) == ["none"])
    time.sleep(9)
    assert answers(ssh)


@slow
def test_a_short_outage_of_the_last_leg_during_a_probe_cuts_nothing(lab):
    net = lab.network()
    jumpd = lab.jumpd(route(net.bastions[0]))
    ssh = shell(lab, net.targets[0], jumpd)
    time.sleep(9.5)
    net.last_leg().silence()
    time.sleep(8)
    net.last_leg().restore()
    wait_for(lambda: probes(jumpd) == 1, 15)
    time.sleep(10)
    assert answers(ssh)


@slow
def test_a_saturated_link_convicts_no_idle_or_pinging_target(lab):
    net = lab.network(targets=3)
    jumpd = lab.jumpd(route(net.bastions[0]))
    idle = shell(lab, net.targets[0], jumpd)
    apply = script(lab, net.targets[1], jumpd, "sleep 50")
    net.link.limit(256_000)
    for command in ("cat /dev/zero", "cat >/dev/null"):
        with open("/dev/zero") as zero:
            lab.ssh(net.targets[2], command, through=jumpd, wait=False, stdin=zero, stdout=subprocess.DEVNULL)
    assert apply.wait(200).returncode == 0
    net.link.limit(None)
    assert answers(idle) and cuts(jumpd) == []


def test_other_protocols_are_never_probed_and_may_stay_silent(lab):
    jumpd = lab.jumpd(route(lab.sshd(), dead_after=2, connect_timeout=2))
    server = lab.server(lambda sock: sock.sendall(read_all(sock)))
    mute, asking = tunnel(jumpd, server), tunnel(jumpd, server)
    asking.sock.sendall(b"GET / HTTP/1.0\r\n")
    wait_for(lambda: server.accepted == 2)
    time.sleep(4)
    assert guards(jumpd) == ["none", "none"]
    assert (mute.process.poll(), asking.process.poll(), server.accepted) == (None, None, 2)


def test_a_target_that_accepts_and_says_nothing_is_closed(lab):
    jumpd = lab.jumpd(route(lab.sshd(), connect_timeout=3))
    stream = tunnel(jumpd, lab.server(read_all))
    stream.sock.sendall(VERSION)
    status, said = stream.finish()
    assert status == 1 and "[target_no_banner]" in said


def test_terraform_retries_after_a_missing_banner(lab):
    cable = lab.proxy(lab.sshd())
    cable.tmp = lab.folder("scripts")
    jumpd = lab.jumpd(route(lab.sshd(), connect_timeout=3))
    cable.silence()
    apply = lab.terraform(remote_exec(cable, "echo got-in", through=jumpd.listener())).apply(wait=False)
    jumpd.wait_cause("target_no_banner", 30)
    cable.restore()
    assert "): got-in" in apply.wait().stdout


@pytest.mark.lengthy
def test_fifty_idle_tunnels_cost_the_target_one_probe(lab):
    net = lab.network(target={"program": "sshd10"})
    target, jumpd = net.targets[0], lab.jumpd(route(net.bastions[0], dead_after=6))
    options = {"through": jumpd, "wait": False, "stdin": subprocess.PIPE}
    for _ in range(25):  # Two at a time, so as not to starve other tests.
        clients = [lab.ssh(target, "echo in; cat", **options) for _ in range(2)]
        assert [client.stdout.readline() for client in clients] == ["in\n"] * 2
    assert len(jumpd.status()["tunnels"]) == 50
    wait_for(lambda: probes(jumpd), 15)
    time.sleep(7)
    assert probes(jumpd) == 1
    assert "penalty" not in target.log()
    assert lab.ssh(target, "true", through=jumpd).returncode == 0


@pytest.mark.parametrize(("seconds", "timeout"), [(8, 1), pytest.param(60, 8, marks=slow)])
def test_callers_that_retry_through_an_outage_earn_no_penalty(lab, seconds, timeout):
    net = lab.network(target={"program": "sshd10"})
    target, jumpd = net.targets[0], lab.jumpd(route(net.bastions[0], connect_timeout=timeout))
    net.last_leg().silence()
    retry = f"until {shlex.join(lab.ssh_argv(target, 'true', through=jumpd))}; do sleep 0.5; done"
    callers = [net.client.spawn(["sh", "-c", retry], stderr=subprocess.DEVNULL) for _ in range(10)]
    time.sleep(seconds)
    waiting = net.bastions[0].host.run(["ss", "-Htn", "state", "syn-sent"]).stdout
    assert 2 <= len(waiting.splitlines()) <= 2 + math.ceil(seconds / 8)  # Callers' attempts go 8 s apart.
    net.last_leg().restore()
    assert [caller.wait(90) for caller in callers] == [0] * 10
    assert "penalty" not in target.log()
    assert target.logins() == 10
    assert {record["cause"] for record in cuts(jumpd)} == {"target_unreachable"}
