"""With `resume`, jumpd fails no job that the plain tool finishes, whether or not a helper runs.

Each control meets the very same fault as jumpd, at the same time and on the same network.
"""

import json
import shlex
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

import pytest

from tests.lab import echo, netcat, remote_exec
from tests.lab.controls import (
    Piped,
    carries,
    comes_true,
    local_forward,
    remote_cat,
    stdio_tunnel,
    tunnel_states,
)
from tests.lab.office import INSIDE
from tests.lab.trips import bastion
from tests.scenes import echo_tunnel, failure, outage, route

slow = pytest.mark.slow
CONNECT_TIMEOUT = 8
NO_HELPER = {"config": "AllowStreamLocalForwarding no"}
OWN_BASTION = ["--capture", "*:22", "--helper", "target", "--resume", "90s"]


def usual_options(net):
    return ["--via", net.bastions[0].hop, "--capture", INSIDE, "--resume", "90s"]


def apply_under(lab, jumpd, options, hcl):
    return lab.terraform(hcl, env=jumpd.env).apply(wait=False, under=[jumpd.program, "run", *options, "--"])


def keyless_jumpd(lab):
    jumpd = lab.jumpd(start=False)
    for path in jumpd.home.glob(".ssh/id_*"):
        path.unlink()
    return jumpd


def until_released(lab):
    return f"until [ -e {lab.dir}/released ]; do sleep 0.2; done"


def release(lab):
    (lab.dir / "released").touch()


def long_job(lab, net, name, through=None, count=1):
    """HCL for scripts that last until `release`."""
    script = ["echo under-way-${count.index}", until_released(lab)]
    return remote_exec(net.targets[0], script, through, count=count, name=name, timeout="5m")


def assert_both_succeed(control, apply):
    plain = control.wait()
    assert plain.returncode == 0, f"the control failed:\n{plain.stdout}"
    done = apply.wait()
    assert done.returncode == 0, done.stdout


def assert_both_outlast_28_s(lab, link, control, apply, count=1):
    for running in (control, apply):
        for index in range(count):
            running.wait_output(f"): under-way-{index}")
    outage(link, 28)
    release(lab)
    assert_both_succeed(control, apply)


@slow
def test_an_apply_outlasts_an_outage_that_begins_between_two_resources(lab):
    net = lab.network()
    target = net.targets[0]
    (lab.dir / "payload").write_text("payload")

    def project(name, through):
        paths = [lab.dir / "payload", target.remote(target.tmp / name)]
        scp = shlex.join(lab.ssh_argv(target, *paths, through=through, program="scp"))
        return f"""{remote_exec(target, "true", through, name=name)}
        resource "terraform_data" "second" {{
          depends_on = [terraform_data.{name}]
          provisioner "local-exec" {{ command = "echo between; {until_released(lab)}" }}
          provisioner "local-exec" {{ command = {json.dumps(scp)} }}
        }}"""

    control = lab.terraform(project("plain", net.bastions[0])).apply(wait=False)
    apply = apply_under(lab, lab.jumpd(start=False), usual_options(net), project("carried", None))
    for running in (control, apply):
        running.wait_output("): between")
    net.link.silence()
    release(lab)
    outage(net.link, 30)
    assert_both_succeed(control, apply)
    assert (target.tmp / "carried").read_text() == "payload"


@pytest.mark.parametrize("since", ["", "restarted", "stopped"])
def test_a_new_tunnel_waits_for_a_bastion_that_has_worked_and_says_so(lab, since):
    net = lab.network()
    jumpd = lab.jumpd(route(net.bastions[0]) + 'resume = "90s"\n')
    server = lab.server(echo, net.targets[0].host)
    assert stdio_tunnel(lab, server, jumpd).working().finish() == 0
    if since == "restarted":
        jumpd.restart()
    elif since == "stopped":
        jumpd.stop()
    net.link.silence()
    control, client = (stdio_tunnel(lab, server, way) for way in (net.bastions[0], jumpd))
    outage(net.link, CONNECT_TIMEOUT + 2)
    control.working()
    assert client.answers(15) and "waiting up to" in client.said(), client.said()


