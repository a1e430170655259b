"""`jumpd connect`, the control socket, and the daemon that starts on demand."""

import os
import resource
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import pytest

from jumpd.control import hangup, messages
from tests.lab import JUMPD, Lab, echo, echoes, free_port, need, read_all, wait_for
from tests.lab.site import NOBODY
from tests.lab.tools import need_root
from tests.scenes import echo_tunnel, failure, route, tunnel


def test_it_imports_only_a_little_of_the_standard_library(lab):
    jumpd, server = lab.jumpd(), lab.server(echo)
    command = [sys.executable, "-X", "importtime", JUMPD, "connect", server.address, server.port]
    done = lab.local.run(command, env=jumpd.env, input="hello")
    assert done.stdout == "hello"
    after_site = done.stderr.partition("| site\n")[2]
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in after_site.splitlines()}
    assert imported - sys.stdlib_module_names == {"jumpd"}
    assert not imported & {"asyncio", "json", "socket", "typing", "subprocess", "argparse"}


def test_no_byte_passes_through_it(lab):
    stream = echo_tunnel(lab, lab.jumpd())
    stream.process.send_signal(signal.SIGSTOP)
    assert echoes(stream.sock)


def test_it_copies_for_files_and_terminals(lab):
    jumpd, server = lab.jumpd(), lab.server(echo)
    (lab.dir / "in").write_bytes(data := os.urandom(3 << 20))
    with open(lab.dir / "in") as source, open(lab.dir / "out", "w") as sink:
        assert jumpd.spawn("connect", server.address, server.port, stdin=source, stdout=sink).wait(20) == 0
    assert (lab.dir / "out").read_bytes() == data

    ours, theirs = os.openpty()
    shouting = lab.server(lambda sock: sock.sendall(read_all(sock).upper()))
    client = jumpd.spawn("connect", shouting.address, shouting.port, stdin=theirs, stdout=theirs)
    os.write(ours, b"typed\n\x04")
    assert client.wait(10) == 0
    assert os.read(ours, 100) == b"typed\r\nTYPED\r\n"
    os.close(ours), os.close(theirs)


def test_a_shells_pipes_are_left_blocking(lab):
    jumpd, server = lab.jumpd(), lab.server(echo)
    check = f"{sys.executable} -c 'import os; print(os.get_blocking(0), os.get_blocking(1))'"
    done = lab.local.run(
        ["sh", "-c", f"{JUMPD} connect 127.0.0.1 {server.port}; {check}"], env=jumpd.env, input="hi "
    )
    assert done.stdout == "hi True True\n"


@pytest.mark.crowd
def test_fifty_first_calls_start_one_daemon_that_holds_nothing_of_theirs(lab):
    bastion, server = lab.sshd(), lab.server(echo)
    jumpd = lab.jumpd(route(bastion), start=False, listen=False)
    calls = f"for i in $(seq 50); do echo $i | {JUMPD} connect 127.0.0.1 {server.port} 7>&2 & done; wait"
    # This returns only once every copy of the output pipes is closed.
    done = lab.local.run(["sh", "-c", calls], env=jumpd.env, timeout=90)
    assert sorted(map(int, done.stdout.split())) == list(range(1, 51)), done.stderr
    assert len(jumpd.events("ready")) == 1 and bastion.logins() <= 4
    daemon = jumpd.status()["daemon"]
    assert (daemon["mode"], daemon["ssh"], daemon["metrics"]) == ("on-demand", None, None)
    assert os.readlink(f"/proc/{jumpd.pid}/cwd") == "/"


def test_an_idle_on_demand_daemon_exits(lab):
    jumpd = lab.jumpd("[limits]\nidle_exit = 2", start=False, listen=False)
    stream = echo_tunnel(lab, jumpd)
    stream.sock.close()
    wait_for(lambda: jumpd.events("stopped"))
    assert not jumpd.socket_path.exists()


def test_a_bad_config_reaches_the_caller_who_started_the_daemon(lab):
    status, said = lab.jumpd("[supervise]\ndead_aftr = 3", start=False).connect("127.0.0.1", 1).finish(30)
    assert status == 2 and "did you mean 'dead_after'" in said


def test_pipes_are_left_blocking_when_the_daemon_dies(lab):
    jumpd, server = lab.jumpd(), lab.server(echo)
    source, feed = os.pipe()
    with open(source), open(feed, "w"):
        client = jumpd.spawn("connect", server.address, server.port, stdin=source)
        wait_for(lambda: server.accepted, what="the daemon to take the pipe")
        jumpd.process.kill()
        assert client.wait(10) == 1
        assert os.get_blocking(source)


