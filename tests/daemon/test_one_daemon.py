"""One daemon for each user and config, which every command finds, and which owes its first caller nothing."""

import os
import random
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.lab import JUMPD, echo, echoes, wait_for
from tests.lab.processes import is_running
from tests.lab.site import Site
from tests.lab.systemd import Systemd
from tests.scenes import cuts, tunnel

pytestmark = pytest.mark.unforked

USUAL_SOCKET = {"JUMPD_SOCKET": None}
CRON = {"XDG_RUNTIME_DIR": None}


def pid(jumpd, env=None):
    done = jumpd.run("status", env=env, check=True)
    return int(done.stdout.partition("pid ")[2].partition(")")[0])


@pytest.mark.parametrize("first", ["a shell", "cron"])
def test_cron_and_a_shell_find_the_same_daemon_also_after_the_last_logout(lab, first):
    site = Site(lab, start=False, env=USUAL_SOCKET)
    jumpd = site.jumpd
    jumpd.run("login", "prod", env=CRON if first == "cron" else {}, check=True)
    before = pid(jumpd)
    shutil.rmtree(jumpd.env["XDG_RUNTIME_DIR"])
    for env in (CRON, {}):
        assert jumpd.run("connect", "127.0.0.1", site.echo.port, input="ping", env=env).stdout == "ping"
        assert pid(jumpd, env) == before
    assert site.bastion.logins() == 1


def test_a_program_that_keeps_the_variables_of_a_run_that_has_ended_finds_it_too(lab):
    site = Site(lab, start=False, env=USUAL_SOCKET)
    jumpd = site.jumpd
    socket = jumpd.run("run", "--", "printenv", "JUMPD_SOCKET", check=True).stdout.strip()
    jumpd.run("login", "prod", check=True)
    done = jumpd.run("connect", "127.0.0.1", site.echo.port, input="ping", env={"JUMPD_SOCKET": socket})
    assert (done.stdout, site.bastion.logins(), Path(socket).parent.exists()) == ("ping", 1, False)


def test_a_caller_with_a_private_tmp_finds_it_too(lab):
    jumpd = lab.jumpd(host=lab.namespace(), start=False, env=USUAL_SOCKET)
    jumpd.run("serve", "--detach", check=True)
    hide = f"mount -t tmpfs tmpfs /tmp/jumpd-{os.geteuid()} && exec {JUMPD} status"
    assert f"pid {pid(jumpd)})" in jumpd.host.run(["unshare", "-m", "sh", "-c", hide], env=jumpd.env).stdout


def test_two_homes_of_one_user_have_a_daemon_each(lab):
    shared = {"JUMPD_CONFIG": None, "XDG_RUNTIME_DIR": str(lab.folder("run"))}
    daemons = [lab.jumpd(start=False, env=USUAL_SOCKET | shared) for _ in range(2)]
    for jumpd in daemons:
        jumpd.run("forward", "127.0.0.1", "1", check=True)
    assert len({pid(jumpd) for jumpd in daemons}) == 2


def test_the_first_callers_python_path_variables_folder_and_umask_are_not_the_daemons(lab):
    site, project = Site(lab, start=False), lab.folder("project")
    (project / "cryptography.py").write_text("raise ImportError('another cryptography')")
    env = site.jumpd.env | {"PYTHONPATH": project, "AWS_PROFILE": "first"}
    line = f"umask 0; exec {JUMPD} connect 127.0.0.1 {site.echo.port}"
    assert lab.local.run(["sh", "-c", line], env=env, cwd=project, input="ping").stdout == "ping"
    process = Path(f"/proc/{site.jumpd.pid}")
    assert not {b"PYTHONPATH", b"AWS_PROFILE"} & {
        one.partition(b"=")[0] for one in (process / "environ").read_bytes().split(b"\0")
    }
    assert os.readlink(process / "cwd") == "/" and "Umask:\t0077" in (process / "status").read_text()
    assert site.jumpd.run("run", "--", "true", env={"PYTHONPATH": project}).returncode == 0


def test_a_daemon_that_a_timers_job_started_outlives_that_job_and_can_be_restarted(lab):
    systemd = Systemd(lab)
    server = lab.server(echo, systemd.host)
    jumpd = lab.jumpd(host=systemd.host, start=False, env={"XDG_RUNTIME_DIR": "/run"})
    variables = "".join(f"Environment={name}={value}\n" for name, value in jumpd.env.items())
    job = f"sh -c 'echo | {JUMPD} connect {server.address} {server.port}; touch {lab.dir}/ran; sleep 600'"
    systemd.install("job.service", f"[Service]\n{variables}ExecStart=/bin/{job}\n")
    systemd.control("start", "job", check=True)
    wait_for((lab.dir / "ran").exists, 40, "the job's tunnel")
    stream = tunnel(jumpd, server)
    assert echoes(stream.sock)
    systemd.control("stop", "job", check=True)
    assert echoes(stream.sock)
    jumpd.restart()
    assert echoes(stream.sock) and echoes(tunnel(jumpd, server).sock)
    assert len(jumpd.status()["tunnels"]) == 2


