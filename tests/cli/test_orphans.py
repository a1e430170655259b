"""A run whose command has been stopped, and has left processes that may be cleaning up."""

import json
import os
import shlex
import signal
import sys
import threading
import time

import psutil
import pytest

from tests.lab import free_port, read_all, wait_for
from tests.lab.site import PIPES, Site

from .test_run import SENDERS, is_witnessed, leftovers

# Takes that many seconds to stop, and then needs the run's listener.
WRAPPED = """
import os, signal, socket, sys, time
def clean_up(*_):
    time.sleep(float(sys.argv[1]))
    sock = socket.create_connection((os.environ["TF_VAR_jumpd_host"], os.environ["TF_VAR_jumpd_port"]))
    print(sock.recv(3).decode())
    sys.exit()
signal.signal(signal.SIGINT, clean_up)
signal.signal(signal.SIGTERM, clean_up)
print("ready", flush=True)
time.sleep(99)
"""

# Uses a local port once it is told to stop.
USES_PORT = """
import signal, socket, sys, time
def clean_up(*_):
    time.sleep(1)
    sock = socket.create_connection(("127.0.0.1", int(sys.argv[1])))
    sock.sendall(b"saved")
    print(sock.recv(9).decode())
    sys.exit()
signal.signal(signal.SIGTERM, clean_up)
print("ready", flush=True)
time.sleep(99)
"""
# Once it is told to stop, it asks a question through a forward and half closes.
ASKS = """
import signal, socket, subprocess, sys, time
host, port = subprocess.check_output(["jumpd", "forward", *sys.argv[1:]], text=True).split(":")
def clean_up(*_):
    time.sleep(2)
    sock = socket.create_connection((host, int(port)))
    sock.sendall(b"unlock")
    sock.shutdown(socket.SHUT_WR)
    print(sock.recv(9).decode())
    sys.exit()
signal.signal(signal.SIGTERM, clean_up)
print("ready", flush=True)
time.sleep(99)
"""
# A shell's background job ignores Ctrl-C.
LEAVES_A_JOB = "sleep 999 >/dev/null 2>&1 & echo ready; wait"


@pytest.fixture
def site(lab):
    return Site(lab, start=False)


def under_a_wrapper(jumpd, script, *command, way=()):
    run = jumpd.spawn("run", *way, "--", "sh", "-c", script, "sh", *command, **PIPES)
    assert run.stdout.readline() == "ready\n"
    wait_for(lambda: is_witnessed(run))
    return run


@pytest.mark.parametrize("way", [[], ["--capture", "192.0.2.0/24"]], ids=["plain", "capture"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM], ids=["SIGINT", "SIGTERM"])
def test_a_clean_up_can_use_the_run_though_its_wrapper_has_died(site, way, number):
    """Terraform saves its state and frees its lock, after the `sh` or `make` that started it has gone."""
    run = under_a_wrapper(site.jumpd, '"$@" & wait', sys.executable, "-c", WRAPPED, "1", way=way)
    os.killpg(run.pid, number)
    assert run.communicate(timeout=20)[0] == "SSH\n"
    assert run.returncode == -number


@pytest.mark.parametrize("around", [(), ("sh", "-c", '"$@"; exit', "sh")], ids=["alone", "in a script"])
def test_a_clean_up_can_use_the_run_after_a_timeout_inside_it(site, around):
    script = """echo $PPID; "$@" & wait"""
    command = *around, "timeout", "99", "sh", "-c", script, "sh", sys.executable, "-c", WRAPPED, "1"
    run = site.jumpd.spawn("run", "--", *command, **PIPES)
    timeout = int(run.stdout.readline())
    assert run.stdout.readline() == "ready\n"
    os.kill(timeout, signal.SIGALRM)
    assert (run.communicate(timeout=20)[0], run.returncode) == ("SSH\n", 124)


@pytest.mark.parametrize("sender", ["to its group", "to the run"])
def test_a_stopped_run_exits_with_its_command_and_its_daemon_with_the_last_orphan(site, sender):
    """A provider outlives a Terraform that died of a broken pipe, and never exits."""
    run = under_a_wrapper(site.jumpd, '"$@" & wait', sys.executable, "-c", WRAPPED, "99")
    SENDERS[sender](run, signal.SIGTERM)
    assert run.wait(10) == -signal.SIGTERM
    assert "keeps its tunnels" in run.stderr.readline()
    os.killpg(run.pid, signal.SIGKILL)
    wait_for(lambda: not leftovers(site.jumpd))