def test_a_run_that_starts_in_an_outage_waits_for_the_bastion_of_the_run_before(lab):
    net = lab.network()
    jumpd, gateway = lab.jumpd(start=False), net.bastions[0]
    run = [jumpd.program, "run", "--via", gateway.hop, "--capture", INSIDE, "--resume", "90s", "--"]
    ssh = [*run, *lab.ssh_argv(net.targets[0], "cat")]
    assert Piped(lab, net.client, ssh, jumpd.env).working().finish() == 0
    net.link.silence()
    control = stdio_tunnel(lab, lab.server(echo, net.targets[0].host), gateway)
    client = Piped(lab, net.client, ssh, jumpd.env)
    outage(net.link, CONNECT_TIMEOUT + 3)
    control.working()
    assert client.answers(15) and client.finish() == 0, client.said()


def test_a_target_that_only_an_earlier_daemon_has_logged_in_to_is_not_waited_for(lab):
    net = lab.network()
    target, jumpd = net.direct_target(), lab.jumpd(route(resume=90, helper="target"))
    assert jumpd.run("connect", target.address, target.port, input="").stdout.startswith("SSH-")
    jumpd.stop()
    net.client.ip(f"route add unreachable {target.address}")
    assert "waiting up to" not in failure(jumpd, target.address, target.port)


@pytest.mark.lengthy
def test_a_long_connect_timeout_outlasts_the_kernels_own_tries(lab):
    net = lab.network()
    # A short dead_after has the kernel resend each second, so that its usual tries last 11 s.
    direct = lab.server(echo, net.direct_target().host)
    jumpd = lab.jumpd(route(net.bastions[0], dead_after=2, connect_timeout=60))
    net.link.silence()
    clients = [
        stdio_tunnel(lab, lab.server(echo, net.targets[0].host), jumpd),
        stdio_tunnel(lab, direct, jumpd, "--via", "direct"),
    ]
    outage(net.link, 14)
    assert [client.answers(10) for client in clients] == [True, True], [one.said() for one in clients]


def test_an_old_links_silence_does_not_shorten_connect_timeout(lab):
    net = lab.network()
    jumpd = lab.jumpd(route(net.bastions[0], dead_after=2, connect_timeout=30))
    server = lab.server(echo, net.targets[0].host)
    assert stdio_tunnel(lab, server, jumpd).working().finish() == 0
    net.link.silence()
    client = stdio_tunnel(lab, server, jumpd)
    outage(net.link, 5)
    assert client.answers(15), client.said()


def test_a_proxy_command_that_quits_is_quoted_and_waited_for_only_by_a_daemon_that_it_has_served(lab):
    gateway, server, expired = lab.sshd(), lab.server(echo), lab.dir / "expired"
    connect = f"exec {sys.executable} {netcat.__file__} %h %p"
    command = f"sh -c 'if [ -e {expired} ]; then echo token expired >&2; else {connect}; fi'"
    jumpd = lab.jumpd('routes = [{ targets = "*", via = "b" }]\n' + bastion(gateway, proxy_command=command))
    assert stdio_tunnel(lab, server, jumpd).working().finish() == 0
    expired.touch()
    jumpd.run("logout", "--now", "b", check=True)
    notice, _ = failure(jumpd, server.address, server.port, "--resume", "3s").splitlines()
    assert "waiting up to" in notice and "token expired" in notice
    jumpd.stop()
    (said,) = failure(jumpd, server.address, server.port, "--resume", "90s").splitlines()
    assert "said: token expired. " in said


def test_a_closed_port_is_refused_at_once_despite_resume(lab):
    net = lab.network()
    jumpd = lab.jumpd(route(net.bastions[0]) + 'resume = "90s"\n')
    echo_tunnel(lab, jumpd, host=net.targets[0].host)
    assert "[target_refused]" in failure(jumpd, net.targets[0].address, 81)
    assert jumpd.wait_cause("target_refused")["duration_seconds"] < 1


