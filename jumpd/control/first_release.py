"""Replaces a daemon of version 0.1.0, which knows neither `hello` nor `hand_over`."""

import contextlib
import json
import re
from typing import Any

from jumpd.control.client import ControlConnection
from jumpd.control.errors import CommandError
from jumpd.control.messages import FIRST_RELEASE


def _ask(path: str, op: str) -> dict[str, str]:
    with contextlib.closing(ControlConnection(path)) as session:
        session.request(op, {"protocol": "1"})
        return session.receive()


def greet(path: str, reply: CommandError) -> ControlConnection:
    """Identify a 0.1.0 daemon by `reply`, its error in answer to `hello`. Any other error is raised again."""
    if f"and the daemon is {FIRST_RELEASE}" not in str(reply):
        raise reply
    status = json.loads(_ask(path, "status")["json"])
    daemon, session = status["daemon"], ControlConnection(path)
    ports = [daemon.get(name) for name in ("ssh", "metrics", "proxy")]
    session.daemon = {
        **{key: str(daemon[key]) for key in ("version", "mode", "pid")},
        "ports": " ".join(filter(None, [*ports, *(one["listen"] for one in status["forwards"])])),
        "restart_by": _restart_command(daemon["pid"]),
    }
    return session


def _restart_command(pid: int) -> str:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/cgroup") as file:
        if unit := re.search(r"(?m)/(jumpd[\w@.-]*)\.service$", file.read()):
            return (
                f"sudo systemctl restart {unit[1]}"
                if "@" in unit[1]
                else f"systemctl --user restart {unit[1]}"
            )
    return "jumpd stop && jumpd serve --detach"


def step_down(path: str) -> list[Any]:
    """It closes its ports and keeps its tunnels. Returns the forwards that had been added to it."""
    return list(json.loads(_ask(path, "step_down")["forwards"]))
