"""`close`, `forward --remove`, `keys` and `logout`."""

import json
import re
import socket
import threading

import pytest

from tests.lab import echo, echoes, free_port, keygen, wait_for
from tests.lab.site import Site

COMMANDS = ["close 0badf00d", "forward --remove 15986", "keys", "keys --remove SHA256:x", "logout prod"]


def links(jumpd):
    return {link["name"]: link["state"] for link in jumpd.status()["links"]}


def states(jumpd):
    return [tunnel["state"] for tunnel in jumpd.status()["tunnels"]]


def test_close_cuts_the_named_tunnels_and_no_other(lab):
    site = Site(lab)
    jumpd = site.jumpd
    doomed, also, spared = site.tunnel(), site.tunnel("--resume", "1m"), site.tunnel()
    first, second, third = (tunnel["id"] for tunnel in jumpd.status()["tunnels"])
    target = f"127.0.0.1:{site.echo.port}"

    done = jumpd.run("close", first, third[:5], second)
    assert done.returncode == 1
    assert re.findall(rf"(?m)^closed (\w+) to {target} for ", done.stdout) == [first, second]
    assert (
        done.stderr == f"jumpd: no open tunnel has the id {third[:5]}; did you mean {third} (to {target})?\n"
    )
    for stream in (doomed, also):
        status, stderr = stream.finish()
        assert status == 1 and "cut [closed]: jumpd's owner ran `jumpd close`" in stderr
    assert echoes(spared.sock)
    assert [record["cause"] for record in jumpd.why()] == ["closed", "closed"]

    done = jumpd.run("close", "\x1b[2J", *"uvwx")
    assert done.returncode == 1 and "\x1b" not in done.stderr
    assert done.stderr.splitlines()[-1] == "jumpd: nor has any the id w, x"
    assert jumpd.run("close", "").returncode == 2
    assert jumpd.run("close", third).returncode == 0


def test_close_ends_a_tunnel_that_is_held_or_still_opening(lab):
    site = Site(lab)
    held = site.tunnel("--resume", "5m")
    site.cable.refuse()
    site.cable.reset()
    opening = site.jumpd.connect("127.0.0.1", free_port(), "--via", "direct", "--wait", "5m")
    wait_for(lambda: states(site.jumpd) == ["held", "opening"])
    site.jumpd.run("close", "\n".join(one["id"] for one in site.jumpd.status()["tunnels"]), check=True)
    for stream in (held, opening):
        status, stderr = stream.finish()
        assert status == 1 and "[closed]" in stderr


def test_a_removed_forward_frees_its_port_and_its_tunnels_go_on(lab):
    server, fixed = lab.server(echo), free_port()
    jumpd = lab.jumpd(f'[[forwards]]\nlisten = "{fixed}"\nto = "127.0.0.1:{server.port}"')
    port = free_port()
    address = jumpd.run("forward", "--listen", port, "127.0.0.1", server.port, check=True).stdout.strip()
    other = jumpd.run("forward", "--wait", "1s", "127.0.0.1", server.port, check=True).stdout.strip()
    sock = lab.local.connect("127.0.0.1", port)
    assert echoes(sock)
    for arguments, status, text in [
        ([f"127.0.0.2:{port}"], 1, f"did you mean {address} (to 127.0.0.1:{server.port})?"),
        ([fixed], 1, f"is in {jumpd.config_path}; delete it there"),
        (["db"], 2, "has no port"),
        ([port, "db", 5432], 2, "no host, port or settings"),
    ]:
        done = jumpd.run("forward", "--remove", *arguments)
        assert (done.returncode, text in done.stderr) == (status, True), done.stderr
    assert jumpd.run("forward", "db").returncode == 2

    done = jumpd.run("forward", "--remove", port, check=True)
    assert (
        done.stdout == f"removed the forward from {address} to 127.0.0.1:{server.port}; open tunnels go on\n"
    )
    with pytest.raises(ConnectionRefusedError):
        lab.local.connect("127.0.0.1", port)
    assert echoes(sock)
    assert echoes(lab.local.connect("127.0.0.1", int(other.split(":")[1])))
    assert json.loads(jumpd.run("forward", "--json", "--remove", other).stdout)["listen"] == other
    assert [one["listen"] for one in jumpd.status()["forwards"]] == [f"127.0.0.1:{fixed}"]
    jumpd.run("forward", "--listen", port, "127.0.0.1", 5432, check=True)


