"""What `--capture` costs: for a connection that it lets through, and for bulk data beside a forward."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from .rows import compared, interleave, limited

CLIENT = Path(__file__).with_name("capture_client.py")
PLAIN, CAPTURED, FORWARD = "plain", "`--capture`", "a forward"
BULK_PORT = 5001


@contextmanager
def _client(rig, captured):
    """Yields a function that has capture_client.py take one sample."""
    argv, pipes = (
        [sys.executable, CLIENT],
        {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True},
    )
    if captured:
        process = rig.jumpd.spawn(
            "run", "--capture", "routes", "--", *argv, stderr=subprocess.DEVNULL, **pipes
        )
    else:
        process = rig.client.spawn(argv, **pipes)

    def sample(*words):
        print(*words, file=process.stdin, flush=True)
        return float(process.stdout.readline())

    with process:
        yield sample


def let_through(rig, rounds=9):
    with _client(rig(0), False) as plain, _client(rig(0), True) as captured:
        clients = {PLAIN: plain, CAPTURED: captured}
        for style, what in [
            ("blocking", "`connect` alone"),
            ("go", "with `SO_ERROR` and `getpeername`, as in Go"),
        ]:
            taken = interleave(rounds, list(clients), lambda way, style=style: clients[way]("connect", style))
            added = [ours - theirs for ours, theirs in zip(taken[CAPTURED], taken[PLAIN], strict=True)]
            yield limited(f"time added to a connection that capture lets through, {what}", "ms", added, 0.5)


def captured_bulk(rig, rounds=7):
    """Both ways use one daemon and one link. The target allows for the noise between two samples."""
    target = rig(0).target
    server = target.host.spawn([sys.executable, CLIENT, target.address, BULK_PORT], stdout=subprocess.PIPE)
    server.stdout.readline()
    with _client(rig(0), True) as client:
        for direction in ("up", "down"):

            def sample(way, direction=direction):
                return client("bulk", direction, target.address, BULK_PORT, int(way == FORWARD))

            taken = interleave(rounds, [CAPTURED, FORWARD], sample)
            name = f"bulk {direction}, {CAPTURED}, no delay"
            yield compared(
                name, "MB/s", taken[CAPTURED], {FORWARD: taken[FORWARD]}, {FORWARD: ("at least", 0.95)}
            )


MEASURES = {"let_through": let_through, "captured_bulk": captured_bulk}
