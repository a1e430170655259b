"""Each end tells the truth, to both sides: no lost tail, no cut that looks clean, no verdict on trust."""

import json
import os
import shlex
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from tests.cli.test_run import THROUGH_RUN
from tests.lab import JUMPD, need, read_all, wait_for
from tests.lab.office import INSIDE, Office
from tests.lab.site import PIPES, Site
from tests.lab.terminal import Terminal
from tests.scenes import answers, causes, cuts, helpers, route, seconds_to_exit, shell, tunnel

slow = pytest.mark.slow
OUTSIDE = "10.200.0.0/24"
SHORT_DRAIN = "limits.drain = 0.3\n"
# More than the link's socket takes, and less than the buffers in front of it.
TAIL = 1_500_000

# Writes so many bytes, through the proxy if there is one, then closes and exits.
UPLOAD = """
import base64, os, socket, sys, urllib.parse
host, port, size = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
if proxy := urllib.parse.urlsplit(os.environ.get("HTTPS_PROXY", "")).netloc:
    login, _, address = proxy.partition("@")
    sock = socket.create_connection(tuple(address.split(":")))
    basic = base64.b64encode(login.encode()).decode()
    head = [f"CONNECT {host}:{port} HTTP/1.0", f"Proxy-Authorization: Basic {basic}", "", ""]
    sock.sendall("\\r\\n".join(head).encode())
    assert b" 200 " in sock.recv(4096)
else:
    sock = socket.create_connection((host, port))
sock.sendall(bytes(size))
if "KEEP_SOCKET" in os.environ:
    import subprocess
    subprocess.Popen(["sleep", "60"], pass_fds=[sock.fileno()], stdout=-3, stderr=-3)
sock.close()
print("written", flush=True)
"""

# Writes a word, and exits once its connection has ended.
LINGER = """
import socket, sys
sock = socket.create_connection((sys.argv[1], int(sys.argv[2])))
sock.sendall(b"ping")
sock.recv(1)
"""


class Sink:
    """A target for one connection. It never writes, so only jumpd can tell it of a cut."""

    def __init__(self, lab, host=None, before=lambda sock: None):
        self.count, self.end, self._before = 0, None, before
        server = lab.server(self._read, host)
        self.address, self.port = server.address, server.port

    def _read(self, sock):
        try:
            self._before(sock)
            while data := sock.recv(1 << 18):
                self.count += len(data)
            self.end = "end of file"
        except ConnectionResetError:
            self.end = "reset"

    def wait_count(self, count):
        wait_for(lambda: self.count >= count, 30, f"the target to read {count} bytes")

    def wait_end(self, timeout=10):
        return wait_for(lambda: self.end, timeout, "the target to hear of the end")


def stays(process, seconds):
    """Here the passing of time is the test itself."""
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        return True
    return False


# A run's last bytes.

# The options of `run`, and whether the target is behind the bastion.
WAYS = {
    "captured": (["--capture", INSIDE], True),
    "helper": (["--capture", INSIDE, "--helper", "bastion"], True),
    "direct route": (["--capture", OUTSIDE, "--via", "direct"], False),
    "proxied": (["--proxy", INSIDE], True),
    "past the proxy": (["--proxy", INSIDE], False),
}


class Upload:
    """A run whose command has written everything and exited, while the line is still busy with it."""

    def __init__(self, lab, way, rate, size=TAIL, config=SHORT_DRAIN, env=None, **timers):
        net, (options, behind) = lab.network(), WAYS[way]
        self.link, self.size = net.link, size
        self.sink = Sink(lab, (net.targets if behind else net.bastions)[0].host)
        self._report = lab.dir / "report.json"
        jumpd = lab.jumpd(config + route(net.bastions[0], **timers), start=False)
        self.link.limit(rate)
        command = [sys.executable, "-c", UPLOAD, self.sink.address, self.sink.port, size]
        self.run = jumpd.spawn("run", "--report", self._report, *options, "--", *command, env=env, **PIPES)
        assert self.run.stdout.readline() == "written\n", self.run.stderr.read()
        assert self.sink.count < size

    def wait_announcement(self):
        assert any("waiting" in line for line in self.run.stderr), f"it exited {self.run.wait()} at once"

    def finish(self, timeout=15):
        self.said = self.run.communicate(timeout=timeout)[1]
        return self.run.returncode

    def assert_whole(self):
        """A container's network ends with its command, so the kernel must be left nothing to send."""
        assert self.finish(60) == 0, self.said
        self.link.silence()
        wait_for(lambda: self.sink.end or self.sink.count == self.size, 5, "the bytes that had left")
        self.link.restore()
        assert (self.sink.wait_end(), self.sink.count) == ("end of file", self.size), self.said

    @property
    def report(self):
        return json.loads(self._report.read_text())