def interrupted(jumpd, *way):
    """The process group of a run that has exited and left a job, and what the run said."""
    run = under_a_wrapper(jumpd, LEAVES_A_JOB, way=way)
    os.killpg(run.pid, signal.SIGINT)
    return run.pid, run.communicate(timeout=20)[1]


def test_a_clean_up_can_use_a_forward_of_an_ssh_master(lab, site):
    port, persists = (
        free_port(),
        ["-oControlMaster=auto", "-oControlPersist=99", f"-oControlPath={lab.dir}/m"],
    )
    ssh = lab.ssh_argv(lab.sshd(), options=["-fN", f"-L{port}:127.0.0.1:{site.echo.port}", *persists])
    script = f'ssh {shlex.join(ssh[1:])} >/dev/null 2>&1; "$@" & wait'
    run = under_a_wrapper(site.jumpd, script, sys.executable, "-c", USES_PORT, port)
    os.killpg(run.pid, signal.SIGTERM)
    assert run.communicate(timeout=20)[0] == "saved\n"
    wait_for(lambda: not leftovers(site.jumpd))


def test_a_clean_up_that_waits_for_an_answer_is_resumed(lab, site):
    asked, may_answer = threading.Event(), threading.Event()

    def serve(sock):
        read_all(sock)
        asked.set()
        may_answer.wait(20)
        sock.sendall(b"unlocked")

    server, way = lab.server(serve), ["--via", "prod", "--resume", "90s"]
    command = sys.executable, "-c", ASKS, server.address, server.port
    run = under_a_wrapper(site.jumpd, '"$@" & wait', *command, way=way)
    os.killpg(run.pid, signal.SIGTERM)
    assert asked.wait(20)
    site.cable.reset()
    may_answer.set()
    assert run.communicate(timeout=20)[0] == "unlocked\n"


@pytest.mark.unforked
def test_the_proxy_of_an_ssh_that_is_killed_in_a_hold_keeps_no_run(lab, site):
    """It has the run's stderr, for whose end a CI job waits."""
    ssh = lab.ssh_argv(lab.sshd(), "echo ready; sleep 99")
    run = site.jumpd.spawn("run", "--via", "prod", "--resume", "90s", "--", "ssh", *ssh[1:], **PIPES)
    assert run.stdout.readline() == "ready\n"
    site.cable.refuse()
    site.cable.reset()
    wait_for(lambda: "holding" in run.stderr.readline())
    next(one for one in psutil.Process(run.pid).children() if one.name() == "ssh").kill()
    assert "keeps its tunnels" not in run.communicate(timeout=30)[1]


def test_a_run_that_has_left_a_job_vouches_for_nothing_and_is_listed_once(lab, site):
    group, said = interrupted(site.jumpd, "--report", lab.dir / "report.json")
    assert json.loads((lab.dir / "report.json").read_text())["verdict"] == "unknown"
    assert "no tunnel used jumpd" not in said
    [run] = json.loads(site.jumpd.run("status", "--json").stdout)["runs"]
    assert psutil.Process(run["orphan"]).name() == "sleep"
    os.killpg(group, signal.SIGKILL)


def test_stop_names_the_job_that_keeps_a_run_and_stop_now_takes_its_key_away(lab):
    jumpd = Site(lab).jumpd
    group, _ = interrupted(jumpd)
    [job] = [pid for pid in jumpd.host.processes.pids() if psutil.Process(pid).name() == "sleep"]
    assert f"(pid {job})" in jumpd.run("stop").stderr
    assert list(jumpd.home.glob("tmp/*/key"))
    assert jumpd.run("stop", "--now").returncode == 0
    wait_for(lambda: leftovers(jumpd) == [job])
    os.killpg(group, signal.SIGKILL)


@pytest.mark.slow
def test_a_job_that_never_ends_keeps_the_run_for_five_minutes(site):
    group, _ = interrupted(site.jumpd)
    began = time.monotonic()
    wait_for(lambda: len(leftovers(site.jumpd)) == 1, 320)
    assert time.monotonic() - began > 290
    os.killpg(group, signal.SIGKILL)
