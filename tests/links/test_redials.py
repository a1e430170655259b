"""A redial is a fresh ssh that comes in time, and the dial budget holds back only jumpd's own dials.

Plain ssh dies with its connection, so after a reset the control is a new ssh.
"""

import re
import sys
import threading
import time

import pytest

from tests.lab import echo, keygen, netcat, wait_for
from tests.lab.controls import UserConfig, stdio_tunnel, wait_held
from tests.lab.trips import Trip, Trips, bastion
from tests.scenes import failure, route

slow = pytest.mark.slow
# The manual's bound on how long after its bastion a held tunnel comes back.
BACK_WITHIN = 15


def alias(name, server, *more):
    return "\n".join([f"Host {name}", f"HostName {server.address}", f"Port {server.port}", *more, ""])


def held_echo(lab, net, jumpd, *options):
    """The server, and a working tunnel to it."""
    server = lab.server(echo, net.targets[0].host)
    return server, stdio_tunnel(lab, server, jumpd, *options).working()


@slow
def test_a_hold_of_30_s_outlasts_an_sshd_that_is_away_for_14_s(lab):
    net = lab.network()
    net.link_to().limit_connections()
    _, client = held_echo(lab, net, lab.jumpd(route(net.bastions[0], resume="30s")))
    time.sleep(32)  # The first dial leaves the budget's window, so that all of the budget is there to spend.
    net.bastions[0].stop_listener()
    net.link.reset()
    time.sleep(14)
    net.bastions[0].start()
    assert (client.answers(BACK_WITHIN), net.link_to().blocked()) == (True, 0), client.said()


@slow
def test_two_daemons_that_shut_ufw_limit_let_it_open_again(lab):
    net = lab.network()
    net.link_to().limit_connections()
    clients = [held_echo(lab, net, lab.jumpd(route(net.bastions[0], resume="90s")))[1] for _ in range(2)]
    net.bastions[0].stop_listener()
    net.link.reset()
    wait_for(net.link_to().blocked, 20, "the limit to shut")
    net.bastions[0].start()
    assert all(client.answers(90) for client in clients), [client.said() for client in clients]


def test_an_ssh_that_a_firewall_rejects_costs_one_connection_as_with_plain_ssh(lab):
    net = lab.network()
    (gateway,), (target,), firewall = net.bastions, net.targets, net.link_to()
    user = UserConfig(lab, alias("gw", gateway) + alias("app", target, "ProxyJump gw"), gateway, target)
    ssh = ["run", "--resume", "90s", "--", "ssh", "-F", user.plain, "-oConnectTimeout=4", "app", "true"]
    user.jumpd.run(*ssh, check=True)
    user.jumpd.stop()
    firewall.limit_connections()
    wait_for(lambda: lab.ssh(gateway, "true").returncode, what="the limit to shut")
    before, done = firewall.blocked(), user.jumpd.run(*ssh)
    assert (done.returncode, firewall.blocked() - before) == (255, 1), done.stderr


@slow
def test_a_hold_is_over_soon_after_a_firewall_has_been_reloaded(lab):
    net = lab.network()
    jumpd = lab.jumpd(route(net.bastions[0], resume="90s"))
    _, client = held_echo(lab, net, jumpd)
    net.link_to().reject_new()
    net.link.reset()
    wait_for(lambda: jumpd.events("dial_failed"))
    net.link_to().restore()
    assert client.answers(BACK_WITHIN), client.said()


@slow
def test_a_hold_of_30_s_outlasts_a_rate_limit_that_plain_ssh_has_shut(lab):
    net = lab.network()
    _, client = held_echo(lab, net, lab.jumpd(route(net.bastions[0], resume="30s")))
    time.sleep(32)
    net.link_to().limit_connections()
    wait_for(lambda: lab.ssh(net.bastions[0], "true").returncode, what="the limit to shut")
    time.sleep(13)
    net.link.reset()
    assert client.answers(40), client.said()


