"""The metrics, the alert rules and the dashboard, with the real Prometheus."""

import json
import math
import re
import time
from string import Template

from jumpd.core.causes import CUTS, ORDINARY, Record
from jumpd.report.metrics import Metrics
from tests.lab import echoes, free_port, need, wait_for
from tests.lab.prometheus import Prometheus, get
from tests.lab.site import ROOT, Site

RULES = ROOT / "deploy/prometheus/alerts.yml"
DASHBOARD = json.loads((ROOT / "deploy/grafana/jumpd.json").read_text())
# What Grafana puts in place of the dashboard's variables and its own.
VARIABLES = {
    "job": "jumpd",
    "instance": ".+",
    "bastion": ".+",
    "__range": "300s",
    "__interval": "500ms",
    "__rate_interval": "10s",
}


def busy_site(lab):
    site = Site(lab)
    site.stream = site.tunnel()
    wait_for(lambda: site.jumpd.metric("jumpd_link_rtt_seconds", bastion="prod"), what="a round trip")
    return site


def test_prometheus_scrapes_the_daemon_finds_every_series_in_the_rules_and_alerts_on_a_cut(lab):
    site = busy_site(lab)
    prometheus = Prometheus(lab, site.jumpd, RULES.read_text())
    query = prometheus.query
    rules = [rule["query"] for group in prometheus.api("rules")["groups"] for rule in group["rules"]]
    assert len(rules) == RULES.read_text().count("- alert:")
    for rule in rules:
        selectors = re.findall(r"\b(?:jumpd_\w+(?:\{.*?\})?|up\{.*?\})", rule)
        assert selectors, rule
        for selector in selectors:
            found = query(selector)
            assert found, f"nothing matches {selector}"
            for label, choices in re.findall(r'(\w+)=~"(.*?)"', selector):
                assert {series[label] for series in found} == set(choices.split("|"))

    assert query("ALERTS") == []
    site.cable.silence()
    [alert] = prometheus.wait('ALERTS{alertstate="firing"}')
    assert (alert["alertname"], alert["bastion"], alert["cause"]) == (
        "JumpdTunnelsCut",
        "prod",
        "bastion_silent",
    )


def test_a_bastion_named_only_by_an_alias_fires_the_unreachable_alert_with_its_name(lab):
    ssh_config = lab.dir / "ssh_config"
    ssh_config.write_text(f"Host office-gw\n  HostName 127.0.0.1\n  Port {free_port()}\n")
    jumpd = lab.jumpd(f'ssh_config = "{ssh_config}"\nroutes = [{{ targets = "db", via = "office-gw" }}]')
    prometheus = Prometheus(lab, jumpd, RULES.read_text().replace("for: 2m", "for: 1s"))
    assert "[bastion_unreachable]" in jumpd.run("connect", "db").stderr
    prometheus.wait('ALERTS{alertstate="firing"}')
    [alert] = prometheus.api("alerts")["alerts"]
    assert (alert["labels"]["alertname"], alert["labels"]["bastion"]) == (
        "JumpdBastionUnreachable",
        "office-gw",
    )
    assert (
        alert["annotations"]["summary"] == "office-gw can't be reached. Run `jumpd doctor --via office-gw`."
    )


def test_each_query_of_the_dashboard_has_something_to_show_after_a_cut_and_a_resume(lab):
    site = Site(lab)
    prometheus, began = Prometheus(lab, site.jumpd, "groups: []"), time.time()
    queries = {
        panel["title"]: Template(target["expr"]).substitute(VARIABLES)
        for panel in DASHBOARD["panels"]
        for target in panel.get("targets", ())
    }

    def shows(title, test):
        return prometheus.wait(f"({queries[title]}) {test}")

    cut, held = site.tunnel(), site.tunnel("--resume", "2m")
    assert shows("State now", "== 1") == [{"bastion": "prod"}]
    shows("Tunnels open", "== 2")
    shows("Round trip", "> 0")
    for title in (
        "Daemons down",
        "Bastions failing",
        "Tunnels held",
        "Cuts in 10 min",
        "Failed to open in 10 min",
    ):
        assert prometheus.query(f"({queries[title]}) == 0"), title
    assert prometheus.query(queries["Last seen up"]) == []

    site.cable.refuse()
    site.cable.reset()
    assert "[bastion_closed]" in cut.finish()[1]
    assert "[bastion_unreachable]" in site.jumpd.run("connect", "127.0.0.1", site.echo.port).stderr
    assert shows("State now", "== 4") == shows("Last seen up", f"> {began * 1000}") == [{"bastion": "prod"}]
    shows("Tunnels held", "== 1")
    assert shows("Cuts", "> 0") == [{"bastion": "prod", "cause": "bastion_closed"}]
    assert shows("Time held in this time range", "> 0") == [{"bastion": "prod"}]
    site.cable.restore()
    assert echoes(held.sock)
    assert shows("Ends of holds", "> 0") == [{"result": "resumed"}]
    shows("Bastions failing", "== 0")
    site.jumpd.run("stop", "--now", check=True)
    shows("Daemons down", "== 1")

    for title, expression in queries.items():
        found = prometheus.api("query_range", query=expression, start=began, end=time.time() + 1, step=0.25)
        values = [float(value) for series in found["result"] for _, value in series["values"]]
        assert any(0 < value < math.inf for value in values), title
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            selector, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
            assert prometheus.api(
                f"label/{label}/values", **{"match[]": Template(selector).substitute(VARIABLES)}
            )


def test_the_dashboards_panels_do_not_overlap_and_their_legends_and_causes_are_right():
    panels = DASHBOARD["panels"]
    assert len({panel["title"] for panel in panels}) == len({panel["id"] for panel in panels}) == len(panels)
    cells = [
        (x, y)
        for box in (panel["gridPos"] for panel in panels)
        for x in range(box["x"], box["x"] + box["w"])
        for y in range(box["y"], box["y"] + box["h"])
    ]
    assert sorted(cells) == [(x, y) for x in range(24) for y in range(len(cells) // 24)]
    for target in (target for panel in panels for target in panel.get("targets", ())):
        for label in re.findall(r"{{(\w+)}}", target["legendFormat"]):
            assert label in re.search(r"by \((.*?)\)", target["expr"])[1].split(", ")
        for causes in re.findall(r'cause!~"(.*?)"', target["expr"]):
            assert set(causes.split("|")) == ORDINARY | CUTS


def test_a_bastions_counters_never_fall_nor_count_twice_as_a_tunnel_ends():
    tunnel = {
        "id": "a",
        "bastion": "prod",
        "state": "held",
        "bytes_up": 5,
        "bytes_down": 0,
        "held_seconds": 2,
    }
    snapshot = {"tunnels": [tunnel], "links": [], "tasks": 0, "bytes_up": 0, "bytes_down": 0}
    metrics = Metrics(lambda: snapshot)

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
    page = (ROOT / "docs/service.md").read_text()
    exported = set(re.findall(r"(?m)^# TYPE (jumpd_\w+)", busy_site(lab).jumpd.metrics()))
    assert set(re.findall(r"(?m)^\| `(jumpd_\w+)", page)) == exported
    assert re.findall(r"(?m)^\| `(Jumpd\w+)", page) == re.findall(r"- alert: (\w+)", RULES.read_text())


def test_healthz_answers_and_other_paths_do_not(lab):
    port = lab.jumpd().metrics_port
    assert get(lab, port, "/healthz") == (200, "ok\n")
    assert get(lab, port, "/")[0] == 404
