"""The daemons that this one has replaced and that still have tunnels. Each reports to us."""

import json
from collections.abc import Callable
from typing import Any

from jumpd.control import messages
from jumpd.listeners.peer import Peer
from jumpd.report import history
from jumpd.report.metrics import Metrics

# When a link with every tunnel on it dies, all of their records come at once.
MAX_UNREAD = 65536


class Predecessors:
    def __init__(self, metrics: Metrics, left: Callable[[], None]) -> None:
        self._metrics, self._left = metrics, left
        # The latest `status` of each.
        self._status: dict[Peer, dict[str, Any]] = {}
        # What they have relayed since they began to report.
        self._relayed = {"bytes_up": 0, "bytes_down": 0}

    def __len__(self) -> int:
        return len(self._status)

    async def follow(self, peer: Peer) -> None:
        peer.stop_pulse()
        peer.most_bytes, peer.most_unread = messages.MAX_REPLY, MAX_UNREAD
        try:
            while message := await peer.next():
                if message["kind"] == "status":
                    self._update(peer, json.loads(message["json"]))
                elif message["kind"] == "record" and (record := history.parse(message["json"])):
                    self._drop(record.id)
                    self._metrics.tunnel_ended(record)
        finally:
            self._status.pop(peer, None)
            self._left()

    def _update(self, peer: Peer, status: dict[str, Any]) -> None:
        if before := self._status.get(peer):
            for key in self._relayed:
                self._relayed[key] += max(0, status[key] - before[key])
        else:
            self._metrics.take_on(status["tunnels"])
            peer.say("heard")
        self._status[peer] = status | {"tunnels": {one["id"]: one for one in status["tunnels"]}}

    def _drop(self, tunnel: str) -> None:
        for status in self._status.values():
            status["tunnels"].pop(tunnel, None)

    @property
    def tunnels(self) -> dict[str, dict[str, Any]]:
        return {name: one for status in self._status.values() for name, one in status["tunnels"].items()}

    @property
    def links(self) -> list[dict[str, Any]]:
        """Only those that their tunnels still depend on."""
        rows = (link for status in self._status.values() for link in status["links"])
        return [link for link in rows if link["tunnels"] or link["state"] == "login_required"]

    def cover(self, status: dict[str, Any]) -> dict[str, Any]:
        """This daemon's status, with theirs in it."""
        return status | {
            "links": status["links"] + self.links,
            "runs": [*(run for old in self._status.values() for run in old["runs"]), *status["runs"]],
            "tunnels": [*self.tunnels.values(), *status["tunnels"]],
            **{key: status[key] + count for key, count in self._relayed.items()},
            "predecessors": [
                {
                    "pid": old["daemon"]["pid"],
                    "version": old["daemon"]["version"],
                    "tunnels": len(old["tunnels"]),
                }
                for old in self._status.values()
            ],
        }

    def tell(self, kind: str, **fields: object) -> None:
        for peer in self._status:
            peer.say(kind, **fields)

    def close(self, tunnels: list[str]) -> None:
        self.tell("close", ids=" ".join(tunnels))
        for tunnel in tunnels:
            self._drop(tunnel)

    def pass_login(self, command: Peer) -> bool:
        """Give a `jumpd login` to the daemon whose held tunnels wait for it, if there is one."""
        hop = command.request.get("hop")
        for peer, status in self._status.items():
            held = any(one["state"] == "held" for one in status["tunnels"].values())
            states = {link["state"] for link in status["links"] if link["name"] == hop}
            run_waits = status["runs"] and "login_required" in states
            if (held or run_waits) and states and "up" not in states:
                peer.pass_descriptors([command.sock.fileno()])
                peer.say("login", json=json.dumps(command.request))
                command.abort()
                return True
        return False

    def pass_on(self) -> None:
        """Disconnect the older daemons, now that we are replaced too. Each then reports to the new one."""
        for peer in list(self._status):
            peer.abort()
