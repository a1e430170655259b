"""This machine gets a better route to the bastion, while a link lives on by the old one."""

import pytest

from tests.lab import echo, wait_for
from tests.lab.controls import UserConfig, carries, local_forward, stdio_tunnel
from tests.scenes import cuts, failure, person, route


def dock(net, jumpd):
    """Returns the new address, once jumpd has heard of the change."""
    before = len(jumpd.events("route_changed"))
    new = net.link.prefer_new_address()
    wait_for(lambda: len(jumpd.events("route_changed")) > before, what="the change")
    return new


def logins_from(bastion, address):
    return sum("Accepted" in line and f" {address} " in line for line in bastion.log().splitlines())


@pytest.mark.parametrize("hops", [1, 2])
@pytest.mark.parametrize("resume", [0, 90])
def test_a_new_tunnel_takes_the_new_route_and_outlives_the_old(lab, resume, hops):
    net = lab.network(bastions=hops, chain=hops > 1)
    jumpd = lab.jumpd(route(*net.bastions, resume=resume, links=1))
    server, old = lab.server(echo, net.targets[0].host), net.client.address
    earlier = stdio_tunnel(lab, server, jumpd).working()
    new = dock(net, jumpd)
    later = [stdio_tunnel(lab, server, jumpd).working() for _ in range(2)]
    assert earlier.answers() and earlier.finish() == 0
    assert logins_from(net.bastions[0], new) == 1
    net.client.abort_connections("src", old)
    assert all(one.answers() and not one.said() for one in later) and not cuts(jumpd)


def test_a_forward_stays_on_the_old_link_as_sshs_would(lab):
    net = lab.network()
    jumpd, server = lab.jumpd(route(net.bastions[0])), lab.server(echo, net.targets[0].host)
    port = local_forward(lab, server, jumpd)
    assert carries(net.client.connect("127.0.0.1", port))
    dock(net, jumpd)
    assert carries(net.client.connect("127.0.0.1", port)) and net.bastions[0].logins() == 1


@pytest.mark.parametrize("hops", [1, 2])
def test_the_old_link_serves_if_our_key_has_expired(lab, hops):
    net = lab.network(bastions=hops, chain=hops > 1)
    jumpd, server = lab.jumpd(route(*net.bastions)), lab.server(echo, net.targets[0].host)
    assert stdio_tunnel(lab, server, jumpd).working().finish() == 0
    for bastion in net.bastions:
        bastion.authorized_keys.write_text("")
    dock(net, jumpd)
    assert stdio_tunnel(lab, server, jumpd).answers()


def test_the_old_link_does_not_serve_if_the_new_route_leads_to_another_host(lab):
    net = lab.network(bastions=2)
    via = f"{lab.user}@{net.load_balancer(*net.bastions)}"
    jumpd, server = lab.jumpd(), lab.server(echo, net.targets[0].host)
    assert stdio_tunnel(lab, server, jumpd, "--via", via).working().finish() == 0
    dock(net, jumpd)
    assert "[host_key_rejected]" in failure(jumpd, server.address, server.port, "--via", via)


def test_the_old_link_serves_where_ssh_would_use_its_master(lab):
    net = lab.network()
    (bastion,), server = net.bastions, lab.server(echo, net.targets[0].host)
    gateway = f"Host gw\nHostName {bastion.address}\nControlMaster auto\nControlPath {lab.dir}/master"
    jumpd = UserConfig(lab, gateway, bastion).jumpd
    assert stdio_tunnel(lab, server, jumpd, "--via", "gw").working().finish() == 0
    dock(net, jumpd)
    assert stdio_tunnel(lab, server, jumpd, "--via", "gw").answers() and bastion.logins() == 1


def test_a_link_that_a_person_made_goes_on_serving(lab):
    net = lab.network(bastion={"second_factor": True})
    (bastion,), server = net.bastions, lab.server(echo, net.targets[0].host)
    jumpd = lab.jumpd(route(bastion))
    jumpd.run("login", bastion.hop, env=person(lab, bastion.code), check=True)
    dock(net, jumpd)
    assert stdio_tunnel(lab, server, jumpd).answers()


def test_a_link_with_a_bind_address_is_not_replaced_when_routes_change(lab):
    net = lab.network()
    (bastion,), server, bound = net.bastions, lab.server(echo, net.targets[0].host), net.client.address
    net.link.prefer_new_address()
    gateway = f"Host gw\nHostName {bastion.address}\nBindAddress {bound}"
    jumpd = UserConfig(lab, gateway, bastion).jumpd
    for _ in range(2):
        for via in ("gw", bastion.hop):
            assert stdio_tunnel(lab, server, jumpd, "--via", via).working().finish() == 0
        dock(net, jumpd)
    assert (logins_from(bastion, bound), bastion.logins()) == (1, 3)
