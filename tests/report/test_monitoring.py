"""The metrics and the dashboard, with the real Prometheus. test_alerts.py makes each alert fire."""

import math
import re
import time
from string import Template

import pytest

from jumpd.core.causes import CUTS, ORDINARY, REFUSALS, Cause, Record
from jumpd.report.metrics import Metrics
from tests.lab import echoes, free_port, need, wait_for
from tests.lab.prometheus import DASHBOARD, RULES, VARIABLES, Prometheus, get, panel
from tests.lab.site import ROOT, Site

TARGETS = [(one["title"], target) for one in DASHBOARD["panels"] for target in one.get("targets", ())]


def busy_site(lab):
    site = Site(lab)
    site.stream = site.tunnel()
    wait_for(lambda: site.jumpd.metric("jumpd_link_rtt_seconds", bastion="prod"), what="a round trip")
    return site


@pytest.mark.slow
def test_each_query_of_the_dashboard_has_something_to_show_on_a_bad_day(lab):
    stranger = lab.sshd(authorized=[])
    site = Site(lab)
    jumpd = site.jumpd
    prometheus, began = Prometheus(lab, jumpd), time.time()

    def shows(title, test):
        return prometheus.wait(f"({panel(title)}) {test}")

    cut, held = site.tunnel(), site.tunnel("--resume", "2m")
    prometheus.shows(prod="up")
    for title in (
        "Daemons down",
        "Config",
        "Bastions failing",
        "Tunnels held",
        "Cuts in 10 min",
        "Failed to open in 10 min",
    ):
        shows(title, "== 0")
    assert prometheus.query(panel("Last crash")) == []
    assert prometheus.ever_raised() == set()

    site.cable.refuse()
    site.cable.reset()
    assert "[bastion_closed]" in cut.finish()[1]
    assert "[bastion_unreachable]" in jumpd.run("connect", "127.0.0.1", site.echo.port).stderr
    prometheus.shows(prod="down")
    shows("Tunnels held", "== 1")
    assert shows("Cuts", "> 0") == [{"bastion": "prod", "cause": "bastion_closed"}]
    assert shows("Time held in this time range", "> 0") == [{"bastion": "prod"}]
    assert prometheus.query(panel("Failed logins")) == []
    site.cable.restore()
    assert "[auth_failed]" in jumpd.run("connect", "--via", stranger.hop, "127.0.0.1", site.echo.port).stderr
    assert shows("Failed logins", "> 0") == [{"bastion": "dynamic", "result": "auth_failed"}]
    assert lab.ssh(jumpd.listener(), "true", options=["-oPubkeyAuthentication=no"]).returncode
    assert echoes(held.sock)
    assert shows("Ends of holds", "> 0") == [{"result": "resumed"}]
    shows("Bastions failing", "== 0")
    assert {series["bastion"] for series in shows("Traffic", ">= 0")} == {"prod"}
    jumpd.run("restart", check=True)
    shows("Replaced daemons", "== 1")
    jumpd.run("stop", "--now", check=True)
    shows("Daemons down", "== 1")

    for title, target in TARGETS:
        expression = Template(target["expr"]).substitute(VARIABLES)
        found = prometheus.api("query_range", query=expression, start=began, end=time.time() + 1, step=0.25)
        values = [float(value) for series in found["result"] for _, value in series["values"]]
        # test_alerts.py has the crash and the bad config.
        assert title in ("Last crash", "Config") or any(0 < value < math.inf for value in values), expression
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            assert prometheus.api(
                f"label/{label}/values", **{"match[]": Template(selector).substitute(VARIABLES)}
            )


def test_every_cause_that_nobody_asked_for_has_an_alert():
    named = {
        cause for causes in re.findall(r'cause=~"(.*?)"', RULES.read_text()) for cause in causes.split("|")
    }
    # JumpdCrashed goes by the crash's time, since a daemon may die with no tunnel open.
    assert named == set(Cause) - {Cause.FINISHED, Cause.CLOSED, Cause.SHUTDOWN, Cause.DAEMON_DIED}


