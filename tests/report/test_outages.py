"""Each outage is on record with its start, its end and the hop at fault, and every report blames that hop."""

import json
import re
import socket
import time
from collections import defaultdict
from dataclasses import replace
from datetime import datetime
from types import SimpleNamespace

import pytest

from jumpd.cli.summary import Summary
from jumpd.core.causes import Outage, Record
from jumpd.net.clock import timestamp
from jumpd.report.metrics import Metrics
from jumpd.report.outages import merged
from tests.lab import echo, read_all, wait_for
from tests.lab.controls import Piped, comes_true, remote_cat, stdio_tunnel
from tests.lab.office import INSIDE
from tests.lab.site import PIPES
from tests.lab.trips import bastion
from tests.openssh.test_runs import gw_and_app
from tests.scenes import failure, route

HOLDING = "holding the tunnel"
TWO_HOPS = "outer,inner"


def outages(jumpd):
    return json.loads(jumpd.run("why", "--json", check=True).stdout).get("outages", [])


def outage_lines(text, hop):
    return [line for line in text.splitlines() if re.search(r"\boutage\b", line) and hop in line]


def ssh_under_run(lab, net, jumpd, *options):
    """A `jumpd run` whose command is an ssh to the target's `cat`, and the path of its report."""
    report = lab.dir / "report.json"
    run = [jumpd.program, "run", "--capture", INSIDE, "--report", report, *options, "--"]
    return Piped(lab, net.client, [*run, *lab.ssh_argv(net.targets[0], "cat")], jumpd.env).working(), report


def two_hops(lab, start):
    net = lab.network(bastions=2, chain=True)
    hops = bastion(net.bastions[0], "outer") + bastion(net.bastions[1], "inner")
    config = f'supervise.dead_after = 2\nroutes = [{{ targets = "*", via = "{TWO_HOPS}", resume = "6s" }}]\n'
    return net, lab.jumpd(config + hops, start=start)


def blamed(*texts):
    """The hops that these texts name, other than in spelling out the whole route."""
    return sorted(set(re.findall(r"\b(outer|inner)\b", "\n".join(texts).replace(TWO_HOPS, ""))))


def test_notices_metrics_and_why_blame_the_first_of_two_hops(lab):
    net, jumpd = two_hops(lab, start=True)
    client = stdio_tunnel(lab, lab.server(echo, net.targets[0].host), jumpd).working()

    def counted(metric, **labels):
        return [hop for hop in ("outer", "inner") if jumpd.metric(metric, bastion=hop, **labels)]

    net.link_to(0).silence()
    wait_for(lambda: HOLDING in client.said(), what="the notice")
    held = counted("jumpd_bastion_tunnels", state="held")
    record = jumpd.wait_cause("resume_failed", 20)
    found = json.loads(jumpd.run("why", "--json", "--via", "outer", check=True).stdout)["tunnels"]
    seen = {
        "notice": blamed(*(line for line in client.said().splitlines() if HOLDING in line)),
        "held tunnels": held,
        "held seconds": counted("jumpd_bastion_held_seconds_total"),
        "cuts": counted("jumpd_bastion_cuts_total"),
        "outages": [outage["hop"] for outage in outages(jumpd)],
        "why --via": ["outer"] * (record["id"] in [one["id"] for one in found]),
    }
    assert seen == {where: ["outer"] for where in seen}


def test_a_runs_summary_blames_the_first_of_two_hops(lab):
    net, jumpd = two_hops(lab, start=False)
    run, report = ssh_under_run(lab, net, jumpd)
    net.link_to(0).silence()
    assert run.process.wait(30) != 0
    written = json.loads(report.read_text())
    seen = {
        "cut": blamed(*(tunnel["message"] for tunnel in written["tunnels"])),
        "summary": blamed(*outage_lines(run.said(), "")),
        "report": [outage["hop"] for outage in written.get("outages", [])],
    }
    assert seen == {where: ["outer"] for where in seen}, run.said()


def brief_outage(link, client):
    """Silence the link until the client is told of a hold. Returns when that began, ended, and was over."""
    holds, resumes = client.said().count(HOLDING), client.said().count("resumed")
    link.silence()
    silenced = time.time()
    wait_for(lambda: client.said().count(HOLDING) > holds, what="the hold")
    restored = time.time()
    link.restore()
    client.working()
    wait_for(lambda: client.said().count("resumed") > resumes, what="the resume")
    return silenced, restored, time.time()


def matches(outage, times):
    """An outage begins at the last sign of life, up to a ping before the fault. Times may be rounded."""
    silenced, restored, over = times
    began, ended = (datetime.fromisoformat(outage[key]).timestamp() for key in ("began_at", "ended_at"))
    return silenced - 2 <= began <= restored and restored - 1 <= ended <= over + 1


