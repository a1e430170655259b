"""What sharing one link costs: under loss, beside bulk data, and over a long round trip."""

from functools import partial

from . import samples
from .rig import CIPHER, CONGESTION, CONNECT, JUMP, MASTER, RESUME, route_through
from .rows import compared, interleave

UPLOADS, LOSS = 8, 0.005
LINKS = {"`links = 8`": "links = 8\n", "one link": ""}


def loss(rig, rounds=3):
    lossy = rig(50, "cubic")
    for way in (JUMP, CONNECT):
        lossy.argv(way, "true")
    lossy.network.link.lose(LOSS)

    def sample(way):
        if way == JUMP:
            return samples.uploads(lossy, JUMP, UPLOADS, None)
        jumpd = lossy.new_daemon(LINKS[way])
        try:
            return samples.uploads(lossy, CONNECT, UPLOADS, jumpd)
        finally:
            jumpd.stop()

    taken = interleave(rounds, [JUMP, *LINKS], sample)
    for way, config in LINKS.items():
        name = f"eight uploads at once, 0.5% loss, {lossy.label}, {way}"
        targets = {JUMP: ("at least", 0.9)} if "links" in config else {}
        yield compared(name, "MB/s", taken[way], {JUMP: taken[JUMP]}, targets)


def echo(rig, rounds=3):
    for congestion in CONGESTION:
        for direction, bulk in (("up", "an upload"), ("down", "a download")):
            slow = rig(50, congestion)
            in_depth = (congestion, direction) == ("bbr", "up")
            ways = [CONNECT, JUMP, MASTER, RESUME] if in_depth else [CONNECT, JUMP]
            taken = interleave(rounds, ways, partial(samples.echo, slow, direction=direction))
            beside = f"{bulk} at 10 Mbit/s, {slow.label}"
            name = f"echo, 90th percentile, beside {beside}"
            yield _row(name, "ms", taken, 90, {JUMP: ("at most", 1.5)})
            if in_depth:
                # The helper's session makes the bastion's sshd turn Nagle's algorithm off.
                yield _row(f"the same with {RESUME}", "ms", taken, 90, {}, ours=RESUME)
                name = f"echo, 99th percentile, beside {beside}"
                yield _row(name, "ms", taken, 99, {MASTER: ("at most", 1)})
            yield _row(f"meanwhile, the {direction}load", "MB/s", taken, "rate", {})


def _row(name, unit, taken, key, targets, ours=CONNECT):
    values = {way: [sample[key] for sample in taken[way]] for way in taken}
    others = {way: values[way] for way in (JUMP, MASTER) if way in values}
    return compared(name, unit, values[ours], others, targets)


def far(rig, rounds=2):
    """One connection moves at most its sender's socket buffer in each round trip, 4 MiB on a stock Linux."""
    distant = rig(150, "cubic")
    server = distant.lab.server(_zeros, host=distant.target.host)
    for mebibytes in (4, 32):
        distant.bastion.host.sysctl("net.ipv4.tcp_wmem", f"4096 16384 {mebibytes << 20}")
        taken = interleave(rounds, [CONNECT, JUMP], partial(samples.plain_download, distant, server=server))
        name = f"plain TCP download, {distant.label}, the bastion's `tcp_wmem` at {mebibytes} MiB"
        other = "ssh -W"
        yield compared(name, "MB/s", taken[CONNECT], {other: taken[JUMP]}, {other: ("at least", 3)})


def by_ssh(rig, rounds=5):
    """A link that an `ssh` master of jumpd's has logged in to."""
    for delay in (0, 50):
        line = rig(delay)
        (config := line.lab.folder("ssh") / "config").write_text(
            f"Ciphers {CIPHER}\nIdentityFile {line.lab.key.path}\nUserKnownHostsFile {config.parent}/hosts\n"
        )
        top = f'login = "ssh"\nssh_config = "{config}"\n'
        jumpd = line.lab.jumpd(top + route_through(line.bastion), host=line.client)
        for direction, handler in (("up", _drain), ("down", _zeros)):
            server = line.lab.server(handler, host=line.target.host)
            sample = partial(samples.plain_bulk, line, direction=direction, server=server, jumpd=jumpd)
            taken = interleave(rounds, [CONNECT, JUMP], sample)
            name, other = f"plain TCP {direction}load on a link that ssh made, {line.label}", "ssh -W"
            yield compared(name, "MB/s", taken[CONNECT], {other: taken[JUMP]}, {other: ("at least", 0.7)})


def _drain(sock):
    block = bytearray(1 << 20)
    while sock.recv_into(block):
        pass


def _zeros(sock):
    block = bytes(1 << 20)
    while True:
        sock.sendall(block)


MEASURES = {"loss": loss, "echo": echo, "far": far, "by_ssh": by_ssh}
