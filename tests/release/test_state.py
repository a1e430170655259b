"""A state folder that the release wrote, or the stored format's first commit, opens whole."""

import json
import shutil

import pytest

from tests.lab import keygen, read_all
from tests.lab.release import released

from . import FIRST, RELEASE, filled, short
from .scenes import Hops

ROUTES = {RELEASE: Hops.ROUTES, FIRST: Hops.FIRST_ROUTES}
from_each_commit = pytest.mark.parametrize("stored", ROUTES, ids=short)


def restore(hops, stored, **other_values):
    hops.jumpd.state.mkdir(mode=0o700, exist_ok=True)
    for path in (stored / "state").iterdir():
        (hops.jumpd.state / path.name).write_text(filled(path, hops.blanks | other_values))


@from_each_commit
def test_history_and_log_are_kept_and_learnt_keys_are_known(lab, stored):
    restore(hops := Hops(lab), stored)
    jumpd = hops.jumpd
    known = (jumpd.state / "known_hosts").read_text()
    for route in ROUTES[stored]:
        done = hops.connect(route)
        assert (done.returncode, done.stdout) == (0, "hello"), done.stderr
    jumpd.run("stop", check=True)

    then = json.loads(filled(stored / "why.json", hops.blanks))["tunnels"]
    now = {(record["id"], record["ended_at"]): record for record in jumpd.why()}
    assert len(now) == len(then) + len(ROUTES[stored])
    for record in then:
        assert record.items() <= now[record["id"], record["ended_at"]].items()
    assert jumpd.log().startswith(filled(stored / "state/daemon.log", hops.blanks))
    assert (jumpd.state / "known_hosts").read_text() == known


@pytest.mark.parametrize("changed", ["OUTER_KEY", "INNER_KEY"])
def test_a_changed_key_is_refused_until_it_is_forgotten(lab, changed):
    """Were a learnt key no longer found under its name, any key would be taken for a new host's."""
    restore(hops := Hops(lab), RELEASE, **{changed: keygen(lab.dir / "former").pub})
    routes = [route for route in hops.ROUTES if route != "rotating"]
    routes = [route for route in routes if route.endswith(",inner") == (changed == "INNER_KEY")]
    hops.jumpd.start()
    for route in routes:
        assert "[host_key_rejected]" in hops.connect(route).stderr, route
    for command in ("forget", "login"):
        hops.run(routes[-1], command, routes[-1], check=True)


def test_an_announced_key_counts_only_while_the_users_own_is_there(lab):
    restore(hops := Hops(lab), RELEASE)
    hops.pins.write_text(f"{hops.pins.read_text().split()[0]} {lab.key.pub}\n")
    assert "[host_key_rejected]" in hops.connect("rotating").stderr


@from_each_commit
def test_the_listener_keeps_its_host_key_and_its_client_key(lab, stored):
    """That commit makes the keys now, so that no private key is among the fixtures."""
    jumpd, server = lab.jumpd(start=False), lab.server(lambda sock: sock.sendall(read_all(sock).upper()))
    jumpd.start(released(stored.name))
    jumpd.stop()
    kept = shutil.copytree(jumpd.state, lab.dir / "kept")
    (kept / "pinned").write_text(f"[127.0.0.1]:{jumpd.ssh_port} {(kept / 'host_key.pub').read_text()}")
    jumpd.start()
    options = ["StrictHostKeyChecking=yes", f"UserKnownHostsFile={kept}/pinned", "IdentitiesOnly=yes"]
    ssh = ["ssh", "-F", "none", *(f"-o{one}" for one in options), "-i", kept / "client_key"]
    to = ["-W", f"127.0.0.1:{server.port}", "-p", jumpd.ssh_port, "jumpd@127.0.0.1"]
    names, kinds = ["host_key", "host_key.pub", "client_key", "client_key.pub"], ["ssh-ed25519"]
    if stored == RELEASE:
        names.append("client_key-cert.pub")
        kinds.append("ssh-ed25519-cert-v01@openssh.com")
    for kind in kinds:
        done = lab.local.run([*ssh, f"-oPubkeyAcceptedAlgorithms={kind}", *to], input="hello")
        assert done.stdout == "HELLO", done.stderr
    for name in names:
        assert (jumpd.state / name).read_bytes() == (kept / name).read_bytes()
