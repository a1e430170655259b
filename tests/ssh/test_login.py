"""Logins that need a person: asked once, on the terminal, and never in the background."""

import json
import signal
import sys
import time

import pytest

from tests.lab import echo, echoes, keygen, wait_for
from tests.lab.daemon import but_for_host_keys
from tests.lab.prompting import CODE_PROMPT, PUSH_NOTICE, SECRET, PromptingBastion
from tests.lab.terminal import Terminal, at_terminal
from tests.lab.trips import Trips, bastion, wait_states


def log_in(lab, jumpd, prompt=CODE_PROMPT, hop="b"):
    terminal = at_terminal(lab, jumpd, "login", hop)
    terminal.answer(prompt, SECRET)
    status, stdout, stderr = terminal.finish()
    assert (status, but_for_host_keys(stderr)) == (0, "")
    assert stdout == f"logged in to {hop} as {lab.user}; tunnels will share this link\n"
    return terminal


def assert_secret_kept(jumpd, terminal):
    digits = SECRET.split()[1]
    assert digits not in terminal.screen
    assert jumpd.stop() == 0
    assert [p for p in jumpd.home.rglob("*") if p.is_file() and digits.encode() in p.read_bytes()] == []


def test_one_totp_login_serves_fifty_tunnels_through_an_outage(lab):
    gate, server = PromptingBastion(lab), lab.server(echo)
    proxy = lab.proxy(gate)
    jumpd = lab.jumpd(bastion(proxy))
    terminal = log_in(lab, jumpd)
    port = json.loads(jumpd.run("forward", "--via", "b", "--json", server.address, str(server.port)).stdout)[
        "port"
    ]

    def open_tunnels(count):
        socks = [lab.local.connect("127.0.0.1", port, timeout=30) for _ in range(count)]
        for sock in socks:
            sock.sendall(b"ping")
        return socks

    before = open_tunnels(50)
    assert [sock.recv(4) for sock in before] == [b"ping"] * 50
    proxy.silence()
    began = time.monotonic()
    during = open_tunnels(25)
    wait_for(lambda: jumpd.events("link_suspect"))
    during += open_tunnels(25)
    assert proxy.connections == 1
    # A person's own ssh would have dialled, so this one does. It asks nothing once the old link answers.
    attended = at_terminal(lab, jumpd, *Trips(lab, jumpd, server).arguments("b"))
    time.sleep(max(1.0, began + 4 - time.monotonic()))  # the rest of the outage
    proxy.restore()

    assert [sock.recv(4) for sock in during] == [b"ping"] * 50
    for sock in before:
        assert echoes(sock)
    assert attended.finish("ping")[:2] == (0, "ping")
    assert (attended.screen, gate.challenges) == ("", 1)
    assert {record["cause"] for record in jumpd.why()} == {"finished"}
    for sock in before + during:
        sock.close()
    assert_secret_kept(jumpd, terminal)


def test_a_real_sshd_takes_a_key_and_then_a_code(lab):
    sshd = lab.sshd(config="LogLevel VERBOSE", second_factor=True)
    jumpd = lab.jumpd(bastion(sshd))
    trips = Trips(lab, jumpd)
    assert "Run `jumpd login b`" in trips.fail("login_required")
    assert "Postponed keyboard-interactive" not in sshd.log()

    terminal = at_terminal(lab, jumpd, "login", "b")
    terminal.answer("Password: ", "000000")
    terminal.answer("Password: ", sshd.code)
    assert terminal.finish()[0] == 0
    trips.succeed()
    assert "Postponed keyboard-interactive" in sshd.log()
    assert sshd.log().count("Accepted keyboard-interactive/pam") == 1


def test_password_is_relayed_and_the_idle_link_is_kept(lab):
    gate, plain = PromptingBastion(lab, "password"), lab.sshd()
    jumpd = lab.jumpd('[supervise]\nlink_idle = "1s"\n' + bastion(gate) + bastion(plain, "plain"))
    terminal = log_in(lab, jumpd, f"{lab.user}@b's password: ")
    trips = Trips(lab, jumpd)
    trips.succeed("plain")
    wait_for(lambda: jumpd.events("link_down"), what="the younger, ordinary link to be closed as idle")
    trips.succeed()
    assert len(gate.connections) == 1
    assert_secret_kept(jumpd, terminal)