def test_why_the_summary_and_the_report_list_both_outages_of_a_run(lab):
    net = lab.network()
    jumpd = lab.jumpd(bastion(net.bastions[0], "gateway"), start=False)
    run, report = ssh_under_run(lab, net, jumpd, "--via", "gateway", "--resume", "90s")
    times = [brief_outage(net.link, run) for _ in range(2)]
    assert run.finish() == 0
    written = json.loads(report.read_text())
    [tunnel] = written["tunnels"]

    def described(listed):
        pairs = zip(sorted(listed, key=lambda outage: outage["began_at"]), times * 2, strict=False)
        return [(outage["hop"], outage["tunnels"], matches(outage, when)) for outage, when in pairs]

    seen = {
        "report": described(written.get("outages", [])),
        "why --json": described(outages(jumpd)),
        "summary": len(outage_lines(run.said(), "gateway")),
        "why": len(outage_lines(jumpd.run("why", check=True).stdout, "gateway")),
    }
    both = [("gateway", [tunnel["id"]], True)] * 2
    assert seen == {"report": both, "why --json": both, "summary": 2, "why": 2}, run.said()


def test_one_outage_lists_all_of_its_open_tunnels_and_has_no_end_until_it_is_over(lab):
    net = lab.network()
    jumpd = lab.jumpd(bastion(net.bastions[0], "gateway"))
    server = lab.server(echo, net.targets[0].host)
    options = ["--via", "gateway", "--resume", "90s"]
    clients = [stdio_tunnel(lab, server, jumpd, *options).working() for _ in range(2)]
    ids = sorted(tunnel["id"] for tunnel in jumpd.status()["tunnels"])

    def listed():
        return [(one["hop"], sorted(one["tunnels"]), bool(one["ended_at"])) for one in outages(jumpd)]

    net.link.silence()
    wait_for(lambda: all(HOLDING in client.said() for client in clients), what="the holds")
    during = listed()
    net.link.restore()
    wait_for(lambda: all("resumed" in client.said() for client in clients), 20, "the resumes")
    assert (during, listed()) == ([("gateway", ids, False)], [("gateway", ids, True)])


def test_a_tunnel_that_is_still_open_shows_the_end_of_the_outage_that_cut_the_one_before(lab):
    net = lab.network()
    jumpd, server = lab.jumpd(route(net.bastions[0])), lab.server(echo, net.targets[0].host)
    stdio_tunnel(lab, server, jumpd).working()
    net.link.reset()
    wait_for(jumpd.why, what="the cut")
    assert [outage["ended_at"] for outage in outages(jumpd)] == [None]
    stdio_tunnel(lab, server, jumpd).working()
    assert [bool(outage["ended_at"]) for outage in outages(jumpd)] == [True]


def test_a_silent_targets_outage_is_its_own_and_not_the_bastions(lab):
    net = lab.network()
    jumpd = lab.jumpd(route(net.bastions[0], dead_after=2) + 'resume = "90s"\n')
    server = lab.server(echo, net.targets[0].host)
    stdio_tunnel(lab, server, jumpd).working()
    net.last_leg().silence()
    comes_true(lambda: outages(jumpd), 10)
    assert [outage["hop"] for outage in outages(jumpd)] == [f"{server.address}:{server.port}"]


def test_a_job_that_ends_as_its_target_returns_shows_the_end_of_that_outage(lab):
    net = lab.network()
    jumpd = lab.jumpd(route(net.bastions[0], dead_after=2) + 'resume = "90s"\n')
    client = stdio_tunnel(lab, lab.server(echo, net.targets[0].host), jumpd).working()
    net.last_leg().silence()
    client.sock.sendall(b"x")
    wait_for(lambda: HOLDING in client.said(), what="the notice")
    time.sleep(3)  # The helper now looks at the target only once a second.
    net.last_leg().restore()
    assert (client.sock.recv(1), client.finish()) == (b"x", 0)
    jumpd.wait_cause("finished")
    assert [bool(outage["ended_at"]) for outage in outages(jumpd)] == [True]


@pytest.mark.parametrize("helper", ['"bastion"', "false"], ids=["helper", "probe"])
def test_an_ssh_that_is_killed_while_its_target_is_away_shows_no_end_of_that_outage(lab, helper):
    net = lab.network()
    jumpd = lab.jumpd(route(net.bastions[0], dead_after=2) + f'resume = "10s"\nhelper = {helper}\n')
    client = Piped(lab, net.client, lab.ssh_argv(net.targets[0], "cat", through=jumpd), jumpd.env).working()
    net.last_leg().silence()
    client.sock.sendall(b"x")
    wait_for(lambda: HOLDING in client.said(), 20, "the notice")
    client.process.kill()
    wait_for(lambda: jumpd.events("tunnel_ended"), 30)
    assert [outage["ended_at"] for outage in outages(jumpd)] == [None]


