"""Credentials that only ssh can use: a Kerberos ticket, a key in SoftHSM, and a hardware key."""

import base64
import struct
import subprocess
import sys
from pathlib import Path

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519, rsa

from .tools import need
from .util import USER, free_port, wait_for


class Realm:
    """MIT's KDC, by default on loopback, with the lab's user and one host, 127.0.0.1."""

    def __init__(self, lab, host=None, realm="LAB", port=None):
        self._host, self.dir = host or lab.local, lab.folder("krb")
        place = f"{self._host.address}:{port or free_port()}"
        (self.dir / "krb5.conf").write_text(
            f"[libdefaults]\ndefault_realm = {realm}\nrdns = false\ndns_canonicalize_hostname = false\n"
            'dns_lookup_kdc = false\ndns_lookup_realm = false\nqualify_shortname = ""\n'
            f"[realms]\n{realm} = {{\nkdc = {place}\nkdc_listen = {place}\nkdc_tcp_listen = {place}\n"
            f"database_name = {self.dir}/db\nkey_stash_file = {self.dir}/stash\n}}\n"
            f"[logging]\nkdc = FILE:{self.dir}/log\n"
        )
        config = str(self.dir / "krb5.conf")
        self.env = {"KRB5_CONFIG": config, "KRB5_KDC_PROFILE": config, "KRB5CCNAME": f"FILE:{self.dir}/cache"}
        self.sshd_env = {"KRB5_CONFIG": config, "KRB5_KTNAME": self.dir / "host", "KRB5RCACHEDIR": self.dir}
        self._run(Path(need("krb5kdc")).with_name("kdb5_util"), "create", "-s", "-P", "lab")
        for name, keytab in ((USER, "user"), ("host/127.0.0.1", "host")):
            self._run(need("kadmin.local"), "addprinc", "-randkey", name)
            self._run(need("kadmin.local"), "ktadd", "-k", self.dir / keytab, name)
        self._host.spawn([need("krb5kdc"), "-n"], env=self.env, stderr=subprocess.DEVNULL)
        log = self.dir / "log"
        wait_for(lambda: log.exists() and "commencing operation" in log.read_text(), what="the KDC")

    def _run(self, *argv):
        self._host.run(argv, env=self.env, check=True)

    def kinit(self):
        self._run(need("kinit"), "-k", "-t", self.dir / "user", USER)

    def sshd(self, lab, keys="no"):
        config = f"GSSAPIAuthentication yes\nGSSAPIStrictAcceptorCheck no\nPubkeyAuthentication {keys}\n"
        return lab.sshd(config=config, env=self.sshd_env)


class SoftHsm:
    pin = "271828"

    def __init__(self, lab):
        folder, util = lab.folder("hsm"), need("softhsm2-util")
        self.provider = "/usr/lib/softhsm/libsofthsm2.so"
        (folder / "conf").write_text(f"directories.tokendir = {lab.folder('tokens')}\nlog.level = ERROR\n")
        self.env = {"SOFTHSM2_CONF": str(folder / "conf")}
        key, forms = rsa.generate_private_key(65537, 2048), serialization
        pem = key.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption())
        (folder / "key").write_bytes(pem)
        self.pub = key.public_key().public_bytes(forms.Encoding.OpenSSH, forms.PublicFormat.OpenSSH).decode()
        for options in (
            ["--init-token", "--free", "--so-pin", self.pin],
            ["--import", folder / "key", "--token", "lab", "--id", "01"],
        ):
            lab.local.run([util, *options, "--label", "lab", "--pin", self.pin], env=self.env, check=True)
        (folder / "key").unlink()


# A SecurityKeyProvider, as OpenSSH's PROTOCOL.u2f describes one. It leaves the signing to SIGN.
_PROVIDER = r"""
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
struct reply { uint8_t flags; uint32_t counter; uint8_t *r; size_t r_size; uint8_t *s; size_t s_size; };
uint32_t sk_api_version(void) { return 0xa0000; }
int sk_enroll(void) { return -2; }
int sk_load_resident_keys(void) { return -2; }
int sk_sign(uint32_t kind, const uint8_t *data, size_t size, const char *application, const uint8_t *handle,
            size_t handle_size, uint8_t flags, const char *pin, void *options, struct reply **out) {
    FILE *file = fopen(FOLDER "/data", "w");
    fwrite(data, 1, size, file);
    fclose(file);
    struct reply *reply = *out = calloc(1, sizeof *reply);
    *reply = (struct reply){.flags = 1, .counter = 1, .r = malloc(64)};
    reply->r_size = fread(reply->r, 1, 64, popen(SIGN, "r"));
    return 0;
}
"""
_SIGN = """
import pathlib, sys
from hashlib import sha256
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
here = pathlib.Path(__file__).parent
with open(here / "touches", "a") as touches:
    touches.write(".")
signed = sha256(b"ssh:").digest() + bytes([1, 0, 0, 0, 1]) + sha256((here / "data").read_bytes()).digest()
sys.stdout.buffer.write(Ed25519PrivateKey.from_private_bytes((here / "secret").read_bytes()).sign(signed))
"""


def _strings(*values):
    return b"".join(struct.pack("!I", len(value)) + value for value in values)


class HardwareKey:
    """A key file that holds only a handle, and a library that plays its authenticator."""

    def __init__(self, lab):
        self.dir = folder = lab.folder("fido")
        self.path, self.provider, key = (
            folder / "id",
            folder / "provider.so",
            ed25519.Ed25519PrivateKey.generate(),
        )
        (folder / "secret").write_bytes(key.private_bytes_raw())
        (folder / "sign.py").write_text(_SIGN)
        (folder / "touches").touch()
        defines = [f'-DFOLDER="{folder}"', f'-DSIGN="{sys.executable} {folder}/sign.py"']
        argv = [need("gcc"), "-shared", "-fPIC", *defines, "-o", self.provider, "-x", "c", "-"]
        lab.local.run(argv, input=_PROVIDER, check=True)
        kind = b"sk-ssh-ed25519@openssh.com"
        public = _strings(kind, key.public_key().public_bytes_raw(), b"ssh:")
        self.pub = f"{kind.decode()} {base64.b64encode(public).decode()}"
        private = bytes(8) + public + b"\x01" + _strings(b"handle", b"", b"")
        private += bytes(range(1, 1 + -len(private) % 8))
        body = (
            b"openssh-key-v1\0"
            + _strings(b"none", b"none", b"")
            + struct.pack("!I", 1)
            + _strings(public, private)
        )
        text = base64.encodebytes(body).decode()
        self.path.write_text(
            f"-----BEGIN OPENSSH PRIVATE KEY-----\n{text}-----END OPENSSH PRIVATE KEY-----\n"
        )
        self.path.chmod(0o600)

    @property
    def touches(self):
        return len((self.dir / "touches").read_text())