@pytest.mark.parametrize("form", ["RFC4716", "PEM"], ids=["openssh", "pem"])
def test_passphrase_is_relayed_and_may_be_mistyped(lab, form):
    key = keygen(lab.dir / "locked", "ecdsa")
    lab.local.run(
        ["ssh-keygen", "-p", "-a", "2", "-m", form, "-P", "", "-N", SECRET, "-f", key.path], check=True
    )
    key.pub_path.unlink()
    sshd = lab.sshd(authorized=[key])
    jumpd = lab.jumpd(bastion(sshd, identity_files=key.path))
    trips = Trips(lab, jumpd)
    message = trips.fail("login_required")
    assert f"the passphrase of {key.path}" in message
    assert "Run `jumpd login b`" in message

    terminal = at_terminal(lab, jumpd, "login", "b")
    terminal.answer(f"Enter passphrase for {key.path}: ", "wrong")
    terminal.answer(f"Enter passphrase for {key.path}: ", SECRET)
    assert terminal.finish()[0] == 0
    trips.succeed()
    assert sshd.logins() == 1
    assert_secret_kept(jumpd, terminal)


def test_without_a_terminal_the_tunnel_fails_at_once_and_sends_no_push(lab):
    gate = PromptingBastion(lab, "push")
    jumpd = lab.jumpd(bastion(gate))
    began = time.monotonic()
    assert "Run `jumpd login b` in a terminal." in Trips(lab, jumpd).fail("login_required")
    assert time.monotonic() - began < 5
    assert gate.challenges == 0
    wait_states(jumpd, ["login_required"])


def test_lost_link_sends_no_second_push(lab):
    gate, plain = PromptingBastion(lab, "push"), lab.sshd()
    proxy, plain_proxy = lab.proxy(gate), lab.proxy(plain)
    jumpd = lab.jumpd(bastion(proxy) + bastion(plain_proxy, "plain"))
    terminal = at_terminal(lab, jumpd, "login", "b")
    assert terminal.process.stderr.readline() == f"jumpd: {PUSH_NOTICE}\n"
    gate.answer_push(True)
    assert terminal.finish()[0] == 0

    trips = Trips(lab, jumpd)
    stream, _ = trips.hold(), trips.hold("plain")
    proxy.reset()
    assert "[bastion_closed]" in stream.finish()[1]
    plain_proxy.reset()
    wait_for(lambda: plain.logins() == 2, what="the ordinary link, lost later, to be redialled")
    assert "Run `jumpd login b` in a terminal." in trips.fail("login_required")
    assert (gate.challenges, proxy.connections) == (1, 1)


def test_denied_push_is_not_sent_again(lab):
    gate = PromptingBastion(lab, "push")
    gate.answer_push(False)
    status, _, stderr = at_terminal(lab, lab.jumpd(bastion(gate)), "login", "b").finish()
    assert (status, gate.challenges) == (1, 1)
    assert "refused the answers" in stderr


def test_many_callers_with_terminals_get_one_prompt(lab):
    gate = PromptingBastion(lab)
    jumpd = lab.jumpd(bastion(gate))
    arguments = Trips(lab, jumpd).arguments("b")
    first = at_terminal(lab, jumpd, *arguments)
    first.expect(CODE_PROMPT)
    others = [at_terminal(lab, jumpd, *arguments) for _ in range(4)]
    wait_for(lambda: len(jumpd.status()["tunnels"]) == 5, what="five waiting tunnels")
    first.type(SECRET + "\n")
    assert [terminal.finish("ping")[:2] for terminal in [first, *others]] == [(0, "ping")] * 5
    assert ([terminal.screen for terminal in others], gate.challenges) == ([""] * 4, 1)


