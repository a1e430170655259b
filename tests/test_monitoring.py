"""The metrics and the alert rules, with the real Prometheus."""

import json
import re
from contextlib import suppress
from urllib.parse import quote

from tests.lab import free_port, need, read_all, wait_for
from tests.lab.site import ROOT, Site

RULES = ROOT / "deploy/prometheus/alerts.yml"


def get(lab, port, path):
    """The status code and the body."""
    with lab.local.connect("127.0.0.1", port) as sock:
        sock.sendall(f"GET {path} HTTP/1.0\r\n\r\n".encode())
        head, _, body = read_all(sock).decode().partition("\r\n\r\n")
    return int(head.split()[1]), body


def busy_site(lab):
    site = Site(lab)
    site.stream = site.tunnel()
    wait_for(lambda: site.jumpd.metric("jumpd_link_rtt_seconds", bastion="prod"), what="a round trip")
    return site


def test_prometheus_scrapes_the_daemon_finds_every_series_in_the_rules_and_alerts_on_a_cut(lab):
    site, folder, port = busy_site(lab), lab.folder("prometheus"), free_port()
    config = {
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": [str(RULES)],
        "scrape_configs": [
            {"job_name": "jumpd", "static_configs": [{"targets": [f"127.0.0.1:{site.jumpd.metrics_port}"]}]}
        ],
    }
    (folder / "config.yml").write_text(json.dumps(config))
    options = [f"--web.listen-address=127.0.0.1:{port}", f"--storage.tsdb.path={folder}/data"]
    lab.local.spawn([need("prometheus"), f"--config.file={folder}/config.yml", *options])

    def api(path):
        with suppress(ConnectionError):
            status, body = get(lab, port, f"/api/v1/{path}")
            return json.loads(body)["data"] if status == 200 else None

    def query(expression):
        return [
            series["metric"] for series in (api(f"query?query={quote(expression)}") or {}).get("result", [])
        ]

    wait_for(lambda: query("jumpd_tunnels_open == 1"), 60, "a scrape")
    rules = [rule["query"] for group in api("rules")["groups"] for rule in group["rules"]]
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
    [alert] = wait_for(lambda: query('ALERTS{alertstate="firing"}'), 40, "an alert")
    assert (alert["alertname"], alert["cause"]) == ("JumpdTunnelsCut", "bastion_silent")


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