def test_an_address_that_always_rejects_does_not_slow_the_wait_for_a_names_other_one(lab):
    net = lab.network(bastions=2)
    rejecting, restarting = net.bastions
    net.link_to(0).reject_new()
    net.client.set_hosts({"gw.test": [rejecting.address, restarting.address]})
    jumpd = lab.jumpd(f'routes = [{{ targets = "*", via = "{lab.user}@gw.test" }}]\n')
    restarting.stop_listener()
    assert "Check that its sshd runs" in failure(jumpd, "192.0.2.1", 22)


@slow
@pytest.mark.parametrize("fault", ["a firewall rejects", "the port is closed"])
def test_wait_gets_through_a_bastion_that_is_back_just_before_its_end(lab, fault):
    net = lab.network()
    gateway, firewall = net.bastions[0], net.link_to()
    jumpd, server = lab.jumpd(route(gateway)), lab.server(echo, net.targets[0].host)
    firewall.reject_new() if "firewall" in fault else gateway.stop_listener()
    (mend := threading.Timer(28.7, firewall.restore if "firewall" in fault else gateway.start)).start()
    done = jumpd.run("connect", "--wait", "30s", server.address, server.port, input="x", timeout=60)
    mend.join()
    assert done.stdout == "x", done.stderr


def test_the_last_try_of_a_short_wait_does_not_wait_for_the_next_turn_to_dial(lab):
    net = lab.network()
    jumpd, server = lab.jumpd(route(net.bastions[0], wait=5)), lab.server(echo, net.targets[0].host)
    net.link_to().reject_new()
    client = stdio_tunnel(lab, server, jumpd)
    wait_for(lambda: jumpd.events("dial_failed"))
    net.link_to().restore()
    assert client.answers(20) and client.finish() == 0, client.said()
    (ended,) = wait_for(lambda: jumpd.events("tunnel_ended"))
    assert 5 <= ended["seconds"] < 11  # That turn comes 11 s after the first dial.


def test_the_end_of_wait_does_not_start_a_slow_login_again(lab):
    sshd, server = lab.sshd(), lab.server(echo)
    sshd.on_key_lookup("[ $n = 1 ] && sleep 5")
    sshd.restart()
    jumpd = lab.jumpd(route(cable := lab.proxy(sshd)))
    done = jumpd.run("connect", "--wait", "4s", server.address, server.port, input="x")
    assert (done.stdout, cable.connections) == ("x", 1), done.stderr


def test_private_runs_in_turn_with_several_connections_each_stay_within_ufw_limit(lab):
    """`ssh -D` would log in once for each."""
    net = lab.network()
    net.link_to().limit_connections()
    jumpd, server = lab.jumpd(route(net.bastions[0])), lab.server(echo, net.targets[0].host)
    script = f"""
import socket
for sock in [socket.create_connection(("{server.address}", {server.port})) for _ in range(6)]:
    sock.send(b"x")
    assert sock.recv(1) == b"x"
"""
    for _ in range(4):
        jumpd.run(
            "run", "--private", "--capture", server.address, "--", sys.executable, "-c", script, check=True
        )
    assert (net.bastions[0].logins(), net.link_to().blocked()) == (4, 0)


def test_a_firewalls_refusal_is_told_from_a_closed_ports(lab):
    net = lab.network()
    gateway, jumpd = net.bastions[0], lab.jumpd(route(net.bastions[0]))
    gateway.stop_listener()
    assert "Check that its sshd runs" in failure(jumpd, "192.0.2.1", 22)
    net.link_to().limit_connections()
    wait_for(lambda: lab.ssh(gateway, "true") and net.link_to().blocked(), what="the limit to shut")
    assert "A firewall said so" in failure(jumpd, "192.0.2.1", 22)


