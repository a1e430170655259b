"""The hardware line and the Markdown tables."""

import os
import platform
import re
import subprocess
from pathlib import Path

from tests.lab import need


def hardware():
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    ssh = subprocess.run([need("ssh"), "-V"], capture_output=True, text=True, check=True).stderr.split()[0]
    return (
        f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}, "
        f"{memory:.0f} GiB, Linux {platform.release()}, Python {platform.python_version()}, {ssh}; "
        f"load {os.getloadavg()[0]:.1f} at the start"
    )


def table_row(cells):
    return f"| {' | '.join(cells)} |"


def table_head(cells):
    return f"{table_row(cells)}\n{table_row(['---'] * len(cells))}"