@pytest.mark.parametrize("way", [pytest.param(way, marks=[slow] * (way == "proxied")) for way in WAYS])
def test_a_run_waits_while_its_last_bytes_move(lab, way):
    Upload(lab, way, 8_000_000).assert_whole()


def test_a_run_delivers_the_tail_of_a_socket_that_a_background_child_still_holds(lab):
    Upload(lab, "captured", 800_000, size=250_000, env={"KEEP_SOCKET": "1"}).assert_whole()


@slow
@pytest.mark.parametrize("way", ["captured", "direct route", "past the proxy"])
def test_a_run_waits_for_bytes_that_its_kernel_has_taken_and_not_sent(lab, way):
    Upload(lab, way, 100_000, size=80_000).assert_whole()


@slow
@pytest.mark.parametrize("way", ["captured", "helper"])
def test_a_run_delivers_six_megabytes_on_a_slow_line_on_default_settings(lab, way):
    upload = Upload(lab, way, 2_000_000, size=6_000_000, config="")
    upload.assert_whole()
    assert upload.report["verdict"] == "no_fault"


@pytest.mark.parametrize(
    "way", ["captured", *(pytest.param(way, marks=slow) for way in ("helper", "past the proxy"))]
)
def test_a_run_waits_through_a_short_outage_and_says_that_it_waits(lab, way):
    upload = Upload(lab, way, 1_000_000)
    upload.link.silence()
    upload.link.limit(None)
    upload.wait_announcement()
    assert stays(upload.run, 1), upload.run.stderr.read()
    upload.link.restore()
    upload.assert_whole()


@pytest.mark.parametrize(
    "way",
    ["captured", *(pytest.param(way, marks=slow) for way in ("helper", "direct route", "past the proxy"))],
)
def test_a_run_fails_when_the_link_dies_under_its_last_bytes(lab, way):
    upload = Upload(lab, way, 1_000_000, dead_after=2)
    upload.link.silence()
    assert upload.finish() == 1, upload.said
    assert upload.report["verdict"] != "no_fault"
    assert "no network fault seen" not in upload.said


def test_a_run_that_is_interrupted_in_its_wait_fails(lab):
    upload = Upload(lab, "helper", 500_000)
    upload.wait_announcement()
    upload.run.send_signal(signal.SIGINT)
    assert upload.finish(10) != 0, upload.said
    assert "Traceback" not in upload.said and "no network fault seen" not in upload.said
    assert upload.sink.wait_end() == "reset"


def test_a_run_waits_for_a_slow_target_to_read_what_an_idle_client_has_left_at_the_bastion(lab):
    """The target begins to read well after `limits.drain`."""
    net, release = lab.network(), threading.Event()
    sink = Sink(lab, net.targets[0].host, lambda sock: release.wait(30))
    jumpd = lab.jumpd(SHORT_DRAIN + route(net.bastions[0]), start=False)
    writer = f"(head -c {TAIL} /dev/zero; touch {lab.dir}/written; sleep 20) 2>/dev/null"
    commands = f"""
        {writer} | jumpd connect {sink.address} {sink.port} >/dev/null 2>&1 &
        until [ -e {lab.dir}/written ]; do sleep 0.1; done
    """
    run = jumpd.spawn("run", "--private", "--", "sh", "-c", commands, **PIPES)
    assert any("waiting for the last bytes" in line for line in run.stderr)
    assert stays(run, 2)
    release.set()
    assert (sink.wait_end(), sink.count, run.wait(10)) == ("end of file", TAIL, 0)


def test_an_idle_master_neither_delays_nor_fails_a_run(lab):
    net = lab.network()
    jumpd = lab.jumpd(route(net.bastions[0]), start=False)
    master = ["-oControlMaster=auto", "-oControlPersist=600", f"-oControlPath={lab.dir}/master"]
    ssh = lab.ssh_argv(net.targets[0], "echo done", options=master)
    run = jumpd.spawn("run", "--capture", INSIDE, "--", *ssh, **PIPES)
    assert run.stdout.readline() == "done\n"
    assert seconds_to_exit(run)[0] < 3
    said = run.stderr.read()
    assert run.returncode == 0 and said.endswith("jumpd: 1 tunnel, no network fault seen\n"), said