def test_next_caller_is_asked_when_the_first_leaves(lab):
    gate = PromptingBastion(lab)
    jumpd = lab.jumpd(bastion(gate))
    arguments = Trips(lab, jumpd).arguments("b")
    first = at_terminal(lab, jumpd, *arguments)
    first.expect(CODE_PROMPT)
    assert not first.echoing
    second = at_terminal(lab, jumpd, *arguments)
    wait_for(lambda: len(jumpd.status()["tunnels"]) == 2, what="two waiting tunnels")
    first.process.send_signal(signal.SIGHUP)
    assert (first.finish()[0], first.echoing) == (130, True)
    second.answer(CODE_PROMPT, SECRET)
    assert second.finish("ping")[:2] == (0, "ping")
    assert gate.challenges == 1


def test_ssh_shows_the_prompt_of_its_proxy_command_and_the_person_may_take_their_time(lab):
    gate, target = PromptingBastion(lab), lab.sshd()
    jumpd = lab.jumpd('[supervise]\nconnect_timeout = "2s"\n' + bastion(gate))
    argv = lab.ssh_argv(
        target, "echo in", through=jumpd, options=["-oBatchMode=no"], connect_options=["--via", "b"]
    )
    terminal = Terminal(lab, lab.local, argv, jumpd.env)
    terminal.expect(CODE_PROMPT)
    time.sleep(2.5)  # longer than connect_timeout
    terminal.type(SECRET + "\n")
    assert terminal.finish()[:2] == (0, "in\n")


def test_wrong_codes_fail_after_two_tries_and_a_new_login_may_follow(lab):
    gate = PromptingBastion(lab)
    jumpd = lab.jumpd(bastion(gate))
    terminal = at_terminal(lab, jumpd, "login", "b")
    terminal.answer(CODE_PROMPT, "1")
    terminal.answer(CODE_PROMPT, "2")
    status, _, stderr = terminal.finish()
    assert (status, gate.challenges) == (1, 2)
    assert "refused the answers" in stderr
    log_in(lab, jumpd)


def test_cancelled_prompt_does_not_block_the_next_caller(lab):
    gate = PromptingBastion(lab)
    jumpd = lab.jumpd(bastion(gate))
    trips = Trips(lab, jumpd)
    first = at_terminal(lab, jumpd, *trips.arguments("b"))
    first.expect(CODE_PROMPT)
    first.type("\x03")
    assert (first.finish()[0], first.echoing) == (130, True)
    assert "Run `jumpd login b`" in trips.fail("login_required")
    second = at_terminal(lab, jumpd, *trips.arguments("b"))
    second.answer(CODE_PROMPT, SECRET)
    assert second.finish("ping")[:2] == (0, "ping")


@pytest.mark.parametrize("name", ["SIGINT", "SIGHUP", "SIGTERM", "SIGQUIT"])
def test_the_echo_comes_back_whenever_a_signal_ends_a_prompt(lab, name):
    """The signal comes just after the question is written, and then in the midst of tidying up."""
    for module, call in [("os", "write"), ("termios", "tcflush")]:
        program = (
            f"import signal, {module}; from jumpd.control.terminal import Prompt; real = {module}.{call}\n"
            f"{module}.{call} = lambda *args: (real(*args), signal.raise_signal(signal.{name}))\n"
            "with Prompt('Code:', echo=False): pass"
        )
        terminal = Terminal(lab, lab.local, [sys.executable, "-c", program], lab.local.env)
        assert "KeyboardInterrupt" in terminal.finish()[2]
        assert "Code:" in terminal.screen and terminal.echoing


def test_login_to_a_first_hop_serves_the_hops_behind_it(lab):
    gate, inner = PromptingBastion(lab), lab.sshd()
    jumpd = lab.jumpd(bastion(gate) + bastion(inner, "inner"))
    log_in(lab, jumpd)
    Trips(lab, jumpd).succeed("b,inner")
    assert (gate.challenges, inner.logins()) == (1, 1)


