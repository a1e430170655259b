"""A bastion's name is pointed at another machine while a link to the old one lives."""

import sys
import time
from types import SimpleNamespace

import pytest

from tests.lab import echo, wait_for
from tests.lab.controls import UserConfig, local_forward, stdio_tunnel
from tests.lab.trips import bastion as bastion_entry
from tests.lab.trips import start_agent
from tests.scenes import cuts, person, route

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


def test_a_name_that_stays_costs_one_login_and_its_link_outlives_a_failed_lookup(lab):
    swap = Swap(lab)
    assert [swap.connect().stdout for _ in range(3)] == [swap.blue.address] * 3
    swap.dns.names = {}
    assert (swap.connect().stdout, swap.blue.logins()) == (swap.blue.address, 1)


@pytest.mark.lengthy
def test_a_slow_answer_is_waited_for_and_no_answer_leaves_the_link_in_use(lab):
    swap = Swap(lab, settings="supervise.connect_timeout = 4")
    assert swap.connect().stdout == swap.blue.address
    swap.point_at(swap.green)
    swap.dns.delay = 2.5
    assert swap.connect().stdout == swap.green.address
    swap.dns.delay = 600
    assert swap.connect().stdout == swap.green.address


def test_a_lost_query_delays_only_the_caller_who_made_it(lab):
    swap = Swap(lab, settings="supervise.connect_timeout = 60")
    assert swap.connect().stdout == swap.blue.address
    swap.dns.delay = 600
    stdio_tunnel(lab, lab.server(echo, swap.blue.host, address="127.0.0.1"), swap.jumpd)
    wait_for(lambda: any(tunnel["age_seconds"] > 1 for tunnel in swap.jumpd.status()["tunnels"]))
    swap.dns.delay = 0
    swap.point_at(swap.green)
    assert swap.connect(timeout=10).stdout == swap.plain() == swap.green.address


def test_a_forward_looks_the_name_up_once_as_ssh_does(lab):
    swap = Swap(lab)
    where = SimpleNamespace(address="127.0.0.1", port=5432)
    assert swap.connect().stdout == swap.blue.address
    swap.point_at(swap.green)
    port = local_forward(lab, where, swap.jumpd)
    for swap.dns.delay in (0, 600):
        (sock := swap.net.client.connect("127.0.0.1", port)).settimeout(4)
        assert sock.recv(99).decode() == swap.green.address


def test_a_new_run_follows_the_name_on_any_port(lab):
    swap = Swap(lab)
    for one in swap.net.bastions:
        one.host.ip("addr add 10.9.9.9/32 dev lo")
        lab.server(lambda sock, at=one.address: sock.sendall(at.encode()), one.host, 5433, "10.9.9.9")
    script = "import socket; print(socket.create_connection(('10.9.9.9', 5433)).recv(99).decode())"
    for bastion in (swap.blue, swap.green):
        swap.point_at(bastion)
        done = swap.jumpd.run("run", "--capture", "10.9.9.9", "--", sys.executable, "-c", script)
        assert done.stdout == f"{bastion.address}\n", done.stderr


def test_an_address_that_the_kernel_rewrites_costs_one_login(lab):
    bastion, server = lab.sshd(), lab.server(echo)
    jumpd = lab.jumpd(f'routes = [{{ targets = "*", via = "{lab.user}@0.0.0.0:{bastion.port}" }}]\n')
    for _ in range(2):
        assert stdio_tunnel(lab, server, jumpd).working().finish() == 0
    assert bastion.logins() == 1


def test_a_login_that_needs_a_person_is_asked_for_at_the_new_machine(lab):
    swap = Swap(lab, second_factor=True)
    for bastion in (swap.blue, swap.green):
        swap.point_at(bastion)
        said = swap.connect().stderr
        assert "[login_required]" in said and ("has moved" in said) == (bastion is swap.green)
        swap.jumpd.run("login", f"{lab.user}@{NAME}", env=person(lab, swap.blue.code), check=True)
        assert swap.connect().stdout == bastion.address