def test_a_half_close_from_before_a_targets_outage_is_not_its_end(lab):
    net = lab.network()
    jumpd = lab.jumpd(route(net.bastions[0], dead_after=2) + 'resume = "20s"\n')
    server = lab.server(lambda sock: (sock.shutdown(socket.SHUT_WR), read_all(sock)), net.targets[0].host)
    client = stdio_tunnel(lab, server, jumpd)
    assert client.sock.recv(1) == b""
    net.last_leg().silence()
    client.sock.sendall(b"x")
    wait_for(lambda: HOLDING in client.said(), 20, "the notice")
    client.process.terminate()
    wait_for(lambda: jumpd.events("tunnel_ended"), 30)
    assert [outage["ended_at"] for outage in outages(jumpd)] == [None]


def test_a_target_that_is_away_between_two_tunnels_is_on_record(lab):
    net = lab.network()
    jumpd = lab.jumpd(route(net.bastions[0], connect_timeout=1) + 'resume = "90s"\n')
    server = lab.server(echo, net.targets[0].host)
    net.last_leg().silence()
    client = stdio_tunnel(lab, server, jumpd)
    wait_for(lambda: "waiting up to" in client.said(), what="the notice")
    net.last_leg().restore()
    assert client.working().finish() == 0
    listed = [(outage["hop"], bool(outage["ended_at"])) for outage in outages(jumpd)]
    assert listed == [(f"{server.address}:{server.port}", True)]


@pytest.mark.lengthy
def test_an_outage_of_the_login_to_an_sshs_own_bastion_is_announced_and_listed(lab):
    net = lab.network()
    user, report = gw_and_app(lab, net, "ProxyJump gw"), lab.dir / "report.json"
    run = [user.jumpd.program, "run", "--resume", "90s", "--report", report, "--"]
    ssh = [*run, "ssh", "-F", user.plain, "app", "cat"]
    assert Piped(lab, net.client, ssh, user.jumpd.env).working().finish() == 0
    net.link.silence()
    client = Piped(lab, net.client, ssh, user.jumpd.env)
    # It is due when the first dial has failed, after 8 s, and not the second.
    wait_for(lambda: "waiting up to" in client.said(), 15, "the notice")
    net.link.restore()
    assert client.working().finish() == 0
    assert [outage["hop"] for outage in json.loads(report.read_text())["outages"]] == ["gw"]


@pytest.mark.parametrize(("opened", "verdict"), [(50, "failed"), (104, "failed"), (120, "recovered")])
def test_only_a_tunnel_that_opens_later_makes_a_failed_open_good(opened, verdict):
    def tunnel(cause, began, ended):
        got = int(cause == "finished")
        return Record("a", "app:22", "prod", cause, "", timestamp(ended), got, got, ended - began)

    summary = Summary()
    summary.add(tunnel("bastion_unreachable", 100, 108))
    summary.add(tunnel("finished", opened, 200))
    assert summary.verdict == verdict


def test_a_summary_that_saw_no_fault_mentions_a_slow_open():
    summary, said = Summary(), []
    for seconds in (1.0, 25.0):
        summary.add(Record("a", "app:22", "prod", "finished", "", timestamp(), 1, 1, open_seconds=seconds))
        said += summary.lines()
    assert said == [
        "jumpd: 1 tunnel, no network fault seen",
        "jumpd: 2 tunnels, no network fault seen, but one took 25 s to open",
    ]


@pytest.mark.parametrize("ended", [None, timestamp(105)])
def test_a_summary_counts_a_tunnel_that_saw_an_outage_and_received_nothing(ended):
    seen = [Outage(hop="gateway", bastion="gateway", began_at=timestamp(100), ended_at=ended, avoided=False)]
    summary = Summary()
    summary.add(Record("a", "app:22", "prod", "finished", "", timestamp(110), 1, 0, outages=seen))
    assert summary.lines()[0].startswith("jumpd: 1 tunnel: 1 " + ("waited out" if ended else "in an outage"))


def with_fallback(lab, *, start=True):
    net = lab.network(bastions=2)
    hops = bastion(net.bastions[0], "usual") + bastion(net.bastions[1], "spare")
    routes = 'routes = [{ targets = "*", via = "usual", fallback = "spare", resume = "90s" }]\n'
    return net, lab.jumpd(routes + hops, start=start)


@pytest.mark.parametrize("first_choice", ["refused", "no route"])
def test_a_fallback_that_is_away_is_waited_for_and_blamed_unless_the_target_has_refused(lab, first_choice):
    net = lab.network(bastions=2)
    routes = 'routes = [{ targets = "*", via = "direct", fallback = "spare" }]\n'
    jumpd = lab.jumpd(routes + bastion(net.bastions[1], "spare"))
    jumpd.run("login", "spare", check=True)
    net.bastions[1].stop_listener()
    net.link_to(1).reset()
    host = net.bastions[0] if first_choice == "refused" else net.targets[0]
    said = failure(jumpd, host.address, 81, "--resume", "3s")
    assert ("[target_refused]" if first_choice == "refused" else "[bastion_unreachable]:") in said
    hops = [outage["hop"] for outage in outages(jumpd)]
    assert ("waiting up to" in said, hops) == (
        (False, []) if first_choice == "refused" else (True, ["spare"])
    )


