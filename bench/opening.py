"""How fast tunnels open, and how fast a run starts."""

import shlex
import subprocess
import sys
from pathlib import Path

from tests.lab import JUMPD, need, wait_for

from . import samples
from .rig import LOCAL, route_through
from .rows import compared, figure, interleave

CLIENT = Path(__file__).with_name("short_client.py")
PORT, SECONDS = 5002, 3
FORWARD, CAPTURE, RESUME = "a forward", "`--capture`", "a forward with `resume`"
SSHUTTLE = "sshuttle"


def _rates(line, ways, at_once, rounds):
    target = line.target
    target.host.spawn(
        [sys.executable, CLIENT, target.address, PORT], stdout=subprocess.PIPE
    ).stdout.readline()
    for host in (
        line.client,
        line.bastion.host,
        target.host,
    ):  # A fast sample would use up the next one's ports.
        host.sysctl("net.ipv4.tcp_max_tw_buckets", "0")
    client = [sys.executable, CLIENT]
    line.client.ip(f"route add {target.address} dev eth0")  # sshuttle redirects only what has a route.

    def sample(way):
        argv = [*client, target.address, PORT, at_once, SECONDS]
        if way == SSHUTTLE:
            ssh = shlex.join(line.bastion_ssh())
            command = [need("sshuttle"), "--method=nft", "-e", ssh, "-r", "hop0", f"{target.address}/32"]
            with line.client.spawn(command, stderr=subprocess.PIPE, text=True) as sshuttle:
                try:
                    assert any("Connected" in said for said in sshuttle.stderr)
                    wait_for(lambda: target.address in line.client.run(["nft", "list", "ruleset"]).stdout)
                    return float(line.client.run(argv, check=True).stdout)
                finally:
                    sshuttle.terminate()
        if way == CAPTURE:
            argv = [JUMPD, "run", "--capture", "routes", "--", *argv]
        else:
            argv[2:4] = "127.0.0.1", line.forward(way, target.address, PORT, "--resume=90s" * (way == RESUME))
        return float(line.client.run(argv, env=line.jumpd.env, check=True).stdout)

    return interleave(rounds, ways, sample)


def crowded(rig, rounds=5):
    taken = _rates(rig(0), [FORWARD, CAPTURE, LOCAL, SSHUTTLE], 16, rounds)
    for way, others in ((FORWARD, [LOCAL]), (CAPTURE, [LOCAL, SSHUTTLE])):
        name, beside = f"short connections, 16 at once, no delay, {way}", {one: taken[one] for one in others}
        yield compared(name, "a second", taken[way], beside, {LOCAL: ("at least", 0.6)})


def one_by_one(rig, rounds=15):
    taken = _rates(rig(50), [FORWARD, RESUME, CAPTURE, LOCAL, SSHUTTLE], 1, rounds)
    for way, others in ((FORWARD, [LOCAL]), (RESUME, [LOCAL]), (CAPTURE, [LOCAL, SSHUTTLE])):
        name, beside = f"short connections one by one, 50 ms, {way}", {one: taken[one] for one in others}
        yield compared(name, "a second", taken[way], beside, {LOCAL: ("at least", 1)})


def run_start(rig, rounds=11):
    line = rig(0)
    alone = line.lab.jumpd(route_through(line.bastion), host=line.client, start=False)
    daemons = {"with no daemon": alone, "with a daemon running": line.jumpd}
    argv = [JUMPD, "run", "--capture", "routes", "--", "true"]
    taken = interleave(rounds, list(daemons), lambda way: samples.timed(line, argv, jumpd=daemons[way]))
    for way in daemons:
        yield [f"`jumpd run --capture … -- true`, {way}", figure(taken[way], "ms"), "", "", "", ""]


MEASURES = {"crowded": crowded, "one_by_one": one_by_one, "run_start": run_start}
