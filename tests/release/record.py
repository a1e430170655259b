"""`python -m tests.release.record` writes the release's fixtures again, by running its commit."""

import json
import re
import shutil
import tomllib

from tests.lab import Lab, free_port, wait_for
from tests.lab.release import released, source
from tests.lab.site import ROOT

from . import FIXTURES, RELEASE, blanked, observe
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
    path = RELEASE / name
    path.parent.mkdir(parents=True, exist_ok=True)
    text = content if isinstance(content, str) else json.dumps(content, indent=1) + "\n"
    assert not re.search(r"PRIVATE KEY|/tmp/lab", text) and str(ROOT) not in text, name
    path.write_text(text)


def interface(lab):
    save("command_line.json", commands := observe.command_line(lab, released()))
    seen = list(commands)
    for part in observe.PARTS:
        with Lab() as own:
            save(f"{part}.json", found := observe.tour(own, released(), part))
        seen += found["fields"] + found["series"]
    words = re.findall(r"[\w-]+", " ".join(seen))
    unseen = in_the_manual() - {word.removesuffix("_bucket") for word in words}
    assert not unseen, f"the manual has these, and the tour met none of them: {sorted(unseen)}"


def in_the_manual():
    """The flags, causes, JSON fields and metrics in the manual's tables."""

    def table(page, heading):
        section = source(f"docs/{page}.md").split(f"\n## {heading}\n")[1].split("\n#")[0]
        return "\n".join(re.findall(r"(?m)^\|.*", section))

    json_fields = re.sub(r"`state` \(.*?\)", "`state`", table("reference", "JSON"))
    return {
        *re.findall(r"--[a-z-]{2,}(?=[] `])", table("reference", "Commands")),
        *re.findall(r"`(\w+)`", table("reference", "Causes") + json_fields),
        *re.findall(r"`(jumpd_\w+)`", table("service", "Metrics")),
    }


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
    (scripts,) = site.jumpd.state.glob("ansible-*")
    blanks = {"SCRIPTS": scripts} | site.blanks
    for script in scripts.iterdir():
        save(f"ansible/{script.name}", blanked(script.read_text(), blanks))
    printed = RELEASE / "setup/ansible.yml"
    printed.write_text(printed.read_text().replace(blanked(str(scripts), site.blanks), "@SCRIPTS@"))
    for name in ("jumpd.service", "jumpd@.service"):
        save(f"deploy/{name}", source(f"deploy/systemd/{name}"))


def state(lab):
    hops = Hops(lab, rotated=False)
    jumpd = hops.jumpd
    jumpd.program = released()
    for route in hops.ROUTES:
        assert hops.connect(route).stdout == "hello"
    wait_for(lambda: "announced-by=" in (jumpd.state / "known_hosts").read_text(), what="the announced key")
    jumpd.run("stop", check=True)
    (jumpd.state / "history.jsonl").rename(jumpd.state / "history.jsonl.1")  # as rotation does at 1 MiB
    jumpd.run("connect", "127.0.0.1", free_port(), input="")
    jumpd.run("stop", check=True)
    for name in ("known_hosts", "history.jsonl", "history.jsonl.1", "daemon.log"):
        save(f"state/{name}", blanked((jumpd.state / name).read_text(), hops.blanks))
    save("why.json", blanked(jumpd.run("why", "--json", check=True).stdout, hops.blanks))


if __name__ == "__main__":
    shutil.rmtree(RELEASE, ignore_errors=True)
    for part in (interface, config, setups, state):
        with Lab() as lab:
            part(lab)
