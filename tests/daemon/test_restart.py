"""`jumpd restart` and upgrades: no tunnel is cut, no connection is refused, and a failure changes nothing."""

import json
import os
import signal
import socket
import subprocess
import threading
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import pytest

from jumpd import __version__
from tests.daemon.test_systemd import UNITS, shipped
from tests.lab import JUMPD, echo, echoes, free_port, keygen, remote_exec, wait_for
from tests.lab.installation import Installation
from tests.lab.office import AS_NOBODY, give_away
from tests.lab.processes import is_running
from tests.lab.prometheus import Prometheus
from tests.lab.release import released
from tests.lab.site import ROOT, Site
from tests.lab.systemd import Systemd
from tests.lab.terminal import Terminal, at_terminal
from tests.lab.trips import Trips, bastion
from tests.recipes.test_service_and_connect import UNSET, User
from tests.scenes import answers, cuts, shell

pytestmark = pytest.mark.unforked


def gone(pid):
    wait_for(lambda: not is_running(pid), 20, "the old daemon to leave")


def add_forward(jumpd, server):
    return int(jumpd.run("forward", server.address, server.port, check=True).stdout.split(":")[1])


@contextmanager
def steady_callers(host, port):
    """Ten connections a second, each of which must echo."""
    stop, results = threading.Event(), []

    def call():
        try:
            with host.connect("127.0.0.1", port, timeout=30) as sock:
                results.append(echoes(sock))
        except OSError as error:
            results.append(error)

    def loop():
        calls = []
        while not stop.wait(0.1):
            calls.append(threading.Thread(target=call))
            calls[-1].start()
        for one in calls:
            one.join()

    (thread := threading.Thread(target=loop)).start()
    try:
        yield
        wait_for(lambda: len(results) > 5, what="a few calls")
    finally:
        stop.set()
        thread.join()
    assert set(results) == {True}, [one for one in results if one is not True]


@pytest.mark.parametrize(
    "start", [pytest.param(True, id="serve", marks=pytest.mark.slow), pytest.param(False, id="on demand")]
)
def test_tunnels_ports_and_keys_outlive_two_restarts_and_each_old_daemon_leaves_with_its_last(lab, start):
    site = Site(lab, start=start)
    jumpd, first = site.jumpd, site.tunnel()
    ssh, port = shell(lab, lab.sshd(), jumpd.listener()), add_forward(jumpd, site.echo)
    jumpd.run("add-key", keygen(lab.dir / "added").path, check=True)
    pids = [jumpd.pid]
    with steady_callers(lab.local, port):
        assert f"(pid {pids[0]}) stays for" in jumpd.restart().stdout
        second = site.tunnel()
        pids.append(jumpd.pid)
        jumpd.restart()
    wait_for(lambda: [old["tunnels"] for old in jumpd.status()["predecessors"]] in ([2, 1], [1, 2]))
    wait_for(lambda: jumpd.metric("jumpd_tunnels_open") == 3, what="the steady callers' last tunnels to end")
    assert len({*pids, jumpd.pid}) == 3
    assert echoes(first.sock) and echoes(second.sock) and answers(ssh)
    assert len(json.loads(jumpd.run("keys", "--json").stdout)["keys"]) == 1

    second.sock.shutdown(socket.SHUT_WR)
    assert second.finish() == (0, "")
    gone(pids[1])
    (tunnel,) = (one for one in jumpd.status()["tunnels"] if one["source"] == "connect")
    jumpd.run("close", tunnel["id"], check=True)
    assert "cut [closed]" in first.finish()[1]
    assert [record["id"] for record in cuts(jumpd)] == [tunnel["id"]]
    wait_for(lambda: jumpd.metric("jumpd_bastion_cuts_total", bastion="prod", cause="closed") == 1)

    jumpd.run("stop", "--now", check=True)
    assert ssh.wait(10) == 255
    gone(pids[0])


