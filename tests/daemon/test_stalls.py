"""Nothing that one client does stalls another, and a stalled daemon hangs nobody."""

import os
import signal
import subprocess
import sys

import pytest

from jumpd.control.client import ANSWER_WITHIN, MISSED_PINGS
from tests.lab import JUMPD, echoes, read_all, wait_for
from tests.lab.daemon import but_for_host_keys
from tests.lab.site import PIPES, Site
from tests.scenes import answers, flood, seconds_to_exit, shell

# What pv(1) does, into a socket whose reader has paused.
SPLICE = """
import os, socket
with socket.create_server(("127.0.0.1", 0)) as server:
    sock = socket.create_connection(server.getsockname())
    while True:
        print(os.splice(0, sock.fileno(), 1 << 20), flush=True)
"""


def test_a_client_that_sleeps_in_splice_stalls_no_other_tunnel(lab):
    site, source = Site(lab), lab.server(flood)
    other = site.tunnel()
    line = f'sleep 600 | {JUMPD} connect 127.0.0.1 {source.port} | {sys.executable} -c "$0" >{lab.dir}/moved'
    lab.local.spawn(["sh", "-c", line, SPLICE], env=site.jumpd.env)
    sizes = []

    def has_stopped():
        sizes.append(max(one["bytes_down"] for one in site.jumpd.status()["tunnels"]))
        return sizes[-1] > 1 << 20 and sizes[-3:] == sizes[-1:] * 3

    wait_for(has_stopped, 30, "the download to stall")
    assert echoes(other.sock) and site.tunnel()


def test_under_a_stopped_daemon_ssh_ends_or_goes_its_own_way(lab):
    site, target = Site(lab), lab.sshd()
    jumpd, config = site.jumpd, lab.ssh_config(target, site.bastion)
    config.write_text(jumpd.run("setup", "ssh", check=True).stdout + config.read_text())
    os.kill(jumpd.pid, signal.SIGSTOP)
    routed = lab.ssh(target, "echo through", through=jumpd, wait=False)
    adopted = lab.local.spawn(["ssh", "-F", config, target.address, "echo through"], env=jumpd.env, **PIPES)
    assert max(seconds_to_exit(routed, adopted)) < ANSWER_WITHIN + 10
    assert routed.returncode == 255 and f"kill -CONT {jumpd.pid}" in routed.stderr.read()
    assert adopted.stdout.read() == "through\n" and "to plain ssh" in adopted.stderr.read()


@pytest.mark.slow
def test_open_tunnels_outlast_a_pause_of_the_daemon_and_end_if_it_goes_on(lab):
    site, target = Site(lab), lab.sshd()
    jumpd, bound = site.jumpd, (MISSED_PINGS + 1) * ANSWER_WITHIN
    ssh, stream = shell(lab, target, jumpd), site.tunnel()
    piped = jumpd.spawn("connect", "127.0.0.1", site.echo.port, stdin=subprocess.PIPE, **PIPES)
    wait_for(lambda: [one["state"] for one in jumpd.status()["tunnels"]] == ["open"] * 3)
    os.kill(jumpd.pid, signal.SIGSTOP)
    with pytest.raises(subprocess.TimeoutExpired):
        ssh.wait(bound / 2)
    os.kill(jumpd.pid, signal.SIGCONT)
    assert answers(ssh) and echoes(stream.sock)
    os.kill(jumpd.pid, signal.SIGSTOP)
    assert max(seconds_to_exit(ssh, stream.process, piped, timeout=2 * bound)) < bound + 10
    assert (ssh.returncode, read_all(stream.sock), piped.stdout.read()) == (255, b"", "")
    assert "has not answered for 60 s" in but_for_host_keys(ssh.stderr.read())
    os.kill(jumpd.pid, signal.SIGCONT)
    wait_for(lambda: len(jumpd.why()) == 3, what="the records")
    assert [record["cause"] for record in jumpd.why()] == ["daemon_died"] * 3


@pytest.mark.slow
def test_a_run_ends_its_own_daemon_if_that_stalls(lab):
    site = Site(lab, start=False)
    client = f"import socket; socket.create_connection(('127.0.0.1', {site.echo.port})).recv(1)"
    run = site.jumpd.spawn("run", "--capture", "127.0.0.1", "--", sys.executable, "-c", client, **PIPES)
    wait_for(lambda: site.jumpd.events("tunnel_opened"), 30, "the tunnel")
    os.kill(site.jumpd.events("ready")[0]["pid"], signal.SIGSTOP)
    assert run.wait((MISSED_PINGS + 3) * ANSWER_WITHIN) == 1
    assert "ConnectionResetError" in run.stderr.read()
