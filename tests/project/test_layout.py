"""Imports point one way, and the rules that keep each layer what it is."""

import ast
import graphlib
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LAYERS = [
    "cli",
    "demo",
    "daemon",
    "listeners",
    "capture",
    "tunnel",
    "access",
    "resume",
    "targets",
    "links",
    "routing",
    "ssh",
    "report",
    "net",
    "config",
    "openssh",
    "control",
    "core",
]
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): path for path in ROOT.glob("jumpd/*/**/*.py")
}


@pytest.fixture(scope="module")
def trees():
    return {name: ast.parse(path.read_text()) for name, path in SOURCES.items()}


def imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield name if (name := f"{node.module}.{alias.name}") in SOURCES else node.module


def test_imports_point_down_the_layers(trees):
    assert {name.split(".")[1] for name in SOURCES} == set(LAYERS)
    upward = [
        (name, other)
        for name, tree in trees.items()
        for other in imports(ast.walk(tree))
        if other.startswith("jumpd.") and LAYERS.index(other.split(".")[1]) < LAYERS.index(name.split(".")[1])
    ]
    assert upward == []


def test_no_modules_import_each_other(trees):
    """An import inside a function hides a cycle from Python, but it is still one."""
    graph = {name: set(imports(ast.walk(tree))) & set(SOURCES) for name, tree in trees.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(SOURCES)


def test_core_has_no_io_no_clock_and_no_randomness(trees):
    forbidden = {"asyncio", "os", "random", "secrets", "socket", "time", "datetime"}
    used = {other for name, tree in trees.items() if ".core." in name for other in imports(ast.walk(tree))}
    outside = {other.partition(".")[0] for other in used} - {"jumpd"}
    assert outside <= sys.stdlib_module_names - forbidden


def test_one_package_touches_other_peoples_private_names(trees):
    def pries(node):
        private = (
            isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.endswith("__")
        )
        return private and any(
            word in ast.unparse(node.value).lower() for word in ("conn", "chan", "asyncssh")
        )

    prying = {name for name, tree in trees.items() if any(map(pries, ast.walk(tree)))}
    assert {name.split(".")[1] for name in prying} == {"ssh"}
