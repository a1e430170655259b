"""With a helper on the target, a tunnel goes where its name leads now."""

import itertools
from types import SimpleNamespace

import pytest

from tests.lab import wait_for
from tests.lab.controls import local_forward
from tests.scenes import answers, person, route, shell

BY_NAME = ["-oStrictHostKeyChecking=no", "-oHostName=app.internal"]


def moving_name(lab, **target):
    net = lab.network(targets=2, target=target)
    jumpd = lab.jumpd(route(net.bastions[0], resume=90, helper="target"))

    def move_to(target):
        (jumpd.state / "known_hosts").write_text(f"app.internal {target.host_key.pub}\n")
        net.bastions[0].host.set_hosts({"app.internal": target.address})

    return net, jumpd, move_to


@pytest.mark.parametrize("old_session", ["open", "ended"])
def test_an_ssh_follows_a_name_that_has_moved_from_a_host_with_a_helper(lab, old_session):
    net, jumpd, move_to = moving_name(lab)
    for target in net.targets:
        move_to(target)
        client = shell(lab, target, jumpd, "echo $HOME; cat", options=BY_NAME)
        assert client.stdout.readline() == f"{target.home}\n"
        plain = lab.ssh(target, "echo $HOME", through=net.bastions[0], options=BY_NAME)
        assert plain.stdout == f"{target.home}\n"
        if old_session == "ended":
            client.communicate()
    assert [target.logins() for target in net.targets] == [3, 3]


def test_a_name_is_followed_though_its_login_needs_a_person(lab):
    net, jumpd, move_to = moving_name(lab, second_factor=True)
    env = person(lab, net.targets[0].code)
    options = [*BY_NAME, "-oBatchMode=no"]
    for target in net.targets:
        move_to(target)
        for way in (net.bastions[0], jumpd):
            argv = lab.ssh_argv(target, "echo $HOME", through=way, options=options)
            done = net.client.run(argv, env=jumpd.env | env)
            assert done.stdout == f"{target.home}\n", done.stderr
    assert [target.logins() for target in net.targets] == [3, 3]


def test_a_session_shares_no_login_that_began_before_the_move(lab):
    net, jumpd, move_to = moving_name(lab)
    old, new = net.targets
    asked, go = lab.dir / "asked", lab.dir / "go"
    old.on_key_lookup(f"touch {asked}; until [ -e {go} ]; do sleep 0.1; done")
    old.restart()
    move_to(old)
    first = lab.ssh(old, "echo $HOME", through=jumpd, options=BY_NAME, wait=False)
    wait_for(asked.exists)
    wait_for(lambda: jumpd.status()["tunnels"][0]["age_seconds"] > 1)
    move_to(new)
    second = lab.ssh(new, "echo $HOME", through=jumpd, options=BY_NAME, wait=False)
    wait_for(lambda: len(jumpd.status()["tunnels"]) == 2)
    go.touch()
    assert [one.communicate(timeout=30)[0] for one in (first, second)] == [f"{old.home}\n", f"{new.home}\n"]


def test_a_hold_whose_name_has_moved_says_so(lab):
    net, jumpd, move_to = moving_name(lab)
    old, new = net.targets
    new.become_twin_of(old)
    move_to(old)
    client = shell(lab, old, jumpd, options=BY_NAME)
    move_to(new)
    net.link.reset()
    assert client.wait(30) == 255
    assert "leads to another host" in jumpd.wait_cause("resume_failed")["message"]


def names_itself(lab, host):
    lab.server(lambda sock: sock.sendall(host.address.encode()), host=host.host, port=5432)


def greeting(jumpd):
    return jumpd.run("connect", "app.internal", 5432, input="", check=True).stdout


def test_a_forward_follows_the_name_and_costs_no_login(lab):
    net, jumpd, move_to = moving_name(lab)
    port = local_forward(lab, SimpleNamespace(address="app.internal", port=5432), jumpd)
    for target in net.targets:
        names_itself(lab, target)
        move_to(target)
        assert [net.client.connect("127.0.0.1", port).recv(99).decode() for _ in range(3)] == [
            target.address
        ] * 3
    assert [target.logins() for target in net.targets] == [0, 0]
    assert "give its address" in jumpd.events("helper_unavailable")[0]["message"]