def test_a_held_tunnel_is_resumed_by_the_old_daemon_with_a_login_made_after_the_restart(lab):
    gate = lab.sshd(second_factor=True)
    cable = lab.proxy(gate)
    trips = Trips(lab, jumpd := lab.jumpd("supervise.resume = 90\n" + bastion(cable)))

    def log_in():
        terminal = at_terminal(lab, jumpd, "login", "b")
        terminal.answer("Password", gate.code)
        assert terminal.finish()[0] == 0

    log_in()
    stream = trips.hold()
    assert "can't be carried over; for new tunnels, run `jumpd login b`" in jumpd.restart().stderr
    cable.reset()
    wait_for(lambda: jumpd.metric("jumpd_tunnels_held") == 1, what="the hold")
    log_in()
    assert echoes(stream.sock)


@pytest.mark.parametrize("fault", ["bad config", "taken port", "broken installation"])
def test_a_restart_that_fails_changes_nothing(lab, fault):
    site, installation = Site(lab), Installation(lab)
    jumpd, stream, pid = site.jumpd, site.tunnel(), site.jumpd.pid
    jumpd.program, jumpd.allow_errors = installation.program, True
    if fault == "bad config":
        jumpd.write_config("resum = 1\n" + site.config)
    elif fault == "taken port":
        taken = lab.local.listen().getsockname()[1]
        jumpd.write_config(f'{site.config}[[forwards]]\nlisten = "{taken}"\nto = "127.0.0.1:1"\n')
    else:
        (installation.package / "daemon/main.py").unlink()
    done = jumpd.run("restart")
    assert done.returncode and "the running daemon goes on" in done.stderr
    assert jumpd.status()["daemon"]["pid"] == pid and jumpd.metric("jumpd_tunnels_open") == 1
    assert echoes(stream.sock) and site.tunnel()


@pytest.mark.parametrize("old", ["current", "released"])
def test_serve_that_finds_a_port_taken_leaves_the_running_daemon_and_its_forwards(lab, old):
    taken = lab.namespace()
    jumpd = lab.jumpd(host=taken, start=False, listen=False)
    jumpd.program = JUMPD if old == "current" else released()
    server = lab.server(echo, taken)
    taken.listen(9722)
    port = int(jumpd.run("forward", "--via", "direct", server.address, server.port).stdout.split(":")[1])
    pid = jumpd.pid
    done = taken.run([JUMPD, "serve"], env=jumpd.env)
    assert done.returncode == 1 and "127.0.0.1:9722" in done.stderr
    assert jumpd.pid == pid and echoes(taken.connect("127.0.0.1", port))


@pytest.mark.parametrize("old", ["another version", "released"])
def test_commands_replace_a_daemon_of_another_version_that_started_on_demand(lab, old):
    site = Site(lab, start=False, env={"JUMPD_SOCKET": None})
    jumpd = site.jumpd
    jumpd.program = released() if old == "released" else Installation(lab, "0.1.9").program
    stream, port, before = site.tunnel(), add_forward(jumpd, site.echo), jumpd.status()["daemon"]
    jumpd.program = JUMPD
    racing = [jumpd.connect("127.0.0.1", site.echo.port) for _ in range(4)]
    assert all(echoes(one.sock) for one in (*racing, stream))
    assert echoes(lab.local.connect("127.0.0.1", port))
    assert (before["version"] != __version__, jumpd.status()["daemon"]["version"]) == (True, __version__)
    assert len(jumpd.events("ready")) == 2
    stream.sock.close()
    gone(before["pid"])


def test_a_service_of_another_version_names_the_command_that_replaces_it(lab):
    site = Site(lab, start=False)
    jumpd = site.jumpd
    jumpd.start(Installation(lab, "0.1.9").program)
    done = jumpd.run("status")
    assert (done.returncode, "the daemon is 0.1.9; run `jumpd restart`" in done.stderr) == (1, True)
    jumpd.restart()
    assert jumpd.status()["daemon"]["version"] == __version__


def test_the_released_service_is_stopped_and_started_by_the_command_that_is_named(lab):
    jumpd = lab.jumpd(start=False)
    jumpd.start(released())
    advice = jumpd.run("restart").stderr.split("`")[1]
    assert jumpd.pid == jumpd.process.pid
    lab.local.run(["sh", "-c", advice], env=jumpd.env, check=True)
    assert jumpd.status()["daemon"]["version"] == __version__


