"""A ProxyCommand as the first hop."""

import os
import threading
import time
from pathlib import Path

import pytest

from tests.lab import JUMPD, keygen, netcat, read_all, wait_for
from tests.lab.prompting import SECRET, PromptingBastion
from tests.lab.terminal import at_terminal
from tests.lab.trips import Trips, bastion


def script(lab, body):
    """A command that runs `body`, and then copies to the bastion."""
    path = lab.folder("bin") / "proxy"
    path.write_text(f'#!/bin/sh\n{body}\nexec {netcat.COMMAND} "$1" "$2"\n')
    path.chmod(0o755)
    return f"{path} %h %p"


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def test_runs_in_a_shell_with_tokens_in_the_callers_folder(lab):
    sshd, folder = lab.sshd(), lab.folder("project")
    command = script(lab, 'echo "$3|$4" > seen') + " '%r 100%%' $((6 * 7))"
    Trips(lab, lab.jumpd(bastion(sshd, proxy_command=command))).succeed(cwd=folder)
    assert (folder / "seen").read_text() == f"{lab.user} 100%|42\n"


def test_stderr_stays_out_of_the_stream_however_much_there_is(lab):
    command = script(lab, "echo SSH-2.0-noise >&2; head -c 300000 /dev/zero >&2")
    Trips(lab, lab.jumpd(bastion(lab.sshd(), proxy_command=command))).succeed()


def test_greeting_on_stdout_before_the_banner_is_ignored(lab):
    command = script(lab, "echo; echo Starting session with SessionId: abc")
    Trips(lab, lab.jumpd(bastion(lab.sshd(), proxy_command=command))).succeed()


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("echo 'Token has expired' >&2; exit 255", "Token has expired"),
        ("echo 'Open this page to log in' >&2; sleep 60", "Open this page to log in"),
        ("exec no-such-program", "no-such-program: not found"),
    ],
    ids=["exits", "hangs", "missing"],
)
def test_stderr_is_in_the_cause(lab, body, words):
    config = bastion(lab.sshd(start=False), proxy_command=script(lab, body))
    trips = Trips(lab, lab.jumpd('[supervise]\nconnect_timeout = "2s"\n' + config))
    assert words in trips.fail("bastion_unreachable").partition("Its ProxyCommand said: ")[2]


def test_death_of_the_command_cuts_tunnels_with_its_last_words(lab):
    command = script(lab, f"echo $$ > {lab.dir}/pid; echo 'Session will time out' >&2")
    stream = Trips(lab, lab.jumpd(bastion(lab.sshd(), proxy_command=command))).hold()
    os.kill(int((lab.dir / "pid").read_text()), 9)
    status, stderr = stream.finish()
    assert (status, "cut [bastion_closed]" in stderr) == (1, True), stderr
    assert "Its ProxyCommand said: Session will time out" in stderr


@pytest.mark.parametrize("ending", ["idle", "stop", "refused"])
def test_process_group_ends_with_the_link(lab, ending):
    command = script(lab, f"trap '' TERM HUP; sleep 300 >/dev/null & echo $$ $! > {lab.dir}/pids")
    sshd = lab.sshd(authorized=[] if ending == "refused" else None)
    idle = '[supervise]\nlink_idle = "1s"\n' if ending == "idle" else ""
    jumpd = lab.jumpd(idle + bastion(sshd, proxy_command=command))
    assert Trips(lab, jumpd).take().cause == ("auth_failed" if ending == "refused" else "finished")
    pids = (lab.dir / "pids").read_text().split()
    if ending == "stop":
        assert all(map(alive, pids))
        jumpd.process.terminate()
    wait_for(lambda: not any(map(alive, pids)), what="the command and its child to end")


def test_gets_the_bastions_env_over_the_callers(lab):
    command = script(lab, f'echo "$BOTH $CALLER ${{DAEMON-unset}}" > {lab.dir}/seen')
    config = bastion(lab.sshd(), proxy_command=command) + 'env = { BOTH = "bastion" }\n'
    trips = Trips(lab, lab.jumpd(config, env={"DAEMON": "daemon", "CALLER": "daemon"}))
    trips.succeed(env={"BOTH": "caller", "CALLER": "caller", "DAEMON": None})
    assert (lab.dir / "seen").read_text() == "bastion caller unset\n"


def test_callers_with_different_profiles_share_neither_link_nor_host_key(lab):
    prod, test = lab.sshd(), lab.sshd()
    command = script(lab, f'[ "$AWS_PROFILE" = test ] && set -- "$1" {test.port}')
    trips = Trips(lab, lab.jumpd(bastion(prod, proxy_command=command)))
    trips.succeed(env={"AWS_PROFILE": "prod"})
    trips.succeed(env={"AWS_PROFILE": "test"})
    trips.succeed(env={"AWS_PROFILE": "prod", "OLDPWD": "/elsewhere"})
    assert (prod.logins(), test.logins()) == (1, 1)
    trips.succeed(env={"AWS_PROFILE": "prod", "AWS_ACCESS_KEY_ID": "another"})
    assert (prod.logins(), test.logins()) == (2, 1)


def test_saturated_slow_link_is_not_cut(lab):
    proxy, size = lab.proxy(lab.sshd()), 1_000_000
    counter = lab.server(lambda sock: sock.sendall(b"%d" % len(read_all(sock))))
    jumpd = lab.jumpd(bastion(proxy, proxy_command=script(lab, "")))
    jumpd.run("login", "b", check=True)
    proxy.limit(1_000_000)
    stream = jumpd.connect(counter.address, counter.port, "--via", "b", "--dead-after", "4s")
    began = time.monotonic()
    threading.Thread(target=lambda: (stream.sock.sendall(bytes(size)), stream.sock.shutdown(1))).start()
    assert stream.finish(timeout=90) == (0, "")
    assert read_all(stream.sock) == b"%d" % size
    assert time.monotonic() - began > 7


