"""jumpd's own machine lacks something: kernel counters, descriptors or a working disk."""

import cProfile
import os
import pstats
import re
import shlex
import sys
import time
from contextlib import suppress
from pathlib import Path

import pytest

from jumpd.config import load
from jumpd.core.address import Address
from jumpd.routing.plan import TunnelOptions, make_plan
from tests.lab import JUMPD, echo, echoes, wait_for
from tests.lab.trips import Trips, wait_states
from tests.scenes import echo_tunnel, route, seconds_to_exit


def serve_without(lab, missing, config):
    jumpd, wrapper = lab.jumpd(config, start=False), lab.folder("bare") / "jumpd"
    command = [sys.executable, "-P", str(Path(__file__).parents[1] / "lab/bare_kernel.py"), missing, JUMPD]
    wrapper.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    wrapper.chmod(0o755)
    jumpd.start(wrapper)
    return jumpd


@pytest.mark.parametrize("missing", ["TCP_INFO,sock_diag", pytest.param("TIOCOUTQ", marks=pytest.mark.slow)])
def test_supervision_goes_on_without_the_kernels_counters_and_doctor_says_so(lab, missing):
    sshd, server = lab.sshd(), lab.server(echo)
    jumpd = serve_without(lab, missing, route(sshd, dead_after=2))
    assert f"this system does not show {missing.split(',')[0]}, so" in jumpd.run("doctor", check=True).stdout
    host, port = jumpd.run("forward", server.address, server.port, check=True).stdout.split(":")
    forwarded = lab.local.connect(host, int(port))
    assert echoes(forwarded)
    stream, direct = echo_tunnel(lab, jumpd), echo_tunnel(lab, jumpd, "--via", "direct")
    sshd.freeze()
    assert seconds_to_exit(stream.process, timeout=10)[0] < 2 + 1
    with pytest.raises(ConnectionResetError):
        forwarded.recv(1)
    assert [record["cause"] for record in jumpd.why()] == ["bastion_silent"] * 2
    assert echoes(direct.sock)


@pytest.mark.slow
@pytest.mark.parametrize("missing", ["TCP_INFO", "TIOCOUTQ"])
def test_a_dead_direct_target_is_still_cut_without_the_kernels_counters(lab, missing):
    net = lab.network(bastions=0, targets=0)
    net.client.sysctl("net.ipv4.tcp_retries2", 4)  # The kernel gives up on data after 6 s, not 15 min.
    jumpd, host = serve_without(lab, missing, route(dead_after=4)), net.direct_target().host
    idle, busy = (echo_tunnel(lab, jumpd, host=host) for _ in range(2))
    net.link.silence()
    busy.sock.sendall(b"anyone there?")
    assert 3 < seconds_to_exit(idle.process, busy.process, timeout=20)[0] < 4 + 2
    assert [record["cause"] for record in jumpd.why()] == ["target_silent"] * 2


@pytest.mark.parametrize(
    ("pattern", "host"),
    [("10.{0}.{1}.0/24", "10.19.135.7"), ("*.site{0}-{1}.internal", "db.site19-135.internal")],
)
def test_the_last_of_5000_routes_is_found_in_a_few_calls_for_each(tmp_path, pattern, host):
    path = tmp_path / "config.toml"
    routes = (f'targets = "{pattern.format(*divmod(n, 256))}"\nvia = "gw{n}"\n' for n in range(5000))
    path.write_text("".join(f"[[routes]]\n{one}" for one in routes))
    config, none = load.load(str(path)), TunnelOptions()
    with cProfile.Profile() as profile:
        plan = make_plan(config, none, Address(host, 22), none)
    assert plan.label == "gw4999"
    assert pstats.Stats(profile).total_calls < 20 * 5000


def test_the_listener_out_of_descriptors_says_overloaded_and_never_blames_the_key(lab):
    target, jumpd = lab.sshd(), lab.jumpd()
    stream = echo_tunnel(lab, jumpd)

    def outcome_with(spare):
        jumpd.leave_descriptors(spare)
        done = lab.ssh(target, "true", through=jumpd.listener(), options=["-v"])
        if done.returncode == 0:
            return "served"
        assert "[overloaded]" in done.stderr and "Permission denied" not in done.stderr
        return "refused at its key" if "Offering public key" in done.stderr else "refused at once"

    # A descriptor that is just being closed leaves one more than was meant, so a step may need a second try.
    wait_for(lambda: outcome_with(0) == "refused at once")
    wait_for(lambda: outcome_with(1) == "refused at its key")
    assert outcome_with(8) == "served"
    assert echoes(stream.sock)


def test_a_hung_disk_under_the_history_stalls_no_tunnel_and_loses_no_record(lab):
    """A full pipe in the file's place blocks a write just as a dead NFS server does."""
    jumpd = lab.jumpd()
    trips, path = Trips(lab, jumpd), jumpd.state / "history.jsonl"
    os.mkfifo(path)
    with open(os.open(path, os.O_RDWR | os.O_NONBLOCK), "r+b", buffering=0) as disk:
        while disk.write(b"\n" * 4096):
            pass
        stream = trips.hold(None)
        for _ in range(3):
            trips.succeed(None, timeout=5)
        assert echoes(stream.sock)
        assert jumpd.metric("jumpd_tunnels_ended_total") == 3

        saved = bytearray()
        wait_for(lambda: saved.extend(disk.read(1 << 16) or b"") or saved.count(b'"finished"') == 3)

        while disk.write(b"\n" * 4096):
            pass
        stream.sock.close()
        stream.finish()
        assert jumpd.stop(timeout=5) == 0


def wake_ups(pid):
    total = 0
    for status in Path(f"/proc/{pid}/task").glob("*/status"):
        with suppress(OSError):
            total += int(re.search(r"(?m)^voluntary_ctxt_switches:\s*(\d+)", status.read_text())[1])
    return total


def test_with_no_link_and_no_tunnel_the_daemon_wakes_less_than_once_a_second(lab):
    """In a namespace, since a change to this machine's routes would rightly wake it."""
    host = lab.namespace()
    jumpd = lab.jumpd(route(lab.sshd(host), link_idle=1), host=host)
    Trips(lab, jumpd, lab.server(echo, host)).succeed(None)
    wait_states(jumpd, [])
    time.sleep(1)
    before = wake_ups(jumpd.pid)
    time.sleep(3)
    assert wake_ups(jumpd.pid) - before < 3
