"""If `ssh ALIAS` works, jumpd works: the same files go through both."""

import os
import shlex
import shutil
import sys
import time
from pathlib import Path

import pytest

from tests.lab import JUMPD, Lab, echoes, free_port, keygen, need, netcat, wait_for
from tests.lab.terminal import at_terminal
from tests.lab.tools import need_root
from tests.lab.trips import Trips, bastion, certify, outcome, start_agent

OK, HOST_KEY, AUTH, UNREACHABLE = "finished", "host_key_rejected", "auth_failed", "bastion_unreachable"
BAD = "bad_request"

# ssh keeps the first value of a setting, so each case's own lines go above these.
DEFAULTS = """
Host b
  HostName 127.0.0.1
Host *
  Port {port}
  UserKnownHostsFile {dir}/known_hosts
  GlobalKnownHostsFile /dev/null
  StrictHostKeyChecking yes
  IdentityAgent none
  UpdateHostKeys no
  BatchMode yes
"""
KNOWN = "{at} {ed25519}\n[127.0.0.1]:{port2} {ed25519_2}"
JUMPS = "Host j1 j2\n HostName 127.0.0.1\n Port {port2}\n"


class World:
    """One daemon and two sshds for the whole table. Each case has files, and so links, of its own."""

    def __init__(self, lab):
        self.lab = lab
        authority, stranger, certified = (keygen(lab.dir / name) for name in ("ca", "stranger", "certified"))
        rsa = keygen(lab.dir / "rsa", "rsa")
        self.sshd = lab.sshd(
            config=f"TrustedUserCAKeys {authority.pub_path}\nCiphers aes128-ctr,aes256-gcm@openssh.com",
            authorized=[lab.key, rsa],
            host_key_types=("ed25519", "ecdsa", "rsa"),
        )
        self.second = lab.sshd(start=False)
        host_certificate = certify(authority, self.second.host_key, "-h", "-n", "127.0.0.1")
        self.second.config = f"HostCertificate {host_certificate}"
        self.second.start()
        hashed = lab.dir / "hashed"
        hashed.write_text(self.sshd.known_hosts)
        lab.local.run(["ssh-keygen", "-H", "-f", hashed], check=True)
        shutil.copy(lab.key.path, lab.dir / f"key-127.0.0.1-{lab.user}")
        (lab.dir / "included").write_text(f"Host b\n HostName 127.0.0.1\n Port {self.second.port}\n")
        self.values = {
            "lab": lab.dir,
            "user": lab.user,
            "port": self.sshd.port,
            "port2": self.second.port,
            "closed": free_port(),
            "at": f"[127.0.0.1]:{self.sshd.port}",
            "ed25519_2": self.second.host_key.pub,
            "ca": authority.pub,
            "other": stranger.pub,
            "hashed": hashed.read_text(),
            "certificate": certify(authority, certified, "-n", lab.user).rename(lab.dir / "certificate"),
            "agent": start_agent(lab, lab.key),
            "netcat": netcat.COMMAND,
        } | dict(zip(("ed25519", "ecdsa", "rsa"), (key.pub for key in self.sshd.host_keys), strict=True))
        self.path = lab.dir / "ssh_config"
        self.path.touch()
        self.jumpd = lab.jumpd(f'ssh_config = "{self.path}"')
        self.trips = Trips(lab, self.jumpd)

    def write(self, config, known_hosts=KNOWN):
        folder = self.lab.folder("case")
        if "IdentityFile" not in config:
            config += "\nHost *\n IdentityFile {lab}/key"
        self.path.write_text((config + DEFAULTS).format(dir=folder, **self.values))
        (folder / "known_hosts").write_text(known_hosts.format(**self.values) + "\n")
        (self.jumpd.state / "known_hosts").unlink(missing_ok=True)

    def logins(self):
        return self.sshd.logins(), self.second.logins()

    def both(self, config, known_hosts=KNOWN, alias="b"):
        """jumpd's trip and ssh's result. If both get in, they must have logged in to the same sshds."""
        self.write(config, known_hosts)
        before = self.logins()
        trip = self.trips.take(alias)
        between = self.logins()
        ssh = self.lab.local.run([need("ssh"), "-F", self.path, alias, "true"])
        if trip.cause == OK and ssh.returncode == 0:
            counts = zip(before, between, self.logins(), strict=True)
            assert all(middle - first == last - middle for first, middle, last in counts)
        return trip, ssh


