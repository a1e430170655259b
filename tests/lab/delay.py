"""A delay line between two tun devices, since not every kernel has netem: `delay.py FD FD SECONDS`.

It is a process of its own, so that the test's threads add no jitter. A line on stdin gives a new delay.
"""

import os
import select
import sys
import time
from collections import deque
from contextlib import suppress

LARGEST_PACKET = 65536 + 64
BATCH = 64  # reads before due packets get their turn


def carry(left, right, delay):
    other_end = {left: right, right: left}
    for fd in other_end:
        os.set_blocking(fd, False)
    queue = deque()  # one delay for all, so the order of arrival is the order of departure
    while True:
        timeout = max(0, queue[0][0] - time.monotonic()) if queue else None
        for fd in select.select([left, right, 0], [], [], timeout)[0]:
            if fd == 0:
                delay = float(os.read(0, 64) or sys.exit())
                continue
            with suppress(BlockingIOError):
                for _ in range(BATCH):
                    queue.append((time.monotonic() + delay, other_end[fd], os.read(fd, LARGEST_PACKET)))
        while queue and queue[0][0] <= time.monotonic():
            _, fd, packet = queue.popleft()
            with suppress(OSError):  # the device is not up yet
                os.write(fd, packet)


if __name__ == "__main__":
    carry(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