# The target learns of a cut.


@pytest.mark.parametrize(("dead_after", "within"), [(2, 10), pytest.param(20, 40, marks=slow)])
def test_a_lock_is_freed_soon_after_the_outage_that_cut_its_session(lab, dead_after, within):
    """The control is a plain `ssh -L` that times out in the same outage."""
    office = Office(lab)
    query, link, target = office.postgres(), office.network.link, office.target.address
    query("create table plain (); create table captured ()")
    psql = [Path(need("postgres")).with_name("psql"), "-U", "admin", "-Atq", "-d", "postgres", "-h"]
    alive = [f"-oServerAliveInterval={dead_after // 2}", "-oServerAliveCountMax=1"]
    forward = shell(lab, office.bastion, None, options=[*alive, f"-L5432:{target}:5432"])
    how = {"stdin": subprocess.PIPE, **PIPES}
    options = ["--capture", INSIDE, *office.via, "--dead-after", dead_after]
    run = office.run(*options, "--", *psql, target, wait=False, **how)
    for table, session in [("plain", office.client.spawn([*psql, "127.0.0.1"], **how)), ("captured", run)]:
        print(f"begin; alter table {table} add word text; select 'locked';", file=session.stdin, flush=True)
        assert session.stdout.readline() == "locked\n", session.stderr.read()

    def locked(table):
        return query(f"select count(*) from pg_locks where relation = '{table}'::regclass") != "0"

    link.silence()
    assert any("cut [bastion_silent]" in line for line in run.stderr)
    run.communicate("commit;\n", 20)
    assert forward.wait(dead_after) == 255
    assert locked("plain") and locked("captured")
    link.restore()
    wait_for(lambda: not locked("plain"), within, "the control's lock to go")
    wait_for(lambda: not locked("captured"), within, "the lock to go")


@pytest.mark.parametrize(
    "way", ["captured", *(pytest.param(way, marks=slow) for way in ("direct route", "helper"))]
)
@pytest.mark.parametrize(("dead_after", "within"), [(2, 10), pytest.param(20, 40, marks=slow)])
def test_the_target_hears_of_a_cut_once_the_path_is_back(lab, way, dead_after, within):
    """One tunnel is a daemon's that lives on, and one is of a run that has ended by then."""
    net, (options, behind) = lab.network(), WAYS[way]
    served, ran = (Sink(lab, (net.targets if behind else net.bastions)[0].host) for _ in range(2))
    jumpd = lab.jumpd(route(net.bastions[0], dead_after=dead_after))
    run = jumpd.spawn("run", *options, "--", sys.executable, "-c", LINGER, ran.address, ran.port, **PIPES)
    stream = tunnel(jumpd, served, *options[2:])
    stream.sock.sendall(b"ping")
    served.wait_count(4)
    ran.wait_count(4)
    path = net.last_leg() if way == "helper" else net.link
    path.silence()
    assert " cut [" in stream.finish(dead_after + 10)[1]
    assert " cut [" in run.communicate(timeout=15)[1]
    path.restore()
    ends = [served.wait_end(within), ran.wait_end(within)]
    # sshd ends a plain forward with a close, whatever became of its client.
    assert way == "captured" or ends == ["reset", "reset"]


@pytest.mark.parametrize("victim", ["daemon", "helper"])
def test_a_killed_carrier_resets_its_target_and_a_clean_end_still_loses_nothing(lab, victim):
    site = Site(lab)
    options = ["--via", "direct"] if victim == "daemon" else ["--helper", "bastion"]

    def read_late(sock):
        """By then jumpd has closed its socket, with bytes in it."""
        sock.shutdown(socket.SHUT_WR)
        started.wait(10)
        stays(whole.process, 1)

    late, started = Sink(lab, before=read_late), threading.Event()
    whole = tunnel(site.jumpd, late, *options)
    started.set()
    whole.sock.sendall(bytes(TAIL))
    whole.sock.shutdown(socket.SHUT_WR)
    assert (late.wait_end(), late.count, whole.finish()[0]) == ("end of file", TAIL, 0)

    sink = Sink(lab)
    tunnel(site.jumpd, sink, *options).sock.sendall(bytes(TAIL))
    sink.wait_count(TAIL)
    for pid in [site.jumpd.pid] if victim == "daemon" else helpers(site.bastion):
        os.kill(pid, signal.SIGKILL)
    assert sink.wait_end() == "reset"


