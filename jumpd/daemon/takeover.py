"""The new daemon's side of a replacement. `handover.py` is the old one's.

    new                              old
    hand_over                   ->
                                <-   its listening sockets and locks, and what commands had given it
    (opens its other ports)          (goes on serving, and nothing has changed if the new one now fails)
    commit                      ->   closes its copies
                                <-   done

The sockets never close, so no connection is refused. All of this blocks, since nothing is served yet.
"""

import contextlib
import json
import os
import socket
import time
from collections.abc import Callable, Collection
from typing import Any

import asyncssh

from jumpd.config.schema import Forward
from jumpd.control import finder, first_release, messages, paths
from jumpd.control.client import ANSWER_WITHIN, ControlConnection
from jumpd.control.errors import Closed, CommandError, NotRunning, Stalled
from jumpd.core.address import Address
from jumpd.daemon.forwards import Forwards
from jumpd.daemon.sockets import ControlSockets
from jumpd.listeners.peer import MAX_PASSED
from jumpd.report.log import log
from jumpd.ssh.context import DialContext
from jumpd.ssh.keyring import Keyring
from jumpd.ssh.known_hosts import LearntKeys

TAKE_WITHIN = 15.0


class Bequest:
    """What a daemon leaves to the next, and has not let go of yet."""

    def __init__(self, session: ControlConnection | None = None, *, its_child: bool = False) -> None:
        self._session = session
        self.state: dict[str, Any] = {}
        # Its TCP sockets, by what they are for and the address that was asked for.
        self.ports: list[tuple[str, str, socket.socket]] = []
        self.control: list[int] = []
        # The addresses that are free only after `commit`.
        self.busy: Collection[str] = ()
        if session and session.daemon["version"] == messages.FIRST_RELEASE:
            self.busy = session.daemon["ports"].split()
        elif session:
            self._receive(session, its_child)

    def _receive(self, session: ControlConnection, its_child: bool) -> None:
        session.request("hand_over", {"pid": str(os.getpid()), "child": "1" if its_child else ""})
        session.sock.settimeout(ANSWER_WITHIN)
        buffer, descriptors, reply = bytearray(), [], {"kind": "pending"}
        while reply["kind"] == "pending":
            while (message := messages.take(buffer, messages.MAX_REPLY)) is None:
                data, more, _, _ = socket.recv_fds(session.sock, 1 << 16, MAX_PASSED)  # type: ignore[arg-type]
                if not data:
                    raise Closed("it has gone")
                buffer += data
                descriptors += more
            reply = message
        if reply["kind"] != "bequest":
            raise Closed("it is stopping, or has been replaced")
        for fd in descriptors:
            os.set_inheritable(fd, False)
        self.state = json.loads(reply["json"])
        names = self.state["ports"]
        self.control = descriptors[len(names) :]
        self.ports = [
            (what, at, socket.socket(fileno=fd)) for (what, at), fd in zip(names, descriptors, strict=False)
        ]
        if session.daemon["network"] != paths.network_namespace():
            self.close_unused()
            self.state["forwards"] = []

    def commit(self) -> None:
        """Raises CommandError if the old daemon has tired of waiting, and so goes on serving."""
        if session := self._session:
            # Go on if the old daemon has died, which frees its ports, or is stalled, since it reads the
            # commit later.
            with contextlib.closing(session), contextlib.suppress(Closed, NotRunning, Stalled):
                if session.daemon["version"] == messages.FIRST_RELEASE:
                    self.state["forwards"] = first_release.step_down(session.path)
                else:
                    session.send({"op": "commit"})
                    session.receive()

    def give_to(self, forwards: Forwards, keyring: Keyring, learnt: LearntKeys) -> None:
        """Each forward goes on with the folder and environment of the command that added it."""
        for listen, to, via, allow, options, caller in self.state.get("forwards", ()):
            forward = Forward(Address(*listen), Address(*to), via, allow, tuple(map(tuple, options)))
            try:
                forwards.open(forward, DialContext(*caller) if caller else None)
            except CommandError as error:
                log.warning("port_unavailable", message=str(error))
        for key, lifetime in self.state.pop("keys", ()):
            keyring.add(asyncssh.import_private_key(key), lifetime)
        keyring.lent_agent = self.state.get("agent")
        learnt.unsaved |= {
            name: bytes.fromhex(blob) for name, blob in self.state.get("host_keys", {}).items()
        }
        self.close_unused()

    def close_unused(self) -> None:
        while self.ports:
            self.ports.pop()[2].close()


def take_over(
    sockets: ControlSockets,
    places: list[str],
    may_replace: Callable[[messages.Message], bool],
    open_ports: Callable[[Bequest], None],
    parent: int | None,
) -> list[Bequest]:
    """Become the daemon. Whoever answers at one of `places` is asked to make way, once `open_ports` works.

    `parent` is the daemon that has started this one for `jumpd restart`, if one has.
    """
    bequests: list[Bequest] = []
    deadline = time.monotonic() + TAKE_WITHIN
    while time.monotonic() < deadline:
        if other := finder.greet([path for path in places if path not in sockets.listening]):
            if not may_replace(other.daemon):
                raise CommandError(
                    f"a daemon is already running on {other.path} (pid {other.daemon['pid']}); "
                    "see `jumpd status`, or replace it with `jumpd restart`"
                )
            try:
                bequest = Bequest(other, its_child=other.daemon["pid"] == str(parent))
            except (Closed, OSError):
                other.close()
            else:
                open_ports(bequest)
                bequest.commit()
                sockets.inherit(bequest.control)
                bequests.append(bequest)
                continue
        elif parent and not bequests:
            raise CommandError("the daemon was stopped before it could be replaced")
        elif sockets.lock():
            if not bequests:
                open_ports(Bequest())
            sockets.listen()
            return bequests
        time.sleep(0.02)
    raise CommandError(f"another daemon holds {sockets.path} and does not make way; end that process")
