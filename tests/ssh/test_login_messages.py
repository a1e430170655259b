"""What a server says reaches the person, and a failed login's sentence gives the true reason."""

import time

import pytest

from tests.lab import keygen
from tests.lab.prompting import APPROVAL_LINK, PromptingBastion
from tests.lab.terminal import at_terminal
from tests.lab.trips import Trips, bastion, certify, start_agent


def test_banner_is_shown_escaped_and_is_in_the_cause_of_a_refusal(lab):
    banner = lab.dir / "banner"
    banner.write_text("Closed for\x1b[2J repairs\n\nuntil noon\n")
    sshd = lab.sshd(config=f"Banner {banner}")
    config = bastion(sshd) + bastion(sshd, "wrong", identity_files=keygen(lab.dir / "wrong").path)
    trips = Trips(lab, lab.jumpd(config))
    assert "until noon" in lab.ssh(sshd, "true").stderr
    assert trips.take().message == "jumpd: b says: Closed for\\x1b[2J repairs\njumpd: b says: until noon\n"
    assert 'It said "Closed for\\x1b[2J repairs until noon".' in trips.fail("auth_failed", "wrong")


def test_login_that_is_held_for_an_approval_is_waited_for(lab):
    """A stand-in, since Tailscale's server needs its coordination service."""
    gate = PromptingBastion(lab, "approval")
    jumpd = lab.jumpd("supervise.connect_timeout = 2\n" + bastion(gate))
    server = Trips(lab, jumpd).server
    control = lab.ssh(gate, options=["-N"], wait=False)
    assert "One more check" in control.stderr.readline()
    stream = jumpd.connect(server.address, server.port, "--via", "b")
    lines = [
        "jumpd: b says: # One more check.\\x1b[2J\n",
        f"jumpd: b says: # To go on, visit: {APPROVAL_LINK}\n",
    ]
    assert [stream.process.stderr.readline() for _ in lines] == lines

    # A person who joins later sees the link too, and so does the log, for clients that show nothing.
    terminal = at_terminal(lab, jumpd, "login", "b")
    assert [terminal.process.stderr.readline() for _ in lines] == lines
    assert APPROVAL_LINK in jumpd.events("login_held")[0]["banner"]
    time.sleep(1)  # By now, longer than connect_timeout.
    assert control.poll() is None
    gate.answer_push(True)
    gate.answer_push(True)
    assert terminal.finish()[0] == 0
    stream.sock.sendall(b"ping")
    assert (stream.sock.recv(4), gate.challenges) == (b"ping", 2)


def test_real_sshd_that_sends_a_link_and_holds_a_later_step_is_waited_for(lab):
    banner, go = lab.dir / "banner", lab.dir / "go"
    banner.write_text(f"Approve at {APPROVAL_LINK}\n")
    sshd = lab.sshd(config=f"Banner {banner}", start=False)
    sshd.on_key_lookup(f"until [ -e {go} ]; do sleep 0.05; done")
    sshd.start()
    terminal = at_terminal(lab, lab.jumpd("supervise.connect_timeout = 1.5\n" + bastion(sshd)), "login", "b")
    assert terminal.process.stderr.readline() == f"jumpd: b says: Approve at {APPROVAL_LINK}\n"
    time.sleep(2.6)  # longer than a key's look-up may take
    go.touch()
    assert terminal.finish()[0] == 0


def test_refused_approval_gives_the_servers_words(lab):
    gate = PromptingBastion(lab, "approval")
    gate.answer_push(False)
    message = Trips(lab, lab.jumpd(bastion(gate))).fail("auth_failed")
    assert 'hung up with "access denied"' in message and "The request was turned down." in message


def test_hang_up_while_the_login_is_held_gives_the_link(lab):
    banner = lab.dir / "banner"
    banner.write_text(APPROVAL_LINK)
    sshd = lab.sshd(config=f"Banner {banner}\nLoginGraceTime 3", start=False)
    sshd.on_key_lookup("sleep 10")
    sshd.start()
    status, _, stderr = at_terminal(lab, lab.jumpd(bastion(sshd)), "login", "b").finish()
    assert (status, f'until the connection closed, after it said "{APPROVAL_LINK}"' in stderr) == (1, True)


@pytest.mark.slow
def test_approval_that_never_comes_ends_with_the_link_in_the_cause(lab):
    trips = Trips(lab, lab.jumpd(bastion(PromptingBastion(lab, "approval"))))
    message = trips.fail("login_required", timeout=130)
    assert "held the login for 120 s" in message and APPROVAL_LINK in message


def test_refused_key_is_named_first_where_the_server_also_offers_prompts(lab):
    sshd = lab.sshd(config="KbdInteractiveAuthentication yes", authorized=[])
    assert "Permission denied (publickey,keyboard-interactive)" in lab.ssh(sshd, "true").stderr
    message = Trips(lab, lab.jumpd(bastion(sshd, identity_files=lab.key.path))).fail("login_required")
    assert message.startswith(f"b (127.0.0.1:{sshd.port}) refused {lab.key.path} for {lab.user}. ")


