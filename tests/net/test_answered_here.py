"""Whether a connection of ours ends on this machine."""

import socket
import sys

import psutil
import pytest

from jumpd.net import owners
from tests.lab import need, wait_for
from tests.lab.util import free_port

# What sshuttle sets up: a connection to the other host reaches a local proxy instead.
REDIRECT = """
table ip intercept {
    chain out {
        type nat hook output priority -100;
        ip daddr 192.0.2.2 tcp dport 22 redirect to :12300
    }
}
"""
ANSWERED = """
import socket, sys
from jumpd.net import owners

with socket.create_connection((sys.argv[1], 22), 5) as sock:
    print(owners.answered_here(owners.Ends.of(sock)))
"""


@pytest.mark.parametrize("proxy_at", ["127.0.0.1", "::"])
def test_a_redirected_connection_is_answered_here_and_one_that_leaves_is_not(lab, proxy_at):
    need("nft")
    here, there = lab.namespace(), lab.namespace()
    here.ip(f"link add out type veth peer name in netns {there.pid}")
    here.ip("addr add 192.0.2.1/24 dev out", "link set out up")
    there.ip("addr add 192.0.2.2/24 dev in", "link set in up")
    there.listen(22, "192.0.2.2")
    here.listen(12300, proxy_at)
    ask = [sys.executable, "-c", ANSWERED, "192.0.2.2"]
    assert here.run(ask, check=True).stdout == "False\n"
    here.run(["nft", "-f", "-"], input=REDIRECT, check=True)
    assert here.run(ask, check=True).stdout == "True\n"


@pytest.mark.parametrize(("error", "told"), [(psutil.AccessDenied, True), (FileNotFoundError, False)])
def test_with_no_list_of_all_sockets_only_this_users_can_tell(monkeypatch, error, told):
    def refuse(_kind):
        raise error

    monkeypatch.setattr(psutil, "net_connections", refuse)
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
        server.accept()[0],
    ):
        assert owners.answered_here(owners.Ends.of(client)) is told


def test_what_is_left_of_an_earlier_connection_from_the_same_port_does_not_count():
    """The port is claimed, since the kernel would hand one of its own choice to another test meanwhile."""
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname(), 5, ("127.0.0.1", free_port())) as client,
    ):
        ends = owners.Ends.of(client)
        assert owners.answered_here(ends)
        server.accept()[0].close()
        assert client.recv(1) == b""
    wait_for(lambda: not owners.answered_here(ends), 10)