@pytest.mark.parametrize("links", ["first", "second"])
def test_eight_aliases_with_their_own_keys_on_one_bastion_all_connect(lab, links):
    keys = [keygen(lab.dir / f"key{number}") for number in range(8)]
    cable, target = lab.proxy(lab.sshd(authorized=keys)), lab.sshd()
    text = "ConnectTimeout 10\n" + "".join(
        alias(f"gw{number}", cable, f"IdentityFile {key.path}")
        + alias(f"app{number}", target, f"ProxyJump gw{number}")
        for number, key in enumerate(keys)
    )
    user = UserConfig(lab, text, cable, target)
    user.add_block()

    def failures(config):
        clients = [user.cat(config, f"app{number}") for number in range(len(keys))]
        failed = [client.said() for client in clients if not client.answers(20)]
        for client in clients:
            client.finish()
        return failed

    assert failures(user.plain) == []
    if links == "second":
        assert failures(user.adopted) == []
        cable.reset()
        wait_for(lambda: len(user.jumpd.events("link_down")) == len(keys), what="the idle links to close")
    assert failures(user.adopted) == []
    assert user.jumpd.why(), "the block left these hosts to ssh"


@pytest.mark.parametrize("mistake", ["ProxyCommand false", "Ciphers aes128-cbc"])
def test_an_alias_that_cannot_work_delays_no_other_on_its_bastion(lab, mistake):
    keys = [keygen(lab.dir / f"key{number}") for number in range(7)]
    sshd, path = lab.sshd(authorized=keys), lab.dir / "ssh_config"
    path.write_text(
        "".join(alias(f"gw{number}", sshd, f"IdentityFile {key.path}") for number, key in enumerate(keys))
        + alias("broken", sshd, mistake)
        + f"Host *\nUserKnownHostsFile {lab.dir}/known_hosts\n"
    )
    trips = Trips(lab, lab.jumpd(f'ssh_config = "{path}"'))
    for number in range(6):
        trips.succeed(f"gw{number}")
    trips.fail("bastion_unreachable", "broken")
    assert trips.take("gw6", timeout=10) == Trip("finished", "")


def test_a_caller_who_must_wait_its_turn_is_told(lab):
    keys = [keygen(lab.dir / f"key{number}") for number in range(2)]
    sshd, server = lab.sshd(authorized=keys), lab.server(echo)
    tables = "".join(bastion(sshd, key.path.name, identity_files=[key.path]) for key in keys)
    jumpd = lab.jumpd(f"[limits]\ndials = 1\n{tables}")
    Trips(lab, jumpd, server).succeed("key0")
    said = jumpd.connect(server.address, server.port, "--via", "key1").process.stderr.readline()
    assert re.fullmatch(r"jumpd: waiting up to \d+ s to dial key1, to keep within limits.dials\n", said), said


def test_a_held_tunnel_that_must_wait_its_turn_is_told(lab):
    net = lab.network()
    jumpd = lab.jumpd(f"{route(net.bastions[0], resume='90s')}[limits]\ndials = 1\n")
    _, client = held_echo(lab, net, jumpd)
    net.link.reset()
    wait_for(lambda: "to keep within limits.dials" in client.said(), what="the notice")


def put_stranger_in_place(lab, net, jumpd, old_link):
    """Another sshd takes the bastion's address, as when a VPN is down."""
    stranger = lab.sshd(net.bastions[0].host, start=False)
    net.bastions[0].stop_listener()
    stranger.start()
    net.link.reset() if old_link == "reset" else net.link.drop_flows()
    wait_held(jumpd)
    return stranger


@pytest.mark.parametrize("old_link", ["reset", "silent"])
@pytest.mark.lengthy
def test_during_a_hold_a_new_tunnel_names_the_changed_key(lab, old_link):
    net = lab.network()
    jumpd = lab.jumpd(route(net.bastions[0], resume="8h"))
    server, _ = held_echo(lab, net, jumpd)
    put_stranger_in_place(lab, net, jumpd, old_link)
    control = stdio_tunnel(lab, server, net.bastions[0])
    assert control.finish() == 255 and "IDENTIFICATION HAS CHANGED" in control.said()
    assert "[host_key_rejected]" in failure(jumpd, server.address, server.port)