# An idle session.


def drop_new_connections(sshd):
    """Its own firewall, for its SSH port alone."""
    rule = f"tcp dport {sshd.port} tcp flags & (syn | ack) == syn drop"
    rules = f"table ip guard {{\nchain input {{ type filter hook input priority 0; {rule}; }}\n}}\n"
    sshd.host.run(["nft", "-f", "-"], input=rules, check=True)


@pytest.mark.parametrize("dead_after", [3, pytest.param(20, marks=slow)])
def test_an_idle_ssh_outlives_a_firewall_on_its_port_but_not_its_host(lab, dead_after):
    net = lab.network()
    target, jumpd = net.targets[0], lab.jumpd(route(net.bastions[0], dead_after=dead_after))
    plain = shell(lab, target, net.bastions[0])
    ssh = shell(lab, target, jumpd)
    drop_new_connections(target)
    lived = stays(ssh, 1.7 * dead_after)
    assert answers(plain)
    assert lived, ssh.stderr.read()
    net.last_leg().silence()
    assert seconds_to_exit(ssh)[0] < 1.4 * dead_after + 2
    assert "cut [target_silent]" in ssh.stderr.read()


def person(lab, jumpd, target, way):
    """Someone at a remote prompt, so that ssh has put their terminal in raw mode."""
    ssh = lab.ssh_argv(
        target, "echo started; tr a-z A-Z", options=["-t"], through=jumpd if way == "connect" else None
    )
    argv = ssh if way == "connect" else [JUMPD, "run", "--capture", INSIDE, "--", *ssh]
    terminal = Terminal(lab, jumpd.host, argv, jumpd.env | {"TERM": "xterm"}, piped=False)
    terminal.expect("started")
    return terminal


@pytest.mark.parametrize(
    ("way", "host", "dead_after"),
    [
        ("connect", "alive", 3),
        ("capture", "dead", 3),
        pytest.param("connect", "dead", 20, marks=slow),
        pytest.param("capture", "alive", 20, marks=slow),
    ],
)
def test_a_person_is_told_and_a_keystroke_settles_it_while_a_script_is_cut(lab, way, host, dead_after):
    net = lab.network()
    target, jumpd = net.targets[0], lab.jumpd(route(net.bastions[0], dead_after=dead_after))
    # Bytes from the target put off its probe, which must come after the fault.
    ticking = shell(lab, target, jumpd, "while sleep 0.2; do echo; done")
    script = shell(lab, target, jumpd)
    terminal = person(lab, jumpd, target, way)
    ticking.kill()
    net.last_leg().drop_new() if host == "alive" else net.last_leg().silence()
    assert seconds_to_exit(script)[0] < 1.4 * dead_after + 2
    assert "cut [target_silent]" in script.stderr.read()
    terminal.expect("press a key")
    title, bell, _ = terminal.screen.rpartition("\x1b]2;")[2].partition("\a\a")
    assert "press a key" in title and bell
    assert stays(terminal.process, dead_after / 3), terminal.screen
    terminal.type("word\n")
    if host == "alive":
        terminal.expect("WORD")
        terminal.type("\x04")
        assert terminal.process.wait(10) == 0, terminal.screen
    else:
        assert terminal.process.wait(dead_after + 5) == 255
        terminal.expect("[target_silent]")


@slow
def test_a_terminal_alone_does_not_make_a_script_a_person(lab):
    """One ssh leaves the terminal cooked. The other is in the background, behind a prompt in raw mode."""
    net = lab.network()
    target, jumpd = net.targets[0], lab.jumpd(route(net.bastions[0], dead_after=3))
    ssh = shlex.join(
        lab.ssh_argv(target, "while sleep 0.2; do echo tick; done", through=jumpd, options=["-n"])
    )
    terminals = [
        Terminal(lab, jumpd.host, ["bash", "-c", line], jumpd.env | {"TERM": "xterm"}, piped=False)
        for line in (ssh, f"set -m; stty raw; {ssh} & wait $!")
    ]
    for terminal in terminals:
        terminal.expect("tick")
    net.last_leg().silence()
    assert max(seconds_to_exit(*(terminal.process for terminal in terminals), timeout=10)) < 6.5
    assert [record["cause"] for record in cuts(jumpd)] == ["target_silent"] * 2


