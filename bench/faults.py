"""What each fault does to Terraform and ssh, without jumpd and with it: `python -m bench.faults`."""

import argparse
import fcntl
import os
import re
import select
import shlex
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
# After this long, a link's own dial no longer counts towards the dial budget.
DIAL_WINDOW = 31
# More than the windows and buffers on the way can hold.
UPLOAD = 32 << 20
TUNED = ["-oServerAliveInterval=5", "-oServerAliveCountMax=4"]
COLUMNS = [
    *(("Terraform", way) for way in ("alone", "with jumpd", "with resume")),
    *(("ssh", way) for way in ("alone", "tuned", "with jumpd", "with resume")),
]


class Fault(NamedTuple):
    title: str
    strike: Callable
    helper: str = "bastion"
    # What the clients are doing when it strikes: "waiting", "printing", "uploading" or "pausing".
    work: str = "waiting"
    delay_ms: int = 0
    # "shared" by the clients, "none", or "limited": one for each client, behind `ufw limit`.
    bastion: str = "shared"
    bastion_config: str = ""
    resume: str = RESUME
    # How long the clients have been at work when it strikes.
    settle: int = SETTLE


def silence(link, seconds):
    link.silence()
    time.sleep(seconds)
    link.restore()


def outage(seconds, network):
    silence(network.link, seconds)


def sshd_away(seconds, network):
    for bastion in network.bastions:
        bastion.stop_listener()
    network.link.reset()
    time.sleep(seconds)
    for bastion in network.bastions:
        bastion.start()


def without_bastion(title, strike):
    return Fault(f"no bastion, helper on the target: {title}", strike, helper="target", bastion="none")


FAULTS = {
    **{f"outage{n}": Fault(f"outage of {n} s", partial(outage, n)) for n in (8, 30, 60)},
    "silent": Fault("link silent for good", lambda net: net.link.silence()),
    "frozen": Fault("bastion's sshd frozen for good", lambda net: net.bastions[0].freeze()),
    "reset": Fault("link reset", lambda net: net.link.reset()),
    "bastion": Fault(
        "bastion reboots, with the helper on the target",
        lambda net: net.reboot(net.bastions[0]),
        helper="target",
    ),
    "leg": Fault("last leg silent for good", lambda net: net.last_leg().silence()),
    "target": Fault("target reboots", lambda net: net.reboot(net.targets[0])),
    "stall": Fault("one-way stall for good", lambda net: net.link.drop_large(sent=True), work="uploading"),
    "flapping": Fault("flapping for 56 s", lambda net: net.flap(8), work="printing", delay_ms=50),
    "sleep": Fault("client sleeps for 60 s", lambda net: net.sleep_client(60), work="printing"),
    "limited": Fault(
        "link reset, and a rate-limited sshd away for 5 s", partial(sshd_away, 5), bastion="limited"
    ),
    "direct60": without_bastion("outage of 60 s", partial(outage, 60)),
    "direct-address": without_bastion("new client address", lambda net: net.change_client_address()),
    # Rows start in turn and then run together. No client hangs in these, so they end while those above wait.
    "away": Fault(
        "link reset, and sshd away for 14 s (D = 30 s)",
        partial(sshd_away, 14),
        resume="30s",
        settle=DIAL_WINDOW + 1,
    ),
    "long-sleep": Fault("client sleeps for 45 s (D = 30 s)", lambda net: net.sleep_client(45), resume="30s"),
    "between": Fault("outage of 30 s between two connections", partial(outage, 30), work="pausing"),
    "no-helper": Fault(
        "outage of 28 s where the helper can't run",
        partial(outage, 28),
        bastion_config="AllowStreamLocalForwarding no",
    ),
    "leg28": Fault("target away for 28 s", lambda net: silence(net.last_leg(), 28)),
}


def advised_keepalives(jumpd):
    """ssh with jumpd is set up as `jumpd setup ssh` says."""
    advice = jumpd.run("setup", "ssh", "--hosts", "target", check=True).stdout
    settings = dict(re.findall(r"(?m)^\s*(ServerAlive\w+) (\d+)", advice))
    return [f"-o{name}={value}" for name, value in settings.items()]


