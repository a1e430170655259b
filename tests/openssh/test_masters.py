"""Under ControlMaster, several terminals wait on one connection, and ssh may discard what jumpd says."""

import os
import signal

import pytest

from tests.lab import wait_for
from tests.lab.controls import UserConfig
from tests.lab.terminal import Terminal
from tests.links.test_redials import alias

HOLDING = "holding the tunnel"


def with_master(lab, persist, *options, bastion=""):
    gate, app = lab.sshd(config=bastion), lab.sshd()
    cable = lab.proxy(gate)
    master = f"Host app near\nControlMaster auto\nControlPersist {persist}\nControlPath {lab.dir}/%n"
    user = UserConfig(
        lab, alias("gw", cable) + alias("app", app, "ProxyJump gw") + alias("near", app) + master, cable, app
    )
    user.add_block(*options)
    return user, cable


def at_terminal(user, *arguments, file=None):
    argv = ["ssh", "-F", file or user.adopted, *arguments]
    return Terminal(user.lab, user.lab.local, argv, user.jumpd.env | {"TERM": "xterm"}, piped=False)


@pytest.mark.parametrize("persist", ["60", "no"])
def test_a_hold_is_announced_to_each_terminal_that_waits_on_it(lab, persist):
    user, cable = with_master(lab, persist, "--resume", "8h")
    first, shell = at_terminal(user, "app", "echo in; cat"), None
    first.expect("in")
    shell = at_terminal(user, "-t", "app", "echo in; cat")
    shell.expect("in")
    cable.silence()
    first.expect(HOLDING)
    shell.expect("\x1b]2;jumpd: held: ")
    late = at_terminal(user, "app", "echo late; cat")
    late.expect(HOLDING)
    cable.restore()
    for terminal in (first, late):
        terminal.expect("resumed")
    shell.expect("\x1b[23;2t")
    assert [terminal.screen.count(HOLDING) for terminal in (first, shell, late)] == [1, 1, 1]


def test_a_missing_helper_and_a_cut_are_named_under_control_persist(lab):
    user, cable = with_master(lab, "60", "--resume", "8h", bastion="AllowStreamLocalForwarding no")
    terminal = at_terminal(user, "app", "echo got-in; cat")
    terminal.expect("no helper on gw")
    terminal.expect("got-in")
    cable.reset()
    wait_for(lambda: "cut [bastion_closed]" in terminal.screen, what="the cause")


def test_an_ssh_that_was_told_to_keep_quiet_does(lab):
    user, cable = with_master(lab, "no", "--resume", "8h")
    argv = ["sh", "-c", f"exec ssh -F {user.adopted} -S none app 'echo in; cat' 2>/dev/null"]
    terminal = Terminal(lab, lab.local, argv, user.jumpd.env, piped=False)
    terminal.expect("in")
    cable.reset()
    wait_for(lambda: user.jumpd.events("tunnel_resumed"))
    terminal.type("still there\n")
    wait_for(lambda: terminal.screen.count("still there") == 2)
    assert "jumpd" not in terminal.screen


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_command_that_started_a_master_spares_its_other_sessions(lab, number):
    user, _ = with_master(lab, "60", "--hosts", "near")
    for file in (user.plain, user.adopted):
        starter = at_terminal(user, "near", "echo in; cat", file=file)
        starter.expect("in")
        other = user.cat(file, "near").working()
        os.killpg(starter.process.pid, number)
        starter.process.wait(10)
        assert other.answers()
        assert bool(user.jumpd.status()["tunnels"]) == (file == user.adopted)
        lab.local.run(["ssh", "-F", file, "-O", "exit", "near"], check=True)
        other.process.wait(10)