def test_a_port_that_a_firewall_refuses_with_no_route_fails_at_once_despite_resume(lab):
    net = lab.network()
    net.bastions[0].host.ip(f"route add unreachable {net.targets[0].address}")
    jumpd = lab.jumpd(route(net.bastions[0]) + 'resume = "90s"\n')
    assert "No route to host" in failure(jumpd, net.targets[0].address, 81)


def test_a_first_tunnel_waits_for_a_target_that_is_off_its_network(lab):
    """Nobody answers the bastion's ARP for 3 s, and it then says "No route to host"."""
    net = lab.network()
    bastion = net.bastions[0]
    port = lab.server(echo, bastion.host, address="0.0.0.0").port
    bastion.host.ip(
        "link add lan type veth peer name void",
        *(f"link set {device} up" for device in ("lan", "void")),
        "addr add 10.99.0.1/24 dev lan",
    )
    jumpd = lab.jumpd(route(bastion) + 'resume = "90s"\n')
    client = stdio_tunnel(lab, SimpleNamespace(address="10.99.0.5", port=port), jumpd)
    assert comes_true(lambda: "No route to host" in client.said(), CONNECT_TIMEOUT)
    bastion.host.ip("addr add 10.99.0.5/32 dev lo")
    assert client.answers(CONNECT_TIMEOUT), client.said()


@slow
def test_a_tunnel_that_opens_in_its_targets_outage_gets_the_helper_there(lab):
    net = lab.network()
    server = lab.server(echo, net.targets[0].host)
    jumpd = lab.jumpd(route(net.bastions[0], resume=90, helper="target", link_idle=1))
    assert stdio_tunnel(lab, server, jumpd).working().finish() == 0
    assert comes_true(lambda: not jumpd.status()["links"], 10)
    net.last_leg().silence()
    control, during = (stdio_tunnel(lab, server, way) for way in (net.bastions[0], jumpd))
    outage(net.last_leg(), CONNECT_TIMEOUT + 2)
    assert control.answers(15) and during.answers(15), during.said()
    stdio_tunnel(lab, server, jumpd).working()
    assert [tunnel["guard"] for tunnel in jumpd.status()["tunnels"]] == ["helper"] * 2


@slow
@pytest.mark.parametrize("fault", ["link, where no helper can run", "node"])
def test_an_apply_outlasts_28_s_of_silence(lab, fault):
    net = lab.network(bastion=None if fault == "node" else NO_HELPER)
    control = lab.terraform(long_job(lab, net, "plain", net.bastions[0])).apply(wait=False)
    apply = apply_under(lab, lab.jumpd(start=False), usual_options(net), long_job(lab, net, "carried"))
    assert_both_outlast_28_s(lab, net.last_leg() if fault == "node" else net.link, control, apply)


@slow
def test_a_module_with_its_own_bastion_outlasts_an_outage_though_only_terraform_has_the_key(lab):
    net = lab.network()
    control = lab.terraform(long_job(lab, net, "plain", net.bastions[0])).apply(wait=False)
    apply = apply_under(lab, keyless_jumpd(lab), OWN_BASTION, long_job(lab, net, "carried", net.bastions[0]))
    assert_both_outlast_28_s(lab, net.link, control, apply)


@slow
def test_a_module_with_its_own_bastion_outlasts_an_outage_though_the_key_came_late(lab):
    net, nodes = lab.network(bastion={"authorized": []}), 3
    bastion, options = net.bastions[0], [*OWN_BASTION, "--identity", lab.key.path]
    apply = apply_under(lab, keyless_jumpd(lab), options, long_job(lab, net, "carried", bastion, nodes))
    apply.wait_output("auth_failed")
    control = lab.terraform(long_job(lab, net, "plain", bastion, nodes)).apply(wait=False)
    control.wait_output("Connecting to remote host")
    bastion.authorized_keys.write_text(lab.key.pub)
    assert_both_outlast_28_s(lab, net.link, control, apply, nodes)


