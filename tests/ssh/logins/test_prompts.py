"""One code for everything, on a bastion whose second factor is real PAM."""

import shlex
import subprocess
import time

import psutil
import pytest

from tests.lab import JUMPD, need, wait_for
from tests.lab.site import PIPES

from .gate import Gate

PROMPT = "@gate) Password: "


@pytest.fixture
def gate(lab):
    return Gate(lab, lab.sshd(second_factor=True))


def test_three_runs_and_an_ssh_cost_one_code_after_a_login(lab, gate):
    person = gate.askpass(gate.bastion.code)
    project = gate.project("echo applied", env=person)
    gate.jumpd.run("login", "gate", env=person, check=True)
    under = [*gate.capture, "--"]
    assert project.run("init", under=under).returncode == project.run("plan", under=under).returncode == 0
    assert "applied" in project.apply(under=under).stdout
    done = lab.ssh(gate.target, "echo hi", through=gate.jumpd, connect_options=["--via", "gate"])
    assert done.stdout == "hi\n"
    assert gate.connect(under=["run", "--identity", lab.key.path]).stdout == "ping"
    assert (len(gate.asked), gate.bastion.logins()) == (1, 1)
    assert gate.control(person) and gate.control(person) and len(gate.asked) == 3


@pytest.mark.parametrize("joined", [True, False], ids=["joined", "private"])
def test_an_apply_asks_by_itself_and_one_more_code_saves_it_after_a_reset(gate, joined):
    go = gate.dir / "go"
    project = gate.project(f"echo begun; while [ ! -e {go} ]; do sleep 0.1; done; echo applied")
    if joined:
        gate.jumpd.start()
    argv = [*gate.capture, "--resume", "90s", "--", need("terraform"), "apply", "-no-color"]
    terminal = gate.at_terminal(argv, project.env | {"TF_INPUT": "1"}, cwd=project.dir)
    terminal.answer("Enter a value:", "yes")
    terminal.answer(PROMPT, gate.bastion.code)
    terminal.expect("(remote-exec): begun")
    gate.cable.reset()
    terminal.answer(PROMPT, gate.bastion.code)
    terminal.expect("resumed")
    go.touch()
    terminal.expect("Apply complete")
    assert (terminal.finish()[0], gate.bastion.logins()) == (0, 2)
    assert terminal.screen.count(PROMPT) == 2 and gate.bastion.code not in terminal.screen


def test_a_command_that_is_reading_the_terminal_never_gets_the_code(gate):
    terminal = gate.at_terminal(gate.echoes("--resume", "90s"))
    terminal.answer("started", "one")
    terminal.answer(PROMPT, gate.bastion.code)
    for word in ("two", "three", "four"):
        terminal.expect("echo ")
        gate.cable.reset()
        terminal.answer(PROMPT, gate.bastion.code)
        terminal.answer("resumed", word)
    terminal.expect("echo four")
    assert gate.bastion.code not in terminal.screen and terminal.echoing


def test_neither_a_pager_nor_ctrl_z_nor_typing_ahead_mixes_up_the_code(gate):
    go = gate.dir / "go"
    pager = "exec 3<$(tty) </dev/null; (head -n1 <&3 | sed s/^/stolen:/) & echo started"
    connect = f"echo ping | setsid -w {JUMPD} connect --via gate 127.0.0.1 {gate.echo.port}"
    script = f"{pager}; until [ -e {go} ]; do sleep 0.1; done; {connect}; wait"
    terminal = gate.at_terminal([JUMPD, "run", "--", "sh", "-c", script])
    terminal.expect("started")
    terminal.type("ahead")
    terminal.expect("ahead")
    go.touch()
    terminal.expect(PROMPT)
    terminal.type(f"\x1a\x15{gate.bastion.code}\n")
    terminal.answer("ping", "later")
    terminal.expect("stolen:later")