def test_a_tunnel_that_moves_to_a_fallback_counts_there_and_shows_no_end_of_the_outage(lab):
    net, jumpd = with_fallback(lab)
    server = lab.server(echo, net.targets[0].host)
    client = stdio_tunnel(lab, server, jumpd, "--helper", "target").working()
    net.power_off(net.bastions[0])
    assert client.answers(30)
    counts = [jumpd.metric("jumpd_bastion_tunnels", bastion=hop, state="open") for hop in ("usual", "spare")]
    assert (counts, client.finish()) == ([0, 1], 0)
    assert jumpd.wait_cause("finished")["bastion"] == "spare"
    assert "via spare instead of usual," in jumpd.run("why").stdout
    assert [(outage["hop"], outage["ended_at"]) for outage in outages(jumpd)] == [("usual", None)]


def test_a_tunnel_that_moves_back_to_the_first_choice_has_no_fallback(lab):
    net, jumpd = with_fallback(lab)
    net.bastions[0].stop_listener()
    client = stdio_tunnel(lab, lab.server(echo, net.targets[0].host), jumpd, "--helper", "target").working()
    assert jumpd.status()["tunnels"][0]["fallback"] == "spare"
    net.bastions[0].start()
    net.power_off(net.bastions[1])
    assert client.answers(40) and jumpd.status()["tunnels"][0]["fallback"] == ""


def test_a_fallback_is_waited_for_where_the_first_choice_refuses_the_login(lab):
    net, jumpd = with_fallback(lab)
    net.bastions[0].authorized_keys.write_text("")
    server = lab.server(echo, net.targets[0].host)
    assert stdio_tunnel(lab, server, jumpd).working().finish() == 0
    net.bastions[1].stop_listener()
    net.link_to(1).reset()
    client = stdio_tunnel(lab, server, jumpd)
    wait_for(lambda: re.search("waiting up to .*: spare", client.said()), what="the notice")
    net.bastions[1].start()
    assert client.answers(30), client.said()


def test_a_changed_host_key_is_reported_at_once_though_the_fallback_is_away(lab):
    net, jumpd = with_fallback(lab, start=False)
    for name in ("usual", "spare"):
        jumpd.run("login", name, check=True)
        jumpd.run("logout", name, check=True)
    net.bastions[0].replace_host_key()
    net.bastions[1].stop_listener()
    said = failure(jumpd, net.targets[0].address, 22)
    assert "[host_key_rejected]:" in said and "jumpd forget" in said and "waiting up to" not in said


def test_a_tunnel_that_takes_a_fallback_gets_no_advice_that_is_meant_for_one_that_was_cut(lab):
    net, jumpd = with_fallback(lab)
    server = lab.server(echo, net.targets[0].host)
    cut = stdio_tunnel(lab, server, jumpd, "--resume", "0").working()
    net.bastions[0].freeze()
    net.link_to(0).reset()
    assert cut.process.wait(30) == 1 and "may still be running" in cut.said()
    client = stdio_tunnel(lab, server, jumpd).working()
    assert client.finish() == 0  # The daemon carries the echo, which can overtake the command's notice.
    said = client.said()
    assert "passed over usual" in said and "may still be running" not in said


@pytest.mark.parametrize("usual", ["down", "never reached", "only slow so far"])
def test_a_run_that_takes_a_fallback_lists_an_outage_only_on_evidence(lab, usual):
    (net, jumpd), is_outage = with_fallback(lab, start=False), usual != "only slow so far"
    if usual != "never reached":
        assert ssh_under_run(lab, net, jumpd)[0].finish() == 0
    net.link_to(0).silence() if usual == "only slow so far" else net.bastions[0].stop_listener()
    client, report = ssh_under_run(lab, net, jumpd)
    assert client.finish() == 0 and "passed over usual" in client.said()
    said = json.loads(report.read_text())
    assert [(outage["hop"], outage["ended_at"]) for outage in said["outages"]] == [
        ("usual", None)
    ] * is_outage
    assert (said["summary"], said["verdict"] == "recovered") == ("1 tunnel: 1 took a fallback", is_outage)


