"""An alias works wherever a host does, and is what `status` and `why` show."""

import json

import pytest

from tests.cli.test_doctor import steps
from tests.lab import echo, echoes, wait_for
from tests.lab.controls import UserConfig
from tests.lab.netcat import COMMAND as NETCAT
from tests.links.test_redials import alias


@pytest.fixture
def user(lab):
    net = lab.network()
    inside = net.targets[0]
    hosts = [
        alias("gw", net.bastions[0]),
        alias("App", inside, "ProxyJump gw"),
        alias("piped", inside, f"ProxyCommand {NETCAT} %h %p"),
        alias("by-hand", inside, f"ProxyCommand {lab.jumpd(start=False).program} connect --via gw %h %p"),
        f"Host 10.201.*\nProxyCommand ssh -F {lab.dir}/same -W %h:%p gw\n",
    ]
    user = UserConfig(lab, "".join(hosts), *net.bastions, inside)
    (lab.dir / "same").symlink_to(user.adopted)
    user.net, user.server = net, lab.server(echo, inside.host, 7003)
    return user


@pytest.mark.parametrize("name", ["App", "by-hand"])
def test_status_and_why_show_it_and_why_finds_it(user, name):
    jumpd, target = user.jumpd, f"{user.net.targets[0].address}:22"
    user.add_block()
    client = user.cat(user.adopted, name).working()
    assert [(one["alias"], one["target"]) for one in jumpd.status()["tunnels"]] == [(name, target)]
    assert f"{name} ({target})" in jumpd.run("status").stdout
    client.finish()
    wait_for(jumpd.why)
    assert f"{name} ({target})" in jumpd.run("why", name).stdout
    assert json.loads(jumpd.run("why", "piped", "--json").stdout)["tunnels"] == []


@pytest.mark.parametrize("name", ["App", "by-hand", "10.201.0.11"])
def test_a_forward_goes_to_its_hostname_by_its_way(user, name):
    port = json.loads(user.jumpd.run("forward", "--json", name, "7003", check=True).stdout)["port"]
    assert user.jumpd.status()["forwards"][0]["route"] == "gw"
    with user.net.client.connect("127.0.0.1", port) as sock:
        assert echoes(sock)
        assert [one["alias"] for one in user.jumpd.status()["tunnels"]] == [None if name[0] == "1" else name]


def test_connect_takes_its_hostname_its_port_and_its_way(user):
    assert echoes(user.jumpd.connect("App", 7003).sock)
    assert user.jumpd.run("connect", "App", input="SSH-2.0-test\r\n", errors="replace").stdout.startswith(
        "SSH-2.0-"
    )
    # A tunnel that was asked for by the address is found by the alias too.
    assert user.jumpd.run("connect", "--via", "gw", "10.201.0.11", "7003", input="x").stdout == "x"
    assert len(json.loads(user.jumpd.run("why", "App:7003", "--json").stdout)["tunnels"]) == 1


def test_a_hostname_that_is_an_alias_too_is_not_looked_up_twice(user):
    """paramiko would run `jumpd connect --via gw %h %p` for `first`, and mean the bastion's own `App`."""
    user.adopted.write_text(f"Host first\nHostName App\n{user.plain.read_text()}")
    assert "[target_unreachable]" in user.jumpd.connect("App", 7003, "--via", "gw").finish(30)[1]


def test_a_forward_to_a_host_that_only_ssh_can_reach_is_refused(user):
    done = user.jumpd.run("forward", "piped", "7003")
    assert (done.returncode, "Only ssh can reach piped" in done.stderr) == (2, True)
    assert user.jumpd.status()["forwards"] == []


@pytest.mark.parametrize(
    ("name", "why"),
    [("gw", "it has no bastion"), ("piped", "not a plain `ssh -W`"), ("App", "jumpd setup ssh --install")],
)
def test_doctor_says_that_a_host_is_left_to_ssh_and_why(user, name, why):
    done = user.jumpd.run("doctor", name, check=True)
    assert any("left to ssh" in text and why in text for result, _, text in steps(done) if result == "note")
    assert "set resume" not in done.stdout


def test_why_leaves_out_the_same_address_by_another_way(user):
    user.jumpd.connect("10.201.0.11", 7003, "--via", "direct").finish(30)
    assert [
        len(json.loads(user.jumpd.run("why", name, "--json").stdout)["tunnels"])
        for name in ("10.201.0.11", "App")
    ] == [1, 0]
