"""Hosts that shut down or reboot under a tunnel with a helper."""

import json
import time

import pytest

from tests.lab import echo
from tests.lab.controls import remote_cat, stdio_tunnel
from tests.scenes import route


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
