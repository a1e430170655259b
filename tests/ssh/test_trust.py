"""jumpd is never less strict than the tool that it stands in for, and a value stays text."""

import json

import pytest

from tests.cli.test_doctor import steps
from tests.lab import JUMPD, echo, echoes, free_port, keygen, need, receive, remote_exec, wait_for
from tests.lab.macos import as_on_macos
from tests.lab.openssh import CHEAP_KEX
from tests.lab.site import Site, as_nobody
from tests.lab.terminal import Terminal
from tests.lab.trips import bastion, fingerprint
from tests.listeners.test_ssh_listener import visit

QUESTION = "(yes/no/[fingerprint])?"
OWN_ROUTE = 'routes = [{ targets = "127.0.0.1", via = "gate" }]\n'
REFUSED_LOGINS = "jumpd_listener_logins_refused_total"


# Host keys.


class NewBastion:
    """`app` is behind `gate`, whose key nobody has seen. ssh_config leaves the policy at `ask`."""

    def __init__(self, lab, settings="", config="", inner=False):
        """With `inner`, the gate is itself behind a bastion that is known."""
        self.lab, self.dir = lab, lab.folder("home")
        self.gate, self.app = lab.sshd(config="LogLevel DEBUG1"), lab.sshd()
        self.fingerprint = fingerprint(self.gate.host_key)
        self.file, self.known_hosts = self.dir / "config", self.dir / "known_hosts"
        # The target's sshd serves as the outer bastion too.
        self._text = f"""
            Host app
                Port {self.app.port}
                ProxyJump {"outer," * inner}gate
            Host outer
                Port {self.app.port}
            Host gate
                Port {self.gate.port}
            Host *
                HostName 127.0.0.1
                IdentityFile {lab.key.path}
                IdentityAgent none
                UserKnownHostsFile {self.known_hosts}
                GlobalKnownHostsFile /dev/null
                {CHEAP_KEX}
                {settings}
        """
        self.use("plain")
        self.jumpd = lab.jumpd(f'ssh_config = "{self.file}"\n{config}', start=False)
        self.ssh = [need("ssh"), "-F", self.file, "app", "echo got in"]

    def use(self, way):
        """Start anew with plain ssh, or with the block."""
        block = ""
        if way == "block":
            block = self.jumpd.run("setup", "ssh", check=True).stdout
            self.jumpd.start()
        self.file.write_text(block + self._text)
        self.known_hosts.write_text(self.app.known_hosts)
        self._log_from = len(self.gate.log())

    def at_terminal(self, argv=None):
        return Terminal(self.lab, self.lab.local, argv or self.ssh, self.jumpd.env)

    def unattended(self, **env):
        return self.lab.local.run(self.ssh, env=self.jumpd.env | env)

    @property
    def heard_a_login(self):
        return "userauth-request" in self.gate.log()[self._log_from :]

    def answer(self, text, argv=None):
        terminal = self.at_terminal(argv)
        terminal.expect(self.fingerprint)
        terminal.expect(QUESTION)
        assert not self.heard_a_login
        terminal.type(text + "\n")
        return terminal.finish("ping" if argv else None)


@pytest.mark.parametrize("hop", ["first", pytest.param("inner", marks=pytest.mark.slow)])
def test_a_person_is_asked_about_a_new_bastion_before_any_credential_is_sent(lab, hop):
    new = NewBastion(lab, inner=hop == "inner")
    for way in ("plain", "block"):
        new.use(way)
        assert new.answer("no")[0] == 255 and not new.heard_a_login
        assert new.answer("yes")[:2] == (0, "got in\n")
        # The one answer counts with jumpd and without.
        assert new.unattended(JUMPD_OWN_WAY="1").stdout == "got in\n"
        done = new.unattended()
        assert (done.stdout, done.stderr) == ("got in\n", "")


def test_a_fingerprint_is_a_yes_only_if_it_is_the_bastions(lab):
    new = NewBastion(lab, config=OWN_ROUTE)
    for way in ("plain", "block"):
        new.use(way)
        terminal = new.at_terminal()
        terminal.answer(QUESTION, fingerprint(lab.key))
        terminal.answer("or the fingerprint: ", "no")
        assert terminal.finish()[0] == 255 and not new.heard_a_login
        assert new.answer(new.fingerprint)[:2] == (0, "got in\n")


def test_askpass_is_asked_about_a_new_bastion(lab):
    new = NewBastion(lab, config=OWN_ROUTE)
    askpass, asked = new.dir / "askpass", new.dir / "asked"
    askpass.touch(0o755)
    for way in ("plain", "block"):
        new.use(way)
        for answer, status in [("no", 255), ("yes", 0)]:
            asked.write_text("")
            askpass.write_text(f'#!/bin/sh\necho "$1" >> {asked}\necho {answer}\n')
            done = new.unattended(SSH_ASKPASS=askpass, SSH_ASKPASS_REQUIRE="force")
            assert (done.returncode, new.heard_a_login) == (status, answer == "yes"), (way, done.stderr)
            assert new.fingerprint in asked.read_text() and asked.read_text().count(QUESTION) == 1