def test_the_command_goes_on_if_the_run_is_killed_at_a_prompt(gate):
    terminal = gate.at_terminal(["sh", "-c", '"$@"; sleep 30', "sh", *gate.echoes()])
    terminal.answer("started", "one")
    terminal.expect(PROMPT)
    [run] = psutil.Process(terminal.process.pid).children()
    [command] = [one for one in run.children() if one.status() == psutil.STATUS_STOPPED]
    run.kill()
    wait_for(lambda: not command.is_running() or command.status() != psutil.STATUS_STOPPED, 5, "SIGCONT")


def test_ctrl_c_at_a_runs_prompt_ends_the_command_and_restores_the_terminal(gate):
    terminal = gate.at_terminal(gate.echoes())
    terminal.answer("started", "one")
    terminal.expect(PROMPT)
    terminal.type("\x03")
    assert terminal.finish()[0] != 0
    assert terminal.echoing and "KeyboardInterrupt" in terminal.screen


def test_a_run_that_declines_is_not_asked_again_and_the_named_command_helps(gate):
    terminal = gate.at_terminal(gate.echoes())
    terminal.answer("started", "one")
    terminal.expect(PROMPT)
    terminal.type("\x04")
    terminal.answer("echo failed", "two")
    terminal.expect("echo failed")
    assert terminal.screen.count(PROMPT) == 1 and "`jumpd login gate`" in terminal.screen
    gate.jumpd.run("login", "gate", env=gate.askpass(gate.bastion.code), check=True)
    terminal.type("three\n")
    terminal.expect("echo three")


@pytest.mark.parametrize("own_key", [False, True], ids=["", "identity"])
@pytest.mark.parametrize("joined", [True, False], ids=["joined", "private"])
def test_a_login_in_another_terminal_reaches_a_run_that_has_nobody_to_ask(lab, joined, own_key):
    gate = Gate(lab, lab.sshd(second_factor=True), key=not own_key)
    person = gate.askpass(gate.bastion.code)
    if joined:
        gate.jumpd.start()
    run = gate.run("--resume", "90s", *(["--identity", lab.key.path] if own_key else []))
    if joined and own_key:  # Until it has asked, only the run knows which key is meant.
        assert run.say("none") == "failed"
    gate.jumpd.run("login", "gate", env=person, check=True)
    assert run.say("one") == "one"
    gate.cable.reset()
    run.send("two")
    wait_for(lambda: [link["state"] for link in gate.jumpd.status()["links"]] == ["login_required"])
    gate.jumpd.run("login", "gate", env=person, check=True)
    assert run.reply() == "two"
    assert (len(gate.asked), gate.jumpd.pid is not None) == (2, joined)


def test_whoever_answers_revives_every_tunnel_on_that_bastion(gate):
    gate.jumpd.start()
    asked, unasked = (
        gate.run("--resume", "90s", env=gate.askpass(gate.bastion.code)),
        gate.run("--resume", "90s"),
    )
    assert (asked.say("one"), unasked.say("one")) == ("one", "one")
    stream = gate.jumpd.connect("127.0.0.1", gate.echo.port, "--via", "gate", "--resume", "90s")
    stream.sock.sendall(b"1")
    assert stream.sock.recv(1) == b"1"
    gate.cable.reset()
    stream.sock.sendall(b"2")
    assert (unasked.say("two"), asked.say("two"), stream.sock.recv(1)) == ("two", "two", b"2")
    assert len(gate.asked) == 2


def test_a_run_learns_an_unknown_host_key_without_stopping_its_command(lab):
    gate = Gate(lab, lab.sshd())
    gate.known_hosts.write_text("")
    terminal = gate.at_terminal(gate.echoes())
    terminal.answer("started", "one")
    terminal.expect("echo one")
    assert "learnt the host key" in terminal.screen