@pytest.fixture(scope="module")
def world():
    if sys.platform != "linux":
        pytest.skip("the test lab needs Linux")
    with Lab() as lab:
        yield World(lab)


SSH_CONFIG_CASES = {
    "alias": ("", OK),
    "equals and any keyword case": ("hOsT=b\n pOrT = {port2}", OK),
    "CRLF": ("Host b\r\n Port {port2}\r\n", OK),
    "first value wins": ("Port {port}\nPort {closed}", OK),
    "negated pattern": ("Host * !b\n Port {closed}", OK),
    "wrong port": ("Port {closed}", UNREACHABLE),
    "wrong user": ("User no-such-user", AUTH),
    "include with a glob": ("Include {lab}/incl*", OK),
    "match host": ("Host b\n HostName 127.0.0.1\nMatch host 127.0.0.1\n Port {port2}", OK),
    "match exec true": ("Match exec true\n Port {closed}", UNREACHABLE),
    "match exec false": ("Match exec false\n Port {closed}", OK),
    "unknown keyword": ("Frobnicate yes", BAD),
    "ignored keyword": ("IgnoreUnknown UseKeychain\nUseKeychain yes", OK),
    "proxy jump": (JUMPS + "Host b\n ProxyJump j1", OK),
    "proxy jump list": (JUMPS + "Host b\n ProxyJump j1,{user}@j2:{port}", OK),
    "proxy jump URIs": (JUMPS + "Host b\n ProxyJump ssh://{user}@j1:{port2},ssh://j2", OK),
    "nested proxy jump": (JUMPS + "Host b\n ProxyJump j2\nHost j2\n ProxyJump j1", OK),
    "proxy jump twice by one name": (JUMPS + "Host b\n ProxyJump j1,j1", OK),
    "proxy jump none": ("Host b\n ProxyJump none\nHost *\n ProxyJump 127.0.0.1:{closed}", OK),
    "proxy jump with the user's token": (JUMPS + "Host b\n User {user}\n ProxyJump %r@j1", OK),
    "proxy jump with the alias's token": ("Host gw-b\n HostName 127.0.0.1\nHost b\n ProxyJump gw-%n", OK),
    "proxy jump with a variable": (JUMPS + "Host b\n ProxyJump $USER@j1", OK),
    "proxy jump with a plus in its alias": ("Host j+1\n HostName 127.0.0.1\nHost b\n ProxyJump j+1", OK),
    "proxy jump named direct": ("Host direct\n HostName 127.0.0.1\nHost b\n ProxyJump direct", OK),
    "host name with a path": (
        "HostName gw.example/a,b\nHostKeyAlias [127.0.0.1]:{port}\n"
        "ProxyCommand sh -c 'test %h = gw.example/a,b && exec {netcat} 127.0.0.1 %p'",
        OK,
    ),
    "host name with a path and no command": ("HostName gw..invalid/a\nAddressFamily inet", UNREACHABLE),
    "dead proxy jump": ("Host b\n ProxyJump 127.0.0.1:{closed}", UNREACHABLE),
    "proxy command": ("ProxyCommand {netcat} %h %p", OK),
    "proxy command with ssh": (JUMPS + "Host b\n ProxyCommand ssh -F {lab}/ssh_config -W [%h]:%p j1", OK),
    "proxy command with a remote netcat": (
        JUMPS + "Host b\n ProxyCommand ssh -F {lab}/ssh_config j1 {netcat} %h %p",
        OK,
    ),
    "failing proxy command": ("ProxyCommand false", UNREACHABLE),
    "identity file tokens": ("IdentityFile {lab}/key-%h-%r", OK),
    "missing identity file first": ("IdentityFile {lab}/missing\nIdentityFile {lab}/key", OK),
    "wrong identity file": ("IdentityFile {lab}/stranger", AUTH),
    "certificate file": ("IdentityFile {lab}/certified\nCertificateFile {certificate}", OK),
    "key without its certificate": ("IdentityFile {lab}/certified", AUTH),
    "identity agent": ("IdentityFile {lab}/stranger\nIdentityAgent {agent}", OK),
    "identities only": ("IdentityFile {lab}/stranger\nIdentityAgent {agent}\nIdentitiesOnly yes", AUTH),
    "public key picks from agent": (
        "IdentityFile {lab}/key.pub\nIdentityAgent {agent}\nIdentitiesOnly yes",
        OK,
    ),
    "public keys off": ("PubkeyAuthentication no", AUTH),
    "key type ruled out": ("PubkeyAcceptedAlgorithms -ssh-ed25519", AUTH),
    "one RSA signature": ("IdentityFile {lab}/rsa\nPubkeyAcceptedAlgorithms rsa-sha2-256", OK),
    "RSA key too small": ("IdentityFile {lab}/rsa\nRequiredRSASize 3072", AUTH),
    "IPv4 only": ("AddressFamily inet", OK),
    "IPv6 only": ("AddressFamily inet6", UNREACHABLE),
    "shared cipher": ("Ciphers aes128-ctr", OK),
    "no shared cipher": ("Ciphers aes256-ctr", UNREACHABLE),
    "no shared MAC": ("Ciphers aes128-ctr\nMACs hmac-md5", UNREACHABLE),
    "no shared key exchange": ("KexAlgorithms diffie-hellman-group14-sha1", UNREACHABLE),
    "host key type that is not known": ("HostKeyAlgorithms ecdsa-sha2-nistp256", HOST_KEY),
}

