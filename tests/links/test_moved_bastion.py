"""A bastion's name is pointed at another machine while a link to the old one lives."""

import time

import pytest

from tests.lab import echo, wait_for
from tests.lab.controls import carries, local_forward, stdio_tunnel
from tests.scenes import cuts, route

NAME = "bastion.corp"
BY_NAME = [f"-oHostName={NAME}", "-oStrictHostKeyChecking=no"]


class Swap:
    """Two bastions from one image. Each has a server of its own on loopback, which says where it is."""

    def __init__(self, lab, *, more_hops=False, settings="", **bastion):
        bastion["config"] = "ListenAddress 127.0.0.1:22"
        self.lab, self.net = lab, lab.network(bastions=2, targets=0, bastion=bastion)
        self.blue, self.green = self.net.bastions
        self.green.become_twin_of(self.blue)
        for one in self.net.bastions:
            lab.server(lambda sock, at=one.address: sock.sendall(at.encode()), one.host, 5432, "127.0.0.1")
        self.dns = lab.slow_dns(self.net.client, {NAME: self.blue.address}, 0)
        via = f"{lab.user}@{NAME}" + f",{lab.user}@127.0.0.1" * more_hops
        self.jumpd = lab.jumpd(f'{settings}\nroutes = [{{ targets = "*", via = "{via}" }}]\n')

    def point_at(self, bastion):
        self.dns.names = {NAME: bastion.address}

    def connect(self, **how):
        return self.jumpd.run("connect", "127.0.0.1", 5432, input="", **how)

    def plain(self):
        return self.lab.ssh(self.blue, options=[*BY_NAME, "-W", "127.0.0.1:5432"], input="").stdout


@pytest.mark.parametrize("more_hops", [False, True], ids=["one hop", "two hops"])
@pytest.mark.parametrize("resume", [0, 90])
def test_a_new_tunnel_goes_where_ssh_would_and_an_open_one_stays(lab, resume, more_hops):
    swap = Swap(lab, more_hops=more_hops, settings=f"supervise.resume = {resume}")
    server = lab.server(echo, swap.blue.host, address="127.0.0.1")
    earlier = stdio_tunnel(lab, server, swap.jumpd).working()
    for bastion in (swap.green, swap.blue, swap.green):
        swap.point_at(bastion)
        assert [swap.plain(), swap.connect().stdout, swap.connect().stdout] == [bastion.address] * 3
    assert earlier.answers() and not cuts(swap.jumpd)


def test_a_name_that_stays_costs_one_login_and_one_that_goes_fails_as_with_ssh(lab):
    swap = Swap(lab)
    assert [swap.connect().stdout for _ in range(3)] == [swap.blue.address] * 3
    assert swap.blue.logins() == 1
    swap.dns.names = {}
    assert swap.plain() == "" and "[bastion_unreachable]" in swap.connect().stderr


@pytest.mark.lengthy
def test_a_slow_answer_is_waited_for_and_no_answer_leaves_the_link_in_use(lab):
    swap = Swap(lab, settings="supervise.connect_timeout = 4")
    assert swap.connect().stdout == swap.blue.address
    swap.point_at(swap.green)
    swap.dns.delay = 2.5
    assert swap.connect().stdout == swap.green.address
    swap.dns.delay = 600
    assert swap.connect().stdout == swap.green.address


def test_a_forward_follows_the_name_and_never_waits_for_slow_dns(lab):
    swap = Swap(lab)
    servers = [lab.server(echo, one.host, 6000 + n, "127.0.0.1") for n, one in enumerate(swap.net.bastions)]
    blue, green = (local_forward(lab, server, swap.jumpd) for server in servers)

    def works(port):
        return carries(swap.net.client.connect("127.0.0.1", port), 4)

    assert works(blue) and not works(green)
    swap.point_at(swap.green)
    wait_for(lambda: works(green), 5)
    swap.dns.delay = 600
    time.sleep(1.1)  # The answer is too old by then.
    assert works(green)


def test_a_login_that_needs_a_person_is_asked_for_at_the_new_machine(lab):
    swap = Swap(lab, second_factor=True)
    (askpass := lab.dir / "askpass").write_text(f"#!/bin/sh\necho {swap.blue.code}\n")
    askpass.chmod(0o755)
    person = {"SSH_ASKPASS": str(askpass), "SSH_ASKPASS_REQUIRE": "force"}
    for bastion in (swap.blue, swap.green):
        swap.point_at(bastion)
        assert "[login_required]" in swap.connect().stderr
        swap.jumpd.run("login", f"{lab.user}@{NAME}", env=person, check=True)
        assert swap.connect().stdout == bastion.address


def test_a_hold_outlasts_another_machine_at_its_bastions_address(lab):
    """As on another VPN. Both machines' keys are known."""
    sshds = home, away = lab.sshd(), lab.sshd()
    cable = lab.proxy(home)
    jumpd = lab.jumpd(route(cable, resume=90))
    known = "".join(f"[{cable.address}]:{cable.port} {one.host_key.pub}\n" for one in sshds)
    (jumpd.home / ".ssh/known_hosts").write_text(known)
    client = stdio_tunnel(lab, lab.server(echo), jumpd).working()
    cable.lead_to(away)
    cable.reset()
    wait_for(away.logins)
    cable.lead_to(home)
    assert client.answers(30), client.said()
