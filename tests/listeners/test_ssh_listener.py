"""Who may use the SSH listener, and for what."""

import asyncio
import shutil
import socket
import subprocess
from contextlib import suppress
from types import SimpleNamespace

import asyncssh
import pytest

from tests.lab import Key, echo, echoes, free_port, keygen, read_all, wait_for
from tests.scenes import echo_tunnel, route


def visit(jumpd, key, target, user="jumpd"):
    """Send a word to an echo server through the listener. Returns the echo, or why there was none."""

    async def run():
        options = {"client_keys": key and [key.path], "known_hosts": None, "config": None, "agent_path": None}
        try:
            async with asyncssh.connect("127.0.0.1", jumpd.ssh_port, username=user, **options) as conn:
                reader, writer = await conn.open_connection(target.address, target.port)
                writer.write(b"echo")
                return (await reader.readexactly(4)).decode()
        except asyncssh.PermissionDenied:
            return "refused"
        except asyncssh.ChannelOpenError as error:
            return error.reason

    return asyncio.run(asyncio.wait_for(run(), 20))


@pytest.fixture
def server(lab):
    return lab.server(echo)


@pytest.fixture
def stranger(lab):
    return keygen(lab.dir / "stranger")


def with_guests(lab, config="", listen=""):
    port = free_port()
    jumpd = lab.jumpd(
        f'{config}\n[listen]\nssh = {port}\nmetrics = false\nauthorized_keys = "guests"\n{listen}'
    )
    jumpd.ssh_port, jumpd.guests = port, jumpd.home / "guests"
    return jumpd


def test_an_unknown_key_or_none_is_refused_under_any_name(lab, server, stranger):
    jumpd = lab.jumpd()
    for key, user in [(stranger, "jumpd"), (stranger, ""), (None, ""), (None, "via=direct")]:
        assert visit(jumpd, key, server, user) == "refused"
    assert server.accepted == 0
    fingerprint = asyncssh.read_public_key(stranger.pub_path).get_fingerprint()
    (event,) = wait_for(lambda: jumpd.events("key_refused"))
    assert fingerprint in event["message"] and "add-key" in event["message"]


def test_the_owner_is_known_by_the_keys_as_they_are_now(lab, server, stranger):
    jumpd = lab.jumpd()
    assert visit(jumpd, Key(jumpd.state / "client_key"), server) == "echo"
    shutil.copy(stranger.pub_path, jumpd.home / ".ssh/other.pub")
    assert visit(jumpd, stranger, server) == "refused"
    shutil.copy(stranger.path, jumpd.home / ".ssh/other")
    assert visit(jumpd, stranger, server) == "echo"
    (jumpd.home / ".ssh/other").unlink()
    assert visit(jumpd, stranger, server) == "refused"
    jumpd.run("add-key", "--lifetime", "3s", stranger.path, check=True)
    assert visit(jumpd, stranger, server) == "echo"
    wait_for(lambda: visit(jumpd, stranger, server) == "refused")


def test_a_key_in_the_agent_is_the_owners(lab, server, stranger):
    env = {"SSH_AUTH_SOCK": str(lab.dir / "agent")}
    lab.local.spawn(["ssh-agent", "-D", "-a", env["SSH_AUTH_SOCK"]], stdout=subprocess.DEVNULL)
    wait_for((lab.dir / "agent").exists)
    jumpd = lab.jumpd(env=env)
    assert visit(jumpd, stranger, server) == "refused"
    lab.local.run(["ssh-add", stranger.path], env=env, check=True)
    assert visit(jumpd, stranger, server) == "echo"


def test_a_guest_gets_only_the_configured_routes(lab, server, stranger):
    bastion = lab.sshd()
    bare, routed, trusting = (
        with_guests(lab),
        with_guests(lab, route(bastion)),
        with_guests(lab, listen='allow_via = "all"'),
    )
    for jumpd in (bare, routed, trusting):
        jumpd.guests.write_text(stranger.pub)
    assert "[no_route]" in visit(bare, stranger, server)
    assert "[denied]" in visit(routed, stranger, server, "via=direct")
    assert server.accepted == 0
    assert visit(routed, stranger, server) == "echo"
    assert visit(trusting, stranger, server, f"via={bastion.hop}") == "echo"
    assert bastion.logins() == 2


def test_allow_via_none_binds_the_owner_too(lab, server):
    assert "[denied]" in visit(with_guests(lab, listen='allow_via = "none"'), lab.key, server, "via=direct")