@pytest.mark.lengthy
def test_with_a_helper_on_the_target_blame_moves_there_under_one_name_and_its_bastions_label(lab):
    net = lab.network()
    config = 'routes = [{ targets = "*", via = "gate", resume = "90s", helper = "target" }]\n'
    jumpd = lab.jumpd("supervise.connect_timeout = 2\n" + config + bastion(net.bastions[0], "gate"))
    target, place = net.targets[0], f"{net.targets[0].address}:22"
    held = Piped(lab, net.client, lab.ssh_argv(target, "cat", through=jumpd), jumpd.env).working()
    net.link.silence()
    wait_for(lambda: HOLDING in held.said(), what="the notice")
    net.last_leg().silence()
    restored_at = time.time()
    net.link.restore()
    wait_for(lambda: len(outages(jumpd)) == 2, 30, "the second outage")
    new = Piped(lab, net.client, lab.ssh_argv(target, "cat", through=jumpd), jumpd.env)
    wait_for(lambda: "waiting up to" in new.said(), 30, "the new tunnel's notice")
    assert jumpd.metric("jumpd_bastion_tunnels", bastion="gate", state="held") == 1
    listed = outages(jumpd)
    began = [datetime.fromisoformat(one["began_at"]).timestamp() for one in listed]
    assert [(one["hop"], len(one["tunnels"])) for one in listed] == [(place, 2), ("gate", 1)]
    assert began[0] >= restored_at > began[1]


def test_without_resume_an_open_that_a_targets_outage_fails_is_on_record_but_a_typo_is_not(lab):
    net = lab.network()
    jumpd = lab.jumpd(route(net.bastions[0], connect_timeout=1))
    server = lab.server(echo, net.targets[0].host)
    assert stdio_tunnel(lab, server, jumpd).working().finish() == 0
    net.last_leg().silence()
    for port in (server.port, server.port + 1):
        assert "[target_unreachable]" in failure(jumpd, server.address, port)
    assert [outage["hop"] for outage in outages(jumpd)] == [f"{server.address}:{server.port}"]


def test_a_clients_retries_in_one_outage_are_one_outage_that_ends_with_its_first_success():
    def tunnel(name, began, ended, *, fails=True):
        seen = [Outage(hop="gateway", bastion="gateway", began_at=timestamp(began), ended_at=None)] * fails
        times = {
            "ended_at": timestamp(ended),
            "duration_seconds": ended - began,
            "open_seconds": 3 * (not fails),
        }
        return Record(name, "app:22", "prod", "", "", **times, bytes_up=0, bytes_down=not fails, outages=seen)

    records = [tunnel("a", 100, 108), tunnel("b", 110, 118), tunnel("c", 122, 400, fails=False)]
    records += [tunnel("d", 130, 138), tunnel("e", 1000, 1008), tunnel("f", 9000, 9001, fails=False)]
    assert [(one["tunnels"], one["ended_at"]) for one in merged(records, records)] == [
        (["a", "b"], timestamp(125)),
        (["d"], None),
        (["e"], None),
    ]


def test_a_connection_that_a_frozen_host_accepts_does_not_end_its_outage():
    def tunnel(name, began, ended, saw_end):
        seen = Outage(hop="app:22", bastion="gw", began_at=timestamp(began), ended_at=saw_end)
        times = {"ended_at": timestamp(ended), "duration_seconds": ended - began, "open_seconds": 0.1}
        return Record(
            name, "app:22", "prod", "", "", **times, bytes_up=1, bytes_down=bool(saw_end), outages=[seen]
        )

    records = [tunnel("a", 100, 108, None), tunnel("b", 109, 200, timestamp(130))]
    assert [one["ended_at"] for one in merged(records, records)] == [timestamp(130)]


def test_tunnels_that_take_a_fallback_minutes_apart_see_one_outage_until_one_takes_the_usual_way():
    def tunnel(began, way):
        times = {"began_at": timestamp(began), "ended_at": timestamp(began + 1)}
        seen = [Outage(hop="usual", bastion="usual", avoided=True, **times)] * (way == "spare")
        ends = {"ended_at": timestamp(began + 5), "duration_seconds": 5, "bytes_up": 1, "bytes_down": 1}
        return Record(
            str(began), f"app{began}:22", "prod", "", "", **ends, fallback=way * bool(seen), outages=seen
        )

    records = [tunnel(100, "spare"), tunnel(220, "spare"), tunnel(340, "usual"), tunnel(460, "spare")]
    assert [(one["tunnels"], one["ended_at"]) for one in merged(records, records)] == [
        (["100", "220"], timestamp(340)),
        (["460"], None),
    ]


def test_an_outage_that_begins_as_the_first_tunnel_resumes_is_a_second_one():
    def tunnel(name, *spans):
        seen = [
            Outage(hop="gateway", bastion="gateway", began_at=timestamp(began), ended_at=timestamp(ended))
            for began, ended in spans
        ]
        times = {"ended_at": timestamp(200), "duration_seconds": 200}
        return Record(name, "app:22", "prod", "", "", **times, bytes_up=1, bytes_down=1, outages=seen)

    records = [tunnel("a", (100, 105), (105, 110)), tunnel("b", (100, 106), (106, 111))]
    assert [(one["began_at"], one["ended_at"], one["tunnels"]) for one in merged(records, records)] == [
        (timestamp(100), timestamp(105), ["a", "b"]),
        (timestamp(105), timestamp(110), ["a", "b"]),
    ]
    # A link that backs off misses the gap between two outages.
    records = [tunnel("a", (100, 122), (128, 150)), tunnel("b", (100, 162))]
    assert [one["ended_at"] for one in merged(records, records)] == [timestamp(122), timestamp(150)]


