"""Finds the one daemon for this user, config and network namespace, of this very version."""

import os
import sys

from jumpd import __version__
from jumpd.control import paths, run_folder
from jumpd.control.client import ANSWER_WITHIN, ControlConnection
from jumpd.control.errors import Closed, CommandError, NotRunning, Unusable
from jumpd.control.messages import FIRST_RELEASE

ON_DEMAND, PRIVATE = "on-demand", "private"
# How many times to look for the daemon. Another command may stop or replace the one that we have started.
LOOKS = 5


def greet(
    places: list[str], config: str | None = None, within: float = ANSWER_WITHIN
) -> ControlConnection | None:
    """A session with the first daemon that answers. No descriptor is passed to one that has not."""
    problems = []
    for path in places:
        try:
            session = ControlConnection(path, config)
        except NotRunning:
            continue
        except Unusable as error:
            problems.append(error)
            continue
        session.request("hello", {})
        try:
            session.daemon = session.receive(within=within)
        except Closed:  # It was just leaving.
            session.close()
            continue
        except CommandError as error:
            session.close()
            from jumpd.control import first_release

            try:
                return first_release.greet(path, error)
            except (NotRunning, Closed):  # Another command has just had it replaced.
                continue
        return session
    if problems and len(problems) == len(places):
        raise problems[0]
    return None


def reach(
    option: str | None, *, start: bool = False, any_version: bool = False, within: float = ANSWER_WITHIN
) -> ControlConnection:
    """`option` is that of --config. With `start`, the daemon is to connect to hosts for this caller."""
    config, network = paths.named_config(option), paths.network_namespace()
    usual = paths.socket_paths(config)
    # A daemon can only dial from its own network namespace, so a caller in another gets one there.
    beside = paths.beside(usual[0])
    places = usual
    for _ in range(LOOKS):
        former = paths.former_socket_paths(config) if places is usual else []
        session = greet(
            [*filter(os.path.exists, beside), *places, *filter(os.path.exists, former)], config, within
        )
        if session is None:
            if run_folder.find():  # Another daemon would lack the run's --via.
                raise NotRunning("the daemon of this `jumpd run` has ended; start the run again")
            if not start:
                raise NotRunning(f"no daemon is running on {usual[0]}; start one with `jumpd serve`")
            _start(places, config)
        elif start and network and session.daemon.get("network", "") not in ("", network):
            session.close()
            if session.daemon["mode"] == PRIVATE:
                raise CommandError(
                    "this is another network namespace than that of `jumpd run`; start the run in here"
                )
            places = beside
        elif any_version or session.daemon["version"] == __version__:
            return session
        elif session.daemon["mode"] == ON_DEMAND:
            replace(session, config, unless=__version__)
        else:
            raise CommandError(_mismatch(session))
    raise CommandError("the daemon keeps ending or changing its version; run `jumpd serve` to see why")


def replace(session: ControlConnection, config: str | None, *, unless: str = "") -> None:
    """Replace the daemon with one from this installation, unless its version is `unless` by then."""
    if session.daemon["version"] != FIRST_RELEASE:
        from jumpd.control.interpreter import python

        session.request("restart", {"python": "\n".join(python()), "unless": unless})
        session.receive()
    elif session.daemon["mode"] == ON_DEMAND:
        _start(paths.socket_paths(config), config)
    else:
        raise CommandError(_mismatch(session))
    session.close()


def _start(places: list[str], config: str | None) -> None:
    from jumpd.control.launch import start_once

    def serving() -> bool:
        if session := greet(places, config):
            session.close()
        return session is not None and session.daemon["version"] != FIRST_RELEASE

    start_once(places, config, serving)


def _mismatch(session: ControlConnection) -> str:
    daemon = session.daemon
    advice = f"run `{daemon.get('restart_by', 'jumpd restart')}`"
    if daemon["mode"] == PRIVATE:
        advice = f"start the run with {os.path.join(os.path.dirname(sys.executable), 'jumpd')} too"
    return f"this command is version {__version__} and the daemon is {daemon['version']}; {advice}"
