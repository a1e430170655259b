"""One tunnel as its client sees it: random bytes go out on a slow beat, and their echo is checked."""

import select
import socket
import struct
import subprocess
import time
from contextlib import suppress
from dataclasses import dataclass, field

from tests.lab import wait_for
from tests.lab.processes import kill_group

from .world import BANNER, DEAD_AFTER, HANG

BEAT = 0.2


@dataclass
class Trip:
    route: str
    entry: str
    began: float = field(default_factory=time.monotonic)
    opened: float | None = None
    half_closed: bool = False
    ended: float | None = None
    result: str = "hang"  # or intact, vanished, broken, wrong byte
    echoed: int = 0
    status: int | None = None
    stderr: str = ""
    record: dict | None = None


def script(rng, beats):
    """What to send on each beat: keystrokes, packets, a rare burst, and at times a long silence."""
    sizes = rng.choices([1, 100, 3000, 300_000], [20, 20, 20, 1], k=beats)
    if beats > 10 and rng.random() < 0.2:
        sizes[5:5] = [0] * int((DEAD_AFTER + 2) / BEAT)
    return [rng.randbytes(size) for size in sizes]


def travel(world, lane, route, entry, chunks, vanish=False):
    trip, process = Trip(route, entry.__name__), None
    try:
        sock, process = entry(world, lane, route)
        with sock:
            result = _converse(trip, sock, chunks, vanish)
            trip.ended = time.monotonic()
            if result == "vanished":
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            if process and result in ("vanished", "hang", "wrong byte"):
                kill_group(process)
        if process:
            trip.stderr, trip.status = process.communicate(timeout=HANG)[1], process.returncode
        trip.result = result
    except (TimeoutError, subprocess.TimeoutExpired):
        trip.result = "hang"
    except ConnectionResetError:  # A forward's refusal can arrive before its client's connect returns.
        trip.result = "broken"
    trip.ended = trip.ended or time.monotonic()
    with suppress(AssertionError):
        trip.record = wait_for(lambda: world.next_record(lane), HANG)
    return trip


def _converse(trip, sock, chunks, vanish):
    """Filler follows the script until its echo is back, since only a write finds a rebooted target."""
    sock.setblocking(False)
    goal = len(BANNER) + sum(map(len, chunks))
    chunks, expected, unsent = iter(chunks), bytearray(BANNER), bytearray()
    heard = due = time.monotonic()
    while (now := time.monotonic()) < heard + HANG:
        if now >= due:
            due = now + BEAT
            if trip.opened and not trip.half_closed:
                chunk = next(chunks, None)
                if chunk is None and vanish:
                    return "vanished"
                if chunk is None and trip.echoed >= goal and not unsent:
                    trip.half_closed = True
                    with suppress(OSError):
                        sock.shutdown(socket.SHUT_WR)
                else:
                    unsent += b"." if chunk is None else chunk
        readable, writable, _ = select.select([sock], [sock] if unsent else [], [], due - now)
        try:
            if writable:
                count = sock.send(unsent)
                expected += unsent[:count]
                del unsent[:count]
            data = sock.recv(1 << 18) if readable else None
        except ConnectionError:
            return "broken"
        if data == b"":
            return "intact" if trip.half_closed and not expected else "broken"
        if data:
            if not expected.startswith(data):
                return "wrong byte"
            del expected[: len(data)]
            heard = time.monotonic()
            trip.opened, trip.echoed = trip.opened or heard, trip.echoed + len(data)
    return "hang"
