"""Keys, certificates and agents, read afresh for each login."""

import subprocess
import time
from pathlib import Path

import pytest

from tests.lab import Key, keygen, need, wait_for
from tests.lab.terminal import at_terminal
from tests.lab.token_agent import TokenAgent
from tests.lab.trips import Trips, bastion, certify, fingerprint, start_agent


@pytest.mark.parametrize("program", ["sshd", "dropbear"])
def test_each_key_type_logs_in(lab, program):
    keys = {type: keygen(lab.dir / type, type) for type in ("ed25519", "ecdsa", "rsa")}
    sshd = lab.sshd(program=program, authorized=keys.values())
    config = "".join(bastion(sshd, type, identity_files=key.path) for type, key in keys.items())
    trips = Trips(lab, lab.jumpd(config))
    for type, key in keys.items():
        trips.succeed(type)
        assert fingerprint(key) in sshd.log()


@pytest.mark.parametrize("type", ["ed25519", "rsa"])
def test_renewed_certificate_is_used_at_once(lab, type):
    authority, key = keygen(lab.dir / "ca"), keygen(lab.dir / "mine", type)
    sshd = lab.sshd(config=f"TrustedUserCAKeys {authority.pub_path}", authorized=[])
    certify(authority, key, "-n", lab.user, "-V", "-2h:-1h")
    trips = Trips(lab, lab.jumpd(bastion(sshd, identity_files=key.path)))
    trips.fail("auth_failed")
    certify(authority, key, "-n", lab.user, "-V", "-1h:+1h")
    trips.succeed()


def test_certificate_is_used_as_soon_as_its_time_has_come(lab):
    authority, key = keygen(lab.dir / "ca"), keygen(lab.dir / "mine")
    sshd = lab.sshd(config=f"TrustedUserCAKeys {authority.pub_path}", authorized=[])
    trips = Trips(lab, lab.jumpd(bastion(sshd, identity_files=key.path)))
    certify(authority, key, "-n", lab.user, "-V", "+8s:+1h")
    valid_at = time.time() + 8
    assert "is not valid until" in trips.fail("auth_failed")
    time.sleep(max(0, valid_at - time.time()))
    trips.succeed()


def test_key_written_after_the_daemon_started_is_used_at_once(lab):
    sshd, path = lab.sshd(), lab.dir / "later.pem"
    trips = Trips(lab, lab.jumpd(bastion(sshd, identity_files=path)))
    assert f"{path} can't be read: No such file or directory" in trips.fail("auth_failed")
    path.write_text(lab.key.private)
    trips.succeed()


def test_agent_signs_for_each_key_type_and_for_a_certificate(lab):
    authority = keygen(lab.dir / "ca")
    keys = {type: keygen(lab.dir / type, type) for type in ("ed25519", "ecdsa", "rsa")}
    certified = keygen(lab.dir / "certified", "rsa")
    certify(authority, certified, "-n", lab.user)
    sshd = lab.sshd(config=f"TrustedUserCAKeys {authority.pub_path}", authorized=keys.values())
    keys["certified"] = certified
    config = "".join(bastion(sshd, name, identity_agent=start_agent(lab, key)) for name, key in keys.items())
    trips = Trips(lab, lab.jumpd(config))
    for name, key in keys.items():
        trips.succeed(name)
        assert fingerprint(key) in sshd.log()


def test_configured_key_goes_before_twenty_in_the_agent(lab):
    crowd = [keygen(lab.dir / f"crowd{number}") for number in range(20)]
    held = keygen(lab.dir / "held")
    agent = start_agent(lab, *crowd, held)
    sshd = lab.sshd(authorized=[lab.key, held], config="MaxAuthTries 2")
    config = bastion(sshd, "file", identity_files=lab.key.path) + bastion(sshd, identity_files=held.pub_path)
    trips = Trips(lab, lab.jumpd(config, env={"SSH_AUTH_SOCK": agent}))
    trips.succeed("file")
    trips.succeed()
    assert sshd.logins() == 2


@pytest.mark.parametrize("right", ["only in the agent", "a usual file in the agent", "only a usual file"])
def test_usual_files_and_the_agents_keys_take_no_more_tries_than_with_ssh(lab, right):
    first, second, usual = (keygen(lab.dir / name) for name in ("first", "second", "usual"))
    key, held, tries = {
        "only in the agent": (first, [first, second], 1),
        "a usual file in the agent": (usual, [first, second, usual], 1),
        "only a usual file": (usual, [first], 2),
    }[right]
    sshd = lab.sshd(authorized=[key], config=f"MaxAuthTries {tries}")
    jumpd = lab.jumpd(bastion(sshd))
    (jumpd.home / ".ssh" / "id_ed25519").write_text(usual.private)
    Trips(lab, jumpd).succeed(env={"SSH_AUTH_SOCK": start_agent(lab, *held)})


def test_an_agent_that_is_not_the_callers_goes_after_the_usual_files(lab):
    jumpd = lab.jumpd(bastion(lab.sshd(config="MaxAuthTries 1")))
    agent = start_agent(lab, keygen(lab.dir / "other"))
    trips = Trips(lab, jumpd)
    trips.succeed("direct", env={"SSH_AUTH_SOCK": agent})
    trips.succeed()


def test_encrypted_key_in_the_agent_needs_no_passphrase(lab):
    key = keygen(lab.dir / "locked")
    agent = start_agent(lab, key)
    lab.local.run(["ssh-keygen", "-p", "-a", "2", "-P", "", "-N", "secret", "-f", key.path], check=True)
    sshd = lab.sshd(authorized=[key])
    Trips(lab, lab.jumpd(bastion(sshd, identity_files=key.path, identity_agent=agent))).succeed()