CERTIFIED = "Port {port2}"
KNOWN_HOSTS_CASES = {
    "unknown and strict": ("", "", HOST_KEY),
    "unknown and accept-new": ("StrictHostKeyChecking accept-new", "", OK),
    "changed": ("", "{at} {other}", HOST_KEY),
    "changed and accept-new": ("StrictHostKeyChecking accept-new", "{at} {other}", HOST_KEY),
    "changed and not checked": ("StrictHostKeyChecking no", "{at} {other}", OK),
    "old key beside the new": ("", "{at} {other}\n{at} {ed25519}", OK),
    "hashed": ("", "{hashed}", OK),
    "without the port": ("", "127.0.0.1 {ed25519}", OK),
    "another port": ("", "[127.0.0.1]:{closed} {ed25519}", HOST_KEY),
    "changed on the port, right without": ("", "{at} {other}\n127.0.0.1 {ed25519}", HOST_KEY),
    "list of names": ("", "one,{at},two {ed25519}", OK),
    "wildcards": ("", "[127.0.?.*]:* {ed25519}", OK),
    "negated": ("", "*,!{at},!127.0.0.1 {ed25519}", HOST_KEY),
    "ECDSA only": ("", "{at} {ecdsa}", OK),
    "RSA only": ("", "{at} {rsa}", OK),
    "only a type that the host lacks": (
        CERTIFIED + "\nStrictHostKeyChecking accept-new",
        "[127.0.0.1]:{port2} {ecdsa}",
        HOST_KEY,
    ),
    "junk and comments": ("", "# café\nnot an entry\n\n  {at} {ed25519} café", OK),
    "revoked": ("", "{at} {ed25519}\n@revoked * {ed25519}", HOST_KEY),
    "another key revoked": ("", "{at} {ed25519}\n@revoked * {other}", OK),
    "authority": (CERTIFIED, "@cert-authority * {ca}", OK),
    "authority without the port": (CERTIFIED, "@cert-authority 127.0.0.1 {ca}", OK),
    "authority for other hosts": (CERTIFIED, "@cert-authority *.example {ca}", HOST_KEY),
    "another authority": (CERTIFIED, "@cert-authority * {other}", HOST_KEY),
    "revoked authority": (CERTIFIED, "@cert-authority * {ca}\n@revoked * {ca}", HOST_KEY),
    "revoked certified key": (CERTIFIED, "@cert-authority * {ca}\n@revoked * {ed25519_2}", HOST_KEY),
    "certificate for another name": (CERTIFIED + "\nHostKeyAlias x", "@cert-authority * {ca}", HOST_KEY),
    "authority's signature ruled out": (
        CERTIFIED + "\nCASignatureAlgorithms rsa-sha2-512",
        "@cert-authority * {ca}",
        HOST_KEY,
    ),
    "alias": ("HostKeyAlias Gate", "gATE {ed25519}", OK),
    "alias hides the address": ("HostKeyAlias gate", "{at} {ed25519}", HOST_KEY),
    "second user file": ("UserKnownHostsFile {dir}/missing {dir}/known_hosts", KNOWN, OK),
    "global file": ("UserKnownHostsFile {dir}/missing\nGlobalKnownHostsFile {dir}/known_hosts", KNOWN, OK),
    "no file and strict": ("UserKnownHostsFile none", KNOWN, HOST_KEY),
    "localhost unchecked": ("NoHostAuthenticationForLocalhost yes", "", OK),
    "localhost under an alias": ("NoHostAuthenticationForLocalhost yes\nHostKeyAlias x", "", HOST_KEY),
    "another machine's localhost": (
        JUMPS + "Host b\n ProxyJump j1\nHost *\n NoHostAuthenticationForLocalhost yes",
        "",
        HOST_KEY,
    ),
    "throwaway hosts": ("UserKnownHostsFile /dev/null\nStrictHostKeyChecking no", "{at} {other}", OK),
}


