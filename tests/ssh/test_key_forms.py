"""Every form of private key that ssh-keygen or openssl writes, and ssh loads, is loaded."""

import shutil
import subprocess
from pathlib import Path

import pytest

from jumpd.ssh import keys
from tests.lab import need

# Shell commands that make the file k, from nothing or from the plain PEM keys rsa, ec and ed.
LOCK = "-passout pass:secret -out k"
FORMS = {
    **{
        f"ssh-keygen {kind} {form} {'locked' if phrase else 'plain'}": (
            f"ssh-keygen -q -a 1 -t {kind} -m {form} -N '{phrase}' -f k"
        )
        for kind in ("ed25519", "ecdsa -b 256", "ecdsa -b 521", "rsa -b 1024")
        for form in ("RFC4716", "PEM", "PKCS8")
        for phrase in ("", "secret")
        if (kind, form) != ("ed25519", "PEM")
    },
    **{
        f"ssh-keygen {cipher}": f"ssh-keygen -q -a 1 -t ed25519 -Z {cipher} -N secret -f k"
        for cipher in (
            *("3des-cbc", "aes128-cbc", "aes192-cbc", "aes256-cbc", "aes128-ctr", "aes192-ctr"),
            *("aes128-gcm@openssh.com", "aes256-gcm@openssh.com", "chacha20-poly1305@openssh.com"),
        )
    },
    "comment in Latin-1": "ssh-keygen -q -t ed25519 -N '' -C \"$(printf 'caf\\351')\" -f k",
    "genpkey RSA": "cp rsa k",
    "genpkey EC": "cp ec k",
    "genpkey Ed25519": "cp ed k",
    "RSA with the exponent 3": "openssl genrsa -3 -traditional -out k 1024",
    "with a dump in text": "openssl pkey -in rsa -text -out k",
    "ecparam": "openssl ecparam -name secp384r1 -genkey -out k",
    **{
        f"explicit {curve}": f"openssl ecparam -name {curve} -param_enc explicit -genkey -out k"
        for curve in ("prime256v1", "secp384r1", "secp521r1")
    },
    "explicit curve in PKCS8": "openssl ec -in ec -param_enc explicit | openssl pkcs8 -topk8 -nocrypt -out k",
    "explicit curve, locked": f"openssl ec -in ec -param_enc explicit -aes128 {LOCK}",
    "compressed point": "openssl ec -in ec -conv_form compressed -out k",
    "hybrid point": "openssl ec -in ec -conv_form hybrid -out k",
    "no public point": "openssl ec -in ec -no_public -out k",
    **{
        f"PEM {cipher}": f"openssl rsa -in rsa -traditional -{cipher} {LOCK}"
        for cipher in ("des3", "aes128", "aes192", "aes256", "camellia128", "aria256")
    },
    **{
        f"PKCS8 {how}": f"openssl pkcs8 -topk8 -in ec {how} {LOCK}"
        for how in (
            *("-v2 des3", "-v2 aes192", "-v2 aes256 -v2prf hmacWithSHA512", "-v2 aes128 -v2prf hmacWithSHA1"),
            *("-scrypt", "-v1 PBE-SHA1-3DES", "-v1 PBE-SHA1-2DES", "-v2 camellia256"),
        )
    },
    "locked Ed25519 in PKCS8": f"openssl pkcs8 -topk8 -in ed {LOCK}",
    "out of PKCS12": (
        "openssl req -x509 -key rsa -subj /CN=x -out crt && openssl pkcs12 -export -in crt -inkey rsa "
        "-passout pass: | openssl pkcs12 -passin pass: -nodes -out k"
    ),
}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    kinds = {"rsa": "RSA -pkeyopt rsa_keygen_bits:1024", "ec": "EC -pkeyopt group:P-256", "ed": "ed25519"}
    for name, kind in kinds.items():
        make(f"openssl genpkey -algorithm {kind} -out {name}", folder)
    return folder


def make(command, folder):
    """With the newest OpenSSH at hand, and the openssl that comes with it."""
    path = f"{Path(need('sshd10')).parent}:/usr/bin:/bin"
    done = subprocess.run(
        f"umask 077; {command}", shell=True, cwd=folder, env={"PATH": path}, capture_output=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.decode(errors="replace")


@pytest.mark.parametrize("command", FORMS.values(), ids=FORMS)
def test_jumpd_finds_the_key_that_ssh_finds(plain, tmp_path, command):
    shutil.copytree(plain, tmp_path, dirs_exist_ok=True)
    expected = keys.parse_public(make(f"{command} && rm -f k.pub && ssh-keygen -y -P secret -f k", tmp_path))
    file = keys.read_private(str(tmp_path / "k"))
    assert file.private or file.unlock("wrong") is None
    key = file.private or file.unlock("secret")
    assert key.public_data == expected
    assert key.convert_to_public().verify(b"data", key.sign(b"data", key.sig_algorithms[0]))
