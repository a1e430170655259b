"""Libraries that read ssh_config themselves work with the block as they did without it."""

import sys

import pytest

from tests.lab import need

PARAMIKO = """
import paramiko, sys
host = paramiko.SSHConfig.from_path(sys.argv[1]).lookup(sys.argv[2])
client = paramiko.SSHClient()
client.load_host_keys(host["userknownhostsfile"])
sock = paramiko.ProxyCommand(host["proxycommand"]) if "proxycommand" in host else None
keys = {"key_filename": host["identityfile"], "allow_agent": False, "look_for_keys": False}
client.connect(host["hostname"], int(host["port"]), sock=sock, **keys)
print(client.exec_command("echo $WHO")[1].read().decode())
"""
FABRIC = """
import fabric, sys
keys = {"allow_agent": False, "look_for_keys": False}
config = fabric.Config(runtime_ssh_path=sys.argv[1], overrides={"connect_kwargs": keys})
fabric.Connection(sys.argv[2], config=config).run("echo $WHO", in_stream=False)
"""
# The SDK reads only $HOME/.ssh, and its adapter connects as it is made.
DOCKER = """
import docker.transport, sys
adapter = docker.transport.SSHHTTPAdapter("ssh://" + sys.argv[2])
print(adapter.ssh_client.exec_command("echo $WHO")[1].read().decode())
"""
READERS = {"paramiko": (PARAMIKO, None), "Fabric": (FABRIC, "fabric"), "Docker": (DOCKER, "docker-sdk")}


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.slow_except("paramiko")
def test_it_reaches_each_host_with_the_block_as_without(shared, reader):
    (script, libraries), estate = READERS[reader], shared.reset("")
    home, command = estate.lab.folder("home"), f"ProxyCommand ssh -F {estate.file} -W %h:%p b2"
    (home / ".ssh").mkdir()
    (home / ".ssh/config").symlink_to(estate.file)
    (home / ".ssh/known_hosts").symlink_to(estate.dir / "known_hosts")
    env = estate.jumpd.env | {"HOME": home} | ({"PYTHONPATH": need(libraries)} if libraries else {})
    wildcard = f"Host *.short\nHostName localhost\nPort {estate.servers['db'].port}\n{command}\n"
    with (estate.dir / "known_hosts").open("a") as file:
        file.write(estate.servers["db"].known_hosts.replace("127.0.0.1", "localhost"))
    estate.write(wildcard, block=False)
    block, plain = estate.jumpd.run("setup", "ssh", check=True).stdout, estate.file.read_text()

    def reached():
        trips = {}
        for host in ("near", "old", "piped", "db.short"):
            said, legs = estate.observe([sys.executable, "-c", script, estate.file, host], env=env)
            trips[host] = said, {leg for leg in legs if ">" in leg}, estate.routes
        return trips

    control = reached()
    estate.file.write_text(block + plain)
    carried = reached()
    assert {host: trip[:2] for host, trip in carried.items()} == {
        host: trip[:2] for host, trip in control.items()
    }
    assert [trip[2] for trip in carried.values()] == [[], ["b3"], [], ["b2"]]