def test_a_daemon_whose_package_has_been_removed_still_serves_and_resumes(lab):
    site, installation = Site(lab, start=False), Installation(lab)
    site.jumpd.start(installation.program)
    installation.remove()
    stream = site.tunnel("--resume", "30")
    site.cable.reset()
    assert echoes(stream.sock) and site.jumpd.metric("jumpd_resumes_total", result="resumed") == 1
    assert site.jumpd.run("doctor", "127.0.0.1", site.echo.port).returncode == 0


def test_the_old_daemons_death_is_recorded_and_the_new_ones_leaves_the_old_tunnels_covered(lab):
    site = Site(lab, start=False)
    jumpd, stream, old = site.jumpd, site.tunnel(), site.jumpd.pid
    jumpd.restart()
    os.kill(second := jumpd.pid, signal.SIGKILL)
    gone(second)
    site.tunnel()
    wait_for(lambda: len(jumpd.status()["tunnels"]) == 2, what="the first daemon's report")
    assert echoes(stream.sock)
    os.kill(old, signal.SIGKILL)
    wait_for(lambda: jumpd.metric("jumpd_bastion_cuts_total", bastion="prod", cause="daemon_died") == 1)
    assert [record["cause"] for record in cuts(jumpd)] == ["daemon_died"]


class Service:
    """One of the units, run for an ordinary user from an installation that can be upgraded."""

    def __init__(self, lab, kind):
        self.user = user = User(lab, None)
        self.installation = Installation(lab)
        with mock.patch.object(lab, "namespace", lambda: user.office.client):
            self.systemd = systemd = Systemd(lab)
        self.host = systemd.host
        self.host.run(["chmod", "666", "/run/systemd/notify"], check=True)
        # The lab's manager is root's. The drop-in gives what the system's, or the user's own, would.
        drop_in = "[Service]\nWorkingDirectory=/\nUnsetEnvironment=XDG_CONFIG_HOME XDG_STATE_HOME TMPDIR\n"
        drop_in += f"Environment=HOME={user.home}\n"
        if kind == "user":
            drop_in += f"User=nobody\nEnvironment=XDG_RUNTIME_DIR={user.home}/run\n"
        give_away(user.home)
        systemd.install(UNITS[kind], shipped(kind).replace(JUMPD, self.installation.program), drop_in)
        self.unit = UNITS[kind].replace("@", "@nobody")
        jumpd = user.office.jumpd
        jumpd.env["PATH"] = f"{Path(self.installation.program).parent}:{jumpd.env['PATH']}"

    def control(self, verb):
        self.systemd.control(verb, self.unit, check=True)

    def status(self):
        return json.loads(self.user.types("jumpd status --json", check=True).stdout)

    def is_served_by_the_unit(self):
        states = [self.systemd.property(self.unit, name) for name in ("ActiveState", "MainPID", "NRestarts")]
        return states == ["active", str(self.status()["daemon"]["pid"]), "0"]