@pytest.mark.parametrize("why", ["BatchMode", "no terminal"])
def test_with_nobody_to_ask_a_way_taken_over_from_ssh_is_refused(lab, why):
    new = NewBastion(lab, "BatchMode yes" * (why == "BatchMode"))
    for way in ("plain", "block"):
        new.use(way)
        if why == "BatchMode":
            terminal = new.at_terminal()
            status = terminal.finish()[0]
            assert QUESTION not in terminal.screen
        else:
            status = new.unattended().returncode
        assert (status, new.heard_a_login) == (255, False), way
    assert new.fingerprint in new.jumpd.wait_cause("host_key_rejected")["message"]


def test_refusals_of_an_unknown_key_hold_nobody_back_once_it_is_known(lab):
    new = NewBastion(lab)
    new.use("block")
    for _ in range(6):
        assert "nobody has confirmed it" in new.unattended().stderr
    with new.known_hosts.open("a") as file:
        file.write(new.gate.known_hosts)
    new.ssh[1:1] = ["-o", "ConnectTimeout=10"]
    assert new.unattended().stdout == "got in\n"


@pytest.mark.parametrize("command", ["connect", "run"])
def test_with_nobody_to_ask_a_route_of_our_own_learns_the_key_and_prints_it(lab, command):
    new = NewBastion(lab, config=OWN_ROUTE)
    port = lab.server(echo).port
    script = f"exec 3<>/dev/tcp/$(jumpd forward 127.0.0.1 {port} | tr : /); cat >&3; head -c4 <&3"
    argv = ["connect", "127.0.0.1", port] if command == "connect" else ["run", "--", "bash", "-c", script]
    first, second = (new.jumpd.run(*argv, input="ping") for _ in range(2))
    assert (first.stdout, second.stdout) == ("ping", "ping"), first.stderr
    assert new.fingerprint in first.stderr and new.fingerprint not in second.stderr


def test_a_person_is_asked_on_a_route_of_our_own_too(lab):
    new = NewBastion(lab, config=OWN_ROUTE)
    connect = [JUMPD, "connect", "127.0.0.1", lab.server(echo).port]
    status, _, said = new.answer("no", connect)
    assert status == 1 and "[host_key_rejected]" in said
    assert new.answer("yes", connect)[:2] == (0, "ping")


def test_with_no_ssh_config_a_new_key_is_printed_and_nobody_is_asked(lab):
    site = Site(lab)
    terminal = Terminal(lab, lab.local, [JUMPD, "connect", "127.0.0.1", site.echo.port], site.jumpd.env)
    status, heard, said = terminal.finish("ping")
    assert (status, heard, terminal.screen) == (0, "ping", "")
    assert fingerprint(site.bastion.host_key) in said


# Who may use a port.


def heard_by_another_user(lab, port, greeting=""):
    """Whether a word that it sends comes back."""
    script = f'exec 3<>/dev/tcp/127.0.0.1/{port}; printf "{greeting}ping\\n" >&3; grep -am1 ping <&3'
    return lab.local.run(["bash", "-c", script], cwd="/", **as_nobody()).stdout == "ping\n"


def test_on_macos_a_forward_serves_its_owner_alone_unless_it_is_shared(lab):
    site = Site(lab, start=False)
    site.jumpd.start(as_on_macos(lab))
    owned, shared = free_port(), free_port()
    for port, options in [(owned, []), (shared, ["--allow", "all"])]:
        site.jumpd.run("forward", "--listen", port, *options, "127.0.0.1", site.echo.port, check=True)
    with lab.local.connect("127.0.0.1", owned) as owner:
        assert echoes(owner)
    assert heard_by_another_user(lab, shared)
    assert not heard_by_another_user(lab, owned)
    assert site.jumpd.wait_cause("denied") and site.echo.accepted == 2


def test_on_macos_the_proxy_serves_its_owner_alone(lab):
    port = free_port()
    site = Site(lab, f'[listen]\nssh = false\nmetrics = false\nproxy = "127.0.0.1:{port}"\n', start=False)
    site.jumpd.start(as_on_macos(lab))
    request = f"CONNECT 127.0.0.1:{site.echo.port} HTTP/1.0\r\n\r\n"
    with lab.local.connect("127.0.0.1", port) as owner:
        owner.sendall(request.encode())
        assert receive(owner, 12) == b"HTTP/1.1 200"
    assert not heard_by_another_user(lab, port, request)
    assert site.echo.accepted == 1


def routed(name):
    return f'routes = [{{ targets = "127.0.0.1", via = "{name}" }}]\n'


def test_terraform_logs_in_with_the_key_that_the_bastion_is_given(lab):
    gate, target = lab.sshd(), lab.sshd()
    jumpd = lab.jumpd(routed("prod") + bastion(gate, "prod", identity_files=[lab.key.path]))
    for file in (jumpd.home / ".ssh").glob("id_*"):
        file.unlink()
    done = lab.terraform(remote_exec(target, "echo got-in", through=jumpd.listener(), timeout="3s")).apply()
    assert done.returncode == 0 and "): got-in" in done.stdout, done.stdout


