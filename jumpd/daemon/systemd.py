"""Readiness and the watchdog, through systemd's notify socket."""

import asyncio
import contextlib
import os
import socket


class Systemd:
    def __init__(self) -> None:
        # Taken out of the environment, so that no ProxyCommand can speak for us.
        address = os.environ.pop("NOTIFY_SOCKET", "")
        microseconds = os.environ.pop("WATCHDOG_USEC", "")
        ours = os.environ.pop("WATCHDOG_PID", str(os.getpid())) == str(os.getpid())
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._interval = int(microseconds) / 1e6 / 4 if microseconds.isdigit() and ours else None
        # For the daemon that replaces this one. Empty outside systemd.
        self.environment = {"NOTIFY_SOCKET": address, "WATCHDOG_USEC": microseconds} if address else {}
        # Made now, so that running out of descriptors can't starve the watchdog.
        self._sock = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._sock.setblocking(False)

    def notify(self, state: str) -> None:
        if self._address:
            with contextlib.suppress(OSError):
                self._sock.sendto(state.encode(), self._address)

    def pass_to(self, pid: int) -> None:
        """Make that process the unit's main one. The unit stays active, and no longer listens to us."""
        self.notify(f"MAINPID={pid}")
        self._address, self._interval = "", None

    async def feed_watchdog(self) -> None:
        """Fed from the loop that does the supervising, so it starves exactly when that has stopped."""
        while self._interval:
            self.notify("WATCHDOG=1")
            await asyncio.sleep(self._interval)