class Upload:
    """A large file on its way into a pipe on the target, which is not read until the fault has struck."""

    def __init__(self, lab):
        folder = lab.folder("upload")
        self.source, self.pipe = folder / "source", folder / "pipe"
        with self.source.open("w") as file:
            file.truncate(UPLOAD)
        os.mkfifo(self.pipe)
        script = f"exec 3<{self.pipe}; echo opened; read go; cat <&3 >/dev/null"
        self._reader = lab.local.spawn(["sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def started(self):
        return bool(select.select([self._reader.stdout], [], [], 0)[0])

    def go_on(self):
        self._reader.stdin.close()


class Pause:
    """A local command between two connections, which ends a second after the fault has begun."""

    def __init__(self, lab):
        self._over = lab.folder("pause") / "over"
        self.command = f"echo pause-started; until [ -e {self._over} ]; do sleep 0.5; done; sleep 1"

    def go_on(self):
        self._over.touch()


class Client:
    def __init__(self, lab, fault, bastion, target, command, program, way):
        self.upload = Upload(lab) if fault.work == "uploading" else None
        self.pause = Pause(lab) if fault.work == "pausing" else None
        config = route_through(bastion) if bastion else '[[routes]]\ntargets = "*"\nvia = "direct"\n'
        if way == "with resume":
            config += f'resume = "{fault.resume}"\nhelper = "{fault.helper}"\n'
            config += f'target_login = {{ user = "{lab.user}" }}\n' if fault.helper == "target" else ""
        # A daemon to each client, or one client's traffic would be evidence for another's tunnel.
        jumpd = lab.jumpd(config) if way.startswith("with") else None
        if program == "Terraform":
            self._start_terraform(lab, target, command, jumpd.listener() if jumpd else bastion)
        else:
            options = advised_keepalives(jumpd) if jumpd else TUNED if way == "tuned" else []
            self._start_ssh(lab, target, command, jumpd or bastion, options)

    def _start_terraform(self, lab, target, command, through):
        first = ""
        if upload := self.upload:
            first = f'provisioner "file" {{\nsource = "{upload.source}"\ndestination = "{upload.pipe}"\n}}'
        if self.pause:
            first = 'provisioner "remote-exec" { inline = ["true"] }\n'
            first += f'provisioner "local-exec" {{ command = "{self.pause.command}" }}'
        # A connection that is made during the fault gets Terraform's own default time for its retries.
        retries = {"timeout": "5m"} if self.pause else {}
        hcl = remote_exec(target, command, through, extra_provisioners=first, **retries)
        running = lab.terraform(hcl).apply(wait=False)
        self.process, self.output = running.process, running.output

    def _start_ssh(self, lab, target, command, through, options):
        path, source = lab.folder("output") / "ssh", os.devnull
        if upload := self.upload:
            command, source = f"cat > {upload.pipe}; {command}", upload.source
        with path.open("w") as output, open(source) as stdin:
            streams = {"stdin": stdin, "stdout": output, "stderr": output}
            if self.pause:
                ssh = shlex.join(lab.ssh_argv(target, through=through, options=options))
                script = f"{ssh} true || exit; {self.pause.command}; exec {ssh} {shlex.quote(command)}"
                self.process = lab.client.spawn(["sh", "-c", script], **streams)
            else:
                self.process = lab.ssh(
                    target, command, through=through, options=options, wait=False, **streams
                )
        self.output = path.read_text

    def started(self):
        if self.pause:
            return bool(re.search(r"(?m)(^|: )pause-started$", self.output()))
        return self.upload.started() if self.upload else "command-started" in self.output()


def build_network(lab, fault):
    """Returns the network, its target, and the bastion of each column."""
    count = {"shared": 1, "none": 0, "limited": len(COLUMNS)}[fault.bastion]
    network = lab.network(
        bastions=count,
        targets=min(count, 1),
        delay_ms=fault.delay_ms,
        bastion={"config": fault.bastion_config},
    )
    if fault.bastion == "none":
        return network, network.direct_target(), [None] * len(COLUMNS)
    if fault.bastion == "shared":
        return network, network.targets[0], network.bastions * len(COLUMNS)
    for number in range(count):
        network.link_to(number).limit_connections()
    return network, network.targets[0], network.bastions


def outcome(client, struck, cap):
    try:
        status = client.process.wait(struck + cap - time.monotonic())
    except subprocess.TimeoutExpired:
        return "hangs"
    if status == 0:
        return "survives" if "command-finished" in client.output() else "**false success**"
    seconds = time.monotonic() - struck
    return "under 1 s" if seconds < 1 else f"{seconds:.0f} s"


def row(fault, cap, starting):
    """Every client runs a command that lasts until we open the gate, which is a file lock."""
    with Lab() as lab, (lab.dir / "gate").open("w") as gate, ThreadPoolExecutor(len(COLUMNS)) as threads:
        fcntl.flock(gate, fcntl.LOCK_EX)
        wait = f"flock --shared {gate.name} true"
        if fault.work == "printing":
            wait = f"until flock --shared --wait 0.5 {gate.name} true; do echo working; done"
        command = f"echo command-started; {wait} && echo command-finished"
        with starting:
            network, target, bastions = build_network(lab, fault)
            clients = [
                Client(lab, fault, bastion, target, command, *column)
                for bastion, column in zip(bastions, COLUMNS, strict=True)
            ]
            wait_for(lambda: all(client.started() for client in clients), 90, "the clients")
        time.sleep(fault.settle)
        for client in clients:
            assert client.process.poll() is None, f"a client ended before the fault:\n{client.output()}"
        struck = time.monotonic()
        outcomes = [threads.submit(outcome, client, struck, cap) for client in clients]
        for client in clients:
            if client.pause:
                client.pause.go_on()
        fault.strike(network)
        for client in clients:
            if client.upload:
                client.upload.go_on()
        time.sleep(AFTERMATH)
        fcntl.flock(gate, fcntl.LOCK_UN)
        cells = [one.result() for one in outcomes]
        for number in range(len(cells)):
            if fault.bastion == "limited" and network.link_to(number).blocked():
                cells[number] += ", **blocked**"
        return [fault.title, *cells]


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