def test_sessions_and_a_redial_do_not_hold_each_other_back(lab):
    net, jumpd, move_to = moving_name(lab)
    move_to(target := net.targets[0])
    held, hurried = shell(lab, target, jumpd, options=BY_NAME), [*BY_NAME, "-oConnectTimeout=10"]
    for resumes in (1, 2):
        for _ in range(6):
            assert lab.ssh(target, "true", through=jumpd, options=hurried).returncode == 0
        net.link.reset()
        wait_for(lambda count=resumes: len(jumpd.events("tunnel_resumed")) >= count, 15)
        assert answers(held)


@pytest.mark.slow
def test_a_hold_after_five_sessions_stays_within_ufw_limit(lab):
    net, jumpd, move_to = moving_name(lab)
    move_to(target := net.targets[0])
    net.last_leg().limit_connections()
    held = shell(lab, target, jumpd, options=BY_NAME)
    for _ in range(4):
        assert lab.ssh(target, "true", through=jumpd, options=BY_NAME).returncode == 0
    net.link.reset()
    wait_for(lambda: jumpd.events("tunnel_resumed"), 31 + 2)
    assert answers(held) and net.last_leg().blocked() == 0


@pytest.mark.lengthy
def test_a_target_with_no_python_gets_one_login_more_than_from_plain_ssh(lab):
    """The sessions are further apart than the tries of a helper on one link."""
    net, jumpd, move_to = moving_name(
        lab, config='ForceCommand [ "$SSH_ORIGINAL_COMMAND" = slow ] && sleep 3'
    )
    move_to(target := net.targets[0])
    for _ in range(3):
        assert lab.ssh(target, "slow", through=jumpd, options=BY_NAME).returncode == 0
    assert target.logins() == 3 + 1


def direct_hosts(lab, names):
    """Two hosts that need no bastion, with `names` as the client's DNS."""
    net = lab.network(bastions=2)
    dns, jumpd = lab.slow_dns(net.client, names, 0), lab.jumpd(route(resume=2, helper="target"))
    known = "".join(f"app.internal {host.host_key.pub}\n" for host in net.bastions)
    (jumpd.home / ".ssh/known_hosts").write_text(known)
    return net.bastions, dns, jumpd


@pytest.mark.parametrize("delay", [0, pytest.param(2.5, marks=pytest.mark.slow)])
def test_a_direct_host_keeps_its_link_until_its_name_moves(lab, delay):
    hosts, dns, jumpd = direct_hosts(lab, {})
    for host in hosts:
        dns.names = {"app.internal": host.address}
        for way in (jumpd, jumpd, None):
            assert lab.ssh(host, "echo $HOME", through=way, options=BY_NAME).stdout == f"{host.home}\n"
        dns.delay = delay
    assert [host.logins() for host in hosts] == [3 + 1] * 2


def test_a_name_that_takes_turns_costs_one_login_at_each_address(lab):
    class Turns:
        def get(self, name):
            return next(addresses)

    hosts, _, jumpd = direct_hosts(lab, Turns())
    # A lookup asks twice, for IPv4 and IPv6.
    addresses = itertools.cycle(host.address for host in hosts for _ in range(2))
    for host in hosts:
        names_itself(lab, host)
    assert {greeting(jumpd) for _ in range(10)} == {host.address for host in hosts}
    assert [host.logins() for host in hosts] == [1, 1]


def test_a_moved_name_keeps_to_its_address_family(lab):
    net = lab.network(bastions=2)
    by_ipv6 = lab.sshd(net.client, config="ListenAddress [::1]:22\n")
    (config := lab.dir / "ssh_config").write_text("AddressFamily inet\n")
    jumpd = lab.jumpd(f'ssh_config = "{config}"\n' + route(resume=90, helper="target"))
    known = "".join(f"app.internal {host.host_key.pub}\n" for host in (*net.bastions, by_ipv6))
    for host in net.bastions:
        (jumpd.state / "known_hosts").write_text(known)
        net.client.set_hosts({"app.internal": host.address, "app.internal six": "::1"})
        for way in (None, jumpd):
            done = lab.ssh(host, "echo $HOME", through=way, options=[*BY_NAME, "-4"])
            assert done.stdout == f"{host.home}\n"
