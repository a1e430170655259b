"""Hosts that shut down, reboot or are replaced under a tunnel with a helper."""

import json
import time

import pytest

from tests.lab import echo, wait_for
from tests.lab.controls import remote_cat, stdio_tunnel
from tests.scenes import answers, route, shell


@pytest.mark.parametrize("way", ["behind a bastion", "direct"])
def test_a_target_that_shuts_down_ends_its_session_as_with_plain_ssh(lab, way):
    net = lab.network()
    host = net.bastions[0] if way == "direct" else net.targets[0]
    via = "direct" if way == "direct" else net.bastions[0].hop
    jumpd = lab.jumpd(f'routes = [{{ targets = "*", via = "{via}", resume = "90s", helper = "target" }}]\n')
    client = remote_cat(lab, host, jumpd).working()
    plain = remote_cat(lab, host, None if way == "direct" else net.bastions[0]).working()
    assert jumpd.status()["tunnels"][0]["guard"] == "helper"
    # A shutdown gives no order in which processes end. Here the helper gets no last word.
    host.freeze()
    host.kill()
    assert plain.process.wait(10) == client.process.wait(10) == 255
    assert jumpd.wait_cause("target_reset")


@pytest.mark.lengthy
def test_a_helper_on_the_target_outlives_a_reset_and_an_outage_of_the_last_leg(lab):
    net = lab.network()
    jumpd = lab.jumpd(route(net.bastions[0], resume=90, helper="target"))
    client = remote_cat(lab, net.targets[0], jumpd).working()
    net.last_leg().silence()
    net.bastions[0].host.abort_connections("dst", net.targets[0].address)
    time.sleep(6)
    net.last_leg().restore()
    assert client.answers(30) and jumpd.events("tunnel_resumed")


def test_an_outage_ends_when_a_new_link_finds_that_the_helper_is_gone(lab):
    net = lab.network()
    jumpd = lab.jumpd(route(net.bastions[0], resume=90))
    client = stdio_tunnel(lab, lab.server(echo, net.targets[0].host), jumpd).working()
    net.reboot(net.bastions[0])
    assert client.process.wait(30) == 1 and "cut [resume_failed]" in client.said()
    (outage,) = json.loads(jumpd.run("why", "--json").stdout)["outages"]
    assert outage["ended_at"]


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
    by_name = ["-oStrictHostKeyChecking=no", "-oHostName=app.internal"]
    for target in net.targets:
        move_to(target)
        client = shell(lab, target, jumpd, "echo $HOME; cat", options=by_name)
        assert client.stdout.readline() == f"{target.home}\n"
        plain = lab.ssh(target, "echo $HOME", through=net.bastions[0], options=by_name)
        assert plain.stdout == f"{target.home}\n"
        if old_session == "ended":
            client.communicate()
    assert [target.logins() for target in net.targets] == [3, 3]


def person(lab, code):
    """The variables for a program that gives the code, and the file in which it keeps count."""
    program = lab.folder("person") / "askpass"
    program.write_text(f'#!/bin/sh\necho >> "$0.asked"\necho {code}\n')
    program.chmod(0o755)
    return {"SSH_ASKPASS": str(program), "SSH_ASKPASS_REQUIRE": "force"}, program.with_suffix(".asked")


def test_a_name_is_followed_though_its_login_needs_a_person(lab):
    net, jumpd, move_to = moving_name(lab, second_factor=True)
    env, _ = person(lab, net.targets[0].code)
    options = ["-oStrictHostKeyChecking=no", "-oBatchMode=no", "-oHostName=app.internal"]
    for target in net.targets:
        move_to(target)
        for way in (net.bastions[0], jumpd):
            argv = lab.ssh_argv(target, "echo $HOME", through=way, options=options)
            done = net.client.run(argv, env=jumpd.env | env)
            assert done.stdout == f"{target.home}\n", done.stderr
    assert [target.logins() for target in net.targets] == [3, 3]


@pytest.mark.lengthy
def test_another_port_goes_plain_instead_of_asking_that_person_again(lab):
    net, jumpd, move_to = moving_name(lab, second_factor=True)
    env, asked = person(lab, net.targets[0].code)
    for target in net.targets:
        lab.server(lambda sock, at=target.address: sock.sendall(at.encode()), host=target.host, port=5432)

    def reaches(target):
        return jumpd.run("connect", "app.internal", 5432, input="", env=env).stdout == target.address

    for target in net.targets:
        move_to(target)
        wait_for(lambda at=target: reaches(at), 10 + 2)
    assert len(asked.read_text()) == 1
    assert "by its address" in jumpd.events("helper_unavailable")[0]["message"]


def test_a_hold_whose_name_has_moved_says_so(lab):
    net, jumpd, move_to = moving_name(lab)
    old, new = net.targets
    move_to(old)
    client = shell(lab, old, jumpd, options=["-oStrictHostKeyChecking=no", "-oHostName=app.internal"])
    move_to(new)
    net.link.reset()
    assert client.wait(30) == 255
    assert "another host" in jumpd.wait_cause("resume_failed")["message"]


@pytest.mark.lengthy
def test_other_ports_share_a_look_up_for_ten_seconds(lab):
    net, jumpd, move_to = moving_name(lab)

    def greeting():
        return jumpd.run("connect", "app.internal", 5432, input="", check=True).stdout

    for target in net.targets:
        lab.server(lambda sock, at=target.address: sock.sendall(at.encode()), host=target.host, port=5432)
    old, new = net.targets
    move_to(old)
    assert [greeting() for _ in range(3)] == [old.address] * 3 and old.logins() == 1
    move_to(new)
    wait_for(lambda: greeting() == new.address, 10 + 2)


def test_sessions_to_a_name_leave_a_held_one_its_redial(lab):
    net, jumpd, move_to = moving_name(lab)
    move_to(target := net.targets[0])
    options = [f"-oProxyCommand={jumpd.program} connect app.internal 22"]
    held = shell(lab, target, jumpd, options=options)
    for _ in range(6):
        assert lab.ssh(target, "true", through=jumpd, options=options).returncode == 0
    net.link.reset()
    wait_for(lambda: jumpd.events("tunnel_resumed"), 15)
    assert answers(held)


def test_a_direct_host_keeps_its_link_until_its_name_moves(lab):
    net, jumpd = lab.network(bastions=2), lab.jumpd(route(resume=90, helper="target"))
    options = ["-oStrictHostKeyChecking=no", f"-oProxyCommand={jumpd.program} connect app.internal 22"]
    for host in net.bastions:
        net.client.set_hosts({"app.internal": host.address})
        for _ in range(2):
            assert lab.ssh(host, "echo $HOME", through=jumpd, options=options).stdout == f"{host.home}\n"
    assert net.bastions[0].logins() == 3
