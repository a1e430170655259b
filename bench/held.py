"""What held tunnels cost, and how soon data flows again after a sleep or on a new address."""

import resource
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise

from tests.lab import echo, echoes, wait_for
from tests.lab.sleep import asleep
from tests.scenes import answers, shell

from .crowd import _cpu_seconds
from .rows import interleave, limited

HELD = 500
# The window opens after what is logged once for the whole hold: the first redial, and idle links' closing.
SETTLE, WINDOW = 35, 20
# Long enough for the link to be suspect, and the tunnels held.
AWAY = 3.5


class _Crowd:
    """A fresh daemon with idle tunnels that may be held for hours."""

    def __init__(self, rig):
        self.rig, self.jumpd = rig, rig.new_daemon()
        server = rig.lab.server(echo, rig.target.host)
        self.jumpd.run("forward", "--resume", "8h", "--listen", 7, server.address, server.port, check=True)
        with ThreadPoolExecutor(16) as threads:
            self._socks = [rig.client.connect("127.0.0.1", 7, timeout=60) for _ in range(HELD)]
            assert all(threads.map(echoes, self._socks))
        self._log_before = len(self.jumpd.log())

    def all_held(self):
        return [one["state"] for one in self.jumpd.status()["tunnels"]] == ["held"] * HELD

    def logged(self, event):
        """How many tunnels the log names for this event."""
        listed = sum(len(line["tunnels"]) for line in self.jumpd.events(f"more_tunnels_{event}"))
        return len(self.jumpd.events(f"tunnel_{event}")) + listed

    def usage(self):
        """The CPU seconds of the daemon and of everything on the bastion, and the KiB logged."""
        logged = (len(self.jumpd.log()) - self._log_before) / 1024
        return _cpu_seconds(self.jumpd.pid), _cpu_seconds(*self.rig.bastion.pids()), logged

    def all_flow(self):
        for sock in self._socks:
            sock.sendall(b".")
        return all(sock.recv(1) == b"." for sock in self._socks)


def held(rig, rounds=1):
    """Two daemons at once: one's link stands but is silent, and the other's bastion refuses each redial."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    silent, refused = _Crowd(rig(50)), _Crowd(rig(0))
    crowds = {"a silent link": silent, "a bastion that refuses": refused}
    silent.rig.network.link.silence()
    refused.rig.bastion.stop_listener()
    refused.rig.network.link.reset()
    wait_for(lambda: silent.all_held() and refused.all_held(), 30, "the holds")
    time.sleep(SETTLE)
    readings = [{fault: crowd.usage() for fault, crowd in crowds.items()}]
    for _ in range(rounds):
        time.sleep(WINDOW)
        readings.append({fault: crowd.usage() for fault, crowd in crowds.items()})

    refused.rig.network.link.silence()
    refused.rig.bastion.start()
    for crowd in crowds.values():
        crowd.rig.network.change_client_address()
        crowd.rig.network.link.restore()
    assert all(crowd.all_flow() for crowd in crowds.values()), "held tunnels were cut"
    wait_for(lambda: all(crowd.logged("resumed") >= HELD for crowd in crowds.values()), what="the log")
    for fault, crowd in crowds.items():
        daemon, bastion, logged = (
            [(after - before) / WINDOW for before, after in pairwise(series)]
            for series in zip(*(reading[fault] for reading in readings), strict=True)
        )
        name = f"{HELD} tunnels held by {fault}"
        yield limited(f"{name}: share of a core", "%", [100 * share for share in daemon], 1)
        yield limited(f"{name}: share of the bastion's core", "%", [100 * share for share in bastion], 1)
        hour = [crowd.usage()[2] + 3600 * rate for rate in logged]
        yield limited(f"{name}: log of an hour, with the hold's start and end", "KiB", hour, 100)


def _wake(rig):
    """Meanwhile the NAT has forgotten the old link, so it takes a new login."""
    with asleep(rig.client, rig.network.link):
        rig.network.link.drop_flows()
        time.sleep(AWAY)
        rig.network.link.restore()
        return time.perf_counter()


def _move(rig):
    rig.network.link.silence()
    time.sleep(AWAY)
    rig.network.link.restore()
    began = time.perf_counter()
    rig.network.change_client_address()
    return began


def _seconds_to_echo(rig, direct_target, fault):
    """For an ssh through the bastion, and for one with none. A fresh daemon has its whole dial budget."""
    jumpd, resume = rig.new_daemon(), ["--resume", "8h"]
    clients = [
        shell(rig.lab, rig.target, jumpd, connect_options=resume),
        shell(rig.lab, direct_target, jumpd, connect_options=[*resume, "--via=direct", "--helper=target"]),
    ]
    began = fault(rig)

    def timed(client):
        assert answers(client), client.stderr.read()
        return time.perf_counter() - began

    with ThreadPoolExecutor() as threads:
        took = list(threads.map(timed, clients))
    for client in clients:
        client.communicate(timeout=10)
    jumpd.stop()
    return took


def resumed(rig, rounds=3):
    faults = {_wake: "waking", _move: "a new address"}
    sample = partial(_seconds_to_echo, rig(50), rig(50).network.direct_target())
    for fault, taken in interleave(rounds, list(faults), sample).items():
        for way, seconds in zip(("through a bastion", "no bastion"), zip(*taken, strict=True), strict=True):
            yield limited(f"from {faults[fault]} to an echo, {way}, 50 ms", "s", seconds, 2)


MEASURES = {"held": held, "resumed": resumed}