@pytest.mark.lengthy
def test_a_bastions_outage_ends_when_it_is_back_though_the_target_is_still_booting(lab):
    net = lab.network()
    jumpd, target = lab.jumpd(route(net.bastions[0], connect_timeout=1, resume=60, wait=60)), net.targets[0]
    client = stdio_tunnel(lab, SimpleNamespace(address=target.address, port=5432), jumpd)

    def waits_for(words):
        wait_for(lambda: any(words in (one["note"] or "") for one in jumpd.status()["tunnels"]), 30, words)

    waits_for("refused")
    net.link.silence()
    waits_for("can't be reached")
    net.link.restore()
    waits_for("refused")
    time.sleep(2)  # That may answer a try from before the outage, so the target boots for longer.
    back = time.time()
    lab.server(echo, target.host, port=5432)
    assert client.working().finish() == 0
    (outage,) = outages(jumpd)
    assert datetime.fromisoformat(outage["ended_at"]).timestamp() < back


def times_of(outage):
    return [datetime.fromisoformat(outage[key]).timestamp() for key in ("began_at", "ended_at")]


def link_states(jumpd):
    return {link["name"]: link["state"] for link in jumpd.status()["links"]}


def test_an_outage_that_an_idle_link_saw_begins_before_the_tunnel_that_waits_in_it(lab):
    net = lab.network()
    jumpd = lab.jumpd(route(net.bastions[0], connect_timeout=1, resume=60))
    server = lab.server(echo, net.targets[0].host)
    assert stdio_tunnel(lab, server, jumpd).working().finish() == 0
    net.link.silence()
    silenced = time.time()
    wait_for(lambda: "suspect" in link_states(jumpd).values(), what="the silence to show")
    client = stdio_tunnel(lab, server, jumpd)
    wait_for(lambda: "waiting up to" in client.said(), what="the notice")
    net.link.restore()
    assert client.working().finish() == 0
    ((began, _),) = map(times_of, outages(jumpd))
    assert silenced - 2 <= began <= silenced + 0.5


def test_an_outage_that_a_fallback_covered_ends_when_the_link_is_back_and_not_with_the_next_tunnel(lab):
    net, jumpd = with_fallback(lab)
    server = lab.server(echo, net.targets[0].host)
    assert stdio_tunnel(lab, server, jumpd).working().finish() == 0
    net.bastions[0].stop_listener()
    net.link_to(0).reset()
    assert stdio_tunnel(lab, server, jumpd).working().finish() == 0
    net.bastions[0].start()
    wait_for(lambda: link_states(jumpd)["usual"] == "up", 20, "the redial")
    back = time.time()
    jumpd.run("logout", "spare", check=True)
    assert stdio_tunnel(lab, server, jumpd).working().finish() == 0
    ((_, ended),) = map(times_of, outages(jumpd))
    assert back - 1 < ended <= back


@pytest.mark.lengthy
@pytest.mark.parametrize("returns", ["usual", "spare"])
def test_where_the_fallback_in_use_fails_too_the_wait_is_blamed_on_it(lab, returns):
    net, jumpd = with_fallback(lab)
    server = lab.server(echo, net.targets[0].host)
    assert stdio_tunnel(lab, server, jumpd).working().finish() == 0
    net.bastions[0].stop_listener()
    net.link_to(0).reset()
    lost = time.time()
    wait_for(lambda: stdio_tunnel(lab, server, jumpd).working().finish() == 0 and time.time() > lost + 5)
    net.bastions[1].stop_listener()
    net.link_to(1).reset()
    client = stdio_tunnel(lab, server, jumpd)
    wait_for(lambda: re.search("waiting up to .*: spare", client.said()), 30, "the notice")
    net.bastions[returns == "spare"].start()
    assert client.answers(45) and client.finish() == 0
    ended = {outage["hop"]: bool(outage["ended_at"]) for outage in outages(jumpd)}
    assert ended == {"usual": returns == "usual", "spare": returns == "spare"}


