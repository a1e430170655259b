"""A route's fallbacks, and a name's addresses."""

import time

import pytest

from tests.lab import echo, echoes, free_port, wait_for
from tests.lab.trips import Trips, bastion


def route(first, second):
    routes = '[[routes]]\ntargets = "*"\nvia = "first"\nfallback = "second"\n'
    return bastion(first, "first") + bastion(second, "second") + routes


def carried(jumpd):
    """The number of tunnels on each link that has some."""
    return {link["name"]: link["tunnels"] for link in jumpd.status()["links"] if link["tunnels"]}


def chosen(trips):
    """The link that a new tunnel gets."""
    stream = trips.hold(None)
    (name,) = carried(trips.jumpd)
    stream.sock.close()
    stream.finish()
    return name


def seconds_to_open(jumpd):
    """As the daemon measured it, which leaves out the start of the client on a busy machine."""
    assert jumpd.metric("jumpd_tunnel_open_duration_seconds_count") == 1
    return jumpd.metric("jumpd_tunnel_open_duration_seconds_sum")


def test_ssh_with_a_five_second_timeout_gets_past_a_silent_first_bastion(lab):
    network = lab.network(bastions=2)
    jumpd = lab.jumpd(route(*network.bastions))
    network.link_to(0).silence()
    done = lab.ssh(network.targets[0], "echo in", through=jumpd, options=["-o", "ConnectTimeout=5"])
    assert (done.returncode, done.stdout) == (0, "in\n"), done.stderr
    assert [gate.logins() for gate in network.bastions] == [0, 1]


def test_frozen_first_choice_costs_under_two_seconds(lab):
    first, second = lab.sshd(), lab.sshd()
    jumpd = lab.jumpd(route(first, second))
    first.freeze()
    Trips(lab, jumpd).succeed(None)
    (login,) = wait_for(lambda: jumpd.events("link_up"))
    assert login["link"] == "second"
    assert seconds_to_open(jumpd) - login["seconds"] < 2


def test_silent_first_address_of_a_name_costs_under_two_seconds(lab):
    network = lab.network(bastions=2)
    silent, live = network.bastions
    network.client.set_hosts({"gate.test": [silent.address, live.address]})
    (network.client.dir / "host.conf").write_text("multi on\n")
    jumpd = lab.jumpd(
        bastion(live, host="gate.test"), env={"RESOLV_HOST_CONF": network.client.dir / "host.conf"}
    )
    order = network.client.run(["getent", "ahostsv4", "gate.test"], env=jumpd.env).stdout.split()[0]
    if order == live.address:  # the resolver sorts by the prefix shared with our own address
        silent, live = live, silent
    network.link_to(network.bastions.index(silent)).silence()
    Trips(lab, jumpd, lab.server(echo, network.targets[0].host)).succeed()
    assert (silent.logins(), live.logins()) == (0, 1)
    assert 0.2 < seconds_to_open(jumpd) < 2


@pytest.mark.parametrize("fault", ["down", "refuses the key"])
def test_failing_first_choice_falls_back(lab, fault):
    first, second = lab.sshd(start=fault != "down", authorized=[]), lab.sshd()
    assert chosen(Trips(lab, lab.jumpd(route(first, second)))) == "second"


def test_when_all_fail_the_first_choices_cause_leads(lab):
    jumpd = lab.jumpd(route(lab.sshd(authorized=[]), lab.sshd(start=False)))
    message = Trips(lab, jumpd).fail("auth_failed", None)
    assert message.startswith("first (127.0.0.1:")
    assert message.endswith("The fallback failed too: second [bastion_unreachable].")


def test_new_tunnels_leave_a_suspect_link_and_return_only_once_it_has_settled(lab):
    proxy = lab.proxy(lab.sshd())
    jumpd = lab.jumpd(route(proxy, lab.sshd()))
    jumpd.run("login", "first", check=True)
    trips = Trips(lab, jumpd)
    old = trips.hold(None)
    proxy.silence()
    wait_for(lambda: jumpd.events("link_suspect"))
    began = time.monotonic()
    new = trips.hold(None)
    assert time.monotonic() - began < 3
    assert carried(jumpd) == {"first": 1, "second": 1}

    proxy.restore()
    restored = time.monotonic()
    for stream in old, new:
        assert echoes(stream.sock)
        stream.sock.close()
        stream.finish()
    assert chosen(trips) == "second"
    time.sleep(max(0.0, restored + 8 - time.monotonic()))  # polling for all of it would cost CPU
    wait_for(lambda: chosen(trips) == "first", 15, "a return to the first choice")
    assert time.monotonic() - restored > 9.5
    assert [chosen(trips) for _ in range(2)] == ["first"] * 2


def test_first_choice_that_was_down_is_redialled_in_the_background(lab):
    first = lab.sshd(start=False)
    trips = Trips(lab, lab.jumpd(route(first, lab.sshd())))
    assert chosen(trips) == "second"
    first.start()
    wait_for(first.logins, 20, "a login with no caller")


def test_refusal_by_a_target_or_a_prohibited_forward_does_not_mark_a_bastion_down(lab):
    server, closed = lab.server(echo), free_port()
    first = lab.sshd(config=f"PermitOpen 127.0.0.1:{server.port} 127.0.0.1:{closed}")
    jumpd = lab.jumpd(route(first, lab.sshd()))
    for name in "first", "second":
        jumpd.run("login", name, check=True)
    for port, cause in (closed, "target_refused"), (free_port(), "forward_prohibited"):
        assert f"[{cause}]" in jumpd.connect("127.0.0.1", port).finish()[1]
        assert chosen(Trips(lab, jumpd, server)) == "first"
    assert first.logins() == 1
