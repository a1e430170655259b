"""What the soak does to the network and to the daemon."""

import math
import socket
import time
from contextlib import suppress
from dataclasses import dataclass, field

from .world import DEAD_AFTER

LONG_OUTAGE = DEAD_AFTER + 4
KINDS = ("short outage", "long outage", "reset", "reboot")
OPENINGS = (b"", b"SSH-2.0-garbage\r\n", b"GET /metrics HTTP/1.1\r\n", b"\0\0\0\x20op=connect\0", b"\xff" * 4)


@dataclass
class Fault:
    kind: str
    place: str
    began: float = field(default_factory=time.monotonic)
    ended: float = math.inf


def strike(world, kind, rng, faults):
    """The fault is on the list before it bites, so no tunnel is judged without it."""
    fault = Fault(kind, rng.choice(list(world.hosts if kind == "reboot" else world.links)))
    faults.append(fault)
    link = world.links[fault.place]
    if kind == "reboot":
        world.network.reboot(world.hosts[fault.place])
    elif kind == "reset":
        link.reset()
    else:
        link.silence()
        time.sleep(LONG_OUTAGE if kind == "long outage" else rng.uniform(0.2, 1))
        link.restore()
    fault.ended = time.monotonic()


def reload(world, rng):
    world.jumpd.write_config(world.config(keepalive=rng.choice([0.25, 0.4, 0.5])))
    world.jumpd.run("reload", check=True)


def restart(world, _rng):
    world.jumpd.restart()


def garbage(world, rng):
    """Noise to each of the SSH, metrics and control listeners, from clients that then stall and leave."""
    jumpd = world.jumpd
    socks = [jumpd.host.connect("127.0.0.1", port) for port in (jumpd.ssh_port, jumpd.metrics_port)]
    control = jumpd.host.socket(socket.AF_UNIX)
    control.settimeout(10)
    control.connect(str(jumpd.socket_path))
    for sock in [*socks, control]:
        with suppress(ConnectionError):
            sock.sendall(rng.choice(OPENINGS) + rng.randbytes(rng.choice([0, 3, 40, 5000, 100_000])))
    time.sleep(rng.choice([0, 0.1, 1]))
    for sock in [*socks, control]:
        sock.close()