def test_held_time_goes_to_each_outages_hop_whenever_it_is_scraped():
    seen = [
        Outage(hop=hop, bastion=hop, began_at=timestamp(began), ended_at=timestamp(ended), avoided=False)
        for hop, began, ended in (("inner", 100, 124), ("outer", 130, 141))
    ]
    metrics = Metrics(lambda: defaultdict(int, tunnels=[], links=[], predecessors=[]))
    metrics.expect(["inner", "outer"])
    record = Record("a", "app:22", "", "finished", "", timestamp(), 1, 1, bastion="inner", outages=seen)
    metrics.tunnel_ended(replace(record, held_seconds=35))
    held = re.findall(r'held_seconds_total\{bastion="(inner|outer)"\} (\S+)', metrics.render().decode())
    assert dict(held) == {"inner": "24.0", "outer": "11.0"}


def test_a_bastion_that_is_renamed_has_its_new_name_in_status_and_metrics(lab):
    net = lab.network()
    jumpd, server = lab.jumpd(), lab.server(echo, net.targets[0].host)
    for name in ("before", "after"):
        jumpd.write_config(
            f'routes = [{{ targets = "*", via = "{name}" }}]\n' + bastion(net.bastions[0], name)
        )
        jumpd.run("reload", check=True)
        assert stdio_tunnel(lab, server, jumpd).working().finish() == 0
        assert link_states(jumpd)[name] == "up"
        assert jumpd.metric("jumpd_link_dials_total", bastion=name, result="ok") == 1


def test_a_bastion_with_two_names_has_one_outage(lab):
    net = lab.network()
    hops = bastion(net.bastions[0], "one") + bastion(net.bastions[0], "two")
    jumpd = lab.jumpd("supervise = { resume = 60, connect_timeout = 1 }\n" + hops)
    server = lab.server(echo, net.targets[0].host)
    held = stdio_tunnel(lab, server, jumpd, "--via", "one").working()
    net.link.silence()
    new = stdio_tunnel(lab, server, jumpd, "--via", "two")
    wait_for(lambda: HOLDING in held.said() and "waiting up to" in new.said(), what="the notices")
    assert [(outage["hop"], len(outage["tunnels"])) for outage in outages(jumpd)] == [("one", 2)]


def avoider(began, fallback, *avoided, since=None):
    """The record of a tunnel that went round the outages of those hops."""
    times = {"began_at": timestamp(since or began), "ended_at": timestamp(began + 1)}
    seen = [Outage(hop=hop, bastion=hop, avoided=True, **times) for hop in avoided]
    ends = {"ended_at": timestamp(began + 5), "duration_seconds": 5, "bytes_up": 1, "bytes_down": 1}
    return Record(str(began), "app:22", "prod", "", "", **ends, fallback=fallback, outages=seen)


def test_of_three_ways_only_a_tunnel_through_its_hop_ends_an_outage():
    records = [avoider(100, "spare", "usual"), avoider(110, "third", "spare", "usual"), avoider(130, "")]
    ends = {one["hop"]: one["ended_at"] for one in merged(records, records)}
    assert ends == {"usual": timestamp(130), "spare": None}


def test_a_fallback_through_the_same_hop_shows_no_end_of_its_outage():
    records = [avoider(began, "gw,inner", "inner", since=90) for began in (100, 120)]
    assert [one["ended_at"] for one in merged(records, records)] == [None]


@pytest.mark.slow
def test_a_chain_is_preferred_again_once_its_first_hop_has_been_well_for_10_s(lab):
    net = lab.network(bastions=2)
    (outer, spare), inner = net.bastions, net.targets[0]
    hops = bastion(outer, "outer") + bastion(inner, "inner") + bastion(spare, "spare")
    jumpd = lab.jumpd(f'routes = [{{ targets = "*", via = "{TWO_HOPS}", fallback = "spare" }}]\n{hops}')
    server = lab.server(echo, inner.host)

    def takes_fallback():
        return "passed over" in jumpd.run("connect", server.address, server.port, input="", check=True).stderr

    outer.stop_listener()
    assert takes_fallback()
    outer.start()
    wait_for(lambda: link_states(jumpd)["outer"] == "up", 20, "the redial")
    wait_for(lambda: not takes_fallback(), 10 + 2, "the return")


@pytest.mark.parametrize("way", ["route", "its own"])
def test_an_outage_is_on_record_though_each_client_gives_up_before_jumpd_would(lab, way):
    net = lab.network()
    if way == "route":
        jumpd = lab.jumpd('routes = [{ targets = "*", via = "gw" }]\n' + bastion(net.bastions[0], "gw"))
        ssh = lab.ssh_argv(net.targets[0], "true", through=jumpd, options=["-oConnectTimeout=2"])
    else:
        user = gw_and_app(lab, net, "ProxyJump gw")
        user.add_block()
        jumpd, ssh = user.jumpd, ["timeout", "2", "ssh", "-F", user.adopted, "app", "true"]
    assert net.client.run(ssh, env=jumpd.env).returncode == 0
    net.link.silence()
    wait_for(lambda: "suspect" in link_states(jumpd).values(), what="the silence to show")
    assert net.client.run(ssh, env=jumpd.env).returncode != 0
    jumpd.wait_cause("client_gone")
    assert wait_for(lambda: [one["hop"] for one in outages(jumpd)]) == ["gw"]
    assert jumpd.metric("jumpd_opens_abandoned_total") == 1