@pytest.mark.parametrize(("config", "cause"), SSH_CONFIG_CASES.values(), ids=SSH_CONFIG_CASES)
def test_ssh_and_jumpd_agree_on_ssh_config(world, config, cause):
    trip, ssh = world.both(config)
    assert (trip.cause, ssh.returncode) == (cause, 0 if cause == OK else 255), (trip, ssh.stderr)


@pytest.mark.parametrize(("config", "known", "cause"), KNOWN_HOSTS_CASES.values(), ids=KNOWN_HOSTS_CASES)
def test_ssh_and_jumpd_agree_on_known_hosts(world, config, known, cause):
    trip, ssh = world.both(config, known)
    assert (trip.cause, ssh.returncode) == (cause, 0 if cause == OK else 255), (trip, ssh.stderr)


@pytest.mark.parametrize(
    ("jump", "user"),
    [
        (r"CORP\\ann@j1", r"CORP\ann"),
        (r"'CORP\ann'@j1", r"CORP\ann"),
        (r"CORP\ann@j1", "CORPann"),  # ssh passes a ProxyJump through a shell.
        (r"CORP\\\\ann@j1,j2", r"CORP\ann"),
        ("root@db1:SSH:ann@j1", "root@db1:SSH:ann"),
        ("ann+ops@j1", "ann+ops"),
        ("%r@j1", "j2,ann"),
        ("ann%%eu@j1", "ann%eu"),
    ],
)
def test_proxy_jump_logs_in_under_the_name_that_ssh_uses(world, jump, user):
    trip, ssh = world.both(JUMPS + f"Host b\n User j2,ann\n ProxyJump {jump}")
    assert f"{user}@127.0.0.1: Permission denied" in ssh.stderr.replace("\\\\", "\\")  # Its log doubles them.
    assert (trip.cause, f" for {user}. " in trip.message) == (AUTH, True), trip


def test_host_name_that_is_no_dns_name_has_its_key_learnt_and_checked(lab):
    sshd = lab.sshd()
    config = f"Host b\n HostName !ns/a,*\n ProxyCommand {netcat.COMMAND} 127.0.0.1 {sshd.port}"
    trips = Trips(lab, lab.jumpd(f'ssh_config = "{write_ssh_config(lab, config)}"'))
    trips.succeed()
    sshd.replace_host_key()
    trips.fail(HOST_KEY)


def test_usual_keys_are_those_of_the_ssh_at_hand(lab):
    """The newest ssh has one more. None is missed aloud, and the agent goes ahead of a locked file."""
    held = keygen(lab.dir / "held")
    sshd, path = lab.sshd(authorized=[held, lab.key]), lab.dir / "ssh_config"
    path.write_text(f"UserKnownHostsFile {lab.dir}/known_hosts\nGlobalKnownHostsFile /dev/null\n")
    (lab.dir / "known_hosts").write_text(sshd.known_hosts)
    env = {"PATH": f"{Path(need('sshd10')).parent}:{os.defpath}", "SSH_AUTH_SOCK": start_agent(lab, held)}
    jumpd = lab.jumpd(f'ssh_config = "{path}"', env=env)
    lock = ["ssh-keygen", "-p", "-a", "1", "-P", "", "-N", "secret", "-f", jumpd.home / ".ssh/id_ed25519"]
    lab.local.run(lock, check=True)
    terminal = at_terminal(lab, jumpd, "login", sshd.hop)
    assert (terminal.finish()[0], terminal.screen) == (0, "")
    assert jumpd.events("credential_unusable") == []