@pytest.mark.parametrize("kind", ["system", "user"])
@pytest.mark.slow
def test_an_apply_a_shell_and_a_held_tunnel_outlive_three_restarts_of_a_unit(lab, kind):
    service = Service(lab, kind)
    user, office = service.user, service.user.office
    server, port = lab.server(echo, office.target.host), free_port()
    second = lab.sshd(office.bastion.host, port=2200, authorized=[user.key])
    with (user.home / ".config/jumpd/config.toml").open("a") as config:
        config.write(f"""
            [[forwards]]\nlisten = "{port}"\nto = "{server.address}:{server.port}"\nallow = "all"
            [bastions.second]\nhost = "{second.address}"\nport = 2200\nuser = "{lab.user}"
            identity_files = ["{user.key.path}"]
        """)
    service.control("start")

    done = lab.dir / "done"
    script = ["echo under-way", f"until test -e {done}; do sleep 0.2; done", "echo all-done"]
    listener = mock.Mock(address="127.0.0.1", port=22022, user="jumpd")
    main = remote_exec(user.app, script, through=listener).replace("client_key", str(user.key.path))
    apply = user.starts(
        "apply", "terraform apply -auto-approve -no-color", cwd=office.project({"main.tf": main})
    )
    env = office.jumpd.env | UNSET
    terminal = Terminal(
        lab, service.host, ["sh", "-c", f"{' '.join(AS_NOBODY)} ssh -t app cat"], env, piped=False
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0, "wait": False}
    held = user.types(f"jumpd connect --via second --resume 5m {server.address} {server.port}", **pipes)
    held.stdin.write(b"before")
    assert held.stdout.read(6) == b"before"
    wait_for(lambda: "): under-way" in user.output("apply"), 60, "the script")
    second.stop_listener()
    office.client.abort_connections("dport", "=", ":2200")
    wait_for(
        lambda: sorted(one["state"] for one in service.status()["tunnels"]) == ["held", "open", "open"], 30
    )
    first = service.status()["daemon"]["pid"]

    with steady_callers(service.host, port):
        user.types("jumpd restart", check=True)
        service.installation.install("0.2.1")
        service.control("reload")
        assert service.is_served_by_the_unit() and service.status()["daemon"]["version"] == "0.2.1"
        user.types("jumpd restart", check=True)
    assert service.is_served_by_the_unit()
    assert "held" in [one["state"] for one in service.status()["tunnels"]]

    second.start()
    held.stdin.write(b"after")
    terminal.type("still there\n")
    done.touch()
    assert apply.wait(60) == 0 and "all-done" in user.output("apply")
    wait_for(lambda: terminal.screen.count("still there") == 2, what="the shell's answer")
    assert held.stdout.read(5) == b"after"
    assert json.loads(user.types("jumpd why --failed --json").stdout)["tunnels"] == []
    held.stdin.close()
    terminal.type("\x04")
    gone(first)

    # systemd must know the new process as its own, or it would not notice a crash.
    os.kill(service.status()["daemon"]["pid"], signal.SIGKILL)
    wait_for(lambda: service.systemd.property(service.unit, "NRestarts") == "1", 20, "systemd's restart")
    assert "Traceback" not in service.systemd.log()


@pytest.mark.slow
def test_the_unit_takes_over_ports_and_tunnels_from_the_daemon_that_an_ssh_started_meanwhile(lab):
    service = Service(lab, "system")
    user, port = service.user, free_port()
    server = lab.server(echo, user.office.target.host)
    with (user.home / ".config/jumpd/config.toml").open("a") as config:
        config.write(
            f'[[forwards]]\nlisten = "{port}"\nto = "{server.address}:{server.port}"\nallow = "all"\n'
        )
    ssh = user.starts("ssh", "ssh app 'echo under-way; sleep 600'")
    wait_for(lambda: "under-way" in user.output("ssh"), 30, "the session")
    with steady_callers(service.host, port):
        service.control("start")
        assert service.is_served_by_the_unit()
    assert user.types("ssh app echo again").stdout == "again\n"
    assert ssh.poll() is None and "connect" in [one["source"] for one in service.status()["tunnels"]]
    service.control("stop")
    assert ssh.wait(30) == 255 and "cut [shutdown]" in user.output("ssh")


@pytest.mark.slow
def test_prometheus_sees_no_gap_and_no_alert_across_three_restarts(lab):
    site = Site(lab)
    stream = site.tunnel()
    prometheus = Prometheus(lab, site.jumpd, (ROOT / "deploy/prometheus/alerts.yml").read_text())
    for _ in range(3):
        site.jumpd.restart()
    prometheus.wait("changes(jumpd_start_timestamp_seconds[5m]) >= 1 and on () jumpd_predecessors == 1")
    assert prometheus.query("min_over_time(up[5m]) == 1") and prometheus.query("jumpd_tunnels_open == 1")
    assert prometheus.query("max_over_time(ALERTS[5m])") == [] and echoes(stream.sock)