@slow
def test_a_hold_ends_at_the_next_redial_after_75_s_of_another_sshd(lab):
    net = lab.network()
    jumpd = lab.jumpd(route(net.bastions[0], resume="8h"))
    server, client = held_echo(lab, net, jumpd)
    stranger = put_stranger_in_place(lab, net, jumpd, "silent")
    time.sleep(75)
    [cause] = re.findall(r"\[(\w+)\]:", failure(jumpd, server.address, server.port))
    stranger.kill()
    net.bastions[0].start()
    stdio_tunnel(lab, server, net.bastions[0]).working()
    assert (cause, client.answers(BACK_WITHIN), stranger.logins()) == ("host_key_rejected", True, 0)


@pytest.mark.parametrize("command", ["knocks on a port", "pushes a key"])
def test_a_redial_runs_the_bastions_match_exec(lab, command):
    sshd, server = lab.sshd(), lab.server(echo)
    cable = lab.proxy(sshd)
    if command == "knocks on a port":
        door = lab.server(lambda sock: cable.restore())
        let_in, shut_out = f"{netcat.COMMAND} {door.address} {door.port}", cable.refuse
    else:
        let_in, shut_out = f"cp {lab.key.pub_path} {sshd.authorized_keys}", sshd.authorized_keys.unlink
    user = UserConfig(lab, f'Match originalhost gw exec "{let_in}"\n{alias("gw", cable)}', cable)
    shut_out()
    assert user.cat(user.plain, "gw").working().finish() == 0
    shut_out()
    client = stdio_tunnel(lab, server, user.jumpd, "--via", "gw", "--resume", "8h").working()
    shut_out()
    cable.reset()
    assert client.answers(BACK_WITHIN), client.said()


@pytest.mark.lengthy
def test_a_hold_moves_to_the_bastion_that_a_reload_names(lab):
    net = lab.network(bastions=2)
    dead, replacement = net.bastions
    jumpd = lab.jumpd(bastion(dead))
    _, client = held_echo(lab, net, jumpd, "--via", "b", "--helper", "target", "--resume", "8h")
    net.power_off(dead)
    wait_held(jumpd)
    jumpd.write_config(bastion(replacement))
    jumpd.run("reload", check=True)
    assert client.answers(BACK_WITHIN), client.said()


def two_machines_with_one_host_key(lab):
    net = lab.network(bastions=2, bastion={"start": False})
    first, second = net.bastions
    second.host_keys = first.host_keys
    for sshd in net.bastions:
        # The lab's hosts share a file system, and one machine must not see the other's helper.
        sshd.host.run(["mount", "-t", "tmpfs", "tmpfs", sshd.tmp], check=True)
        sshd.start()
    return net, lab.jumpd(bastion(first, host="gw.test"))


def test_a_hold_goes_back_to_the_helpers_own_address_first(lab):
    net, jumpd = two_machines_with_one_host_key(lab)
    other, own = net.bastions
    net.client.set_hosts({"gw.test": own.address})
    _, client = held_echo(lab, net, jumpd, "--via", "b", "--resume", "8h")
    net.client.set_hosts({"gw.test": [other.address, own.address]})
    net.link.reset()
    assert client.answers(BACK_WITHIN), client.said()


def test_a_hold_looks_the_name_up_again_if_the_old_address_fails(lab):
    net, jumpd = two_machines_with_one_host_key(lab)
    old, new = net.bastions
    net.client.set_hosts({"gw.test": old.address})
    _, client = held_echo(lab, net, jumpd, "--via", "b", "--helper", "target", "--resume", "8h")
    net.client.set_hosts({"gw.test": new.address})
    old.kill()
    assert client.answers(BACK_WITHIN), client.said()


def test_a_malformed_hop_in_a_via_login_is_a_bad_request(lab):
    gateway, server, config = lab.sshd(), lab.server(echo), lab.dir / "ssh_config"
    config.touch()
    jumpd = lab.jumpd(f'ssh_config = "{config}"')
    config.write_text(
        alias("listener", jumpd.listener(), "User via=one++two") + alias("gw", gateway, "ProxyJump listener")
    )
    status, said = jumpd.connect(server.address, server.port, "--via", "gw").finish()
    assert (status, "[bad_request]" in said) == (2, True)