def test_alias_keeps_its_capitals(world):
    trip, ssh = world.both("Host Prod_EU\n HostName 127.0.0.1", alias="Prod_EU")
    assert (trip.cause, ssh.returncode) == (OK, 0), trip


def test_ask_accepts_a_new_key_unlike_ssh(world):
    trip, ssh = world.both("StrictHostKeyChecking ask", "")
    assert (trip.cause, ssh.returncode) == (OK, 255)


def test_revoked_key_is_refused_even_unchecked_unlike_ssh(world):
    trip, ssh = world.both("StrictHostKeyChecking no", "@revoked * {ed25519}")
    assert (trip.cause, ssh.returncode) == (HOST_KEY, 0)
    assert "known_hosts line 1 revokes" in trip.message


def test_key_that_others_can_read_is_used_unlike_ssh(world):
    Path(shutil.copy(world.lab.key.path, world.lab.dir / "readable")).chmod(0o644)
    trip, ssh = world.both("IdentityFile {lab}/readable")
    assert (trip.cause, ssh.returncode) == (OK, 255)


def test_tilde_follows_home_unlike_ssh(world):
    shutil.copy(world.lab.key.path, world.jumpd.home / "only-in-this-home")
    world.write("IdentityFile ~/only-in-this-home")
    world.trips.succeed()


@pytest.mark.parametrize(
    "config",
    [
        "KnownHostsCommand /bin/true",
        "RevokedHostKeys {lab}/stranger.pub",
        "BindInterface lo",
        "ProxyUseFdpass yes\nProxyCommand false",
    ],
    ids=lambda config: config.split()[0],
)
def test_a_setting_that_only_ssh_can_honour_is_never_passed_over(world, config):
    world.write(config)
    if "Fdpass" in config:
        assert "ssh could not log in" in world.trips.fail("bastion_unreachable")
    else:
        world.trips.succeed()
        reasons = [link["login_reason"] for link in world.trips.jumpd.status()["links"]]
        assert f"ssh_config sets {config.split()[0]}" in reasons


def test_missing_way_to_log_in_is_named_when_the_login_fails(world):
    world.write("HostbasedAuthentication yes\nIdentityFile {lab}/stranger")
    assert "since ssh_config sets HostbasedAuthentication." in world.trips.fail(AUTH)


def test_jumps_that_form_a_ring_do_not_loop(world):
    world.write(JUMPS + "Host b\n ProxyJump j1\nHost j1\n ProxyJump b")
    first, second = world.logins()
    world.trips.succeed()
    assert world.logins() == (first + 1, second + 1)


def test_change_in_an_included_file_is_noticed(world):
    folder = world.lab.folder("conf.d")
    world.write(f"Include {folder}/*")
    world.trips.succeed()
    (folder / "new").write_text("User no-such-user\n")
    assert "for no-such-user" in world.trips.fail(AUTH)
    (folder / "new").write_text("User nor-this-one\n")
    assert "for nor-this-one" in world.trips.fail(AUTH)


def test_slow_match_exec_does_not_stall_open_tunnels(world):
    started, gate = world.lab.dir / "started", world.lab.dir / "gate"
    os.mkfifo(gate)
    world.write(f'Match originalhost slow exec "touch {started}; cat {gate}"\n HostName 127.0.0.1')
    stream = world.trips.hold()
    server = world.trips.server
    waiting = world.jumpd.connect(server.address, server.port, "--via", "slow")
    wait_for(started.exists)
    began = time.monotonic()
    assert echoes(stream.sock)
    assert time.monotonic() - began < 3
    gate.write_text("")
    assert echoes(waiting.sock)


