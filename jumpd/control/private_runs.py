"""Runs that have a daemon of their own. Each leaves a link to its socket beside the usual daemon's."""

import contextlib
import glob
import json
import os
from collections.abc import Iterator
from typing import Any

from jumpd import __version__
from jumpd.control import paths
from jumpd.control.client import ControlConnection
from jumpd.control.errors import CommandError
from jumpd.control.finder import greet

# A run that is slower than this to answer is passed over.
ANSWER_WITHIN = 2.0


def enlist(config: str | None, socket: str) -> list[str]:
    """Returns the links. One whose socket has gone is removed by the next command that looks."""
    links = [f"{path}.run-{os.urandom(4).hex()}" for path in paths.socket_paths(config)]
    for path, link in zip(paths.socket_paths(config), links, strict=True):
        # Without the link the run still works, but only its own commands can find it.
        with contextlib.suppress(OSError):
            paths.prepare_socket_folder(path)
            os.symlink(socket, link)
    return links


def unlist(links: list[str]) -> None:
    for link in links:
        with contextlib.suppress(OSError):
            os.unlink(link)


def sessions(option: str | None, *, and_usual: bool = False) -> Iterator[ControlConnection]:
    """One with each private run, for a single request. Inside a run, the usual daemon is that run's."""
    config, seen = paths.named_config(option), set()
    for path in paths.socket_paths(config):
        links = sorted(glob.glob(glob.escape(path) + ".run-*"))
        unlist([link for link in links if not os.path.exists(link)])
        for link in filter(os.path.exists, links + [path] * and_usual):
            if (socket := os.path.realpath(link)) not in seen:
                seen.add(socket)
                if session := _greet(socket, config):
                    with contextlib.closing(session):
                        yield session


def statuses(option: str | None, *, and_usual: bool = False) -> list[dict[str, Any]]:
    found = []
    for session in sessions(option, and_usual=and_usual):
        with contextlib.suppress(CommandError):  # It has just ended.
            session.request("status", {})
            found.append(json.loads(session.receive()["json"]))
    return found


def _greet(socket: str, config: str | None) -> ControlConnection | None:
    with contextlib.suppress(CommandError):
        session = greet([socket], config, ANSWER_WITHIN)
        return session if session and session.daemon["version"] == __version__ else None
    return None
