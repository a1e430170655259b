"""Failed logins are remembered and spread out, so that nobody is banned."""

import re
import signal
import time

import pytest

from jumpd.core.backoff import LoginBackoff
from tests.lab import echo, echoes, keygen, remote_exec, wait_for
from tests.lab.trips import Trips, bastion, wait_states
from tests.scenes import failure, route


def test_callers_get_the_remembered_cause_without_a_new_login(lab):
    proxy = lab.proxy(lab.sshd(authorized=[]))
    jumpd = lab.jumpd(bastion(proxy))
    trips = Trips(lab, jumpd)
    crowd = [jumpd.connect(trips.server.address, trips.server.port, "--via", "b") for _ in range(10)]
    for stream in crowd:
        assert "[auth_failed]" in stream.finish()[1]
    message = trips.fail("auth_failed")
    assert f"refused {jumpd.home}/.ssh/id_ed25519 for {lab.user}" in message
    assert re.search(r"To avoid a ban, the next try is in [\d.]+ s", message)
    assert proxy.connections == 1


def test_new_key_earns_a_try_at_once_and_an_old_one_does_not(lab):
    path, first, second = lab.dir / "mine", keygen(lab.dir / "first"), keygen(lab.dir / "second")
    proxy = lab.proxy(lab.sshd())
    trips = Trips(lab, lab.jumpd(bastion(proxy, identity_files=path)))
    for key, logins in (first, 1), (second, 2), (first, 2):
        path.write_text(key.private)
        trips.fail("auth_failed")
        assert proxy.connections == logins
    path.write_text(lab.key.private)
    trips.succeed()


def test_jumpd_login_tries_at_once(lab):
    sshd = lab.sshd(authorized=[])
    jumpd = lab.jumpd(bastion(sshd))
    trips = Trips(lab, jumpd)
    trips.fail("auth_failed")
    sshd.authorized_keys.write_text(lab.key.pub)
    trips.fail("auth_failed")
    jumpd.run("login", "b", check=True)
    trips.succeed()


def test_reload_does_not_forget_a_refusal(lab):
    proxy = lab.proxy(lab.sshd(authorized=[]))
    jumpd = lab.jumpd(bastion(proxy))
    trips = Trips(lab, jumpd)
    trips.fail("auth_failed")
    jumpd.run("reload", check=True)
    trips.fail("auth_failed")
    assert proxy.connections == 1


def test_a_rejected_host_key_is_no_refused_login_so_each_caller_gets_a_try(lab):
    proxy = lab.proxy(server := lab.sshd())
    trips = Trips(lab, lab.jumpd(bastion(proxy, host_key_policy="strict")))
    for _ in range(3):
        trips.fail("host_key_rejected")
    assert (proxy.connections, server.logins()) == (3, 0)


def test_bastion_that_was_merely_down_is_tried_again_at_once(lab):
    sshd = lab.sshd(start=False)
    trips = Trips(lab, lab.jumpd(bastion(sshd)))
    trips.fail("bastion_unreachable")
    sshd.start()
    trips.succeed()


def test_pause_of_the_daemon_costs_no_second_login(lab):
    proxy = lab.proxy(lab.sshd())
    jumpd = lab.jumpd(bastion(proxy))
    trips = Trips(lab, jumpd)
    trips.succeed()
    jumpd.process.send_signal(signal.SIGSTOP)
    stream = jumpd.connect(trips.server.address, trips.server.port, "--via", "b")
    time.sleep(2)  # the pause
    jumpd.process.send_signal(signal.SIGCONT)
    assert echoes(stream.sock)
    wait_states(jumpd, ["up"])
    assert proxy.connections == 1


def test_an_hour_of_asking_stays_under_five_failures_in_ten_minutes():
    backoff, tries = LoginBackoff(), []
    for now in range(3600):
        if not backoff.delay(now, {b"key"}):
            backoff.failed(now, {b"key"})
            tries.append(now)
    assert tries[:5] == [0, 20, 60, 240, 610]
    assert min(fifth - first for first, fifth in zip(tries, tries[4:], strict=False)) > 600


@pytest.mark.slow
def test_ten_terraform_resources_get_in_once_the_key_arrives_with_no_penalty(lab):
    """The key comes after the third try, so the whole schedule runs within Terraform's five minutes."""
    network = lab.network(bastion={"program": "sshd10", "authorized": [], "config": "LogLevel VERBOSE"})
    gate, target = network.bastions[0], network.targets[0]
    jumpd = lab.jumpd(bastion(gate))
    hcl = remote_exec(target, "true", through=jumpd.listener("via=b"), count=10, timeout="5m")
    applying = lab.terraform(hcl).apply(wait=False)
    tries = []
    for number in (1, 2, 3):
        wait_for(lambda number=number: gate.log().count("Connection from") >= number, 70, f"try {number}")
        tries.append(time.monotonic())
    wait_for(lambda: len(jumpd.events("dial_failed")) == 3)
    gate.authorized_keys.write_text(lab.key.pub)

    done = applying.wait(250)
    assert done.returncode == 0, done.stdout[-3000:]
    assert "10 added" in done.stdout
    assert tries[1] - tries[0] > 19
    assert tries[2] - tries[1] > 39
    assert gate.log().count("Connection from") - gate.logins() == 3 and gate.logins() <= 4
    assert "deferred penalty" in gate.log(), "this sshd should be counting penalties"
    assert "drop connection" not in gate.log()


@pytest.mark.slow
def test_a_login_that_has_waited_its_turn_gets_all_of_its_timeout(lab):
    sshd, server = lab.sshd(), lab.server(echo)
    jumpd = lab.jumpd(route(sshd, connect_timeout=2))
    sshd.stop_listener()
    wait_for(lambda: re.search(r"next try is in \d\d", failure(jumpd, server.address, server.port)), 60)
    sshd.start()
    done = jumpd.run("login", sshd.hop, timeout=60)
    assert done.returncode == 0 and "to keep within limits.dials" in done.stderr