def test_a_control_master_outlives_the_terminal_that_sshpass_closes(lab):
    jumpd, target = lab.jumpd(), lab.sshd()
    options = ["-oControlMaster=auto", "-oControlPersist=60", f"-oControlPath={lab.dir}/master"]
    argv = [need("sshpass"), "-p", "unused", *lab.ssh_argv(target, "echo in", through=jumpd, options=options)]
    # The master's ProxyCommand shares a process group with this ssh, and is hung up on when it ends.
    for _ in range(3):
        assert lab.local.run(argv, env=jumpd.env).stdout == "in\n"
    assert (target.logins(), jumpd.why()) == (1, [])
    lab.ssh(target, through=jumpd, options=[*options, "-Oexit"], check=True)
    assert wait_for(jumpd.why)[0]["cause"] in ("finished", "client_gone")


def test_sighup_ends_it_only_together_with_its_client(lab):
    """ssh signals and then exits. Whoever waits for ssh's stderr to close waits for `connect` too."""
    stream = tunnel(lab.jumpd(), lab.server(lambda sock: (echo(sock), time.sleep(30))))
    assert echoes(stream.sock)
    stream.process.send_signal(signal.SIGHUP)
    with pytest.raises(subprocess.TimeoutExpired):
        stream.process.wait(hangup.EXIT_WITHIN + 0.5)
    assert echoes(stream.sock)
    stream.process.send_signal(signal.SIGHUP)
    stream.sock.close()
    assert stream.finish() == (129, "")


def test_it_says_when_the_daemon_dies_or_hangs(lab):
    jumpd = lab.jumpd()
    stream = echo_tunnel(lab, jumpd)
    jumpd.process.send_signal(signal.SIGSTOP)
    assert "has not answered for 10 s" in failure(jumpd, "127.0.0.1", free_port())
    assert stream.process.poll() is None
    jumpd.process.kill()
    status, said = stream.finish()
    assert status == 1 and "the daemon died" in said
    assert read_all(stream.sock) == b""


def test_serve_fails_clearly_on_a_taken_port_or_socket(lab):
    first = lab.jumpd()
    done = lab.jumpd(f"[listen]\nssh = {first.ssh_port}\nmetrics = false", start=False).run("serve")
    assert done.returncode == 1 and f"(pid {first.pid})" in done.stderr and "Traceback" not in done.stderr
    done = first.run("serve")
    assert done.returncode == 1 and "already running" in done.stderr
    assert first.status()["daemon"]["pid"] == first.pid


def test_each_config_file_gets_its_own_daemon(lab):
    jumpd, other = lab.jumpd(), lab.dir / "other.toml"
    other.write_text("ssh_config = false\n[listen]\nssh = false\nmetrics = false\n")
    done = jumpd.run("connect", "--config", other, "127.0.0.1", "1")
    assert done.returncode == 2 and str(other) in done.stderr
    by_name = {"JUMPD_SOCKET": None}
    assert jumpd.run("serve", "--detach", "--config", other, env=by_name).returncode == 0
    assert '"detached"' in jumpd.run("--config", other, "status", "--json", env=by_name).stdout
    assert jumpd.run("stop", "--config", other, env=by_name).returncode == 0
    assert jumpd.status()["daemon"]["mode"] == "foreground"


@pytest.mark.parametrize(
    "arguments",
    [
        [""],
        ["a b"],
        ["$(id)"],
        ["-oProxyCommand=x"],
        ["--", "-x"],
        ["h", "0"],
        ["h", "65536"],
        ["h", "٢٢"],
        [],
        ["h", "22", "x"],
    ]
    + [["--via", via, "h"] for via in ("", "a,,b", "-oProxyCommand=x", "a;b", "`id`@h", "h:x", "direct,a")]
    + [["--wait", "soon", "h"], ["--dead-after", "0", "h"], ["h", "--via"]],
    ids=" ".join,
)
def test_malformed_requests_are_refused_at_once(shared_daemon, arguments):
    done = shared_daemon.run("connect", *arguments, input="")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("jumpd: ") and done.stderr.count("\n") == 1


@pytest.fixture(scope="module")
def shared_daemon():
    with Lab() as lab:
        yield lab.jumpd('[[routes]]\ntargets = "nothing"\nvia = "direct"')


