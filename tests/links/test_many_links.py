"""How tunnels are spread over links."""

import json
import shlex

import pytest

from tests.lab import echo, echoes, wait_for
from tests.scenes import helpers, route, tunnel


@pytest.mark.parametrize(("limit", "spread"), [("", [1] * 8), ("limits.dials = 4\n", [2] * 4)])
def test_links_spreads_tunnels_over_the_least_loaded_as_far_as_a_set_limit_allows(lab, limit, spread):
    cable, server = lab.proxy(lab.sshd()), lab.server(echo)
    jumpd = lab.jumpd(limit + route(cable, links=8))
    assert ("only 4 of the 8 links" in jumpd.run("check").stderr) == bool(limit)

    def loads():
        return sorted(link["tunnels"] for link in jumpd.status()["links"])

    streams = []
    for _ in range(8):
        streams.append(tunnel(jumpd, server))
        assert echoes(streams[-1].sock)
    assert loads() == spread
    streams.pop().sock.close()
    wait_for(lambda: sum(loads()) == 7, 10, "a tunnel to end")
    assert echoes(tunnel(jumpd, server).sock) and loads() == spread


def test_by_default_tunnels_that_are_open_together_get_up_to_four_links(lab):
    cable, server = lab.proxy(lab.sshd()), lab.server(echo)
    jumpd = lab.jumpd(route(cable))
    streams = [tunnel(jumpd, server) for _ in range(8)]
    assert all(echoes(stream.sock) for stream in streams)
    assert cable.connections == 4 and all(link["tunnels"] for link in jumpd.status()["links"])


@pytest.mark.parametrize("options", [[], ["--resume", "90s"]], ids=["plain", "resume"])
def test_one_ssh_after_another_costs_no_new_login(lab, options):
    network = lab.network(delay_ms=150)
    jumpd = lab.jumpd(route(network.bastions[0]), host=network.client)
    ssh = shlex.join(lab.ssh_argv(network.targets[0], "true", through=jumpd, connect_options=options))
    network.client.run(["sh", "-ec", f"{ssh}; {ssh}; {ssh}"], env=jumpd.env, check=True)
    assert network.bastions[0].logins() == 1


def test_a_forward_adds_a_link_past_32_connections_and_never_waits_for_it(lab):
    sshd, server = lab.sshd(), lab.server(echo)
    jumpd = lab.jumpd(route(cable := lab.proxy(sshd)))
    port = json.loads(jumpd.run("forward", "--json", server.address, str(server.port)).stdout)["port"]
    clients = []
    for _ in range(33):
        assert cable.connections <= 1
        clients.append(lab.local.connect("127.0.0.1", port))
        assert echoes(clients[-1])
    wait_for(lambda: len(jumpd.events("link_up")) == 2, 10, "a link for the next one")
    assert [link["tunnels"] for link in jumpd.status()["links"]] == [33, 0] and cable.connections == 2


def test_links_to_one_host_share_one_helper(lab):
    sshd, server = lab.sshd(), lab.server(echo)
    jumpd = lab.jumpd(route(sshd, resume=90))
    streams = []
    for _ in range(4):
        streams.append(tunnel(jumpd, server))
        assert echoes(streams[-1].sock)
    assert sshd.logins() == 4 and len(helpers(sshd)) == 1


def test_a_further_login_that_is_refused_is_not_tried_again(lab):
    sshd, server = lab.sshd(), lab.server(echo)
    jumpd = lab.jumpd(route(cable := lab.proxy(sshd)))
    streams = [tunnel(jumpd, server)]
    assert echoes(streams[0].sock)
    sshd.authorized_keys.write_text("")
    for _ in range(4):
        streams.append(tunnel(jumpd, server))
        assert echoes(streams[-1].sock)
    assert cable.connections == 2


def test_a_bastion_for_which_ssh_would_use_a_master_keeps_one_link(lab):
    bastion, target = lab.sshd(), lab.sshd()
    config = lab.ssh_config(target, bastion)
    config.write_text(f"Host hop0\nControlMaster auto\nControlPath {lab.dir}/m\n{config.read_text()}")
    script = f"for i in 1 2 3 4; do ssh -F {config} {target.address} 'sleep 2; echo in' & done; wait"
    done = lab.jumpd(start=False).run("run", "--", "sh", "-c", script)
    assert (done.stdout, bastion.logins(), "4 tunnels" in done.stderr) == ("in\n" * 4, 1, True), done.stderr