@pytest.mark.parametrize("named_in", ["identity_files", "IdentityFile"])
def test_a_key_is_the_owners_for_as_long_as_a_hop_names_it(lab, named_in):
    first, second, stranger = (keygen(lab.dir / name) for name in ("first", "second", "stranger"))
    gate, server, file = lab.sshd(authorized=[first, second]), lab.server(echo), lab.dir / "ssh_config"

    def naming(path):
        if named_in == "identity_files":
            return routed("gate") + bastion(gate, "gate", identity_files=[path])
        file.write_text(
            f"Host gate\nHostName 127.0.0.1\nPort {gate.port}\nIdentityFile {path}\nIdentityAgent none\n"
            f"UserKnownHostsFile {lab.dir}/known_hosts\n"
        )
        return f'ssh_config = "{file}"\n' + routed("gate")

    jumpd = lab.jumpd(naming(first.path))
    assert [visit(jumpd, key, server) for key in (first, second)] == ["echo", "refused"]
    jumpd.write_config(naming(second.path))
    jumpd.run("reload", check=True)
    assert [visit(jumpd, key, server) for key in (first, second)] == ["refused", "echo"]

    # A public half proves nothing of who holds the private one.
    (lab.dir / "colleague.pub").write_text(stranger.pub + "\n")
    jumpd.write_config(naming(lab.dir / "colleague.pub"))
    jumpd.run("reload", check=True)
    assert visit(jumpd, stranger, server) == "refused"


def test_a_refused_login_shows_in_why_in_doctor_and_in_a_metric(lab):
    jumpd, stranger = Site(lab).jumpd, keygen(lab.dir / "stranger")
    target = lab.sshd()

    def log_in(*keys):
        options = ["UserKnownHostsFile=/dev/null", "StrictHostKeyChecking=no", "BatchMode=yes", CHEAP_KEX]
        options += [f"Port={jumpd.ssh_port}", *(f"IdentityFile={key.path}" for key in keys)]
        argv = ["ssh", "-F", "/dev/null", *(f"-o{one}" for one in options), f"-W127.0.0.1:{target.port}"]
        return lab.local.run([*argv, "jumpd@127.0.0.1"], input="").returncode

    # ssh tries each key in turn, and one that comes before the right one is no refusal.
    assert log_in(stranger, lab.key) == 0
    assert log_in(stranger, target.host_key) == 255
    assert fingerprint(stranger) in jumpd.wait_cause("denied")["message"]
    assert [record["cause"] for record in jumpd.why()].count("denied") == 1
    assert wait_for(lambda: jumpd.metric(REFUSED_LOGINS)) == 1
    done = jumpd.run("doctor")
    assert any(result == "note" and "refused" in detail for result, _, detail in steps(done)), done.stdout


# A value stays text.


def assert_refused(done):
    assert (done.returncode, done.stdout) == (2, ""), done.stdout[:400]
    assert done.stderr.removesuffix("\n").isprintable(), done.stderr


@pytest.mark.parametrize(
    ("tool", "option", "value"),
    [
        ("terraform", "--via", "outer,\ninner"),
        ("terraform", "--resume", "30s\n"),
        ("terraform", "--wait", "\r30s"),
        ("packer", "--via", "outer,\ninner"),
        ("packer", "--resume", "30s\n"),
        ("packer", "--dead-after", "30s\x85"),
    ],
)
def test_setup_refuses_a_value_with_a_control_character(lab, tool, option, value):
    assert_refused(lab.jumpd(start=False).run("setup", tool, option, value))


@pytest.mark.parametrize(
    ("tool", "variable"),
    [
        ("terraform", "JUMPD_CONFIG"),
        ("terraform", "JUMPD_STATE_DIR"),
        ("packer", "JUMPD_STATE_DIR"),
        ("ansible", "JUMPD_STATE_DIR"),
        ("systemd", "JUMPD_CONFIG"),
    ],
)
def test_setup_refuses_a_path_with_a_control_character(lab, tool, variable):
    jumpd, path = lab.jumpd(start=False), lab.dir / "two\nlines"
    if variable == "JUMPD_CONFIG":
        path.write_text(jumpd.config_path.read_text())
    assert_refused(jumpd.run("setup", tool, env={variable: path}))


@pytest.mark.parametrize("given_to", ["the config", "the daemon"])
def test_a_duration_of_100000_digits_is_refused_at_once(lab, given_to):
    """The time that a pattern would take grows with the square of the length, to minutes for this one."""
    jumpd, duration = lab.jumpd(start=given_to == "the daemon"), "1" * 100_000 + "x"
    if given_to == "the config":
        jumpd.write_config(f"supervise.resume = {json.dumps(duration)}\n")
        done = jumpd.run("check")
    else:
        done = jumpd.run("connect", "--via", "direct", "--wait", duration, "127.0.0.1", free_port())
    assert done.returncode == 2 and "a duration" in done.stderr, done.stderr
