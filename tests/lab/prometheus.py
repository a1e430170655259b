"""A real Prometheus on loopback, which scrapes one daemon several times a second."""

import json
import re
from contextlib import suppress
from string import Template
from urllib.parse import urlencode

from .site import ROOT
from .tools import need
from .util import free_port, read_all, wait_for

RULES = ROOT / "deploy/prometheus/alerts.yml"
DASHBOARD = json.loads((ROOT / "deploy/grafana/jumpd.json").read_text())
# The seconds that a minute of the rules takes here. As at the advised interval, that is four scrapes.
MINUTE = 2
# What Grafana puts in place of the dashboard's variables and its own.
VARIABLES = {
    "job": "jumpd",
    "instance": ".+",
    "bastion": ".+",
    "__range": "300s",
    "__range_s": "300",
    "__rate_interval": "10s",
}


def sped_up(text):
    """Rules or a query, with each duration scaled down."""
    text = re.sub(r"\b(\d+)m\b", lambda found: f"{int(found[1]) * MINUTE}s", text)
    return re.sub(r" \* 60\b", f" * {MINUTE}", text)


def panel(title):
    """The first query of a panel, as Grafana would send it."""
    [found] = [one for one in DASHBOARD["panels"] if one["title"] == title]
    return Template(found["targets"][0]["expr"]).substitute(VARIABLES)


def get(lab, port, path):
    """The status code and the body."""
    with lab.local.connect("127.0.0.1", port) as sock:
        sock.sendall(f"GET {path} HTTP/1.0\r\n\r\n".encode())
        head, _, body = read_all(sock).decode().partition("\r\n\r\n")
    return int(head.split()[1]), body


class Prometheus:
    def __init__(self, lab, jumpd, rules=None):
        """`rules` is the text of a rule file, by default ours sped up. It returns after the first scrape."""
        self._lab, self._port, folder = lab, free_port(), lab.folder("prometheus")
        (folder / "rules.yml").write_text(rules or sped_up(RULES.read_text()))
        config = {
            "global": {"scrape_interval": "500ms", "evaluation_interval": "500ms"},
            "rule_files": ["rules.yml"],
            "scrape_configs": [
                {"job_name": "jumpd", "static_configs": [{"targets": [f"127.0.0.1:{jumpd.metrics_port}"]}]}
            ],
        }
        (folder / "config.yml").write_text(json.dumps(config))
        options = [f"--web.listen-address=127.0.0.1:{self._port}", f"--storage.tsdb.path={folder}/data"]
        lab.local.spawn([need("prometheus"), f"--config.file={folder}/config.yml", *options])

        def ready():
            with suppress(ConnectionError):
                return get(lab, self._port, "/-/ready")[0] == 200

        wait_for(ready, 60, "Prometheus to start")
        self.wait("jumpd_build_info", 60)

    def api(self, path, **arguments):
        status, body = get(self._lab, self._port, f"/api/v1/{path}?{urlencode(arguments)}")
        assert status == 200, (arguments, body)
        return json.loads(body)["data"]

    def query(self, expression):
        """The labels of each series that it gives now."""
        return [series["metric"] for series in self.api("query", query=expression)["result"]]

    def wait(self, expression, timeout=40):
        return wait_for(lambda: self.query(expression), timeout, expression)

    def alerts(self, name, **labels):
        """Those of this name that are pending or firing."""
        wanted = (labels | {"alertname": name}).items()
        return [alert for alert in self.api("alerts")["alerts"] if wanted <= alert["labels"].items()]

    def fires(self, name, **labels):
        def firing():
            return next((alert for alert in self.alerts(name, **labels) if alert["state"] == "firing"), None)

        return wait_for(firing, 60, f"{name} {labels} to fire")

    def clears(self, name):
        wait_for(lambda: not self.alerts(name), 60, f"{name} to clear")

    def ever_raised(self):
        """The names of all alerts so far, even if only pending. A busy machine may miss a scrape or two."""
        found = self.query('count by (alertname) (count_over_time(ALERTS{alertname!="JumpdDown"}[1h]))')
        return {series["alertname"] for series in found}

    def states(self):
        """The dashboard's tile of each bastion, in the words that it shows."""
        [tiles] = [one for one in DASHBOARD["panels"] if one["title"] == "State now"]
        words = tiles["fieldConfig"]["defaults"]["mappings"][0]["options"]
        found = self.api("query", query=sped_up(panel("State now")))["result"]
        return {series["metric"]["bastion"]: words[series["value"][1]]["text"] for series in found}

    def shows(self, **states):
        """Wait until the dashboard has these tiles and no others."""
        try:
            wait_for(lambda: self.states() == states, 60, f"the tiles {states}")
        except AssertionError as error:
            raise AssertionError(f"{error}; it has {self.states()}") from None