# A verdict covers only what was seen.


def test_the_verdict_is_unknown_when_captures_supervisor_was_killed(lab):
    site, report = Site(lab, start=False), lab.dir / "report.json"
    script = f"echo $PPID | jumpd connect 127.0.0.1 {site.echo.port}; read go"
    options = ["--report", report, "--capture", "192.0.2.0/24"]
    run = site.jumpd.spawn("run", *options, "--", "sh", "-c", script, stdin=subprocess.PIPE, **PIPES)
    supervisor = int(run.stdout.readline())
    assert Path(f"/proc/{supervisor}/comm").read_text() == "jumpd-capture\n"
    os.kill(supervisor, signal.SIGKILL)
    said = run.communicate("\n", 20)[1]
    assert json.loads(report.read_text())["verdict"] == "unknown"
    assert "no network fault seen" not in said


def give_up(lab, site, target):
    """The report of a run whose ssh has less patience than jumpd."""
    report = lab.dir / "report.json"
    ssh = lab.ssh_argv(target, "true", options=[*THROUGH_RUN, "-oConnectTimeout=2"])
    done = site.jumpd.run("run", "--report", report, "--", *ssh)
    assert done.returncode == 255 and "timed out" in done.stderr, done.stderr
    assert "no network fault seen" not in done.stderr
    return json.loads(report.read_text())


@pytest.mark.parametrize("fault", ["MaxStartups", pytest.param("no banner", marks=slow)])
def test_an_ssh_that_gives_up_before_a_banner_is_a_failure_to_open(lab, fault):
    target = lab.sshd(config="MaxStartups 1")
    if fault == "MaxStartups":
        assert lab.local.connect(target.address, target.port).recv(4) == b"SSH-"
        assert b"SSH-" not in read_all(lab.local.connect(target.address, target.port))
        assert lab.ssh(target, "true").returncode == 255
    else:
        target.freeze()
    report = give_up(lab, Site(lab, start=False), target)
    assert (report["verdict"], report["causes"]) == ("failed", {"target_no_banner": 1})


def test_an_ssh_that_gives_up_before_its_tunnel_is_open_is_a_failure_to_open(lab):
    site = Site(lab, start=False)
    site.cable.silence()
    report = give_up(lab, site, lab.sshd())
    assert report["verdict"] == "failed" and "had no link to" in report["tunnels"][0]["message"]


def test_an_ssh_that_gives_up_on_a_silent_target_leaves_a_record_of_that_leg(lab):
    net = lab.network()
    jumpd, target = lab.jumpd(route(net.bastions[0])), net.targets[0]
    net.last_leg().silence()
    assert lab.ssh(target, "true", through=jumpd, options=["-oConnectTimeout=2"]).returncode == 255
    assert f"no connection to {target.address}:22 from" in jumpd.wait_cause("client_gone")["message"]


# The helper's source is for Python alone.


@pytest.mark.parametrize("by", ["rc file", "recorder"])
def test_nothing_is_sent_to_a_shell_that_starts_in_the_interpreters_place(lab, by):
    """This shell keeps its input and runs none of it. It shows the command first, as a recorder may."""
    heard, stand_in = lab.dir / "heard", lab.dir / "shell"
    stand_in.write_text(f'echo "$SSH_ORIGINAL_COMMAND"; printf "$ "; timeout 1 cat > {heard}\n')
    site = Site(lab, bastion=f"ForceCommand /bin/sh {stand_in}" * (by == "recorder"))
    if by == "rc file":
        (site.bastion.home / ".bashrc").write_text(f"exec /bin/sh {stand_in}\n")
    stream = site.tunnel("--resume", "30s")
    assert heard.read_text()[:200] == ""
    stream.sock.shutdown(socket.SHUT_WR)
    assert stream.finish()[0] == 0 and causes(site.jumpd) == ["finished"]


def test_connect_at_a_terminal_ends_when_the_target_does(lab):
    jumpd, server = lab.jumpd(), lab.server(lambda sock: sock.sendall(b"goodbye\n"))
    terminal = Terminal(
        lab, jumpd.host, [jumpd.program, "connect", server.address, str(server.port)], jumpd.env, piped=False
    )
    terminal.expect("goodbye")
    assert terminal.process.wait(10) == 0
    assert jumpd.wait_cause("finished")["bytes_down"] == 8
