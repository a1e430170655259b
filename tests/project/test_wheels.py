"""What an installer would choose has a wheel, on each platform and Python that the project claims."""

import re
import subprocess
import sys

import pytest

from tests.lab.site import ROOT

PYTHONS = re.findall(r"Python :: (3\.\d+)", (ROOT / "pyproject.toml").read_text())
PLATFORMS = [
    f"{cpu}-{system}" for cpu in ("x86_64", "aarch64") for system in ("manylinux_2_28", "apple-darwin")
]


def resolved(platform, python, *options):
    argv = [sys.executable, "-m", "uv", "pip", "compile", "--quiet", "--no-header", "--no-annotate"]
    argv += ["--python-platform", platform, "--python-version", python, *options, "pyproject.toml"]
    done = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.slow
@pytest.mark.parametrize("python", PYTHONS)
@pytest.mark.parametrize("platform", PLATFORMS)
def test_wheels_alone_suffice(platform, python):
    assert resolved(platform, python) == resolved(platform, python, "--only-binary", ":all:")
