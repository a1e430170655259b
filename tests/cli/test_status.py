"""`jumpd status`, once and live."""

import json
import re

import pytest

from jumpd.cli.shared import console
from jumpd.cli.status import _render
from tests.lab import echoes, free_port, wait_for
from tests.lab.site import PIPES, Site
from tests.lab.terminal import at_terminal

GREEN = "\x1b[32m"


@pytest.fixture
def site(lab):
    return Site(lab, env={"TERM": "xterm", "COLUMNS": "100"})


def test_the_table_and_the_json_show_the_same_link_and_tunnel(site):
    site.tunnel()
    wait_for(lambda: site.jumpd.status()["links"][0]["rtt_seconds"], what="a round trip")
    status, table = site.jumpd.status(), site.jumpd.run("status", check=True).stdout
    [link], [tunnel] = status["links"], status["tunnels"]
    assert (status["version"], link["name"], link["state"], link["tunnels"]) == (1, "prod", "up", 1)
    target = f"127.0.0.1:{site.echo.port}"
    assert (tunnel["target"], tunnel["route"], tunnel["guard"]) == (target, "prod", "none")
    assert re.search(r"(?m)^prod +up +[\d.]+ ms +1 *$", table)
    assert re.search(rf"(?m)^{tunnel['id']} +{target} +prod +open +none .* 4 B +4 B *$", table)
    assert "\x1b" not in table


def test_watch_redraws_with_rates_follows_an_outage_and_ends_on_ctrl_c(site):
    stream = site.tunnel()
    terminal = at_terminal(site.lab, site.jumpd, "status", "--watch", piped=False)
    terminal.expect(GREEN + "up")
    wait_for(lambda: echoes(stream.sock) and re.search(r"\([1-9]\d* B/s\)", terminal.screen), 20, "a rate")
    site.cable.silence()
    terminal.expect("has not answered")
    assert "\x1b[1A" in terminal.screen  # the cursor goes up, to draw over the last table
    terminal.type("\x03")
    assert terminal.process.wait(10) == 0


def test_q_leaves_watch_and_gives_the_terminal_back(lab):
    terminal = at_terminal(lab, lab.jumpd(env={"TERM": "xterm"}), "status", "--watch", piped=False)
    terminal.expect("No open tunnels.")
    assert not terminal.echoing
    terminal.type("xq")
    assert terminal.process.wait(10) == 0
    assert terminal.echoing


def test_each_forward_is_shown_with_the_route_and_settings_that_its_next_tunnel_gets(lab):
    site = Site(lab, f'[[forwards]]\nlisten = "{free_port()}"\nto = "db:5432"\n')
    jumpd = site.jumpd
    jumpd.run("forward", "--resume", "5m", "--wait", "20", "--allow", "all", "127.0.0.1", 5986, check=True)
    assert [re.split("  +", line.strip())[1:] for line in jumpd.run("status").stdout.splitlines()[-2:]] == [
        ["db:5432", "no route", "config"],
        [
            "127.0.0.1:5986",
            "prod",
            "command",
            "dead_after 3 s, wait 20 s, resume 5 min, helper on bastion, open to all",
        ],
    ]
    jumpd.write_config("supervise.dead_after = 9")
    jumpd.run("reload", check=True)
    [forward] = jumpd.status()["forwards"]
    assert (forward["route"], forward["via"], forward["allow"], forward["added"]) == (
        "direct",
        None,
        "all",
        True,
    )
    assert forward["settings"] == {
        "dead_after_seconds": 9,
        "wait_seconds": 20,
        "resume_seconds": 300,
        "helper": "bastion",
    }


def test_a_links_message_and_a_tunnels_note_are_printed_once_each_as_text(site, capsys):
    site.tunnel("--via", "direct", "--resume", "1m")
    site.tunnel()
    snapshot = site.jumpd.status()
    snapshot["links"] = 2 * [snapshot["links"][0] | {"message": "Set links = 4.\x1b[2J"}]
    console().print(_render(snapshot, None))
    shown = capsys.readouterr().out
    assert shown.count("\nSet links = 4.\\x1b[2J\n") == 1
    assert shown.count(snapshot["tunnels"][0]["note"]) == 1


@pytest.mark.slow
def test_a_mistyped_hop_soon_leaves(lab):
    jumpd = lab.jumpd()
    jumpd.run("connect", "--via", f"127.0.0.1:{free_port()}", "db")
    assert [link["state"] for link in jumpd.status()["links"]] == ["down"]
    wait_for(lambda: not jumpd.status()["links"], 40, "the hop to leave")


def test_no_color_is_respected_on_a_terminal(site):
    site.tunnel()
    terminal = at_terminal(site.lab, site.jumpd, "status", "--watch", piped=False, env={"NO_COLOR": "1"})
    terminal.expect("B/s")
    assert not re.search(r"\x1b\[[\d;]*3\dm", terminal.screen)


def test_watch_writes_plain_tables_to_a_pipe_and_ends_quietly_with_it(site):
    watch = site.jumpd.spawn("status", "--watch", **PIPES)
    lines = [watch.stdout.readline() for _ in range(6)]
    assert lines.count("No open tunnels.\n") == 2
    assert "\x1b" not in "".join(lines)
    watch.stdout.close()
    watch.wait(10)
    assert watch.stderr.read() == ""


def test_watch_with_json_writes_an_object_to_a_line(site):
    watch = site.jumpd.spawn("status", "--watch", "--json", **PIPES)
    one, other = (json.loads(watch.stdout.readline())["daemon"]["uptime_seconds"] for _ in range(2))
    assert other - one >= 0.9


def test_status_says_when_no_daemon_runs_and_starts_none(lab):
    jumpd = lab.jumpd(start=False)
    done = jumpd.run("status")
    assert (done.returncode, jumpd.pid) == (1, None)
    assert (
        done.stderr == f"jumpd: no daemon is running on {jumpd.socket_path}; start one with `jumpd serve`\n"
    )
