"""How to start another process of this installation of jumpd."""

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
