"""`jumpd run --capture`, as the sockets of an ordinary user's program see it."""

import itertools
import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.capture import cases
from tests.lab import JUMPD, Lab, echo, need, wait_for
from tests.lab.office import INSIDE, Office, forbidding
from tests.lab.site import PIPES

ECHO, NEVER, NO_BASTION = 7, 7001, 7002
LATE = {"borrowed": 7010, "replaced": 7011}

# Prints how each connection that it is asked for went, and keeps those that worked.
DIALLER = """
import errno, os, socket, sys
print(os.getppid(), flush=True)
kept = []
for line in sys.stdin:
    try:
        if line == "read\\n":
            kept[0].recv(1)
        else:
            kept.append(socket.create_connection((line.strip(), 7), 30))
        print("ok", flush=True)
    except OSError as error:
        print(errno.errorcode[error.errno], flush=True)
"""


@pytest.fixture(scope="module")
def office():
    with Lab() as lab:
        office = Office(lab)
        lab.server(echo, office.target.host, ECHO)
        lab.server(echo, office.public.host, ECHO)
        yield office


def ask(process, line):
    process.stdin.write(f"{line}\n")
    process.stdin.flush()
    return process.stdout.readline().strip()


class Puppet:
    """One run of cases.py, which serves many tests."""

    def __init__(self, office, mode):
        lab, inside, bastion = office.lab, office.target.host, office.bastion
        counter, late = itertools.count(), LATE[mode]
        bastion.host.ip("addr replace fd00::5/128 dev lo", "route replace unreachable 10.201.0.99")
        bastion.host.set_hosts(dict.fromkeys(["app.internal", "both.split.test"], inside.address))
        office.names["both.split.test"] = office.public.address
        servers = {
            "echo6": lab.server(echo, bastion.host, address="fd00::5"),
            "public": lab.server(echo, office.public.host),
            "counted": lab.server(lambda sock: sock.sendall(b"%d" % next(counter)), inside),
            "starts_late": lab.server(lambda _: lab.server(echo, inside, late), inside),
        }
        ports = {"echo": ECHO, "refused": 1, "late": late, "never": NEVER, "no_bastion": NO_BASTION}
        places = {name: (server.address, server.port) for name, server in servers.items()}
        places |= {name: (inside.address, port) for name, port in ports.items()}
        places |= {"unreachable": ("10.201.0.99", 7), "excepted": ("10.201.0.98", 7)}
        places["client"] = (office.client.address, 0)
        config = office.home / f"{mode}.toml"
        config.write_text(f"""
            ssh_config = false
            routes = [
                {{ targets = "*", ports = [{NO_BASTION}], via = "{bastion.address}:1" }},
                {{ targets = "*", ports = [{late}, {NEVER}], via = "{bastion.hop}", wait = "60s" }},
                {{ targets = "*", via = "{bastion.hop}" }},
            ]""")
        targets = [f"{INSIDE},!10.201.0.98", "fd00::/64", "*.internal", f"*.split.test:{ECHO}"]
        self.log = lab.folder("puppet") / "stderr"
        with self.log.open("w") as log:
            self.process = office.run(
                *("--config", config, *(f"--capture={one}" for one in targets), "--"),
                *(sys.executable, cases.__file__, json.dumps(places)),
                under=forbidding("pidfd_getfd") if mode == "replaced" else (),
                wait=False,
                stdin=subprocess.PIPE,
                **PIPES | {"stderr": log},
            )

    def do(self, case):
        answer = ask(self.process, case)
        assert answer, self.log.read_text()
        return json.loads(answer)


@pytest.fixture(scope="module")
def puppets(office):
    """With `pidfd_getfd` capture borrows the program's socket, and without it replaces the socket."""
    made = {mode: Puppet(office, mode) for mode in LATE}
    yield made
    for puppet in made.values():
        puppet.process.communicate(timeout=30)
        assert "bug" not in puppet.log.read_text()


