"""The SSH listener takes the clients that a stock sshd takes, and gives each its fastest cipher."""

import ctypes.util
import re
import subprocess
import sys
import time
from pathlib import Path

from tests.lab import echo, libraries, need, wait_for
from tests.lab.site import DEAD_AFTER, Site
from tests.lab.tools import skip
from tests.lab.trips import fingerprint
from tests.lab.util import Key
from tests.scenes import blocks, digest, seconds_to_exit


def clients(lab, jumpd, target):
    """By name, a command that copies stdin and stdout to `target` through the listener."""
    port, far = jumpd.ssh_port, f"127.0.0.1:{target.port}"
    lab.local.run(
        [need("dropbearconvert"), "openssh", "dropbear", lab.key.path, lab.dir / "key.db"], check=True
    )
    lab.local.run([need("puttygen"), lab.key.path, "-o", lab.dir / "key.ppk"], check=True)
    host_key = fingerprint(Key(jumpd.state / "host_key"))
    if not ctypes.util.find_library("ssh2"):
        skip("libssh2 is missing: run `apt-get install libssh2-1`")

    def script(python, library):
        return [python, "-I", libraries.__file__, library, port, lab.key.path, target.port]

    return {
        "paramiko 2.12": script(need("paramiko212"), "paramiko"),
        "paramiko": script(sys.executable, "paramiko"),
        "libssh2": script(sys.executable, "libssh2"),
        "dbclient": [
            need("dbclient"),
            "-y",
            "-y",
            "-i",
            lab.dir / "key.db",
            "-p",
            port,
            "-B",
            far,
            "127.0.0.1",
        ],
        "plink": [
            *(need("plink"), "-batch", "-noagent", "-hostkey", host_key, "-i", lab.dir / "key.ppk"),
            *("-P", port, "-nc", far, "jumpd@127.0.0.1"),
        ],
    }


def test_other_clients_move_data_and_end_in_time_on_a_silent_link(lab):
    site, data = Site(lab), b"".join(blocks(3 << 20))
    commands = clients(lab, site.jumpd, site.echo)
    for name, argv in commands.items():
        done = lab.local.run(argv, input=data)
        assert (done.returncode, digest([done.stdout])) == (0, digest([data])), (name, done.stderr)

    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    running = [lab.local.spawn(argv, bufsize=0, **pipes) for argv in commands.values()]
    for client in running:
        client.stdin.write(b"!")
    assert [client.stdout.read(1) for client in running] == [b"!"] * len(running)
    site.cable.silence()
    for client in running:
        client.stdin.write(b"?")
    took = dict(zip(commands, seconds_to_exit(*running, timeout=20), strict=True))
    assert all(DEAD_AFTER / 2 < seconds < DEAD_AFTER + 5 for seconds in took.values()), took


def test_openssh_gets_aes_gcm_unless_it_rules_that_out(lab):
    jumpd, server = lab.jumpd(), lab.server(echo)
    config = lab.ssh_config(jumpd.listener())
    for ssh in (need("ssh"), Path(need("sshd10")).with_name("ssh")):
        for options, cipher in [
            ([], "aes128-gcm@openssh.com"),
            (["-oCiphers=chacha20-poly1305@openssh.com,aes256-ctr", "-oRekeyLimit=16"], "aes256-ctr"),
            (["-oCiphers=chacha20-poly1305@openssh.com"], "chacha20-poly1305@openssh.com"),
        ]:
            argv = [ssh, "-v", "-F", config, *options, "-W", f"127.0.0.1:{server.port}", "127.0.0.1"]
            done = lab.local.run(argv, input="ping")
            assert (done.stdout, set(re.findall(r" cipher: (\S+)", done.stderr))) == ("ping", {cipher})


def test_client_that_waits_for_our_offer_gets_all_of_it_and_nothing_weak(lab):
    with lab.local.connect("127.0.0.1", lab.jumpd().ssh_port) as sock, sock.makefile("rb") as reader:
        began = time.monotonic()
        sock.sendall(b"SSH-2.0-patient\r\n")
        reader.readline()
        offer = reader.read(int.from_bytes(reader.read(4)))
    assert time.monotonic() - began < 3
    assert all(name in offer for name in (b"aes128-gcm@", b"aes256-ctr", b"hmac-sha2-256", b"mlkem768"))
    assert not re.search(rb"cbc|sha1|md5|arcfour", offer)


def test_failed_negotiation_is_logged_with_both_offers(lab):
    jumpd = lab.jumpd()
    for count, (options, theirs, ours) in enumerate(
        [
            (["-oCiphers=aes128-cbc"], "aes128-cbc", "aes128-ctr"),
            (["-oCiphers=aes128-ctr", "-oMACs=hmac-sha1"], "hmac-sha1", "hmac-sha2-256"),
            (["-oKexAlgorithms=diffie-hellman-group14-sha1"], "diffie-hellman-group14-sha1", "curve25519"),
            (["-oHostKeyAlgorithms=rsa-sha2-512"], "rsa-sha2-512", "ssh-ed25519"),
        ]
    ):
        assert lab.ssh(jumpd.listener(), options=options).returncode == 255
        (event,) = wait_for(lambda count=count: jumpd.events("negotiation_failed")[count:])
        assert re.search(f"OpenSSH.* offers {theirs}; jumpd offers .*{ours}", event["message"])