def test_a_session_that_its_client_gives_up_in_a_hold_counts_as_cut_and_not_as_resumed(lab):
    net = lab.network()
    jumpd = lab.jumpd(
        'routes = [{ targets = "*", via = "gw", resume = 90 }]\n' + bastion(net.bastions[0], "gw")
    )
    gone, stays = (remote_cat(lab, net.targets[0], jumpd).working() for _ in range(2))
    net.link.silence()
    wait_for(lambda: HOLDING in gone.said(), what="the notice")
    gone.process.terminate()
    jumpd.wait_cause("client_gone")
    net.link.restore()
    wait_for(lambda: len(jumpd.events("tunnel_resumed")) == 2, 30, "the last bytes to go")
    cut = jumpd.metric("jumpd_bastion_cuts_total", bastion="gw", cause="client_gone")
    assert stays.answers() and (cut, jumpd.metric("jumpd_resumes_total", result="resumed")) == (1, 1)


@pytest.mark.parametrize(
    ("hop", "opened", "link_up", "ended"),
    [("prod", 400, 265, 135), ("prod", 400, 0, None), ("prod", 9000, 1000, None), ("app:22", 130, 500, None)],
    ids=["a redial saw it", "nobody watched", "a much later link", "another target"],
)
def test_a_bastions_outage_ends_with_the_link_that_jumpd_redialled_whatever_it_carries_next(
    hop, opened, link_up, ended
):
    def tunnel(target, began, ended, hop, **more):
        seen = [Outage(hop=hop, bastion="prod", began_at=timestamp(ended - 20), ended_at=None)]
        times = {"ended_at": timestamp(ended), "duration_seconds": ended - began, **more}
        return Record(target, target, "prod", "", "", **times, bytes_up=1, bytes_down=1, outages=seen)

    cut_in_the_next = tunnel("db:22", opened, opened + 100, "prod", link_up_seconds=link_up)
    records = [tunnel("app:22", 0, 120, hop), cut_in_the_next]
    assert [one["ended_at"] for one in merged(records, records)] == [ended and timestamp(ended), None]


def test_clients_that_leave_while_sshd_looks_a_name_up_show_no_outage_and_no_cut(lab):
    net = lab.network()
    lab.slow_dns(net.bastions[0].host, {"app.corp": net.targets[0].address}, 600)
    jumpd, server = lab.jumpd(route(net.bastions[0], links=1)), lab.server(echo, net.targets[0].host)
    other = stdio_tunnel(lab, server, jumpd).working()
    by_name = stdio_tunnel(lab, SimpleNamespace(address="app.corp", port=server.port), jumpd)
    wait_for(lambda: "suspect" in link_states(jumpd).values(), what="the stall to show")
    for client in (other, by_name):
        client.sock.close()
    assert "not answering" not in jumpd.wait_cause("client_gone")["message"]
    assert outages(jumpd) == [] and not jumpd.metric("jumpd_bastion_cuts_total", cause="client_gone")


def test_a_job_that_gets_its_answer_as_an_outage_ends_has_not_given_up(lab):
    """The bastion's resend can get through before that of our pings."""
    net = lab.network()
    jumpd, go, report = lab.jumpd(route(net.bastions[0]), start=False), lab.dir / "go", lab.dir / "report"
    ssh = lab.ssh_argv(net.targets[0], f"echo ready; until [ -e {go} ]; do sleep 0.1; done")
    run = jumpd.spawn("run", "--report", report, "--", "sh", "-c", 'ssh "$@"; echo $?', *ssh, **PIPES)
    assert run.stdout.readline() == "ready\n"
    net.link.silence_outward()
    wait_for(lambda: jumpd.events("link_suspect"))
    go.touch()
    assert run.stdout.readline() == "0\n"
    net.link.restore()
    said = run.communicate(timeout=20)[1]
    assert (run.returncode, json.loads(report.read_text())["verdict"] != "cut") == (0, True), said


def test_why_gives_an_outage_one_length_whichever_tunnels_it_shows(lab):
    net = lab.network()
    jumpd, server = lab.jumpd(route(net.bastions[0], links=1)), lab.server(echo, net.targets[0].host)
    cut, held = (stdio_tunnel(lab, server, jumpd, *how).working() for how in ((), ("--resume", "90s")))
    net.link.reset()
    cut.process.wait(10)
    assert held.working().finish() == 0
    failed = json.loads(jumpd.run("why", "--failed", "--json").stdout)
    assert len(failed["tunnels"]) == 1
    assert failed["outages"][0]["ended_at"] and failed["outages"] == outages(jumpd)
