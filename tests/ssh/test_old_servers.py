"""Old servers get the allowances that OpenSSH's client gives them.

The server is a stand-in, since neither Debian nor conda-forge has an OpenSSH this old. Plain ssh meets
the same stand-in, and decides what is right.
"""

import pytest

from jumpd.ssh import algorithms
from tests.lab import keygen
from tests.lab.prompting import OldBastion
from tests.lab.trips import Trips, certify
from tests.scenes import failure

SHA1 = "PubkeyAcceptedAlgorithms +ssh-rsa,ssh-rsa-cert-v01@openssh.com"


@pytest.mark.parametrize(
    ("version", "setting", "certified", "algorithm"),
    [
        ("OpenSSH_7.4", "", False, "rsa-sha2-512"),
        ("OpenSSH_7.4", SHA1, False, "rsa-sha2-512"),
        ("OpenSSH_7.4", "", True, "rsa-sha2-512"),
        ("OpenSSH_7.4", SHA1, True, "ssh-rsa-cert-v01@openssh.com"),
        ("OpenSSH_7.6p1", SHA1, True, "ssh-rsa-cert-v01@openssh.com"),
        ("dropbear_2019.78", SHA1, False, "ssh-rsa"),
    ],
    ids=lambda value: "SHA-1 allowed" if value == SHA1 else str(value),
)
def test_rsa_key_is_offered_under_the_name_that_ssh_uses(lab, version, setting, certified, algorithm):
    gate, key = OldBastion(lab, version), keygen(lab.dir / "rsa", "rsa")
    if certified:
        setting += f"\nCertificateFile {certify(keygen(lab.dir / 'ca'), key, '-n', lab.user)}"
    config = lab.ssh_config(gate)
    config.write_text(setting + "\n" + config.read_text().replace(str(lab.key.path), str(key.path)))
    trips = Trips(lab, lab.jumpd(f'ssh_config = "{config}"'))
    trips.succeed("127.0.0.1")
    ours, gate.offered_as = gate.offered_as, []
    argv = ["ssh", "-F", config, "-W", f"127.0.0.1:{trips.server.port}", "127.0.0.1"]
    assert lab.local.run(argv, input="ping").stdout == "ping"
    assert ours[0] == gate.offered_as[0] == algorithm


def test_name_that_an_old_server_cannot_resolve_is_not_called_prohibited(lab):
    old, newer = OldBastion(lab), OldBastion(lab, "OpenSSH_7.5")
    jumpd = lab.jumpd()
    said = failure(jumpd, "booting.invalid", 22, "--via", old.hop)
    assert "[target_unreachable]" in said and "can't resolve it, or does not allow" in said
    assert "[forward_prohibited]" in failure(jumpd, "10.0.0.1", 22, "--via", old.hop)
    assert "[forward_prohibited]" in failure(jumpd, "booting.invalid", 22, "--via", newer.hop)


def test_release_is_read_from_the_version_line():
    lines = [
        "SSH-2.0-OpenSSH_7.4",
        "SSH-1.99-OpenSSH_10.5p1 x",
        "SSH-2.0-OpenSSH_for_Windows_7.7",
        "SSH-2.0-Go",
    ]
    assert list(map(algorithms.openssh_release, lines)) == [(7, 4), (10, 5), (7, 7), None]


def test_reason_for_refusing_a_forward_is_passed_on(lab):
    gate, jumpd = OldBastion(lab, "Go"), lab.jumpd()
    gate.refusals = {1: (1, "your role may not forward"), 2: (3, "only sessions here")}
    said = [failure(jumpd, "127.0.0.1", port, "--via", gate.hop) for port in gate.refusals]
    assert all("[forward_prohibited]" in one for one in said)
    assert 'It said "your role may not forward".' in said[0]
    assert "can't forward TCP at all" in said[1]


@pytest.mark.parametrize(("version", "offered"), [("OpenSSH_6.6p1", False), ("OpenSSH_6.6.1p1", True)])
def test_faulty_key_exchange_is_left_out_where_ssh_leaves_it_out(lab, version, offered):
    gate = OldBastion(lab, version)
    Trips(lab, lab.jumpd()).succeed(gate.hop)
    lab.ssh(gate, "true", options=["-oKexAlgorithms=+curve25519-sha256@libssh.org"])
    assert [b"@libssh.org" in conn._client_kexinit for conn in gate.connections] == [offered] * 2
