"""The ways into the daemon. Each gives a socket to the lane's target, and the process behind it, if any."""

import socket
from subprocess import PIPE

from tests.lab import JUMPD

from .world import BANNER, HANG


def _on_socket(world, argv):
    ours, theirs = socket.socketpair()
    with theirs:
        streams = {"stdin": theirs, "stdout": theirs, "stderr": PIPE, "text": True}
        return ours, world.network.client.spawn(argv, env=world.jumpd.env, **streams)


def connect(world, lane, route, *options):
    return _on_socket(world, [JUMPD, "connect", "--via", route, *options, *lane.target.split(":")])


def fdpass(world, lane, route):
    sock, process = connect(world, lane, route, "--fdpass")
    sock.settimeout(HANG)
    if passed := socket.recv_fds(sock, 1, 1)[1]:
        sock.close()
        sock = socket.socket(fileno=passed[0])
    return sock, process


def listener(world, lane, route):
    hop = world.jumpd.listener(f"via={route}")
    return _on_socket(world, world.lab.ssh_argv(hop, options=["-W", lane.target]))


def forward(world, lane, route):
    return world.network.client.connect("127.0.0.1", lane.forward), None


def _ssh(world, lane, **way):
    return _on_socket(world, world.lab.ssh_argv(lane.server, f"echo {BANNER.decode().strip()}; cat", **way))


def ssh(world, lane, route):
    return _ssh(world, lane, through=world.jumpd, connect_options=["--via", route])


def ssh_fdpass(world, lane, route):
    return _ssh(world, lane, through=world.jumpd, connect_options=["--via", route, "--fdpass"])


def ssh_jump(world, lane, route):
    return _ssh(world, lane, through=world.jumpd.listener(f"via={route}"))


def entries_for(lane):
    return [connect, fdpass, listener, forward] if lane.forward else [ssh, ssh_fdpass, ssh_jump]