def as_nobody(act):
    """Run `act` under another effective user, which is what a socket's peer is told."""
    need_root("acting as another user")
    if (pid := os.fork()) == 0:
        try:
            os.seteuid(NOBODY)
            act()
        finally:
            os._exit(0)
    os.waitpid(pid, 0)


def test_another_user_is_refused_even_past_the_file_modes(lab):
    jumpd = lab.jumpd()
    assert jumpd.socket_path.stat().st_mode & 0o777 == 0o600
    for path in (jumpd.socket_path, jumpd.socket_path.parent, jumpd.home, lab.dir):
        path.chmod(0o777)
    with socket.socket(socket.AF_UNIX) as sock:
        as_nobody(lambda: sock.connect(str(jumpd.socket_path)))
        sock.settimeout(5)
        assert "[denied]" in messages.take(bytearray(read_all(sock)), 1000)["text"]


def test_it_hands_nothing_to_another_users_socket(lab):
    jumpd = lab.jumpd(start=False, env={"JUMPD_SOCKET": str(lab.dir / "theirs")})
    with socket.socket(socket.AF_UNIX) as sock:
        sock.bind(str(lab.dir / "theirs"))
        as_nobody(sock.listen)
        assert f"belongs to user {NOBODY}" in failure(jumpd, "127.0.0.1", 1)
        with sock.accept()[0] as call:
            assert read_all(call) == b""


def test_the_limit_on_tunnels_refuses_quickly_and_spares_open_ones(lab):
    jumpd, server = lab.jumpd("[limits]\ntunnels = 2\nunauthenticated = 3"), lab.server(echo)
    streams = [tunnel(jumpd, server) for _ in range(2)]
    assert all(echoes(one.sock) for one in streams)
    assert "[overloaded]" in failure(jumpd, server.address, server.port)
    idlers = [lab.local.connect("127.0.0.1", jumpd.ssh_port) for _ in range(3)]
    assert "[overloaded]" in lab.ssh(jumpd.listener(), "true").stderr
    assert all(echoes(one.sock) for one in streams)
    for sock in idlers:
        sock.close()


@pytest.mark.parametrize("hops", [0, 1])
def test_running_out_of_descriptors_is_overloaded_and_passes(lab, hops):
    jumpd, server = lab.jumpd(route(*[lab.sshd()] * hops)), lab.server(echo)
    stream = tunnel(jumpd, server)
    assert echoes(stream.sock)
    hard = resource.prlimit(jumpd.pid, resource.RLIMIT_NOFILE)[1]
    # A write of the journal would change which descriptors are free. Under this limit none can begin.
    resource.prlimit(jumpd.pid, resource.RLIMIT_NOFILE, (0, hard))
    wait_for(lambda: not jumpd.is_writing_journal(), what="a write of the journal to end")
    used = jumpd.descriptors()
    free = [fd for fd in range(200) if fd not in used]
    for spare in range(3):
        resource.prlimit(jumpd.pid, resource.RLIMIT_NOFILE, (free[spare], hard))
        assert "[overloaded]" in failure(jumpd, server.address, server.port)
        assert echoes(stream.sock)
    # Enough to take the request, and too few to read keys and dial.
    for spare in (3, 4):
        resource.prlimit(jumpd.pid, resource.RLIMIT_NOFILE, (free[spare], hard))
        other = tunnel(jumpd, server, "--via", lab.sshd().hop)
        with suppress(OSError):
            if echoes(other.sock):
                other.sock.close()
        status, said = other.finish()
        assert status == 0 or "[overloaded]" in said
    resource.prlimit(jumpd.pid, resource.RLIMIT_NOFILE, (hard, hard))
    assert echoes(tunnel(jumpd, server).sock) and echoes(stream.sock)


def test_an_on_demand_daemon_follows_its_config(lab):
    bastion, jumpd = lab.sshd(), lab.jumpd(start=False, listen=False)
    echo_tunnel(lab, jumpd)
    jumpd.write_config(route(bastion))
    echo_tunnel(lab, jumpd)
    assert bastion.logins() == 1


def test_common_slips_get_their_own_advice(shared_daemon):
    for host in ("app:22", "root@app"):
        assert "is more than a host" in shared_daemon.run("connect", host, input="").stderr
    assert shared_daemon.run("setup", "systemd", "--resume", "90s").returncode == 2
    done = shared_daemon.host.run(["sh", "-c", f"{JUMPD} status >/dev/full"], env=shared_daemon.env)
    assert (done.returncode, done.stderr.count("\n")) == (1, 1)
