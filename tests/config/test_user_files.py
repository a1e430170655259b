"""Config, keys, known_hosts and authorized_keys, as people save them."""

import shutil

import pytest

from tests.lab import keygen
from tests.lab.trips import Trips, bastion

SAVED = {
    "BOM, CRLF, no final newline": lambda text: text.rstrip().replace("\n", "\r\n").encode("utf-8-sig"),
    "non-ASCII comment": lambda text: f"# Zoë’s 鍵\n{text}".encode(),  # noqa: RUF001
    "Latin-1 comment": lambda text: f"# Zoë\n{text}".encode("latin-1"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
}


@pytest.mark.parametrize("save", SAVED.values(), ids=SAVED)
def test_every_file_works_however_it_was_saved(lab, save):
    """A guest's trip needs the config, authorized_keys, a key, its certificate and known_hosts."""
    authority, key, guest = (keygen(lab.dir / name) for name in ("ca", "mine", "guest"))
    lab.local.run(["ssh-keygen", "-s", authority.path, "-I", "x", "-n", lab.user, key.pub_path], check=True)
    gate = lab.sshd(authorized=[], config=f"TrustedUserCAKeys {authority.pub_path}")
    target = lab.sshd()
    jumpd = lab.jumpd(start=False)
    for path in (jumpd.home / ".ssh").iterdir():
        path.unlink()  # so that the lab's key is not the owner's
    folder = jumpd.home / "my fïles"
    folder.mkdir()
    jumpd.write_config(
        bastion(
            gate, identity_files="~/my fïles/a key", known_hosts="my fïles/hosts", host_key_policy="strict"
        )
        + '[[routes]]\ntargets = "*"\nvia = "b"\n'
        + f'[listen]\nssh = "127.0.0.1:{jumpd.ssh_port}"\nmetrics = false\n'
        + 'authorized_keys = "my fïles/guests"\n'
    )
    for path, text in {
        jumpd.config_path: jumpd.config_path.read_text().replace("ï", "\\u00ef"),
        folder / "a key": key.private,
        folder / "a key-cert.pub": (lab.dir / "mine-cert.pub").read_text(),
        folder / "hosts": gate.known_hosts,
        folder / "guests": f"{lab.key.pub}\n{guest.pub}\n",
    }.items():
        path.write_bytes(save(text))
    jumpd.start()
    done = lab.ssh(target, "echo in", through=jumpd.listener())
    assert (done.stdout, gate.logins()) == ("in\n", 1), done.stderr
    assert jumpd.events("line_skipped") == []


def test_junk_lines_are_skipped_with_a_warning_that_names_them(lab):
    gate, target, hosts, guests = lab.sshd(), lab.sshd(), lab.dir / "hosts", lab.dir / "guests"
    hosts.write_text(f"<<<<<<< HEAD\n|1|bad {lab.key.pub}\n{gate.known_hosts.strip()} Zoë\n")
    guests.write_text(f"\nssh-ed25519 AAAA-cut-short\n{lab.key.pub} Zoë\n")
    jumpd = lab.jumpd(start=False)
    shutil.rmtree(jumpd.home / ".ssh")
    jumpd.write_config(
        bastion(gate, identity_files=lab.key.path, known_hosts=hosts, host_key_policy="strict")
        + '[[routes]]\ntargets = "*"\nvia = "b"\n'
        + f'[listen]\nssh = "127.0.0.1:{jumpd.ssh_port}"\nmetrics = false\nauthorized_keys = "{guests}"\n'
    )
    jumpd.start()
    assert lab.ssh(target, "echo in", through=jumpd.listener()).stdout == "in\n"
    named = sorted(event["message"].partition(" is not")[0] for event in jumpd.events("line_skipped"))
    assert named == [f"{guests} line 2", f"{hosts} line 1", f"{hosts} line 2"]


def test_host_names_match_in_any_letter_case(lab):
    sshd = lab.sshd()
    config = bastion(sshd, "Prod", host="LocalHost", host_key_policy="strict")
    jumpd = lab.jumpd(config + '[[routes]]\ntargets = "LOCAL*"\nvia = "pROD"\n')
    (jumpd.home / ".ssh/known_hosts").write_text(f"[lOCALhOST]:{sshd.port} {sshd.host_key.pub}\n")
    trips = Trips(lab, jumpd)
    assert jumpd.run("connect", "localHOST", str(trips.server.port), input="ping").stdout == "ping"
    trips.succeed("PROD")
    assert sshd.logins() == 1


def test_paths_with_spaces_work_in_ssh_config(lab):
    sshd, folder = lab.sshd(), lab.folder("my files ")
    shutil.copy(lab.key.path, folder / "a key")
    (folder / "known hosts").write_text(sshd.known_hosts)
    (folder / "ssh config").write_text(
        f'IdentityFile "{folder}/a key"\nUserKnownHostsFile "{folder}/no such" "{folder}/known hosts"\n'
        "GlobalKnownHostsFile /dev/null\nStrictHostKeyChecking yes\n"
    )
    Trips(lab, lab.jumpd(f'ssh_config = "../{folder.name}/ssh config"')).succeed(sshd.hop)


def test_pem_keys_as_cloud_consoles_and_terraform_write_them(lab):
    keys = {form: keygen(lab.dir / form, "rsa") for form in ("PEM", "PKCS8")}
    sshd = lab.sshd(authorized=keys.values())
    for form, key in keys.items():
        lab.local.run(["ssh-keygen", "-p", "-m", form, "-P", "", "-N", "", "-f", key.path], check=True)
        key.pub_path.unlink()
    trips = Trips(lab, lab.jumpd("".join(bastion(sshd, f, identity_files=k.path) for f, k in keys.items())))
    for form in keys:
        trips.succeed(form)


def test_keys_that_cannot_be_used_are_named_with_the_reason(lab):
    lines = lab.key.private.splitlines(keepends=True)
    files = {
        "putty": ("PuTTY-User-Key-File-3: ssh-ed25519\r\n", "can't be used: it is a PuTTY key; convert it"),
        "public": (lab.key.pub, "is a public or hardware key, and no agent holds it"),
        "cut": ("".join(lines[:3] + lines[-1:]), "can't be used: it is damaged"),
        "empty": ("", "can't be used: it is not a private key"),
    }
    for name, (text, _) in files.items():
        (lab.dir / name).write_text(text)
    jumpd = lab.jumpd(bastion(lab.sshd(), identity_files=[lab.dir / name for name in files]))
    message = Trips(lab, jumpd).fail("auth_failed")
    for name, (_, reason) in files.items():
        assert f"{lab.dir / name} {reason}" in message