@pytest.mark.parametrize("where", ["bastion", "client", "client in a run"])
def test_batch_mode_never_prompts_and_a_login_still_helps(lab, where):
    gate = Gate(lab, lab.sshd(second_factor=True), "BatchMode yes" if where == "bastion" else "")
    person, target = gate.askpass(gate.bastion.code), lab.sshd()
    options = ["-o", f"ProxyCommand={JUMPD} connect --via gate %h %p"]
    options += ["-o", "BatchMode no"] if where == "bastion" else []
    argv = [
        *([JUMPD, "run", "--"] if "run" in where else []),
        *lab.ssh_argv(target, "echo hi", options=options),
    ]
    gate.jumpd.start()
    done = lab.local.run(argv, env=gate.jumpd.env | person)
    assert (gate.asked, "[login_required]" in done.stderr) == ([], True)
    gate.jumpd.run("login", "gate", env=person, check=True)
    assert lab.local.run(argv, env=gate.jumpd.env | person).stdout == "hi\n"


def with_block(gate, target, *options):
    with gate.ssh_config.open("a") as file:
        file.write(f"Host app\nHostName {target.address}\nPort {target.port}\nProxyJump gate\n")
        file.write(f"IdentityFile {gate.lab.key.path}\n")
    with gate.known_hosts.open("a") as file:
        file.write(target.known_hosts)
    gate.jumpd.run("setup", "ssh", "--install", *options, check=True)
    return ["ssh", "-F", gate.ssh_config]


def test_a_run_that_has_ended_starts_no_login_for_the_ssh_that_it_left(lab):
    gate = Gate(lab, lab.sshd(second_factor=True))
    ssh = shlex.join(map(str, with_block(gate, lab.sshd())))
    gate.jumpd.start()
    command = ["sh", "-c", f"{ssh} -fN app >/dev/null 2>&1"]
    gate.jumpd.run("run", "--resume", "90s", "--", *command, env=gate.askpass(gate.bastion.code), check=True)
    gate.cable.reset()
    wait_for(lambda: gate.jumpd.events("tunnel_login_needed"), what="the hold to ask for a login")
    assert (len(gate.asked), gate.jumpd.events("dial_failed")) == (1, [])


def test_completion_uses_the_users_master_and_asks_nothing(lab):
    gate = Gate(lab, lab.sshd(second_factor=True), f"ControlPath {lab.dir}/master")
    ssh, env = with_block(gate, lab.sshd()), gate.jumpd.env | gate.askpass(gate.bastion.code)
    complete = [*ssh, "-o", "Batchmode yes", "app", "echo /etc"]
    assert (lab.local.run(complete, env=env).stdout, gate.asked) == ("", [])
    lab.local.spawn([*ssh, "-MN", "gate"], env=env)
    wait_for((lab.dir / "master").exists)
    assert lab.local.run(complete, env=env).stdout == "/etc\n"
    assert len(gate.asked) == 1


@pytest.mark.parametrize("session_open", [True, False], ids=["a session open", "none"])
def test_on_a_new_address_a_new_ssh_asks_within_seconds_and_revives_the_held_one(lab, session_open):
    network = lab.network(bastion={"second_factor": True})
    bastion, target, client = network.bastions[0], network.targets[0], network.client
    gate = Gate(lab, lab.sshd())  # Only for its files.
    gate.jumpd.write_config(f'ssh_config = "{gate.ssh_config}"')
    gate.ssh_config.write_text(
        f"Host gate\nHostName {bastion.address}\nPort 22\n{gate.ssh_config.read_text()}"
    )
    gate.known_hosts.write_text(bastion.known_hosts)
    ssh, env = with_block(gate, target, "--resume", "8h"), gate.jumpd.env | gate.askpass(bastion.code)
    first = client.spawn([*ssh, "app", "cat"], env=env, stdin=subprocess.PIPE, **PIPES)

    def echo(line):
        print(line, file=first.stdin, flush=True)
        return first.stdout.readline().strip()

    assert echo("one") == "one"
    if not session_open:
        first.communicate(timeout=10)
    network.change_client_address()
    began = time.monotonic()
    assert client.run([*ssh, "app", "echo hi"], env=env).stdout == "hi\n"
    assert time.monotonic() - began < 10  # Half of dead_after, which it must not wait out.
    assert (len(gate.asked), not session_open or echo("two") == "two") == (2, True)
