"""Routes, and the life of the links that they share."""

import pytest

from tests.lab import echo, echoes, free_port, wait_for
from tests.scenes import echo_tunnel, failure, route, tunnel


def states(jumpd):
    return [link["state"] for link in jumpd.status()["links"]]


def test_a_chain_of_four_is_dialled_once_however_many_wait(lab):
    bastions, server = [lab.sshd() for _ in range(4)], lab.server(echo)
    jumpd = lab.jumpd(route(*bastions, links=1))
    assert all(map(echoes, [tunnel(jumpd, server).sock for _ in range(20)]))
    assert [bastion.logins() for bastion in bastions] == [1] * 4
    status = jumpd.status()
    assert [(link["state"], link["tunnels"]) for link in status["links"]] == [("up", 0)] * 3 + [("up", 20)]
    assert all(link["rtt_seconds"] > 0 for link in status["links"])


def test_ipv6_works_bare_and_bracketed(lab):
    host = lab.namespace()
    server, bastion = lab.server(echo, host=host, address="::1"), lab.sshd(host, config="ListenAddress ::1")
    jumpd = lab.jumpd('supervise.links = 1\n[[routes]]\ntargets = "::/64"\nvia = "[::1]:22"', host=host)
    for address, options in [("::1", []), ("[::1]", []), ("0:0::1", ["--via", "::1"])]:
        assert echoes(jumpd.connect(address, server.port, *options).sock)
    assert bastion.logins() == 1
    assert {one["target"] for one in jumpd.status()["tunnels"]} == {f"[::1]:{server.port}"}


def test_each_failure_to_open_has_its_cause(lab):
    bastion, closed, port = lab.sshd(), lab.sshd(config="AllowTcpForwarding no"), free_port()
    jumpd = lab.jumpd('[[routes]]\ntargets = "10.0.0.0/8"\nvia = "direct"\nconnect_timeout = 1')
    for options, expected in [
        ([], "[no_route]"),
        (["--via", bastion.hop], "[target_refused]"),
        (["--via", closed.hop], "[forward_prohibited]"),
        (["--via", f"127.0.0.1:{port}"], "[bastion_unreachable]"),
        (["--via", f"{bastion.hop},127.0.0.1:{port}"], "[bastion_unreachable]"),
    ]:
        assert expected in failure(jumpd, "127.0.0.1", port, *options)
    assert "No bastion is configured" in failure(lab.jumpd(), "127.0.0.1", port)


@pytest.mark.parametrize("silent", ["bastion", "target"])
def test_an_open_has_a_deadline_and_disturbs_no_other_tunnel(lab, silent):
    net = lab.network(bastions=2, targets=2)
    jumpd = lab.jumpd(route(net.bastions[0], connect_timeout=1))
    bystander = echo_tunnel(lab, jumpd, host=net.targets[0].host)
    (net.link_to(1) if silent == "bastion" else net.last_leg(1)).silence()
    options = ["--via", net.bastions[1].hop] if silent == "bastion" else []
    assert f"[{silent}_unreachable]" in failure(jumpd, net.targets[1].address, 22, *options)
    assert jumpd.why()[0]["duration_seconds"] < 3.5
    assert echoes(bystander.sock)


@pytest.mark.lengthy
def test_a_lost_link_is_redialled_with_dns_asked_afresh(lab):
    net = lab.network(bastions=2)
    net.client.set_hosts({"gate.example": net.bastions[0].address})
    jumpd = lab.jumpd('[bastions.gate]\nhost = "gate.example"\nhost_key_policy = "off"')
    stream = echo_tunnel(lab, jumpd, "--via", "gate", host=net.targets[0].host)
    net.bastions[0].kill()
    assert "cut [bastion_closed]" in stream.finish()[1]
    wait_for(
        lambda: jumpd.metric("jumpd_link_dials_total", bastion="gate", result="bastion_unreachable") >= 1
    )
    net.client.set_hosts({"gate.example": net.bastions[1].address})
    wait_for(lambda: states(jumpd) == ["up"], 35)
    assert net.bastions[1].logins() == 1


def test_an_unused_link_is_closed_and_a_used_one_is_not(lab):
    bastions = [lab.sshd(), lab.sshd()]
    jumpd = lab.jumpd(route(*bastions, link_idle=1))
    stream, unused = echo_tunnel(lab, jumpd), echo_tunnel(lab, jumpd, "--via", lab.sshd().hop)
    unused.sock.close()
    wait_for(lambda: states(jumpd) == ["up", "up"])
    assert echoes(stream.sock)
    stream.sock.close()
    wait_for(lambda: states(jumpd) == [])
    assert [bastion.logins() for bastion in bastions] == [1, 1]


def test_the_bastion_closing_an_idle_link_is_routine(lab):
    bastion = lab.sshd(config="UnusedConnectionTimeout 2")
    jumpd = lab.jumpd(route(bastion))
    echo_tunnel(lab, jumpd).sock.close()
    (event,) = wait_for(lambda: jumpd.events("link_down"))
    assert event["level"] == "info" and states(jumpd) == []
    echo_tunnel(lab, jumpd)
    assert bastion.logins() == 2


def test_a_new_tunnel_leaves_a_link_that_has_just_died(lab):
    net = lab.network()
    jumpd = lab.jumpd(route(net.bastions[0], links=1))
    old = echo_tunnel(lab, jumpd, host=net.targets[0].host)
    net.link.drop_flows()
    echo_tunnel(lab, jumpd, host=net.targets[0].host)
    assert states(jumpd) == ["suspect", "up"]
    assert old.process.poll() is None