@slow
def test_later_tunnels_get_the_helper_once_its_key_is_installed(lab):
    """A refused login is tried again after 20 s."""
    net = lab.network(bastions=0, targets=0)
    host = net.direct_target(authorized=[])
    jumpd, server = lab.jumpd(route(resume=90, helper="target")), lab.server(echo, host.host)

    def new_tunnel_has_helper():
        client = stdio_tunnel(lab, server, jumpd).working()
        guards = [tunnel["guard"] for tunnel in jumpd.status()["tunnels"]]
        client.finish()
        return "helper" in guards

    assert not new_tunnel_has_helper()
    host.authorized_keys.write_text(lab.key.pub)
    assert comes_true(new_tunnel_has_helper, 20 + CONNECT_TIMEOUT)


@pytest.mark.parametrize("silent", ["link with no helper", "direct target", "target behind a bastion"])
def test_a_silence_past_dead_after_is_held_shown_and_announced(lab, silent):
    net = lab.network(bastion=NO_HELPER if silent == "link with no helper" else None)
    target, hops = (net.direct_target(), []) if silent == "direct target" else (net.targets[0], net.bastions)
    link = net.last_leg() if silent == "target behind a bastion" else net.link
    jumpd = lab.jumpd(route(*hops, dead_after=2) + 'resume = "90s"\n')
    control, client = (remote_cat(lab, target, way).working() for way in (hops, jumpd))
    link.silence()
    time.sleep(5)
    states = tunnel_states(jumpd)
    link.restore()
    control.working()
    seen = {
        "states": states,
        "lives": client.answers(),
        "announced": "holding the tunnel for up to" in client.said(),
        "resumed": comes_true(lambda: "resumed" in client.said(), 5),
    }
    assert seen == {"states": ["held"], "lives": True, "announced": True, "resumed": True}, client.said()


@slow
def test_a_sleep_longer_than_resume_is_no_outage_if_the_connection_survives(lab):
    net = lab.network()
    target, config = net.targets[0], route(net.bastions[0])
    controls = [remote_cat(lab, target, way).working() for way in (net.bastions[0], lab.jumpd(config))]
    client = remote_cat(lab, target, lab.jumpd(config), connect_options=["--resume", "30s"]).working()
    net.sleep_client(45)
    for control in controls:
        control.working()
    assert client.answers(30), client.said()


def delays_after_43_s_of_silence(links, polls, period):
    """Run each poll once a period. For each, the seconds from the links' return until it first succeeds."""

    def first_success(poll):
        while (began := time.monotonic()) < give_up_at and not poll():
            time.sleep(max(0, began + period - time.monotonic()))
        return time.monotonic()

    assert all(poll() for poll in polls)
    give_up_at = time.monotonic() + 43 + 40
    with ThreadPoolExecutor(len(polls)) as threads:
        for link in links:
            link.silence()
        successes = [threads.submit(first_success, poll) for poll in polls]
        time.sleep(43)
        for link in links:
            link.restore()
        returned = time.monotonic()
        return [success.result() - returned for success in successes]


@slow
def test_a_polled_port_answers_within_2_s_of_its_return(lab):
    net = lab.network()
    server, jumpd = lab.server(echo, net.targets[0].host, 80), lab.jumpd(route(net.bastions[0]))

    def poll(port):
        with suppress(OSError), net.client.connect("127.0.0.1", port) as sock:
            return carries(sock, 1)

    polls = [partial(poll, local_forward(lab, server, way)) for way in (net.bastions[0], jumpd)]
    plain, carried = delays_after_43_s_of_silence([net.last_leg()], polls, period=1)
    assert plain <= 2
    assert carried <= 2


@slow
def test_a_polled_sshd_answers_within_10_s_of_its_return_and_bans_nobody(lab):
    """This sshd counts penalties for each source address, so the control has a target of its own."""
    net = lab.network(targets=2, target={"program": "sshd10"})
    ways = [net.bastions[0], lab.jumpd(route(net.bastions[0]))]

    def poll(target, through):
        return lab.ssh(target, "true", through=through, options=["-oConnectTimeout=3"]).returncode == 0

    polls = [partial(poll, *pair) for pair in zip(net.targets, ways, strict=True)]
    plain, carried = delays_after_43_s_of_silence([net.last_leg(0), net.last_leg(1)], polls, period=3)
    assert plain <= 10
    assert "drop connection" not in net.targets[1].log()
    assert carried <= 10
