"""A state folder that the release wrote opens whole."""

import json
import shutil

import pytest

from tests.lab import keygen, read_all
from tests.lab.release import released

from . import FIXTURES, filled
from .scenes import Hops


def restore(hops, **other_values):
    hops.jumpd.state.mkdir(mode=0o700, exist_ok=True)
    for path in (FIXTURES / "state").iterdir():
        (hops.jumpd.state / path.name).write_text(filled(f"state/{path.name}", hops.blanks | other_values))


def test_history_and_log_are_kept_and_learnt_keys_are_known(lab):
    restore(hops := Hops(lab))
    jumpd = hops.jumpd
    for route in hops.ROUTES:
        done = hops.connect(route)
        assert (done.returncode, done.stdout) == (0, "hello"), done.stderr
    jumpd.run("stop", check=True)

    then = json.loads(filled("why.json", hops.blanks))["tunnels"]
    now = {(record["id"], record["ended_at"]): record for record in jumpd.why()}
    assert len(now) == len(then) + len(hops.ROUTES)
    for record in then:
        assert record.items() <= now[record["id"], record["ended_at"]].items()
    old_log = filled("state/daemon.log", hops.blanks)
    assert jumpd.log().startswith(old_log)
    assert "host_key_learnt" not in jumpd.log().removeprefix(old_log)


@pytest.mark.parametrize("changed", ["OUTER_KEY", "INNER_KEY"])
def test_a_changed_key_is_refused_until_it_is_forgotten(lab, changed):
    """Were a learnt key no longer found under its name, any key would be taken for a new host's."""
    restore(hops := Hops(lab), **{changed: keygen(lab.dir / "former").pub})
    routes = [route for route in hops.ROUTES if route.endswith(",inner") == (changed == "INNER_KEY")]
    hops.jumpd.start()
    for route in routes:
        assert "[host_key_rejected]" in hops.connect(route).stderr, route
    assert hops.jumpd.run("forget", routes[1]).stdout.startswith("forgot ")
    hops.jumpd.run("login", routes[1], check=True)


def test_the_listener_keeps_its_host_key_and_its_client_key(lab):
    jumpd, server = lab.jumpd(start=False), lab.server(lambda sock: sock.sendall(read_all(sock).upper()))
    jumpd.start(released())
    jumpd.stop()
    kept = shutil.copytree(jumpd.state, lab.dir / "kept")
    (kept / "pinned").write_text(f"[127.0.0.1]:{jumpd.ssh_port} {(kept / 'host_key.pub').read_text()}")
    jumpd.start()
    options = ["StrictHostKeyChecking=yes", f"UserKnownHostsFile={kept}/pinned", "IdentitiesOnly=yes"]
    ssh = ["ssh", "-F", "none", *(f"-o{one}" for one in options), "-i", kept / "client_key"]
    to = ["-W", f"127.0.0.1:{server.port}", "-p", jumpd.ssh_port, "jumpd@127.0.0.1"]
    done = lab.local.run([*ssh, *to], input="hello")
    assert done.stdout == "HELLO", done.stderr
    for name in ("host_key", "host_key.pub", "client_key", "client_key.pub"):
        assert (jumpd.state / name).read_bytes() == (kept / name).read_bytes()