def test_hardware_key_in_an_agent_logs_in_and_is_never_touched_in_the_background(lab):
    token, plain = TokenAgent(lab), lab.sshd()
    proxy, plain_proxy = lab.proxy(lab.sshd(authorized=[token.pub])), lab.proxy(plain)
    trips = Trips(lab, lab.jumpd(bastion(proxy, identity_agent=token.path) + bastion(plain_proxy, "plain")))
    stream, _ = trips.hold(), trips.hold("plain")
    proxy.reset()
    stream.finish()
    plain_proxy.reset()
    wait_for(lambda: plain.logins() == 2, what="the ordinary link, lost later, to be redialled")
    assert token.touches == 1
    trips.succeed()
    assert token.touches == 2


@pytest.mark.parametrize("command", ["connect", "login", "run"])
def test_daemon_with_a_stale_agent_uses_its_callers(lab, command):
    key = keygen(lab.dir / "held")
    sshd = lab.sshd(authorized=[key])
    jumpd = lab.jumpd(bastion(sshd), env={"SSH_AUTH_SOCK": start_agent(lab)})
    trips = Trips(lab, jumpd)
    trips.fail("auth_failed")
    arguments = {
        "connect": trips.arguments("b"),
        "login": ["login", "b"],
        "run": ["run", "--login", "b", "--", "true"],
    }
    jumpd.run(*arguments[command], env={"SSH_AUTH_SOCK": start_agent(lab, key)}, check=True)
    assert sshd.logins() == 1


def test_listener_clients_get_the_agent_that_the_owner_last_brought(lab):
    key = keygen(lab.dir / "held")
    gate, target = lab.sshd(authorized=[key]), lab.sshd()
    jumpd = lab.jumpd(bastion(gate))
    Trips(lab, jumpd).succeed("direct", env={"SSH_AUTH_SOCK": start_agent(lab, key)})
    assert lab.ssh(target, "echo in", through=jumpd.listener("via=b")).stdout == "in\n"
    assert gate.logins() == 1


@pytest.mark.parametrize("source", ["file", "env", "stdin"])
def test_added_key_logs_in_and_is_never_written(lab, source):
    key = keygen(lab.dir / "added")
    jumpd = lab.jumpd(bastion(lab.sshd(authorized=[key])))
    trips = Trips(lab, jumpd)
    trips.fail("auth_failed")
    arguments = {"file": [key.path], "env": ["--env", "KEY"], "stdin": []}[source]
    done = jumpd.run("add-key", *arguments, env={"KEY": key.private}, input=key.private)
    assert done.stdout.startswith(f"added {fingerprint(key)} for 8 h"), done.stderr
    trips.succeed()
    secret = key.private.splitlines()[4].encode()
    assert [path for path in jumpd.home.rglob("*") if path.is_file() and secret in path.read_bytes()] == []


def test_added_key_is_dropped_after_its_lifetime(lab):
    key = keygen(lab.dir / "added")
    jumpd = lab.jumpd(bastion(lab.sshd(authorized=[key]), max_age="100ms"))
    trips = Trips(lab, jumpd)
    jumpd.run("add-key", "--lifetime", "5s", key.path, check=True)
    trips.succeed()
    time.sleep(5)  # the lifetime
    trips.fail("auth_failed")


def test_add_key_asks_for_a_passphrase(lab):
    key = keygen(lab.dir / "locked", passphrase="secret")
    jumpd = lab.jumpd(bastion(lab.sshd(authorized=[key])))
    refused = jumpd.run("add-key", key.path)
    assert (refused.returncode, "there is no terminal to ask on" in refused.stderr) == (1, True)
    terminal = at_terminal(lab, jumpd, "add-key", key.path)
    terminal.answer("Enter passphrase", "secret")
    assert terminal.finish()[0] == 0
    Trips(lab, jumpd).succeed()


def test_key_of_a_type_that_jumpd_lacks_works_through_an_agent(lab):
    newest, path, kind = Path(need("sshd10")).parent, lab.dir / "quantum", "ssh-mldsa44-ed25519@openssh.com"
    lab.local.run([newest / "ssh-keygen", "-q", "-t", "mldsa44-ed25519", "-N", "", "-f", path], check=True)
    sshd = lab.sshd(program="sshd10", authorized=[Key(path)], config=f"PubkeyAcceptedAlgorithms +{kind}")
    env = {"SSH_AUTH_SOCK": str(lab.dir / "agent")}
    lab.local.spawn(
        [newest / "ssh-agent", "-D", "-a", env["SSH_AUTH_SOCK"]], stdout=subprocess.PIPE
    ).stdout.readline()
    trips = Trips(lab, lab.jumpd(bastion(sshd, identity_files=path), env=env))
    assert "no agent holds it" in trips.fail("auth_failed")
    lab.local.run([newest / "ssh-add", path], env=env, check=True)
    trips.succeed()


def test_agent_that_will_not_sign_is_named(lab):
    """A key that is tied to hosts signs only for a client that binds its session, which jumpd does not."""
    key, known, agent = keygen(lab.dir / "tied"), lab.dir / "known", start_agent(lab)
    sshd = lab.sshd(authorized=[key])
    known.write_text(f"gate {sshd.host_key.pub}\n")
    lab.local.run(["ssh-add", "-H", known, "-h", "gate", key.path], env={"SSH_AUTH_SOCK": agent}, check=True)
    message = Trips(lab, lab.jumpd(bastion(sshd, identity_agent=agent, login="jumpd"))).fail("auth_failed")
    assert f"it would take a key, but the agent at {agent} failed" in message