def test_no_password_goes_to_a_host_whose_key_has_changed(lab):
    gate = PromptingBastion(lab, "password")
    jumpd = lab.jumpd(bastion(gate, host_key_policy="off"))
    (jumpd.home / ".ssh/known_hosts").write_text(f"[127.0.0.1]:{gate.port} {lab.key.pub}\n")
    terminal = at_terminal(lab, jumpd, "login", "b")
    status, _, stderr = terminal.finish()
    assert (status, terminal.screen, gate.challenges) == (1, "", 0)
    assert "its host key has changed, so no password is sent" in stderr


def test_link_past_its_maximum_age_keeps_its_tunnels_and_takes_no_more(lab):
    gate = PromptingBastion(lab)
    jumpd = lab.jumpd(bastion(gate, max_age="2s"))
    trips = Trips(lab, jumpd)
    terminal = at_terminal(lab, jumpd, *trips.arguments("b"))
    terminal.answer(CODE_PROMPT, SECRET)
    terminal.process.stdin.write("ping")
    terminal.process.stdin.flush()
    assert terminal.process.stdout.read(4) == "ping"
    time.sleep(2)  # max_age
    trips.fail("login_required")
    assert terminal.finish("ping")[:2] == (0, "ping")
    wait_for(lambda: jumpd.events("link_down"), what="the old link to be closed")
    assert gate.challenges == 1


def test_what_is_typed_for_one_bastion_never_reaches_the_next(lab):
    first, second = (PromptingBastion(lab, "password") for _ in range(2))
    cable = lab.proxy(first)
    route = '[[routes]]\nname = "r"\nvia = "first"\nfallback = "second"\n'
    jumpd = lab.jumpd(bastion(cable, "first") + bastion(second, "second") + route)
    terminal = at_terminal(lab, jumpd, *Trips(lab, jumpd).arguments("r"))
    terminal.expect("first's password: ")
    terminal.type("half of the first one")
    cable.reset()
    terminal.answer("second's password: ", SECRET)
    assert terminal.finish("ping")[:2] == (0, "ping")
    assert terminal.screen.count("second's password") == 1


def test_a_fallbacks_prompt_is_withdrawn_when_the_first_choice_gets_through(lab):
    cable = lab.proxy(lab.sshd())
    route = '[[routes]]\nname = "r"\nvia = "first"\nfallback = "second"\n'
    jumpd = lab.jumpd(bastion(cable, "first") + bastion(PromptingBastion(lab, "password"), "second") + route)
    cable.silence()
    terminal = at_terminal(lab, jumpd, *Trips(lab, jumpd).arguments("r"))
    terminal.expect("second's password: ")
    cable.restore()
    terminal.expect("no longer needed")
    wait_for(lambda: terminal.echoing)
    assert terminal.finish("ping")[:2] == (0, "ping")


def test_a_held_tunnel_waits_for_the_person_to_log_in_again(lab):
    """The prompting hop is only on the way, since the helper needs a real sshd."""
    gate = PromptingBastion(lab)
    cable, server = lab.proxy(gate), lab.server(echo)
    jumpd = lab.jumpd(bastion(cable) + bastion(lab.sshd(), "inner"))
    log_in(lab, jumpd)
    stream = jumpd.connect(server.address, server.port, "--via", "b,inner", "--resume", "60s")
    assert echoes(stream.sock)
    cable.reset()
    assert "learnt the host key of inner" in stream.process.stderr.readline()
    assert "holding" in stream.process.stderr.readline()
    assert "Run `jumpd login b`" in stream.process.stderr.readline()
    assert gate.challenges == 1
    log_in(lab, jumpd)
    assert echoes(stream.sock)


def test_number_of_password_prompts_lowers_the_tries(lab):
    gate = PromptingBastion(lab, "password")
    config = lab.ssh_config(gate)
    config.write_text(f"NumberOfPasswordPrompts 1\n{config.read_text()}")
    terminal = at_terminal(lab, lab.jumpd(f'ssh_config = "{config}"'), "login", "127.0.0.1")
    terminal.answer("password: ", "wrong")
    assert (terminal.finish()[0], gate.challenges) == (1, 1)
