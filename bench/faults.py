"""What each fault does to Terraform and ssh, without jumpd and with it: `python -m bench.faults`."""

import argparse
import fcntl
import re
import subprocess
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from tests.lab import Lab, remote_exec, wait_for

from .report import hardware, table_head, table_row
from .rig import route_through

CAP = 150
SETTLE = 3
# How long the remote command stays silent once the fault is over: more than the default dead_after.
AFTERMATH = 25
RESUME = "90s"
TUNED = ["-oServerAliveInterval=5", "-oServerAliveCountMax=4"]
COLUMNS = [
    *(("Terraform", way) for way in ("alone", "with jumpd", "with resume")),
    *(("ssh", way) for way in ("alone", "tuned", "with jumpd", "with resume")),
]


class Fault(NamedTuple):
    title: str
    strike: Callable
    helper: str = "bastion"


def outage(seconds, network):
    network.link.silence()
    time.sleep(seconds)
    network.link.restore()


FAULTS = {
    **{f"outage{n}": Fault(f"outage of {n} s", partial(outage, n)) for n in (8, 30, 60)},
    "silent": Fault("link silent for good", lambda net: net.link.silence()),
    "frozen": Fault("bastion's sshd frozen", lambda net: net.bastions[0].freeze()),
    "reset": Fault("link reset", lambda net: net.link.reset()),
    "bastion": Fault("bastion reboots", lambda net: net.reboot(net.bastions[0]), helper="target"),
    "leg": Fault("last leg silent", lambda net: net.last_leg().silence()),
    "target": Fault("target reboots", lambda net: net.reboot(net.targets[0])),
}


def advised_keepalives(jumpd):
    """ssh with jumpd is set up as `jumpd setup ssh` says."""
    advice = jumpd.run("setup", "ssh", check=True).stdout
    return [f"-o{name}={value}" for name, value in re.findall(r"(?m)^\s*(ServerAlive\w+) (\d+)", advice)]


def start_client(lab, network, fault, command, program, way):
    """Returns the process, and a function that reads its output."""
    bastion, target = network.bastions[0], network.targets[0]
    config = route_through(bastion)
    if way == "with resume":
        config += f'resume = "{RESUME}"\nhelper = "{fault.helper}"\n'
        config += f'target_login = {{ user = "{lab.user}" }}\n' if fault.helper == "target" else ""
    # A daemon to each client, or one client's traffic would be evidence for another's tunnel.
    jumpd = lab.jumpd(config) if way.startswith("with") else None
    if program == "Terraform":
        hcl = remote_exec(target, command, jumpd.listener() if jumpd else bastion)
        running = lab.terraform(hcl).apply(wait=False)
        return running.process, running.output
    options = advised_keepalives(jumpd) if jumpd else TUNED if way == "tuned" else []
    path = lab.folder("output") / "ssh"
    with path.open("w") as output:
        streams = {"stdout": output, "stderr": output}
        ssh = lab.ssh(target, command, through=jumpd or bastion, options=options, wait=False, **streams)
    return ssh, path.read_text


def outcome(process, output, struck, cap):
    try:
        status = process.wait(struck + cap - time.monotonic())
    except subprocess.TimeoutExpired:
        return "hangs"
    if status == 0:
        return "survives" if "command-finished" in output() else "**false success**"
    seconds = time.monotonic() - struck
    return "under 1 s" if seconds < 1 else f"{seconds:.0f} s"


def row(fault, cap, starting):
    """Every client runs a command that is silent until we open the gate, which is a file lock."""
    with Lab() as lab, (lab.dir / "gate").open("w") as gate, ThreadPoolExecutor(len(COLUMNS)) as threads:
        fcntl.flock(gate, fcntl.LOCK_EX)
        command = f"echo command-started; flock --shared {gate.name} echo command-finished"
        with starting:
            network = lab.network()
            clients = [start_client(lab, network, fault, command, *column) for column in COLUMNS]
            wait_for(lambda: all("command-started" in output() for _, output in clients), 90, "the clients")
        time.sleep(SETTLE)
        for process, output in clients:
            assert process.poll() is None, f"a client ended before the fault:\n{output()}"
        struck = time.monotonic()
        cells = [threads.submit(outcome, *client, struck, cap) for client in clients]
        fault.strike(network)
        time.sleep(AFTERMATH)
        fcntl.flock(gate, fcntl.LOCK_UN)
        return [fault.title, *(cell.result() for cell in cells)]


def main():
    parser = argparse.ArgumentParser(prog="python -m bench.faults", description=__doc__)
    parser.add_argument("--only", metavar="NAME,...", help=f"some of: {', '.join(FAULTS)}")
    parser.add_argument("--cap", type=float, default=CAP, metavar="SECONDS", help="what counts as a hang")
    options = parser.parse_args()
    names = options.only.split(",") if options.only else FAULTS
    if unknown := set(names) - set(FAULTS):
        parser.error(f"no fault is named {', '.join(unknown)}; there are {', '.join(FAULTS)}")
    print(f"{hardware()}\n\nSeconds from the fault to failure; a hang is over {options.cap:g} s.\n")
    print(table_head(["Fault", *map(" ".join, COLUMNS)]), flush=True)
    measure = partial(row, cap=options.cap, starting=threading.Lock())
    with ThreadPoolExecutor(len(names)) as threads:
        for cells in threads.map(measure, [FAULTS[name] for name in names]):
            print(table_row(cells), flush=True)


if __name__ == "__main__":
    main()
