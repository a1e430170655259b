"""What sharing one link costs: under loss, beside bulk data, and over a long round trip."""

import subprocess
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

from tests.lab import echo as echoing
from tests.lab import echoes

from . import samples
from .rig import CIPHER, CONNECT, JUMP, LOCAL, MASTER, RESUME, Rig, route_through
from .rows import compared, interleave, side_by_side

LOSS, IDLE = 0.005, 300
# For so many uploads and such a setting, the least share of what as many `ssh -J` move.
LOSS_TARGETS = {4: {"": 0.9}, 8: {"": 0.5, "links = 8": 0.9}}
ONE_LINK = "one link"


def loss(_, rounds=21):
    def prepare(lab, case):
        (count, setting), line = case, Rig(lab, 50, "cubic")
        way = JUMP if setting == JUMP else CONNECT
        line.argv(way, "true")
        # The daemon is a new one, so its links are made under loss, as ssh's are.
        jumpd = None if way == JUMP else line.new_daemon(setting + "\n")
        line.network.link.lose(LOSS)
        return partial(samples.uploads, line, way, count, jumpd)

    cases = [(count, setting) for count, targets in LOSS_TARGETS.items() for setting in (JUMP, *targets)]
    taken = side_by_side(rounds, cases, prepare)
    for count, targets in LOSS_TARGETS.items():
        for setting, least in targets.items():
            name = f"{count} uploads at once, 0.5% loss, 50 ms, cubic, {setting or 'default settings'}"
            ours, theirs = taken[count, setting], taken[count, JUMP]
            yield compared(name, "MB/s", ours, {JUMP: theirs}, {JUMP: ("at least", least)})


def echo(congestion, _, rounds):
    def prepare(direction, lab, way):
        line = Rig(lab, 50, congestion)
        if way == ONE_LINK:
            way, line.jumpd = CONNECT, line.new_daemon("links = 1\n")
        line.argv(way, "true")
        return partial(samples.echo, line, way, direction)

    for direction, bulk in (("up", "an upload"), ("down", "a download")):
        taken = side_by_side(rounds, [CONNECT, JUMP], partial(prepare, direction), 3)
        name = f"echo, 90th percentile, beside {bulk} at 10 Mbit/s, 50 ms, {congestion}"
        yield _row(name, "ms", taken, 90, {JUMP: ("at most", 1.2)})
        # On one link the queue sets the time, so it varies little.
        taken = side_by_side(3, [ONE_LINK, MASTER], partial(prepare, direction), 3)
        yield _row(f"the same on {ONE_LINK}", "ms", taken, 90, {MASTER: ("under", 1)}, ours=ONE_LINK)
        yield _row(f"meanwhile, the {direction}load on {ONE_LINK}", "MB/s", taken, "rate", {}, ONE_LINK)


def _beside_local(name, taken):
    return compared(name, "MB/s", taken[CONNECT], {LOCAL: taken[LOCAL]}, {LOCAL: ("at least", 0.9)})


def _dial(line, way, server, option=""):
    return line.client.connect("127.0.0.1", line.forward(way, server.address, server.port, option))


def _servers(line):
    return (line.lab.server(handler, host=line.target.host) for handler in (_zeros, echoing))


def _download_beside_typing(obstacle, lab, way):
    """Both tunnels are on one link, as they are under `ssh -L`."""
    line = Rig(lab, 50, "cubic")
    line.jumpd = line.new_daemon("links = 1\n")
    source, mirror = _servers(line)
    line.forward(way, source.address, source.port)
    typist = _dial(line, way, mirror)
    assert echoes(typist)
    obstacle(line)

    def sample():
        with ThreadPoolExecutor(1) as thread:
            rate = thread.submit(samples.download, line, _dial(line, way, source), 10, 20)
            while not wait([rate], 1 / 3).done:
                typist.sendall(bytes(40))
            return rate.result()

    return sample


def contended(_, rounds=30):
    def another_download(line):
        line.network.link.limit(samples.SLOW_LINK)
        other = line.lab.server(_zeros, host=line.bastion.host, address=line.bastion.address)
        with line.client.connect(other.address, other.port) as sock:
            sock.settimeout(None)
            line.client.spawn(["cat"], stdin=sock, stdout=subprocess.DEVNULL)

    taken = side_by_side(rounds, [CONNECT, LOCAL], partial(_download_beside_typing, another_download), 5)
    yield _beside_local("a download beside typing and another program's download, 10 Mbit/s", taken)


def longer_path(_, rounds=5):
    prepare = partial(_download_beside_typing, lambda line: line.network.link.delay(150))
    name = "a download beside typing, after the round trip has gone from 50 to 150 ms"
    yield _beside_local(name, side_by_side(rounds, [CONNECT, LOCAL], prepare))


def beside_idle(rig, rounds=3):
    line = rig(80)
    source, mirror = _servers(line)
    idle = [_dial(line, way, mirror, "--resume=90s") for way in (CONNECT, LOCAL) for _ in range(IDLE)]
    assert all(ThreadPoolExecutor(32).map(echoes, idle))
    taken = interleave(
        rounds, [CONNECT, LOCAL], lambda way: samples.download(line, _dial(line, way, source, "--resume=90s"))
    )
    yield _beside_local(f"a download with {RESUME} beside {IDLE} idle tunnels, 80 ms", taken)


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


def by_ssh(rig, rounds=9):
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


MEASURES = {
    "loss": loss,
    "echo": partial(echo, "bbr", rounds=24),
    "echo-cubic": partial(echo, "cubic", rounds=3),
    "contended": contended,
    "longer_path": longer_path,
    "beside_idle": beside_idle,
    "far": far,
    "by_ssh": by_ssh,
}