def test_a_daemon_for_another_network_namespace_does_not_move_to_the_managers(lab):
    systemd = Systemd(lab)
    jumpd = lab.jumpd(host=systemd.host, start=False, env={"XDG_RUNTIME_DIR": "/run"})
    line = f"ip link set lo up; {JUMPD} forward 127.0.0.1 1 >&2; readlink /proc/self/ns/net"
    theirs = systemd.host.run(["unshare", "--net", "sh", "-c", line], env=jumpd.env, check=True).stdout
    assert os.readlink(f"/proc/{jumpd.pid}/ns/net") == theirs.strip()


def test_a_crash_leaves_a_record_of_each_tunnel_that_it_ended_and_of_no_other(lab):
    site = Site(lab)
    jumpd, streams = site.jumpd, [site.tunnel() for _ in range(3)]
    streams[0].sock.close()
    wait_for(lambda: len(jumpd.why()) == 1)
    still_open = {one["id"] for one in jumpd.status()["tunnels"]}
    jumpd.process.kill()
    jumpd.process.wait()
    for with_a_daemon in (False, True):
        if with_a_daemon:
            jumpd.start()
            wait_for(lambda: jumpd.metric("jumpd_last_crash_timestamp_seconds"))
        records = cuts(jumpd)
        assert sorted(one["id"] for one in records) == sorted(still_open)
        assert {(one["cause"], one["bastion"]) for one in records} == {("daemon_died", "prod")}
    assert jumpd.metric("jumpd_tunnels_ended_total", cause="daemon_died") == 2
    jumpd.stop()
    jumpd.start()
    assert len(cuts(jumpd)) == 2 and jumpd.metric("jumpd_last_crash_timestamp_seconds") == 0


@pytest.mark.parametrize(
    ("seed", "rounds"), [(1, 3), *(pytest.param(seed, 12, marks=pytest.mark.slow) for seed in range(2, 8))]
)
def test_any_mix_of_starts_stops_kills_and_restarts_settles_on_one_daemon_and_hangs_no_client(
    lab, seed, rounds
):
    rng, server = random.Random(seed), lab.server(echo)
    jumpd = lab.jumpd("limits.drain = 1", start=False, env=USUAL_SOCKET)

    def serving():
        """Each daemon that has been ready and is still alive."""
        return {event["pid"] for event in jumpd.events("ready") if is_running(event["pid"])}

    def kill(_env):
        for one in serving():
            os.kill(one, signal.SIGKILL)

    def connect(env):
        done = jumpd.run("connect", server.address, server.port, input="ping", env=env, timeout=60)
        assert (done.returncode, done.stdout) == (0, "ping") or (
            done.returncode and "jumpd: " in done.stderr
        ), done

    def command(*words):
        def run(env):
            done = jumpd.run(*words, env=env, timeout=60)
            assert "Traceback" not in done.stderr, done.stderr

        return run

    moves = [connect, connect, kill, command("stop"), command("restart"), command("serve", "--detach")]
    for _ in range(rounds):
        with ThreadPoolExecutor(3) as threads:
            racing = [threads.submit(rng.choice(moves), rng.choice([CRON, {}])) for _ in range(3)]
        for one in racing:
            one.result()
        wait_for(lambda: jumpd.run("connect", server.address, server.port, input="ping").stdout == "ping", 30)
        wait_for(lambda: len(serving()) == 1, 30, "one daemon")
        assert {pid(jumpd), pid(jumpd, CRON)} == serving()
    assert jumpd.run("stop", stderr=subprocess.STDOUT).stdout == ""
    wait_for(lambda: not serving(), what="the last daemon to end")


def test_a_service_takes_over_though_the_days_first_caller_was_in_another_network_namespace(lab):
    jumpd = lab.jumpd(start=False, listen=False, config="[listen]\nssh = false\nmetrics = false")
    lab.namespace().run([JUMPD, "login", "direct"], env=jumpd.env)
    jumpd.run("login", "direct")
    on_demand = [event["pid"] for event in jumpd.events("ready")]
    assert len(on_demand) == 2
    jumpd.start()
    assert pid(jumpd) == jumpd.process.pid
    wait_for(lambda: not any(map(is_running, on_demand)), what="both to leave")