@pytest.mark.parametrize("case", cases.CASES)
def test_with_and_without_pidfd_getfd(puppets, case):
    for mode, puppet in puppets.items():
        answer = puppet.do(case)
        assert answer == "ok", f"{mode}: {answer}\n{puppet.log.read_text()}"


def test_options_copies_and_epoll_registrations_from_before_connect_survive(puppets):
    assert puppets["borrowed"].do("what_was_set_before_connect_survives") == "ok"


def test_an_epoll_registration_that_can_not_survive_is_reported(puppets):
    puppet = puppets["replaced"]
    assert puppet.do("connect_from_an_epoll_set") == "ok"
    wait_for(lambda: "allow pidfd_getfd here, or use --proxy" in puppet.log.read_text())


def test_another_user_can_take_neither_end_of_an_open_that_is_under_way(office, puppets):
    """The test runs as another user than the program, whose socket has just been closed."""
    ports = puppets["borrowed"].do("print_the_ports_of_an_abandoned_open")
    for port in map(int, ports.split()):
        with office.client.socket() as sock, pytest.raises(OSError, match="in use"):
            for option in (socket.SO_REUSEADDR, socket.SO_REUSEPORT):
                sock.setsockopt(socket.SOL_SOCKET, option, 1)
            sock.bind(("127.0.0.1", port))
    with pytest.raises(TimeoutError):
        office.client.connect("127.0.0.1", port, timeout=0.2)


def dialler(office, *shell):
    """The run, and the id of the dialler's parent."""
    command = [*shell, sys.executable, "-c", DIALLER]
    run = office.run(
        *office.via, "--capture", INSIDE, "--", *command, wait=False, stdin=subprocess.PIPE, **PIPES
    )
    return run, int(run.stdout.readline())


def children(pid):
    return {int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()}


def daemon_of(run, supervisor):
    others = children(run.pid) - {supervisor}
    [daemon] = (pid for pid in others if Path(f"/proc/{pid}/comm").read_text() != "sh\n")
    return daemon


def test_when_the_daemon_is_killed_its_connections_are_reset_and_the_others_go_on(office):
    run, supervisor = dialler(office)
    assert ask(run, office.target.address) == "ok"
    daemon = daemon_of(run, supervisor)
    os.kill(daemon, signal.SIGKILL)
    assert ask(run, "read") == "ECONNRESET"
    assert ask(run, office.target.address) == "ENETUNREACH"
    assert ask(run, office.public.address) == "ok"
    assert "the daemon died" in run.communicate(timeout=20)[1]


@pytest.mark.slow
def test_a_daemon_that_hangs_fails_its_connections_in_time_and_delays_no_other(office):
    run, supervisor = dialler(office)
    daemon = daemon_of(run, supervisor)
    os.kill(daemon, signal.SIGSTOP)
    assert ask(run, office.public.address) == "ok"
    assert ask(run, office.target.address) == "ENETUNREACH"
    os.kill(daemon, signal.SIGCONT)
    assert ask(run, office.target.address) == "ok"
    run.communicate(timeout=20)


def test_a_process_that_outlives_the_run_keeps_its_network_and_the_supervisor_goes_with_it(office):
    run, _ = dialler(
        office, "sh", "-c", 'exec 3<&0; "$@" <&3 2>&- & until [ -e go ]; do sleep .05; done', "sh"
    )
    [supervisor] = (pid for pid in children(run.pid) if "capture" in Path(f"/proc/{pid}/comm").read_text())
    (office.home / "go").touch()
    assert run.wait(20) == 0
    assert "no connection matched --capture" in run.stderr.read()  # So the supervisor holds no pipe.
    assert len(children(supervisor)) == 1  # Yama would hide an orphan that was not its child.
    assert ask(run, office.public.address) == "ok"
    assert ask(run, office.target.address) == "ENETUNREACH"
    run.stdin.close()
    wait_for(lambda: supervisor not in office.client.processes.pids(), what="the supervisor to end")