def test_each_option_of_a_guest_is_enforced_or_refuses_the_key(lab, server, stranger):
    jumpd = with_guests(lab, route())
    for options, expected in {
        "no-pty,no-X11-forwarding": "echo",
        "restrict": "[denied]",
        "no-port-forwarding": "[denied]",
        "restrict,port-forwarding": "echo",
        f'permitopen="a:1",permitopen="127.0.0.1:{server.port}"': "echo",
        'permitopen="127.0.0.1:*"': "echo",
        'permitopen="127.0.0.1:1"': "[denied]",
        'from="127.0.0.0/8"': "echo",
        'from="*,!127.0.0.1"': "refused",
        'from="*,!bad.example"': "refused",
        'from="*,!cafe.de"': "refused",
        'expiry-time="20991231Z"': "echo",
        'expiry-time="202001011200"': "refused",
        'command="/bin/true"': "refused",
        "verify-required": "refused",
        "cert-authority": "refused",
    }.items():
        jumpd.guests.write_text(f"{options} {stranger.pub}\n")
        assert expected in visit(jumpd, stranger, server), options


def test_anything_but_forwarding_gets_one_line(lab):
    jumpd = lab.jumpd()
    for command, options in [
        (["id"], []),
        ([], ["-T"]),
        (["sftp"], ["-s"]),
        ([], ["-N", "-R", "0:127.0.0.1:1"]),
    ]:
        done = lab.ssh(jumpd.listener(), *command, options=options)
        assert (done.returncode, done.stdout) == (255, "")
        assert done.stderr.count("jumpd only forwards TCP") == 1


def test_there_is_one_host_key_and_it_stays(lab):
    jumpd = lab.jumpd()

    def scan():
        return lab.local.run(["ssh-keyscan", "-p", jumpd.ssh_port, "127.0.0.1"]).stdout.split()[1:]

    before = scan()
    jumpd.stop()
    jumpd.start()
    assert scan() == before == (jumpd.state / "host_key.pub").read_text().split()[:2]
    assert (jumpd.state / "host_key").stat().st_mode & 0o777 == 0o600


def test_a_cut_spares_the_clients_other_tunnels(lab, server):
    cable = lab.proxy(lab.sshd())
    far = lab.server(echo)
    jumpd = lab.jumpd(
        f'[[routes]]\ntargets = "*"\nports = {far.port}\nvia = "{cable.hop}"\n'
        '[[routes]]\ntargets = "*"\nvia = "direct"'
    )

    async def run():
        options = {"client_keys": [lab.key.path], "known_hosts": None, "config": None, "agent_path": None}
        async with asyncssh.connect("127.0.0.1", jumpd.ssh_port, **options) as conn:
            doomed, _ = await conn.open_connection(far.address, far.port)
            reader, writer = await conn.open_connection(server.address, server.port)
            with pytest.raises(asyncssh.ChannelOpenError, match="target_refused"):
                await conn.open_connection("127.0.0.1", free_port())
            cable.reset()
            assert await doomed.read() == b""
            writer.write(b"fine")
            assert await reader.readexactly(4) == b"fine"

    asyncio.run(asyncio.wait_for(run(), 20))
    assert jumpd.wait_cause("bastion_closed")["target"] == f"127.0.0.1:{far.port}"


@pytest.mark.lengthy
def test_garbage_and_idlers_are_dropped_on_every_listener_while_tunnels_go_on(lab):
    jumpd = lab.jumpd(route(lab.sshd()))
    stream = echo_tunnel(lab, jumpd)

    def dial():
        control = socket.socket(socket.AF_UNIX)
        control.connect(str(jumpd.socket_path))
        return [
            control,
            *(lab.local.connect("127.0.0.1", port) for port in (jumpd.ssh_port, jumpd.metrics_port)),
        ]

    def until_dropped(sock, timeout):
        with sock, suppress(ConnectionError):
            sock.settimeout(timeout)
            read_all(sock)

    idlers = dial()
    for garbage in (
        b"\xff" * 20_000,
        b"SSH-2.0-x\r\n" + b"\x7f" * 20_000,
        b"\0\0\0\5hello\r\n\r\n",
        bytes(2 << 20),
    ):
        for sock in dial():
            with suppress(ConnectionError):
                sock.sendall(garbage)
            until_dropped(sock, 4)
    for sock in idlers:
        until_dropped(sock, 25)
    assert echoes(stream.sock)


def test_a_peers_text_stays_text(lab):
    jumpd = lab.jumpd()
    target = SimpleNamespace(address="evil\x1b[2J\nhost", port=22)
    assert "[bad_request]" in visit(jumpd, lab.key, target)
    shown = jumpd.run("why").stdout
    assert "evil\\x1b[2J\\nhost" in shown
    assert "\x1b" not in shown + jumpd.events("tunnel_ended")[0]["target"]


def test_a_guest_cannot_borrow_the_owners_forward(lab, server, stranger):
    jumpd = with_guests(lab, route())
    jumpd.guests.write_text(stranger.pub)
    port = int(jumpd.run("forward", server.address, str(server.port)).stdout.split(":")[1])
    for address in ("127.0.0.1", "localhost"):
        assert "[denied]" in visit(jumpd, stranger, SimpleNamespace(address=address, port=port))
    assert server.accepted == 0
