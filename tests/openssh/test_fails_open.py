"""Whatever is wrong with jumpd, ssh still reaches a host that has a way of its own, and says so once."""

import os
import signal

import pytest

from tests.lab.controls import Piped, UserConfig
from tests.links.test_redials import alias

MASTER = "ControlMaster auto\nControlPersist 1\nControlPath {dir}/%n"


@pytest.fixture
def user(lab):
    """`deep` is behind `app`, which is in the block too."""
    lab.client = host = lab.namespace()
    servers = {
        name: lab.sshd(host, port, env={"WHO": name})
        for port, name in enumerate(["gw", "app", "deep", "near"], 2200)
    }
    ways = {"app": ["ProxyJump gw"], "deep": ["ProxyJump app"]}
    user = UserConfig(
        lab,
        "".join(alias(name, one, *ways.get(name, ())) for name, one in servers.items()),
        *servers.values(),
    )
    user.servers = servers
    user.add_block("--resume", "8h", "--hosts", "near")
    return user


def ssh(user, *arguments):
    return user.lab.client.run(["ssh", "-F", user.adopted, *arguments, "echo $WHO"], env=user.jumpd.env)


def break_config(user):
    user.jumpd.stop()
    user.jumpd.config_path.write_text(user.jumpd.config_path.read_text() + "\nresum = 8h\n")


def mount_over(user, folders, options):
    user.jumpd.stop()
    for folder in folders:
        user.lab.client.run(["mount", "-t", "tmpfs", "-o", options, "none", folder], check=True)
        user.lab.client.run(["dd", "if=/dev/zero", f"of={folder}/filler"])


FAULTS = {
    "stalled daemon": lambda user: os.kill(user.jumpd.pid, signal.SIGSTOP),
    "broken config": break_config,
    "full disk": lambda user: mount_over(
        user, [user.jumpd.state, user.jumpd.socket_path.parent], "size=4k,nr_inodes=2,mode=700"
    ),
    "read-only state": lambda user: mount_over(user, [user.jumpd.state], "ro"),
    "limit on tunnels": lambda user: (
        user.jumpd.write_config(f'ssh_config = "{user.adopted}"\nlimits.tunnels = 1'),
        user.jumpd.run("reload", check=True),
        user.cat(user.adopted, "app").working(),
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.lengthy
def test_ssh_works_with_one_line_of_notice(user, fault):
    FAULTS[fault](user)
    master = [f"-o{line}" for line in MASTER.format(dir=user.lab.dir).splitlines()]
    for *options, host in (["app"], ["deep"], ["near"], [*master, "app"]):
        done = ssh(user, "-oConnectTimeout=6", *options, host)
        assert done.stdout == f"{host}\n", done.stderr
        assert (
            done.stderr.startswith(f"jumpd: leaving {host} to plain ssh") and done.stderr.count("\n") == 1
        ), done.stderr


def test_no_way_is_guessed_for_a_host_that_jumpd_would_have_moved(user):
    user.add_block("--via", "gw", "--hosts", "near")
    break_config(user)
    done = ssh(user, "near")
    assert (done.returncode, user.servers["near"].logins(), "JUMPD_OWN_WAY=1" in done.stderr) == (
        255,
        0,
        True,
    )


def test_with_jumpd_gone_the_hosts_outside_the_block_work(user):
    user.adopted.write_text(user.adopted.read_text().replace(user.jumpd.program, "/gone/jumpd"))
    done = ssh(user, "gw")
    assert (done.stdout, done.stderr) == ("gw\n", "")


@pytest.mark.lengthy
def test_the_users_keepalive_still_ends_a_session_that_jumpd_has_stepped_aside_from(lab):
    net = lab.network()
    hosts = alias("gw", net.bastions[0]) + alias("app", net.targets[0], "ProxyJump gw")
    user = UserConfig(
        lab, f"{hosts}Host *\nServerAliveInterval 2\nServerAliveCountMax 3", *net.bastions, *net.targets
    )
    user.add_block("--resume", "8h")
    break_config(user)
    control, client = (user.cat(file, "app").working() for file in (user.plain, user.adopted))
    idle = Piped(lab, net.client, ["ssh", "-F", user.adopted, "app", "sleep 13"], user.jumpd.env)
    assert idle.process.wait(30) == 0
    net.last_leg().silence()
    assert (control.process.wait(10), client.process.wait(5 + 5 + 2)) == (255, 255)
    assert "has not answered for 6 s" in client.said()


def test_so_it_does_if_the_daemon_serves_another_config(user):
    (other := user.lab.dir / "other.toml").touch()
    user.adopted.write_text(user.adopted.read_text().replace(str(user.jumpd.config_path), str(other)))
    done = ssh(user, "app")
    assert (done.stdout, done.stderr.count("\n")) == ("app\n", 1), done.stderr
