"""SSH_ASKPASS answers for a caller that is waiting, when it would for ssh."""

import pytest

from tests.lab import keygen
from tests.lab.prompting import CODE_PROMPT, SECRET, PromptingBastion
from tests.lab.terminal import at_terminal
from tests.lab.trips import Trips, bastion


def askpass(lab, last=f"echo '{SECRET}'"):
    path = lab.folder("bin") / "askpass"
    path.write_text(f'#!/bin/sh\necho "$1" >> {lab.dir}/asked\n{last}\n')
    path.chmod(0o755)
    return {"SSH_ASKPASS": path}


def test_it_is_used_with_no_terminal_exactly_when_ssh_uses_it(lab):
    key = keygen(lab.dir / "locked")
    lab.local.run(["ssh-keygen", "-p", "-a", "1", "-P", "", "-N", SECRET, "-f", key.path], check=True)
    sshd = lab.sshd(authorized=[key])
    cases = [
        ({}, False),
        ({"DISPLAY": ":0"}, True),
        ({"DISPLAY": ":0", "SSH_ASKPASS_REQUIRE": "never"}, False),
        ({"SSH_ASKPASS_REQUIRE": "prefer"}, False),
        ({"SSH_ASKPASS_REQUIRE": "force"}, True),
    ]
    # Each case has a bastion with settings of its own, so that none shares another's link.
    config = [bastion(sshd, f"b{n}", identity_files=key.path, max_age=f"{n + 1}h") for n in range(len(cases))]
    trips = Trips(lab, lab.jumpd("".join(config)))
    for number, (env, asks) in enumerate(cases):
        env |= askpass(lab)
        control = lab.ssh(sshd, "true", options=["-oBatchMode=no", "-i", key.path], env=env)
        assert (control.returncode == 0) == asks, env
        assert trips.take(f"b{number}", env=env).cause == ("finished" if asks else "login_required"), env


@pytest.mark.parametrize("need", ["", "force"])
def test_a_terminal_goes_first_unless_it_is_required(lab, need):
    jumpd = lab.jumpd(bastion(PromptingBastion(lab)))
    env = askpass(lab) | {"DISPLAY": ":0", "SSH_ASKPASS_REQUIRE": need}
    terminal = at_terminal(lab, jumpd, "login", "b", env=env)
    if not need:
        terminal.answer(CODE_PROMPT, SECRET)
    assert terminal.finish()[0] == 0
    assert (lab.dir / "asked").exists() == bool(need)
    assert SECRET not in jumpd.log()


def test_cancelling_it_sends_no_answer(lab):
    gate = PromptingBastion(lab, "password")
    env = askpass(lab, "exit 1") | {"SSH_ASKPASS_REQUIRE": "force"}
    done = lab.jumpd(bastion(gate)).run("login", "b", env=env)
    assert (done.returncode, gate.challenges) == (1, 0)
    assert "SSH_ASKPASS exited with status 1" in done.stderr
    assert (lab.dir / "asked").read_text() == f"{lab.user}@b's password: \n"


def test_a_stale_password_is_sent_less_often_than_fail2ban_allows(lab):
    gate = PromptingBastion(lab, "password")
    env = askpass(lab, "echo stale") | {"SSH_ASKPASS_REQUIRE": "force"}
    jumpd = lab.jumpd(bastion(gate))
    for _ in range(2):
        assert jumpd.run("login", "b", env=env).returncode == 1
    said = jumpd.run("connect", "--via", "b", "127.0.0.1", env=env).stderr
    assert gate.challenges == 4 and "the next try is in 10 min" in said
