"""A run joins the user's daemon, and keeps its defaults, ports and keys to itself."""

import json
import os
import re
import shlex
import signal
import subprocess

import pytest

from tests.lab import JUMPD, keygen, wait_for
from tests.lab.site import PIPES
from tests.lab.trips import start_agent

from .gate import Gate

JOINED = pytest.mark.parametrize("joined", [True, False], ids=["joined", "private"])


@pytest.fixture
def gate(lab):
    return Gate(lab, lab.sshd())


@JOINED
def test_status_and_close_in_another_terminal_find_a_run(gate, joined):
    if joined:
        gate.jumpd.start()
    run = gate.run()
    assert run.say("one") == "one"
    status = gate.jumpd.status()
    assert status["daemon"]["mode"] == ("foreground" if joined else "private")
    assert [one["pid"] for one in status["runs"]] == [one["run"] for one in status["tunnels"]] == [run.pid]
    assert [(link["name"], link["state"], link["login"]) for link in status["links"]] == [
        ("gate", "up", "jumpd")
    ]
    assert re.search(rf"python\S* +{run.pid} +1", gate.jumpd.run("status").stdout)
    gate.jumpd.run("close", status["tunnels"][0]["id"], check=True)
    assert "[closed]" in run.finish()[1]
    assert gate.jumpd.why()[0]["run"] == run.pid
    assert gate.jumpd.run("status").returncode == (0 if joined else 1)


def test_a_runs_cuts_reach_the_metrics_and_its_ports_end_with_it(gate):
    gate.jumpd.start()
    assert gate.connect().stdout == "ping"
    before, run = gate.jumpd.descriptors(), gate.run()
    assert run.say("one") == "one"
    assert gate.bastion.logins() == 1
    (forward,) = gate.jumpd.status()["forwards"]
    gate.cable.reset()
    wait_for(lambda: gate.jumpd.metric("jumpd_tunnels_ended_total", cause="bastion_closed") == 1)
    assert "1 cut" in run.finish()[1]
    with pytest.raises(ConnectionRefusedError):
        gate.lab.local.connect("127.0.0.1", int(forward["listen"].split(":")[1]))
    assert gate.jumpd.status()["runs"] == []
    wait_for(lambda: len(gate.jumpd.descriptors()) <= len(before), what="the run's descriptors to close")


def test_a_runs_defaults_are_its_own_and_so_is_its_config(lab, gate):
    gate.jumpd.start()
    run = gate.run()
    assert run.say("one") == "one"
    gate.jumpd.run("connect", "127.0.0.1", gate.echo.port, input="ping", check=True)
    assert gate.jumpd.why()[0]["route"] == "direct"
    # The service has not been reloaded, and a run reads the file as it is.
    other, text = lab.sshd(), gate.jumpd.config_path.read_text()
    gate.jumpd.config_path.write_text(
        f'{text}[bastions.gate]\nport = {other.port}\nhost_key_policy = "off"\n'
    )
    assert gate.connect(under=["run"]).stdout == "ping"
    assert (gate.bastion.logins(), other.logins()) == (1, 1)
    gate.jumpd.run("reload", check=True)
    assert run.say("two") == "two"


def test_private_uses_no_login_of_the_daemons(gate):
    gate.jumpd.start()
    gate.jumpd.run("login", "gate", check=True)
    assert gate.connect(under=["run"]).stdout == "ping"
    assert gate.bastion.logins() == 1
    assert gate.connect(under=["run", "--private"]).stdout == "ping"
    assert gate.connect(under=["run"], env={"JUMPD_RUN_PRIVATE": "1"}).stdout == "ping"
    assert gate.bastion.logins() == 3


def test_variables_give_each_option_its_default(gate):
    report, tunnel = gate.dir / "report", [JUMPD, "connect", "127.0.0.1", gate.echo.port]
    env = {"JUMPD_RUN_VIA": "gate", "JUMPD_RUN_REPORT": report, "JUMPD_RUN_FAIL_IF_UNUSED": "true"}
    routes = []
    for options in ([], ["--via", "direct"]):
        gate.jumpd.run("run", *options, "--", *tunnel, input="ping", env=env, check=True)
        routes += [one["route"] for one in json.loads(report.read_text())["tunnels"]]
    assert routes == ["gate", "direct"]
    assert gate.jumpd.run("run", "--", "true", env=env).returncode == 1
    done = gate.jumpd.run("run", "--", "true", env={"JUMPD_RUN_CAPTURE": "10.0.0.0/99"})
    assert (done.returncode, "--capture" in done.stderr) == (2, True)


def test_stop_names_the_runs_that_it_would_end(gate):
    gate.jumpd.start()
    run = gate.run()
    assert run.say("one") == "one"
    done = gate.jumpd.run("stop")
    assert (done.returncode, f"(pid {run.pid})" in done.stderr) == (1, True)
    assert run.say("two") == "two"
    assert f"(pid {run.pid})" in gate.jumpd.run("stop", "--now", check=True).stderr
    assert "[shutdown]" in run.finish()[1]