def test_a_forward_keeps_its_link_until_the_new_machine_has_one(lab):
    swap = Swap(lab, settings="supervise.connect_timeout = 1")
    assert swap.connect().stdout == swap.blue.address
    port = local_forward(lab, SimpleNamespace(address="127.0.0.1", port=5432), swap.jumpd)

    def reaches():
        return swap.net.client.connect("127.0.0.1", port).recv(99).decode()

    assert reaches() == swap.blue.address
    swap.green.stop_listener()
    swap.point_at(swap.green)
    assert "[bastion_unreachable]" in swap.connect().stderr and reaches() == swap.blue.address
    swap.green.start()
    assert swap.connect().stdout == swap.green.address
    assert {reaches() for _ in range(4)} == {swap.green.address}


def test_a_fallback_is_prompt_when_the_name_has_moved_to_a_silent_machine(lab):
    swap = Swap(lab)
    ways = f'via = "{lab.user}@{NAME}", fallback = ["{swap.blue.hop}"]'
    jumpd = lab.jumpd(f'routes = [{{ targets = "*", {ways} }}]\n')
    swap.net.link_to(1).silence()
    for bastion in (swap.blue, swap.green):
        swap.point_at(bastion)
        done = jumpd.run("connect", "127.0.0.1", 5432, input="")
        assert done.stdout == swap.blue.address
    assert "it did not answer in time" in done.stderr and not jumpd.events("dial_failed")


def test_an_ssh_that_was_taken_over_asks_about_the_new_machines_key_itself(lab):
    net = lab.network(bastions=2)
    (blue, green), target = net.bastions, net.targets[0]
    asks = "Host *\nBatchMode no\nStrictHostKeyChecking ask"
    user = UserConfig(lab, f"Host app\nHostName {target.address}\nProxyJump {NAME}\n{asks}", target)
    user.add_block()
    known = user.plain.parent / "known_hosts"
    targets = known.read_text()
    for bastion, trusted in ((blue, f"{NAME} {blue.host_key.pub}\n"), (green, "")):
        net.client.set_hosts({NAME: bastion.address})
        for config in (user.adopted, user.plain):
            known.write_text(targets + trusted)
            done = net.client.run(
                ["ssh", "-F", config, "app", "true"], env=user.jumpd.env | person(lab, "yes")
            )
            assert done.returncode == 0, done.stderr
    assert [blue.logins(), green.logins()] == [2, 2]


def test_a_hold_ends_at_once_at_a_rebuilt_bastion_and_says_why(lab):
    bastion = lab.sshd()
    jumpd = lab.jumpd(route(bastion, resume="8h"))
    client = stdio_tunnel(lab, lab.server(echo), jumpd).working()
    bastion.replace_host_key()
    (jumpd.home / ".ssh/known_hosts").write_text(bastion.known_hosts)
    assert client.process.wait(30) == 1 and "another host key" in client.said()


def later_hop_by_name(lab, *, twins=True, resume=0):
    """The second hop's name leads to blue. Blue and green each have a server that says where it is."""
    net = lab.network(targets=2, target={"config": "ListenAddress 127.0.0.1:22"})
    outer, (blue, green) = net.bastions[0], net.targets
    if twins:
        green.become_twin_of(blue)
    for one in net.targets:
        lab.server(lambda sock, at=one.address: sock.sendall(at.encode()), one.host, 5432, "127.0.0.1")
    outer.host.set_hosts({NAME: blue.address})
    via = f"{outer.hop},{lab.user}@{NAME}"
    jumpd = lab.jumpd(f'supervise.resume = {resume}\nroutes = [{{ targets = "*", via = "{via}" }}]\n')
    return jumpd, outer, blue, green


