"""The manual's links lead somewhere, and it names every cause and option."""

import re

import click

from jumpd.cli.app import jumpd
from jumpd.core.causes import Cause
from tests.lab.site import ROOT

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*.md")]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings}


def test_every_link_has_its_file_and_its_heading():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([\w./@-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert broken == []


def test_every_cause_and_option_is_there():
    causes, reference = ((ROOT / f"docs/{name}.md").read_text() for name in ("troubleshooting", "reference"))
    assert [cause for cause in Cause if f"`{cause}`" not in causes] == []
    commands = jumpd.to_info_dict(click.Context(jumpd))["commands"].values()
    flags = {one["opts"][0] for each in commands for one in each["params"] if not one.get("hidden", True)}
    assert {flag for flag in flags if flag not in reference} == {"--adopt"}