@pytest.mark.parametrize("nested", [False, True], ids=["after a stop", "in a nested run"])
def test_an_ssh_never_goes_round_the_runs_via(lab, nested):
    network = lab.network()
    jumpd, near = lab.jumpd(host=network.client), network.direct_target()
    network.bastions[0].host.ip(f"route add unreachable {near.address}")
    ssh = shlex.join(["ssh", *lab.ssh_argv(near, "echo direct")[1:]])
    assert network.client.run(["sh", "-c", ssh]).stdout == "direct\n"
    script = f"{JUMPD} run -- {ssh}" if nested else f"echo started; read go; {ssh}"
    via = "--via", network.bastions[0].hop
    run = jumpd.spawn("run", *via, "--", "sh", "-c", script, stdin=PIPES["stdout"], **PIPES)
    if not nested:
        run.stdout.readline()
        jumpd.run("stop", "--now", check=True)
        jumpd.process.wait(10)
    said, complaints = run.communicate("\n", timeout=30)
    assert (said, run.returncode, "Warning:" in complaints) == ("", 255, False), complaints


def test_stop_inside_a_run_spares_the_daemon_and_other_runs(gate):
    gate.jumpd.start()
    run = gate.run()
    assert run.say("one") == "one"
    gate.jumpd.run("run", "--", JUMPD, "stop", check=True)
    assert run.say("two") == "two"


def test_a_run_outlives_a_restart_and_the_old_daemon_leaves_after_it(gate):
    gate.jumpd.start()
    run = gate.run()
    gate.jumpd.restart()
    assert run.say("one") == "one"
    wait_for(lambda: [one["pid"] for one in gate.jumpd.status()["runs"]] == [run.pid])
    assert run.finish()[0] == 0
    assert gate.jumpd.process.wait(10) == 0


def test_a_killed_run_leaves_nothing_in_the_daemon(gate):
    gate.jumpd.start()
    run = gate.run("--identity", gate.lab.key.path)
    assert run.say("one") == "one"
    run.process.kill()
    wait_for(lambda: [gate.jumpd.status()[key] for key in ("runs", "links", "forwards")] == [[], [], []])
    wait_for(lambda: not list((gate.jumpd.home / "tmp").iterdir()), what="its folder to go")


def test_a_run_has_its_own_daemon_if_the_users_is_stalled(gate):
    gate.jumpd.start()
    os.kill(gate.jumpd.pid, signal.SIGSTOP)
    assert gate.connect(under=["run"]).stdout == "ping"


@pytest.mark.parametrize("how", ["identity", "agent"])
def test_no_run_can_use_anothers_key_or_link_by_any_way_in(lab, how):
    secret = keygen(lab.folder("secret") / "key")
    gate = Gate(lab, lab.sshd(authorized=[secret]), key=False)
    jumpd, port = gate.jumpd, gate.echo.port
    jumpd.start()
    options, env = ["--identity", secret.path], None
    if how == "agent":
        options, env = [], {"SSH_AUTH_SOCK": start_agent(lab, secret)}
    ssh = "ssh -F /dev/null -oBatchMode=yes -oStrictHostKeyChecking=no -oUserKnownHostsFile=/dev/null"
    ssh += f" -oIdentitiesOnly=yes -oIdentityFile=none -W 127.0.0.1:{port} via=gate@127.0.0.1"
    send = "import socket, sys; s = socket.create_connection(('127.0.0.1', int(sys.argv[1]))); "
    send += "s.sendall(b'ping'); print(s.recv(4).decode(), end='')"
    ways = {
        "connect": f"jumpd connect --via gate 127.0.0.1 {port}",
        "listener": f"{ssh} -p $TF_VAR_jumpd_port -i $TF_VAR_jumpd_private_key_file",
        "forward": f'python -c "{send}" $(jumpd forward --via gate 127.0.0.1 {port} | cut -d: -f2)',
        "capture": f'python -c "{send}" {port}',
        "proxy": f"curl -sm 2 --noproxy '' --proxytunnel --proxy $HTTP_PROXY telnet://127.0.0.1:{port}",
    }
    taken = ["--via", "gate", "--capture", f"127.0.0.1:{port}", "--proxy", f"127.0.0.1:{port}"]

    def works(script, *more, env=None, in_run=True):
        under = [JUMPD, "run", *taken, *more, "--"] if in_run else []
        return (
            jumpd.host.run([*under, "sh", "-c", script], env=jumpd.env | (env or {}), input="ping").stdout
            == "ping"
        )

    show = "echo $TF_VAR_jumpd_port $TF_VAR_jumpd_private_key_file; echo ping | " + ways["connect"] + "; cat"
    first = jumpd.spawn("run", *options, "--", "sh", "-c", show, env=env, stdin=subprocess.PIPE, **PIPES)
    its_port, its_key = first.stdout.readline().split()
    assert first.stdout.readline() == "ping\n"
    assert [link["state"] for link in jumpd.status()["links"]] == ["up"]

    assert [name for name, script in ways.items() if works(script)] == []
    assert not works(ways["connect"], in_run=False)
    assert not works(f"{ssh} -p {jumpd.ssh_port} -i {jumpd.state}/client_key", in_run=False)
    assert not works(f"{ssh} -p {its_port} -i $TF_VAR_jumpd_private_key_file")
    assert not works(f"{ssh} -p {its_port} -i {jumpd.state}/client_key", in_run=False)
    for key in (its_key, secret.path):  # Neither is a way in to the daemon's own listener.
        done = jumpd.host.run(["sh", "-c", f"{ssh} -p {jumpd.ssh_port} -i {key}"], env=jumpd.env)
        assert "Permission denied" in done.stderr
    assert json.loads(jumpd.run("keys", "--json").stdout)["keys"] == []
    assert gate.bastion.logins() == 1
    # The control: each way works for a run that has the key.
    assert [name for name, script in ways.items() if not works(script, *options, env=env)] == []
