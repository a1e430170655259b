"""The commands. `connect` runs once for every ssh, so its path skips click and everything else."""

import os
import sys

from jumpd.control import run_folder


def _reserve_standard_streams() -> None:
    """A socket would otherwise take a closed stream's number. A run's command still finds it closed."""
    for fd in (0, 1, 2):
        try:
            os.fstat(fd)
        except OSError:
            os.open(os.devnull, os.O_RDWR)


def main() -> None:
    _reserve_standard_streams()
    run_folder.leave_if_ended()
    try:
        if sys.argv[1:2] == ["connect"] and not {"-h", "--help"} & set(sys.argv):
            from jumpd.cli.connect import main as connect

            connect(sys.argv[2:])
        elif sys.argv[1:2] == ["adopt"]:
            from jumpd.cli.stand_in import main as adopt

            adopt(sys.argv[2:])
        else:
            from jumpd.cli.app import main as app

            app()
    except KeyboardInterrupt:
        sys.exit(130)