@pytest.mark.slow
@pytest.mark.parametrize("resume", [0, 90])
@pytest.mark.parametrize("event", ["move", "move to another key", "our key expires", "DNS fails"])
def test_a_later_hops_name_is_trusted_for_31_s(lab, event, resume):
    jumpd, outer, blue, green = later_hop_by_name(lab, twins=event == "move", resume=resume)
    earlier = stdio_tunnel(lab, lab.server(echo, blue.host, address="127.0.0.1"), jumpd).working()
    if event == "our key expires":
        blue.authorized_keys.write_text("")
    else:
        outer.host.set_hosts({} if event == "DNS fails" else {NAME: green.address})
    time.sleep(31)
    for _ in range(2):
        done = jumpd.run("connect", "127.0.0.1", 5432, input="")
        if event == "move":
            plain = lab.ssh(blue, through=outer, options=[*BY_NAME, "-W", "127.0.0.1:5432"], input="")
            assert done.stdout == plain.stdout == green.address
        elif event == "move to another key":
            assert done.stdout == "" and "[host_key_rejected]" in done.stderr
        else:
            assert done.stdout == blue.address
    assert earlier.answers()


@pytest.mark.slow
def test_a_run_logs_in_at_a_later_hop_when_it_starts_as_a_forward_of_sshs_would(lab):
    net = lab.network(targets=2)
    outer, (blue, green) = net.bastions[0], net.targets
    green.become_twin_of(blue)
    for one in net.targets:
        one.host.ip("addr add 10.9.9.9/32 dev lo")
        lab.server(lambda sock, at=one.address: sock.sendall(at.encode()), one.host, 22, "10.9.9.9")
    outer.host.set_hosts({NAME: blue.address})
    jumpd = lab.jumpd(f'routes = [{{ targets = "*", via = "{outer.hop},{lab.user}@{NAME}" }}]\n')
    where = "print(socket.create_connection(('10.9.9.9', 22)).recv(99).decode(), flush=True)"

    def run(script):
        argv = ["run", "--capture", "10.9.9.9", "--", sys.executable, "-c", f"import socket, time; {script}"]
        return jumpd.run(*argv, timeout=60).stdout.split()

    assert (run(f"{where}; time.sleep(32); {where}"), blue.logins()) == ([blue.address] * 2, 1)
    outer.host.set_hosts({NAME: green.address})
    assert run(where) == [green.address]


@pytest.mark.slow
def test_a_caller_who_has_no_key_does_not_keep_others_on_a_later_hops_old_machine(lab):
    jumpd, outer, blue, green = later_hop_by_name(lab)
    with_key, without = start_agent(lab, lab.key), start_agent(lab)
    for file in (jumpd.home / ".ssh").glob("id_*"):
        file.unlink()

    def connect(agent):
        return jumpd.run("connect", "127.0.0.1", 5432, input="", env={"SSH_AUTH_SOCK": agent}).stdout

    assert connect(with_key) == blue.address
    outer.host.set_hosts({NAME: green.address})
    time.sleep(31)
    assert [connect(without), connect(with_key)] == ["", green.address]


@pytest.mark.slow
def test_a_later_hops_link_serves_while_a_first_hop_that_has_two_names_takes_no_connection(lab):
    net = lab.network()
    outer, inner = net.bastions[0], net.targets[0]
    outer.host.set_hosts({NAME: inner.address})
    server = lab.server(echo, inner.host)
    jumpd = lab.jumpd(bastion_entry(outer, "one") + bastion_entry(outer, "two"))
    with (jumpd.home / ".ssh/known_hosts").open("a") as known_hosts:
        known_hosts.write(inner.known_hosts.replace(inner.address, NAME))

    def echoes(via):
        return jumpd.run("connect", "--via", via, server.address, server.port, input="x").stdout == "x"

    assert echoes("one") and echoes(both := f"two,{lab.user}@{NAME}")
    time.sleep(31)
    outer.stop_listener()
    assert echoes(both)
