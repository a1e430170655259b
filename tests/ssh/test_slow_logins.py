"""Logins on a slow or failing path: progress earns time, and silence is no verdict on a key."""

import time

import pytest

from tests.lab import echo, keygen, netcat, wait_for
from tests.lab.trips import Trips, bastion, outcome


def wrong_keys(lab, count):
    return [keygen(lab.dir / f"wrong{number}").path for number in range(count)]


def timeout(seconds):
    return f"[supervise]\nconnect_timeout = {seconds}\n"


def seconds_to_log_in(lab, sshd, connect_timeout):
    """jumpd must get in, and so must plain ssh beside it."""
    trips = Trips(lab, lab.jumpd(timeout(connect_timeout) + bastion(sshd)), lab.server(echo, sshd.host))
    control = lab.ssh(sshd, "true", wait=False)
    began = time.monotonic()
    trips.succeed()
    took = time.monotonic() - began
    assert control.wait(10) == 0
    return took


@pytest.mark.parametrize("fault", ["silence", "end of the proxy"])
def test_outage_while_the_fourth_key_is_offered_is_no_refusal(lab, fault):
    network = lab.network(targets=0, bastion={"start": False})
    sshd, reached, go = network.bastions[0], lab.dir / "reached", lab.dir / "go"
    sshd.on_key_lookup(f"[ $n = 4 ] && touch {reached} && until [ -e {go} ]; do sleep 0.05; done")
    sshd.start()
    files = [*wrong_keys(lab, 4), lab.key.path]
    way = {}
    if fault != "silence":
        way["proxy_command"] = f"sh -c 'echo $$ > {lab.dir}/pid; exec {netcat.COMMAND} %h %p'"
    jumpd = lab.jumpd(timeout(1.5) + bastion(sshd, identity_files=files, **way))
    trips = Trips(lab, jumpd, lab.server(echo, sshd.host))

    stream = jumpd.connect(trips.server.address, trips.server.port, "--via", "b")
    wait_for(reached.exists)
    if fault == "silence":
        network.link.silence()
    else:
        lab.local.run(["sh", "-c", f"kill $(cat {lab.dir}/pid)"], check=True)
    status, said = stream.finish()
    trip = outcome(status, "", said)
    assert trip.cause == "bastion_unreachable", trip
    assert f"while it was offered {files[3]}, after it had refused {files[0]}, " in trip.message

    go.touch()
    network.link.restore()
    trips.succeed()


def test_slow_key_lookups_may_add_up_to_more_than_the_timeout(lab):
    sshd = lab.sshd(start=False)
    sshd.on_key_lookup("sleep 1")
    sshd.start()
    trips = Trips(
        lab, lab.jumpd(timeout(2) + bastion(sshd, identity_files=[*wrong_keys(lab, 1), lab.key.path]))
    )
    control = lab.ssh(sshd, "true", wait=False)
    began = time.monotonic()
    trips.succeed()
    assert time.monotonic() - began > 3
    assert control.wait(10) == 0


def test_long_round_trips_may_add_up_to_more_than_the_timeout(lab):
    sshd = lab.network(targets=0, delay_ms=400).bastions[0]
    assert seconds_to_log_in(lab, sshd, connect_timeout=2) > 3.5


def test_reply_that_takes_too_long_names_the_setting_and_raising_it_works(lab):
    sshd = lab.sshd(start=False)
    sshd.on_key_lookup("[ $n = 1 ] && sleep 3")
    sshd.start()
    jumpd = lab.jumpd(timeout(1) + bastion(sshd, identity_files=lab.key.path))
    trips = Trips(lab, jumpd)
    message = trips.fail("bastion_unreachable")
    assert f"gave no answer for 2 s while it was offered {lab.key.path}" in message
    assert "raise connect_timeout" in message
    jumpd.write_config(timeout(8) + bastion(sshd, identity_files=lab.key.path))
    jumpd.run("reload", check=True)
    trips.succeed()


@pytest.mark.slow
def test_login_that_never_stops_making_progress_ends_at_the_bound_that_it_names(lab):
    sshd = lab.sshd(start=False, config="MaxAuthTries 100")
    sshd.on_key_lookup("sleep 0.4")
    sshd.start()
    trips = Trips(lab, lab.jumpd(timeout(1) + bastion(sshd, identity_files=wrong_keys(lab, 50))))
    began = time.monotonic()
    assert "within 15 s, which is 15 times connect_timeout" in trips.fail("bastion_unreachable")
    assert 15 < time.monotonic() - began < 19


@pytest.mark.slow
@pytest.mark.parametrize(("lookup", "delay_ms"), [(5, 0), (0, 1200)], ids=["5 s look-up", "1.2 s RTT"])
def test_slow_login_succeeds_on_default_settings(lab, lookup, delay_ms):
    sshd = lab.network(targets=0, delay_ms=delay_ms, bastion={"start": False}).bastions[0]
    sshd.on_key_lookup(f"sleep {lookup}")
    sshd.start()
    control = lab.ssh(sshd, "true", wait=False)
    Trips(lab, lab.jumpd(bastion(sshd)), lab.server(echo, sshd.host)).succeed(timeout=60)
    assert control.wait(30) == 0


def test_usedns_may_take_longer_than_the_timeout(lab):
    sshd = lab.network(targets=0, bastion={"start": False, "config": "UseDNS yes"}).bastions[0]
    lab.slow_dns(sshd.host, {}, 2.5)
    sshd.start()
    assert seconds_to_log_in(lab, sshd, connect_timeout=1.5) > 2.5
