"""`links`, and the advice to raise it."""

import json
import threading

import pytest

from tests.lab import echo, echoes, wait_for
from tests.scenes import blocks, drain, flood, route, tunnel


@pytest.mark.parametrize(("limit", "spread"), [("", [1] * 8), ("limits.dials = 4\n", [2] * 4)])
def test_links_spreads_tunnels_over_the_least_loaded_as_far_as_a_set_limit_allows(lab, limit, spread):
    cable, server = lab.proxy(lab.sshd()), lab.server(echo)
    jumpd = lab.jumpd(limit + route(cable, links=8))
    assert ("only 4 of the 8 links" in jumpd.run("check").stderr) == bool(limit)

    def loads():
        return sorted(link["tunnels"] for link in jumpd.status()["links"])

    streams = []
    for _ in range(8):
        streams.append(tunnel(jumpd, server))
        assert echoes(streams[-1].sock)
    assert loads() == spread
    streams.pop().sock.close()
    wait_for(lambda: sum(loads()) == 7, 10, "a tunnel to end")
    assert echoes(tunnel(jumpd, server).sock) and loads() == spread


def test_busy_tunnels_on_a_link_that_loses_packets_are_told_of_links(lab):
    network = lab.network(delay_ms=20)
    sink = lab.server(drain, host=network.targets[0].host)
    jumpd = lab.jumpd(route(network.bastions[0]), host=network.client)
    network.link.limit(20_000_000)
    network.link.lose(0.03)

    def advice():
        return jumpd.status()["links"][0]["advice"]

    for number in range(2):
        threading.Thread(target=flood, args=[tunnel(jumpd, sink).sock], daemon=True).start()
        wait_for(lambda: sink.accepted > number, 30, "the tunnel")  # noqa: B023
        assert number or advice() is None
    assert "2 busy tunnels" in wait_for(advice, 30, "the advice") and "`links`" in advice()
    assert advice() in jumpd.run("status", env={"COLUMNS": "400"}).stdout
    assert advice() in jumpd.run("doctor").stdout


def test_the_summary_of_a_run_names_links_after_downloads_that_shared_a_lossy_link(lab):
    network = lab.network(delay_ms=20)
    source = lab.server(lambda sock: list(map(sock.sendall, blocks(1 << 30))), host=network.targets[0].host)
    jumpd = lab.jumpd(route(network.bastions[0]), host=network.client, start=False)
    network.link.limit(20_000_000)
    network.link.lose(0.03)
    download = f"jumpd connect {source.address} {source.port} >/dev/null </dev/null"
    advised = "until jumpd status --json | grep -q 'busy tunnels'; do sleep 0.5; done"
    script = f"{download} & a=$!; {download} & b=$!; {advised}; kill $a $b"
    done = jumpd.run("run", "--report", "report.json", "--", "sh", "-c", script, timeout=60)
    assert "Raise `links`" in done.stderr
    report = json.loads((network.client.dir / "report.json").read_text())
    assert report["verdict"] == "no_fault" and all("`links`" in one["advice"] for one in report["tunnels"])
