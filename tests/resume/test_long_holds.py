"""What a hold of hours meets: cleaners, expiring logins, sleep, and hosts with no bastion."""

import json
import re
import shlex
import shutil
import time

import pytest

from tests.lab import echo, echoes, keygen, wait_for
from tests.lab.sleep import asleep
from tests.lab.terminal import at_terminal
from tests.lab.trips import bastion, certify
from tests.scenes import answers, cuts, echo_tunnel, route, shell, tunnel

ON_TARGET = ["--via", "direct", "--helper", "target", "--resume", "8h"]
WHAT_TO_ADD = 'add helper = "target" or --helper target'


def wait_event(jumpd, name, count=1):
    wait_for(lambda: len(jumpd.events(name)) >= count, 40, name)
    return jumpd.events(name)[count - 1]


@pytest.mark.parametrize("taken", [pytest.param("socket", marks=pytest.mark.slow), "folder"])
def test_a_hold_outlives_a_tmp_cleaner(lab, taken):
    sshd = lab.sshd()
    cable = lab.proxy(sshd)
    jumpd = lab.jumpd(route(cable, resume="8h"))
    stream = echo_tunnel(lab, jumpd)
    [folder] = sshd.tmp.glob("jumpd-*")
    shutil.rmtree(folder) if taken == "folder" else (folder / "socket").unlink()
    cable.reset()
    assert echoes(stream.sock)
    assert folder.stat().st_mode & 0o777 == 0o700
    assert sshd.logins() == 2 and cuts(jumpd) == []


def test_a_hold_outlives_a_certificate_that_expires_and_is_renewed(lab):
    authority, key = keygen(lab.dir / "ca"), keygen(lab.dir / "mine")
    sshd = lab.sshd(config=f"TrustedUserCAKeys {authority.pub_path}", authorized=[])
    certify(authority, key, "-n", lab.user, "-V", "-1h:+1h")
    cable = lab.proxy(sshd)
    jumpd = lab.jumpd(bastion(cable, identity_files=key.path))
    stream = echo_tunnel(lab, jumpd, "--via", "b", "--resume", "8h")
    certify(authority, key, "-n", lab.user, "-V", "-2h:-1h")
    cable.reset()
    assert wait_event(jumpd, "dial_failed")["cause"] == "auth_failed"
    assert "certificate" in wait_event(jumpd, "tunnel_login_needed")["message"]
    certify(authority, key, "-n", lab.user, "-V", "-1h:+1h")
    assert echoes(stream.sock)
    assert len(jumpd.events("dial_failed")) == 1 and cuts(jumpd) == []


@pytest.mark.parametrize("host", ["bastion", "direct", "target behind a bastion"])
@pytest.mark.lengthy
def test_a_second_factor_is_given_again_with_the_command_that_the_notice_names(lab, host):
    net = lab.network(**{"bastion" if host == "bastion" else "target": {"second_factor": True}})
    asking = {"bastion": net.bastions[0], "target behind a bastion": net.targets[0]}.get(host)
    asking = asking or net.direct_target(second_factor=True)
    target = net.targets[0] if host == "bastion" else asking
    hops = [] if host == "direct" else net.bastions
    jumpd = lab.jumpd(route(*hops, resume="8h", helper="bastion" if host == "bastion" else "target"))
    server = lab.server(echo, target.host)
    client = at_terminal(lab, jumpd, "connect", server.address, str(server.port))
    client.answer("Password: ", asking.code)
    wait_event(jumpd, "tunnel_opened")

    for count, fault in enumerate([net.link.reset, net.change_client_address], 1):
        fault()
        command = re.search("`jumpd (.*)`", wait_event(jumpd, "tunnel_login_needed", count)["message"])[1]
        terminal = at_terminal(lab, jumpd, *shlex.split(command))
        terminal.answer("Password: ", asking.code)
        assert terminal.finish()[0] == 0
        wait_event(jumpd, "tunnel_resumed", count)
    status, echoed, said = client.finish("ping")
    assert (status, echoed) == (0, "ping") and "jumpd login" in said
    assert asking.logins() == 3


@pytest.mark.lengthy
def test_a_sleep_counts_in_ages_and_one_past_the_helpers_hold_names_resume(lab):
    net = lab.network()
    jumpd = lab.jumpd(route(net.bastions[0], dead_after=2))
    long, short = (
        echo_tunnel(lab, jumpd, "--resume", hold, host=net.targets[0].host) for hold in ("8h", "2s")
    )
    with asleep(net.client, net.link):
        net.link.drop_flows()
        net.bastions[0].host.abort_connections("dst", net.link.address)
        time.sleep(2 + 15 + 1)  # The helper keeps a tunnel for 15 s more than its hold.
    status, said = short.finish(10)
    assert status == 1 and "cut [resume_failed]" in said and "`resume`" in said and "reboot" not in said, said
    assert echoes(long.sock)
    [open_] = jumpd.status()["tunnels"]
    assert open_["age_seconds"] > 6 and open_["held_seconds"] > 6
    assert jumpd.wait_cause("resume_failed")["duration_seconds"] > 6
    assert float(re.search(r"after (\S+) s", wait_event(jumpd, "tunnel_resumed")["message"])[1]) >= 6


def test_a_crowd_of_held_tunnels_shares_a_log_line_that_names_each(lab):
    cable = lab.proxy(lab.sshd())
    jumpd, server = lab.jumpd(route(cable, resume="8h")), lab.server(echo)
    port = json.loads(jumpd.run("forward", "--json", server.address, server.port, check=True).stdout)["port"]
    socks = [lab.local.connect("127.0.0.1", port) for _ in range(60)]
    assert all(map(echoes, socks))
    cable.reset()
    listed = wait_event(jumpd, "more_tunnels_held")["tunnels"]
    alone = [event["tunnel"] for event in jumpd.events("tunnel_held")]
    assert len(alone) == 20 and sorted(alone + listed) == sorted(
        one["id"] for one in jumpd.status()["tunnels"]
    )
    assert all(map(echoes, socks))
    for sock in socks:
        sock.close()


def test_a_direct_host_is_logged_in_to_only_when_asked_and_resume_alone_says_what_to_add(lab):
    net = lab.network(bastions=0, targets=0)
    host = net.direct_target()
    jumpd, server = lab.jumpd(route(resume="8h")), lab.server(echo, host.host)
    said = [jumpd.run("connect", server.address, server.port, input="ping", check=True) for _ in range(2)]
    assert [(done.stdout, done.stderr.count(WHAT_TO_ADD)) for done in said] == [("ping", 1), ("ping", 0)]
    for command in (["check"], ["doctor"], ["doctor", server.address, server.port]):
        done = jumpd.run(*command, check=True)
        assert (done.stdout + done.stderr).count(WHAT_TO_ADD) == 1, done
    jumpd.run("connect", "--helper", "bastion", server.address, server.port, input="ping", check=True)
    assert net.client.address not in host.log()

    asked = tunnel(jumpd, server, "--helper", "target", "--target-user", lab.user)
    assert echoes(asked.sock) and host.logins() == 1
    net.change_client_address()
    assert echoes(asked.sock) and host.logins() == 2


def test_a_refused_login_on_a_direct_host_names_the_user_and_leaves_a_plain_tunnel(lab):
    net = lab.network(bastions=0, targets=0)
    host = net.direct_target()
    jumpd = lab.jumpd()
    client = shell(lab, host, jumpd, connect_options=[*ON_TARGET, "--target-user", "nosuchuser"])
    assert answers(client) and "nosuchuser" in host.log()
    said = client.communicate(timeout=10)[1]
    assert "can't resume" in said and "auth_failed" in said
