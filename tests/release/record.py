"""`python -m tests.release.record` writes fixtures/ again, by running the released commit."""

import json
import re
import shutil
import tomllib

from tests.lab import Lab, free_port
from tests.lab.release import released, source

from . import FIXTURES, blanked, observe
from .scenes import SETUPS, Hops, Installation

# How to reach each table of the config with one key.
TABLES = (
    "",
    "listen",
    "supervise",
    "limits",
    "bastions.prod",
    "routes",
    "routes.target_login",
    "forwards",
)


def save(name, content):
    path = FIXTURES / name
    path.parent.mkdir(parents=True, exist_ok=True)
    text = content if isinstance(content, str) else json.dumps(content, indent=1) + "\n"
    assert "PRIVATE KEY" not in text
    path.write_text(text)


def interface(lab):
    save("command_line.json", observe.command_line(lab, released()))
    tour = observe.Tour(lab, released(), released()).whole()
    save("outcomes.json", tour.outcomes)
    save("fields.json", sorted(tour.fields))
    save("series.json", tour.series)


def config(lab):
    """The release lists a table's keys when it meets an unknown one. every_key.toml must have them all."""
    jumpd = lab.jumpd(start=False)
    jumpd.program = released()
    every_key = FIXTURES.with_name("every_key.toml")
    jumpd.run("check", "--config", every_key, check=True)
    for table in TABLES:
        heading, used = "", tomllib.loads(every_key.read_text())
        for depth, part in enumerate(parts := table.split(".") if table else [], 1):
            name, used = ".".join(parts[:depth]), used[part]
            heading += f"[[{name}]]\n" if isinstance(used, list) else f"[{name}]\n"
            used = used[0] if isinstance(used, list) else used
        jumpd.config_path.write_text(heading + "zzzz = 1\n")
        keys = re.search(r"the keys here are (.*)", jumpd.run("check").stderr)[1].split(", ")
        assert set(keys) == set(used), f"every_key.toml differs from the release in [{table}]"
    save("config.example.toml", source("config.example.toml"))


def setups(lab):
    site = Installation(lab)
    site.jumpd.program = site.blanks["JUMPD"] = released()
    for name, arguments in SETUPS.items():
        save(f"setup/{name}", blanked(site.jumpd.run("setup", *arguments, check=True).stdout, site.blanks))


def state(lab):
    hops = Hops(lab)
    jumpd = hops.jumpd
    jumpd.program = released()
    for route in hops.ROUTES:
        assert hops.connect(route).stdout == "hello"
    jumpd.run("stop", check=True)
    (jumpd.state / "history.jsonl").rename(jumpd.state / "history.jsonl.1")  # as rotation does at 1 MiB
    jumpd.run("connect", "127.0.0.1", free_port(), input="")
    jumpd.run("stop", check=True)
    for name in ("known_hosts", "history.jsonl", "history.jsonl.1", "daemon.log"):
        save(f"state/{name}", blanked((jumpd.state / name).read_text(), hops.blanks))
    save("why.json", blanked(jumpd.run("why", "--json", check=True).stdout, hops.blanks))


if __name__ == "__main__":
    shutil.rmtree(FIXTURES, ignore_errors=True)
    for part in (interface, config, setups, state):
        with Lab() as lab:
            part(lab)