def test_the_dashboards_panels_do_not_overlap_and_their_legends_and_causes_are_right():
    panels = DASHBOARD["panels"]
    assert len({one["title"] for one in panels}) == len({one["id"] for one in panels}) == len(panels)
    cells = [
        (x, y)
        for box in (one["gridPos"] for one in panels)
        for x in range(box["x"], box["x"] + box["w"])
        for y in range(box["y"], box["y"] + box["h"])
    ]
    assert sorted(cells) == [(x, y) for x in range(24) for y in range(len(cells) // 24)]
    for _, target in TARGETS:
        for label in re.findall(r"{{(\w+)}}", target["legendFormat"]):
            assert label in re.search(r"by \((.*?)\)", target["expr"])[1].split(", ")
        for causes in re.findall(r'cause!~"(.*?)"', target["expr"]):
            assert set(causes.split("|")) == ORDINARY | CUTS
        for causes in re.findall(r'cause=~"(.*?)"', target["expr"]):
            assert set(causes.split("|")) == CUTS - {Cause.CLOSED, Cause.SHUTDOWN}
        for results in re.findall(r'result=~"(.*?)"', target["expr"]):
            assert set(results.split("|")) == REFUSALS


def test_a_bastions_counters_never_fall_nor_count_twice_as_a_tunnel_ends():
    tunnel = {
        "id": "a",
        "bastion": "prod",
        "state": "held",
        "bytes_up": 5,
        "bytes_down": 0,
        "held_seconds": 2,
    }
    snapshot = {
        "tunnels": [tunnel],
        "links": [],
        "predecessors": [],
        "tasks": 0,
        "bytes_up": 0,
        "bytes_down": 0,
    }
    metrics = Metrics(lambda: snapshot)
    metrics.expect(["prod"])

    def counted():
        series = r'(?m)^jumpd_bastion_(?:bytes|held_seconds)_total\{bastion="prod"(?:,direction="up")?\} (.*)'
        return list(map(float, re.findall(series, metrics.render().decode())))

    assert counted() == counted() == [5, 2]
    snapshot["tunnels"] = []  # It has ended, and its record is yet to come.
    assert counted() == [5, 2]
    metrics.tunnel_ended(
        Record("a", "db:22", "prod", "finished", "", "", 7, 0, held_seconds=3, bastion="prod")
    )
    assert counted() == [7, 3]


def test_promtool_finds_no_fault_in_the_metrics(lab):
    done = lab.local.run([need("promtool"), "check", "metrics"], input=busy_site(lab).jumpd.metrics())
    assert (done.returncode, done.stdout + done.stderr) == (0, "")


def test_the_rules_pass_their_unit_tests_and_each_has_one(lab):
    tests = RULES.with_suffix(".test.yml")
    done = lab.local.run([need("promtool"), "test", "rules", tests])
    assert done.returncode == 0, done.stdout + done.stderr
    tested = set(re.findall(r"alertname: (\w+)", tests.read_text()))
    assert tested == set(re.findall(r"- alert: (\w+)", RULES.read_text()))


def test_the_figures_match_what_happened_and_no_label_names_a_target_or_user(lab):
    site = busy_site(lab)
    jumpd = site.jumpd
    jumpd.run("connect", "--via", site.bastion.hop, "127.0.0.1", free_port())
    assert jumpd.metric("jumpd_tunnels_open") == 1
    assert jumpd.metric("jumpd_tunnels_ended_total") == 1
    assert jumpd.metric("jumpd_tunnels_ended_total", cause="target_refused") == 1
    assert jumpd.metric("jumpd_tunnel_open_duration_seconds_count") == 1
    for direction in ("up", "down"):
        assert jumpd.metric("jumpd_tunnel_bytes_total", direction=direction) == 4
        assert jumpd.metric("jumpd_bastion_bytes_total", bastion="prod", direction=direction) == 4
    assert jumpd.metric("jumpd_bastion_tunnels", bastion="prod", state="open") == 1
    assert jumpd.metric("jumpd_bastion_open_duration_seconds_count", bastion="prod") == 1
    assert jumpd.metric("jumpd_bastion_cuts_total") == 0
    for bastion in ("prod", "dynamic"):
        assert jumpd.metric("jumpd_links", bastion=bastion, state="up") == 1
        assert jumpd.metric("jumpd_link_dials_total", bastion=bastion, result="ok") == 1
    labels = re.findall(r'="(.*?)"', jumpd.metrics())
    assert [label for label in labels if "127.0.0.1" in label or lab.user in label] == []


def test_the_docs_list_exactly_the_metrics_and_alerts_that_exist(lab):
    page = (ROOT / "docs/monitoring.md").read_text()
    exported = set(re.findall(r"(?m)^# TYPE (jumpd_\w+)", busy_site(lab).jumpd.metrics()))
    assert set(re.findall(r"(?m)^\| `(jumpd_\w+)", page)) == exported
    assert re.findall(r"(?m)^\| `(Jumpd\w+)", page) == re.findall(r"- alert: (\w+)", RULES.read_text())


def test_healthz_answers_and_other_paths_do_not(lab):
    port = lab.jumpd().metrics_port
    assert get(lab, port, "/healthz") == (200, "ok\n")
    assert get(lab, port, "/")[0] == 404