def write_ssh_config(lab, text):
    path = lab.dir / "ssh_config"
    path.write_text(
        f"{text}\nHost *\n IdentityFile {lab.key.path}\n UserKnownHostsFile {lab.dir}/known_hosts\n"
        " GlobalKnownHostsFile /dev/null\n StrictHostKeyChecking accept-new\n BatchMode yes\n"
    )
    return path


def test_alias_works_with_no_jumpd_config_at_all(lab):
    sshd = lab.sshd()
    path = write_ssh_config(lab, f"Host b\n HostName 127.0.0.1\n Port {sshd.port}")
    wrapper = lab.folder("bin") / "ssh"
    wrapper.write_text(f'#!/bin/sh\nexec {need("ssh")} -F {path} "$@"\n')
    wrapper.chmod(0o755)
    jumpd = lab.jumpd(
        start=False, env={"JUMPD_CONFIG": None, "PATH": f"{wrapper.parent}:{lab.local.env['PATH']}"}
    )
    jumpd.config_path.unlink()
    Trips(lab, jumpd).succeed()
    assert sshd.logins() == 1


@pytest.mark.parametrize(
    "line",
    [
        "ProxyCommand {jumpd} connect %h %p",
        "ProxyCommand {jumpd} connect --via b %h %p",
        "ProxyCommand {python} -m jumpd connect %h %p",
        "ProxyCommand {script} %h %p",
        "ProxyJump 127.0.0.1:{listener}",
    ],
    ids=["connect", "via", "module", "script", "listener"],
)
def test_host_star_through_jumpd_does_not_loop(lab, line):
    gate, target = lab.sshd(), lab.sshd()
    script = lab.dir / "wrapper"
    script.write_text(f'#!/bin/sh\nexec {JUMPD} connect "$@"\n')
    script.chmod(0o755)
    path = write_ssh_config(lab, "")
    jumpd = lab.jumpd(f'ssh_config = "{path}"\n[[routes]]\ntargets = "*"\nvia = "b"')
    line = line.format(jumpd=JUMPD, python=sys.executable, script=script, listener=jumpd.ssh_port)
    hosts = (
        f"Host b\n HostName 127.0.0.1\n Port {gate.port}\nHost t\n HostName 127.0.0.1\n Port {target.port}"
    )
    write_ssh_config(lab, f"{hosts}\nHost * !127.0.0.1\n {line}")
    done = lab.local.run([need("ssh"), "-F", path, "t", "echo in"], env=jumpd.env)
    assert (done.returncode, done.stdout) == (0, "in\n"), done.stderr
    assert (gate.logins(), target.logins()) == (1, 1)


def test_bastions_work_without_an_ssh_program(lab):
    need_root("hiding the ssh program")
    sshd = lab.sshd()
    path = write_ssh_config(lab, "User no-such-user\nProxyCommand false")
    jumpd = lab.jumpd(f'ssh_config = "{path}"\n' + bastion(sshd), start=False, env={"PATH": os.defpath})
    hide = f'mount --bind /dev/null {shlex.quote(shutil.which("ssh", path=os.defpath))} && exec "$@"'
    argv = ["unshare", "--mount", "sh", "-c", hide, "sh", JUMPD, *Trips(lab, jumpd).arguments("b")]
    done = lab.local.run(argv, env=jumpd.env, input="ping")
    assert outcome(done.returncode, done.stdout, done.stderr).cause == OK


def test_bastions_table_overrides_ssh_config(lab):
    sshd = lab.sshd()
    path = write_ssh_config(lab, f"Host alias\n HostName 127.0.0.1\n Port {free_port()}\n User no-such-user")
    Trips(lab, lab.jumpd(f'ssh_config = "{path}"\n' + bastion(sshd, host="alias"))).succeed()


def test_aes_gcm_is_preferred_among_the_allowed_ciphers_unlike_ssh(lab):
    sshd = lab.sshd(config="LogLevel DEBUG1")
    path = write_ssh_config(lab, "Ciphers aes128-ctr,aes256-gcm@openssh.com")
    Trips(lab, lab.jumpd(f'ssh_config = "{path}"')).succeed(sshd.hop)
    assert "client->server cipher: aes256-gcm@openssh.com" in sshd.log()
