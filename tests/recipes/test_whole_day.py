"""A laptop's day: ssh, rsync and psql side by side, through a long outage, a new address and a sleep."""

import filecmp
import random
import shlex
import subprocess
import time
from pathlib import Path

import pytest

from tests.capture.test_real_programs import APPLY, UnderWay, initialised, server_module
from tests.cli.test_notices import Tmux
from tests.lab import need, wait_for
from tests.lab.office import Office
from tests.lab.sleep import asleep
from tests.lab.terraform import _need_pty
from tests.scenes import cuts, outage, route

OUTAGE, SLEEP = 180, 45
# rsync moves a megabyte a second, and only while the link works, so this outlasts the faults.
RSYNC_MB = 30


class Screen:
    """An interactive ssh whose full-screen program is a remote tmux, with `cat` in its pane."""

    def __init__(self, lab, target, jumpd):
        remote = [need("tmux"), "-f", "/dev/null", "-S", str(target.tmp / "tmux")]
        remote += ["new", "echo drawn; exec cat >/dev/null", ";", "set", "status-right", "no clock"]
        ssh = lab.ssh_argv(target, shlex.join(remote), through=jumpd, options=["-tt"])
        self._tmux = Tmux(lab, f"TERM=xterm {shlex.join(ssh)}", jumpd.env)
        wait_for(lambda: all(text in self._tmux.screen() for text in ("drawn", "no clock", "0:cat")), 30)
        self._title = self._tmux.value("#{pane_title}")
        self._shown = self._tmux.screen()

    def assert_works(self, word):
        self._tmux.wait_title(lambda title: title == self._title)
        assert self._tmux.screen() == self._shown
        self._tmux.type(f"{word}.")
        wait_for(lambda: f"{word}." in self._tmux.screen(), 20, "the echo")
        self._shown = self._tmux.screen()


class Rsync:
    def __init__(self, lab, target, jumpd, upward):
        folder = lab.folder("rsync")
        self._source, self._copy = folder / "source", folder / "copy"
        self._source.write_bytes(random.randbytes(RSYNC_MB << 20))
        self._copy.touch()
        ssh = shlex.join([need("ssh"), "-F", str(lab.ssh_config(target, jumpd))])
        paths = (
            [self._source, target.remote(self._copy)] if upward else [target.remote(self._source), self._copy]
        )
        argv = [need("rsync"), "--inplace", "--whole-file", "--bwlimit=1m", "-e", ssh, *paths]
        self._process = jumpd.host.spawn(argv, jumpd.env, stderr=subprocess.PIPE, text=True)

    def assert_works(self, _word):
        before = self._copy.stat().st_size
        wait_for(lambda: self._copy.stat().st_size > before, 30, "the copy to grow")
        assert self._process.poll() is None

    def assert_finishes(self):
        said = self._process.communicate(timeout=2 * RSYNC_MB)[1]
        assert self._process.returncode == 0, said
        assert filecmp.cmp(self._source, self._copy, shallow=False)


class Psql:
    """One session with a transaction open, through a forward."""

    def __init__(self, lab, target, jumpd):
        jumpd.run("forward", "--listen", "5432", target.address, "5432", check=True)
        self._output = lab.folder("psql") / "output"
        argv = [
            Path(need("postgres")).with_name("psql"),
            "-h",
            "127.0.0.1",
            "-U",
            "admin",
            "-Atq",
            "postgres",
        ]
        with self._output.open("w") as output:
            self._process = jumpd.host.spawn(
                argv, stdin=subprocess.PIPE, stdout=output, stderr=output, text=True
            )
        self._backend = self._ask("begin; create temp table notes (word text); select pg_backend_pid();")
        self._words = []

    def _ask(self, sql):
        before = self._output.read_text()
        print(sql, file=self._process.stdin, flush=True)
        wait_for(lambda: self._output.read_text()[len(before) :].endswith("\n"), 20, "psql's answer")
        return self._output.read_text()[len(before) :].strip()

    def assert_works(self, word):
        self._words.append(word)
        sql = (
            f"insert into notes values ('{word}'); select pg_backend_pid(), string_agg(word, ' ') from notes;"
        )
        assert self._ask(sql) == f"{self._backend}|{' '.join(self._words)}"


@pytest.mark.slow
@pytest.mark.parametrize("way", ["bastion", "direct"])
def test_ssh_rsync_and_psql_survive_an_outage_a_new_address_and_a_sleep(lab, way):
    office = Office(lab)
    net = office.network
    if way == "direct":
        office.target = office.public
    query, target = office.postgres(), office.target
    Path(query("show hba_file")).write_text("local all all trust\nhost all all samenet trust\n")
    query("select pg_reload_conf()")
    jumpd = lab.jumpd(
        route(office.bastion, resume="8h") if way == "bastion" else route(resume="8h", helper="target")
    )
    clients = [Screen(lab, target, jumpd), Psql(lab, target, jumpd)]
    copies = [Rsync(lab, target, jumpd, upward) for upward in (True, False)]
    clients += copies

    def all_work(after):
        for client in clients:
            client.assert_works(after)

    all_work("start")
    outage(net.link, OUTAGE)
    # No route has changed here, so the next redial finds the path.
    wait_for(lambda: len(jumpd.events("tunnel_resumed")) == len(clients), 45, "the resumes")
    all_work("outage")
    net.change_client_address()
    all_work("move")
    with asleep(net.client, net.link):
        time.sleep(SLEEP)
    all_work("sleep")

    tunnels = jumpd.status()["tunnels"]
    assert [one["guard"] for one in tunnels] == ["helper"] * len(clients)
    assert min(one["age_seconds"] for one in tunnels) > OUTAGE + SLEEP
    for copy in copies:
        copy.assert_finishes()
    assert cuts(jumpd) == []
    assert bool(office.bastion.logins()) == (way == "bastion")


@pytest.mark.slow
def test_a_module_that_names_its_own_bastion_survives_an_outage(lab):
    _need_pty()
    office = Office(lab)
    module = server_module(office, f'bastion_host = "{office.bastion.address}"')
    main = f'module "server" {{\n source = "./server"\n host = "{office.target.address}"\n}}'
    folder = initialised(office, "terraform", {"main.tf": main, "server/main.tf": module})
    options = ["--capture", "*:22", "--helper", "target", "--target-user", lab.user, "--resume", "90s"]
    run = UnderWay(office, folder, *options, "--", need("terraform"), *APPLY)
    outage(office.network.link, 60)
    run.release()
    assert run.process.wait(60) == 0 and "resumed after an outage" in run.output(), run.output()
    assert office.target.logins() == 1