def test_a_supervisor_that_is_killed_is_reported_and_the_status_is_kept(office):
    run, _ = dialler(office, "sh", "-c", '"$@" & read go; exit 5', "sh")
    [supervisor] = (pid for pid in children(run.pid) if "capture" in Path(f"/proc/{pid}/comm").read_text())
    os.kill(supervisor, signal.SIGKILL)
    assert "capture's supervisor was killed" in run.stderr.readline()
    run.communicate("\n", 20)
    assert run.returncode == 5


@contextmanager
def resolv_conf(office, text):
    office.client.set_resolv_conf(f"{text}\n")
    try:
        yield
    finally:
        office.client.set_resolv_conf(f"nameserver {office.public.address}\n")


def test_under_a_catch_all_nothing_loops_and_loopback_is_as_before(office):
    local = office.lab.server(lambda sock: sock.sendall(b"here\n"), office.client, address="127.0.0.1")
    proxy_command = f"-oProxyCommand={JUMPD} connect %h %p"
    script = f"""
        {" ".join(office.ssh("app.internal", "echo by name"))}
        {" ".join(office.ssh(office.target.address, repr(proxy_command), "echo by connect"))}
        cat </dev/tcp/127.0.0.1/{local.port}
    """
    report = office.home / "catch-all.json"
    with resolv_conf(office, f"nameserver {office.public.address}\nsearch example.test"):
        done = office.run(
            *office.via, "--capture", "*", "--report", report, "--", need("bash"), "-ec", script
        )
    assert done.stdout == "by name\nby connect\nhere\n", done.stderr
    tunnels = json.loads(report.read_text())["tunnels"]
    assert [one["target"] for one in tunnels] == ["app.internal:22", f"{office.target.address}:22"]
    assert tunnels[0]["client"]["name"] == "ssh"


def test_a_program_that_hides_its_memory_is_reported(office):
    hide = (
        "import ctypes, socket; ctypes.CDLL(None).prctl(4, 0); socket.socket().connect_ex(('10.201.0.9', 7))"
    )
    done = office.run("--capture", f"*.internal,{INSIDE}", "--", sys.executable, "-c", hide)
    assert "has made its memory unreadable, so its connections are not captured" in done.stderr


@pytest.mark.parametrize(
    ("under", "why"),
    [
        (forbidding("seccomp"), "seccomp filters are not allowed"),
        (forbidding("seccomp", "EINVAL"), "from Linux 5.9"),
        ([JUMPD, "run", "--capture", INSIDE, "--"], "under another capture already"),
    ],
    ids=["sandbox", "old kernel", "nested"],
)
def test_where_capture_can_not_work_the_command_does_not_start(office, under, why):
    done = office.run("--capture", INSIDE, "--", "echo", "started", under=under)
    assert (done.returncode, done.stdout) == (2, "")
    assert why in done.stderr and "--proxy" in done.stderr


def test_sudo_and_a_missing_command_are_explained(office):
    done = office.run("--capture", INSIDE, "--", "sudo", "true")
    assert done.returncode == 2 and "sudo can't gain privileges under --capture" in done.stderr
    done = office.run("--capture", INSIDE, "--", "no-such-program", env={"PATH": "/usr/bin"})
    assert done.returncode == 127 and "can't run 'no-such-program'" in done.stderr


def test_with_a_dead_name_server_taken_names_work_and_others_fail_at_once(office):
    script = (
        "getent ahostsv4 app.internal | grep -c STREAM; timeout 3 getent ahosts www.example.test; echo $?"
    )
    with resolv_conf(office, "nameserver 127.0.0.53"):
        done = office.run(*office.via, "--capture", "*.internal", "--", "sh", "-c", script)
    assert done.stdout == "1\n2\n"
