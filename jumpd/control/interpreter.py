"""How to start another process: of this installation of jumpd, or for our caller."""

import os
import sys

import jumpd


def python() -> list[str]:
    """Python without the caller's PYTHON* variables, unless jumpd itself was found by way of those."""
    home = os.path.dirname(os.path.dirname(os.path.abspath(jumpd.__file__)))
    listed = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    needs_path = (
        home in (os.path.abspath(folder) for folder in listed if folder) or "PYTHONHOME" in os.environ
    )
    return (
        [sys.executable, "-P"] if needs_path and not sys.flags.ignore_environment else [sys.executable, "-EP"]
    )


def callers_environment() -> dict[str, str]:
    """Under the C locale, Python sets LC_CTYPE for itself. ssh would send that on to its server."""
    try:
        with open("/proc/self/environ", "rb") as file:
            added = b"\0LC_CTYPE=" not in b"\0" + file.read()
    except OSError:
        added = False
    return {name: value for name, value in os.environ.items() if not (added and name == "LC_CTYPE")}