def test_second_step_that_asks_nothing_can_be_allowed_unattended(lab):
    sshd, asking = lab.sshd(second_factor=True, start=False), lab.sshd(second_factor=True)
    sshd.asks = False
    sshd.start()
    assert lab.ssh(sshd, "true", options=["-oBatchMode=no"]).returncode == 0
    jumpd = lab.jumpd(bastion(sshd))
    trips = Trips(lab, jumpd)
    message = trips.fail("login_required")
    assert f"accepted {jumpd.home}/.ssh/id_ed25519, and needs" in message and "unattended = true" in message

    jumpd.write_config(bastion(sshd, unattended=True) + bastion(asking, "asking", unattended=True))
    jumpd.run("reload", check=True)
    trips.succeed()
    sshd.kill()
    sshd.start()
    trips.succeed()
    assert "unattended" not in trips.fail("login_required", "asking")


def test_what_is_wrong_with_a_certificate_is_named(lab):
    authority = keygen(lab.dir / "ca")
    sshd = lab.sshd(config=f"TrustedUserCAKeys {authority.pub_path}\nMaxAuthTries 20", authorized=[])
    flaws = {
        "ed25519": (
            ["-n", lab.user, "-V", "20200101000000Z:20200102030400Z"],
            "expired at 2020-01-02 03:04:00 UTC",
        ),
        "ecdsa": (["-n", lab.user, "-V", "+1d:+2d"], "is not valid until "),
        "rsa": (["-n", "ann,ops"], f"is for ann, ops, and does not name {lab.user}"),
    }
    keys = {type: keygen(lab.dir / type, type) for type in flaws}
    for type, (options, _) in flaws.items():
        certify(authority, keys[type], *options)
    certify(authority, keygen(lab.dir / "renewed"), "-n", lab.user)
    files = [key.path for key in (*keys.values(), keygen(lab.dir / "renewed"))]
    message = Trips(lab, lab.jumpd(bastion(sshd, identity_files=files))).fail("auth_failed")
    for type, (_, flaw) in flaws.items():
        assert f"the certificate of {keys[type].path} {flaw}" in message
    assert f"{lab.dir}/renewed-cert.pub certifies none of the keys at hand" in message


def test_too_many_keys_is_named_and_its_remedy_works(lab):
    key = keygen(lab.dir / "right")
    sshd = lab.sshd(authorized=[key], config="MaxAuthTries 3")
    agent = start_agent(lab, *(keygen(lab.dir / f"wrong{number}") for number in range(3)), key)
    config = bastion(sshd, identity_agent=agent)
    config += bastion(sshd, "mended", identity_agent=agent, identity_files=key.pub_path)
    trips = Trips(lab, lab.jumpd(config))
    message = trips.fail("auth_failed")
    assert f'the agent (3 keys) for {lab.user}, and hung up with "Too many authentication' in message
    assert "Name the right key in identity_files" in message
    trips.succeed("mended")


def test_dropbear_hanging_up_on_too_many_keys_is_a_refusal(lab):
    """It sends no reason."""
    sshd = lab.sshd(program="dropbear", authorized=[])
    files = [keygen(lab.dir / f"wrong{number}").path for number in range(12)]
    assert f"refused {files[0]}, " in Trips(lab, lab.jumpd(bastion(sshd, identity_files=files))).fail(
        "auth_failed"
    )


def test_algorithm_that_jumpd_lacks_is_told_from_one_that_is_not_allowed(lab):
    lacking = lab.sshd(config="KexAlgorithms sntrup761x25519-sha512@openssh.com")
    weak = lab.sshd(config="Ciphers aes256-cbc")
    path = lab.ssh_config(weak)
    trips = Trips(lab, lab.jumpd(f'ssh_config = "{path}"'))
    assert (
        lab.ssh(lacking, "true", options=["-oKexAlgorithms=+sntrup761x25519-sha512@openssh.com"]).returncode
        == 0
    )
    message = trips.fail("bastion_unreachable", lacking.hop)
    assert "it offers only sntrup761x25519-sha512@openssh.com. jumpd has none of those." in message

    assert "add `Ciphers +aes256-cbc` for this host" in trips.fail("bastion_unreachable", weak.hop)
    path.write_text(f"Ciphers +aes256-cbc\n{path.read_text()}")
    trips.succeed(weak.hop)


def test_port_that_is_no_sshd_or_turns_us_away_is_quoted(lab):
    def saying(text):
        return lab.server(lambda sock: (sock.recv(100), sock.sendall(text)))

    web, full = saying(b"HTTP/1.1 400 Bad Request\r\n\r\n"), saying(b"Not allowed at this time\r\n")
    trips = Trips(lab, lab.jumpd())
    message = trips.fail("bastion_unreachable", f"127.0.0.1:{web.port}")
    assert 'Check that this port is its sshd. It said "HTTP/1.1 400 Bad Request".' in message
    message = trips.fail("bastion_unreachable", f"127.0.0.1:{full.port}")
    assert 'full or blocking us. It said "Not allowed at this time".' in message


def test_server_that_takes_no_keys_is_not_blamed_on_the_keys(lab):
    sshd = lab.sshd(config="PubkeyAuthentication no\nHostbasedAuthentication yes")
    jumpd = lab.jumpd(bastion(sshd))
    assert f"takes only hostbased for {lab.user}." in Trips(lab, jumpd).fail("auth_failed")
