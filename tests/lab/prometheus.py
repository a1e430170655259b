"""A real Prometheus on loopback, which scrapes one daemon several times a second."""

import json
from contextlib import suppress
from urllib.parse import urlencode

from .tools import need
from .util import free_port, read_all, wait_for


def get(lab, port, path):
    """The status code and the body."""
    with lab.local.connect("127.0.0.1", port) as sock:
        sock.sendall(f"GET {path} HTTP/1.0\r\n\r\n".encode())
        head, _, body = read_all(sock).decode().partition("\r\n\r\n")
    return int(head.split()[1]), body


class Prometheus:
    def __init__(self, lab, jumpd, rules):
        """`rules` is the text of a rule file. It returns after the first scrape."""
        self._lab, self._port, folder = lab, free_port(), lab.folder("prometheus")
        (folder / "rules.yml").write_text(rules)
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