def test_key_and_known_hosts_that_the_command_writes_are_used(lab):
    """As a wrapper for AWS SSM does: it makes a key for each connection, and installs it on the host."""
    sshd, key, known = lab.sshd(authorized=[]), lab.dir / "one-off", lab.dir / "fetched"
    command = script(
        lab,
        f"sleep 0.3; ssh-keygen -q -t ed25519 -N '' -f {key}; cp {key}.pub {sshd.authorized_keys}\n"
        f"printf '{sshd.known_hosts}' > {known}",
    )
    options = [f"-oProxyCommand={command}", f"-oIdentityFile={key}", f"-oUserKnownHostsFile={known}"]
    assert lab.ssh(sshd, "true", options=[*options, "-oStrictHostKeyChecking=yes"]).returncode == 0
    for path in (key, key.with_suffix(".pub"), known):
        path.unlink()
    config = bastion(
        sshd, proxy_command=command, identity_files=key, known_hosts=known, host_key_policy="strict"
    )
    Trips(lab, lab.jumpd(config)).succeed()


def through_ssh(lab, gate, *options):
    return f"ssh -F {lab.ssh_config(gate)} -oBatchMode=no {' '.join(options)} -W %h:%p {gate.address}"


def test_its_prompt_is_relayed_under_login_and_named_otherwise(lab):
    gate = PromptingBastion(lab, "password")
    jumpd = lab.jumpd(
        bastion(lab.sshd(), proxy_command=through_ssh(lab, gate, "-oPreferredAuthentications=password"))
    )
    trips, prompt = Trips(lab, jumpd), f"{lab.user}@127.0.0.1's password:"
    for _ in range(4):
        message = trips.fail("login_required")
        assert f"""its ProxyCommand's "{prompt}\"""" in message
        assert "Run `jumpd login b` in a terminal." in message
    assert (len(gate.connections), gate.challenges) == (1, 0)

    terminal = at_terminal(lab, jumpd, "login", "b")
    terminal.answer(prompt, "wrong")
    terminal.expect("Permission denied, please try again.")
    terminal.answer(prompt, SECRET)
    assert terminal.finish()[0] == 0
    trips.succeed()
    assert (len(gate.connections), gate.challenges) == (2, 2)
    assert SECRET not in terminal.screen + jumpd.log()


def test_answer_that_was_shown_as_it_was_typed_is_not_among_its_last_words(lab):
    command = script(lab, "printf 'MFA code: ' > /dev/tty; read code < /dev/tty; echo 'Bad code' >&2; exit 1")
    terminal = at_terminal(
        lab, lab.jumpd(bastion(lab.sshd(start=False), proxy_command=command)), "login", "b"
    )
    terminal.answer("MFA code: ", "271828")
    status, _, stderr = terminal.finish()
    assert (status, "271828" in terminal.screen) == (1, True)
    assert "reached no SSH server" in stderr and "said: MFA code: Bad code" in stderr


def test_its_link_is_shown_to_a_person_and_waited_for(lab):
    go = lab.dir / "go"
    command = script(lab, f"echo 'Open https://sso.example/x' >&2; until [ -e {go} ]; do sleep 0.05; done")
    jumpd = lab.jumpd("supervise.connect_timeout = 2\n" + bastion(lab.sshd(), proxy_command=command))
    terminal = at_terminal(lab, jumpd, "login", "b")
    assert terminal.process.stderr.readline() == "jumpd: Open https://sso.example/x\n"
    time.sleep(1.5)  # by now, longer than connect_timeout
    go.touch()
    assert terminal.finish()[0] == 0


def test_its_own_refused_login_is_named_and_restrained(lab):
    gate = lab.sshd(authorized=[keygen(lab.dir / "other")])
    jumpd = lab.jumpd(bastion(lab.sshd(), proxy_command=through_ssh(lab, gate)))
    trips = Trips(lab, jumpd)
    for _ in range(4):
        message = trips.fail("auth_failed")
        assert "The ProxyCommand of b" in message and "Permission denied (publickey)" in message
    assert gate.log().count("Connection closed by authenticating user") == 1
    gate.authorized_keys.write_text(lab.key.pub)
    jumpd.run("login", "b", check=True)


def test_second_caller_waits_while_it_asks_the_first(lab):
    command = script(lab, "printf 'Code: ' > /dev/tty; read code < /dev/tty")
    config = bastion(lab.sshd(), proxy_command=command, share=True)
    trips = Trips(lab, lab.jumpd("supervise.connect_timeout = 1.5\n" + config))
    terminal = at_terminal(lab, trips.jumpd, "login", "b")
    terminal.expect("Code: ")
    stream = trips.jumpd.connect(trips.server.address, trips.server.port, "--via", "b")
    time.sleep(3.5)  # well over connect_timeout
    terminal.type("1\n")
    stream.sock.sendall(b"ping")
    assert (terminal.finish()[0], stream.sock.recv(4)) == (0, b"ping")


def test_jumpd_within_it_sends_no_push_with_nobody_at_hand(lab):
    gate = PromptingBastion(lab, "push")
    inner = bastion(lab.sshd(), proxy_command=script(lab, f'exec {JUMPD} connect --via gate "$1" "$2"'))
    trips = Trips(lab, lab.jumpd(bastion(gate, "gate") + inner))
    assert "Run `jumpd login gate`" in trips.take().message
    assert gate.challenges == 0