def test_keys_lists_added_keys_and_a_removed_one_logs_in_no_more(lab):
    key = keygen(lab.dir / "added")
    lab.local.run(["ssh-keygen", "-c", "-C", "ci\x1b[2J", "-f", key.path], check=True)
    fingerprint = lab.local.run(["ssh-keygen", "-lf", key.pub_path], check=True).stdout.split()[1]
    bastion, server, jumpd = lab.sshd(authorized=[key]), lab.server(echo), lab.jumpd()
    assert "no keys" in jumpd.run("keys", check=True).stdout
    jumpd.run("add-key", key.path, "--lifetime", "1h", check=True)
    [listed] = json.loads(jumpd.run("keys", "--json").stdout)["keys"]
    assert 3500 < listed.pop("left_seconds") <= 3600
    assert listed == {"fingerprint": fingerprint, "type": "ssh-ed25519", "comment": "ci\\x1b[2J"}
    assert jumpd.run("keys").stdout.split()[4:] == [fingerprint, "ssh-ed25519", "60", "min", "ci\\x1b[2J"]
    assert echoes(jumpd.connect("127.0.0.1", server.port, "--via", bastion.hop).sock)

    done = jumpd.run("keys", "--remove", fingerprint[7:15])
    assert done.returncode == 1 and f"did you mean {fingerprint}?" in done.stderr
    done = jumpd.run("keys", "--remove", key.private)
    assert done.stderr == "jumpd: no added key has that fingerprint; see `jumpd keys`\n"
    assert jumpd.run("keys", "--remove", fingerprint, check=True).stdout.startswith(f"removed {fingerprint};")
    assert json.loads(jumpd.run("keys", "--json").stdout) == {"version": 1, "keys": []}
    jumpd.run("logout", "--now", bastion.hop, check=True)
    assert "[auth_failed]" in jumpd.run("connect", "--via", bastion.hop, "127.0.0.1", server.port).stderr


def test_logout_lets_tunnels_finish_and_then_closes_even_a_link_that_login_kept(lab):
    site = Site(lab)
    jumpd = site.jumpd
    jumpd.run("login", "prod", check=True)
    streams = [site.tunnel(), site.tunnel("--resume", "1m")]
    done = jumpd.run("logout", "prdo")
    assert (done.returncode, done.stderr) == (1, "jumpd: jumpd has no link to prdo; did you mean prod?\n")
    assert jumpd.run("logout", "direct").returncode == 2

    done = jumpd.run("logout", "prod", check=True)
    assert done.stdout == "logged out of prod; 2 tunnels may finish first (--now cuts at once)\n"
    for stream in streams:
        assert echoes(stream.sock)
        stream.sock.shutdown(socket.SHUT_WR)
        assert stream.finish() == (0, "")
    wait_for(lambda: links(jumpd) == {}, what="the link to close")
    assert jumpd.run("logout", "prod").returncode == 1
    site.tunnel()
    assert site.bastion.logins() == 3


def test_logout_now_cuts_all_behind_the_hop_and_nothing_beside_it(lab):
    site, inner, gone = Site(lab, start=False), lab.sshd(), threading.Event()
    jumpd = site.jumpd
    jumpd.write_config(f"supervise.links = 1\n{site.config}")  # So that no login is under way at the logout.
    jumpd.start()

    def until_gone(sock):
        try:
            echo(sock)
        finally:
            gone.set()

    helped = jumpd.connect("127.0.0.1", lab.server(until_gone).port, "--resume", "5m")
    assert echoes(helped.sock)
    doomed = [helped, site.tunnel(), site.tunnel("--via", f"prod,{inner.hop}")]
    spared = site.tunnel("--via", inner.hop)
    doomed.append(jumpd.connect("127.0.0.1", free_port(), "--wait", "5m"))
    wait_for(lambda: "opening" in states(jumpd))

    logins = site.bastion.logins()
    assert (
        jumpd.run("logout", "--now", "prod", check=True).stdout == "logged out of prod, and cut 4 tunnels\n"
    )
    for stream in doomed:
        status, stderr = stream.finish()
        assert status == 1 and "[closed]: jumpd's owner logged out of prod" in stderr
    assert gone.wait(5), "the helper still holds its connection to the target"
    assert echoes(spared.sock)
    assert links(jumpd) == {inner.hop: "up"}
    assert site.bastion.logins() == logins


@pytest.mark.lengthy
def test_logout_stops_a_redial_that_is_under_way_and_that_of_a_held_tunnel(lab):
    site = Site(lab)
    jumpd = site.jumpd
    held = site.tunnel("--resume", "5m")
    site.cable.silence()
    site.cable.reset()
    wait_for(lambda: (links(jumpd), states(jumpd)) == ({"prod": "dialing"}, ["held"]))
    jumpd.run("logout", "--now", "prod", check=True)
    assert "[closed]" in held.finish()[1]
    assert links(jumpd) == {}
    site.cable.restore()

    site.tunnel()
    site.cable.silence()
    site.cable.reset()
    wait_for(lambda: links(jumpd) == {"prod": "dialing"}, 40)  # It waits for room in the dial budget.
    assert jumpd.run("logout", "prod", check=True).stdout == "logged out of prod\n"
    site.cable.restore()
    assert links(jumpd) == {}
    assert site.bastion.logins() == 2


def test_none_starts_a_daemon(lab):
    jumpd = lab.jumpd(start=False)
    for command in COMMANDS:
        done = jumpd.run(*command.split())
        assert (done.returncode, "no daemon is running" in done.stderr, jumpd.pid) == (1, True, None)
