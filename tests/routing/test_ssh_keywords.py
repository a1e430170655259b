"""Each ssh_config keyword of the newest ssh at hand has a stated treatment, so none goes unnoticed."""

import re
import subprocess
from pathlib import Path

from jumpd.routing import settings
from tests.lab import need

ROOT = Path(__file__).parents[2]
SECTION = (ROOT / "docs/logins.md").read_text().partition("## ssh_config")[2].partition("### Names")[0]


def documented(*labels):
    """The keywords in the table rows that start with one of these labels."""
    rows = [row for row in SECTION.splitlines() if row.startswith(tuple(f"| {label}" for label in labels))]
    return {word.lower() for row in rows for word in re.findall(r"`([A-Z]\w+)", row)}


def test_every_keyword_is_in_the_docs():
    newest = Path(need("sshd10")).with_name("ssh")
    # `ssh -G` leaves out what is unset, and the manual leaves out what a distribution has added.
    (manual,) = newest.parent.parent.glob("share/man/*/ssh_config.5")
    text = re.sub(".\b", "", manual.read_text()).partition("\nPATTERNS")[0]
    keywords = {word.lower() for word in re.findall(r"(?m)^(?: {5}|\.It Cm )([A-Z]\w+)(?=$|\s\s|\t)", text)}
    assert {"proxyjump", "refuseconnection", "tag"} <= keywords
    for ssh in (newest, need("ssh")):
        printed = subprocess.check_output([ssh, "-G", "-T", "-F", "/dev/null", "host"], text=True)
        keywords |= {line.split()[0].lower() for line in printed.splitlines()}
    assert keywords - documented("") == set(), (
        "decide what jumpd does with these, and say so in docs/logins.md"
    )


def test_the_docs_say_what_the_code_does():
    source = "".join(path.read_text() for path in ROOT.glob("jumpd/routing/*.py")).lower()
    assert {word for word in documented("Honoured") if f'"{word}"' not in source} == set()
    assert {word for word in documented("No effect", "Only for") if f'"{word}"' in source} == set()
    assert documented("ssh logs in |") == set(map(str.lower, settings.SSH_ONLY))
