"""Tells a client that has gone from a terminal that has closed. SIGHUP can mean either."""

import _signal  # type: ignore[import-not-found]  # `signal` would import enum, which slows every ssh.
import time
from _collections_abc import Callable  # Likewise: `collections.abc` would import all of `collections`.

# ssh signals its ProxyCommand just before it exits. Should it take longer, the daemon sees it go.
EXIT_WITHIN = 1.0


class HungUp(BaseException):
    """SIGHUP came, and the client has gone."""

    status: int = 128 + _signal.SIGHUP


def peer_closed(fd: int) -> bool:
    """Has the other end of this pipe or socket been closed?"""
    import fcntl
    import os
    import select

    poll = select.poll()
    # macOS reports a hang-up only of the direction that is asked for, and a half-close is one of reading.
    can_write = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY
    poll.register(fd, select.POLLOUT if can_write else select.POLLIN)
    return any(events & (select.POLLHUP | select.POLLERR | select.POLLNVAL) for _, events in poll.poll(0))


class OutliveTerminal:
    """Within this context SIGHUP raises HungUp if the client goes too, and otherwise does nothing.

    A ControlPersist master leaves its terminal, but its ProxyCommand stays there and is hung up on
    when the terminal closes. sshpass closes its terminal after every command.
    """

    def __init__(self, client_gone: Callable[[], bool]) -> None:
        self._client_gone = client_gone

    def __enter__(self) -> None:
        self._before = _signal.getsignal(_signal.SIGHUP)
        if self._before == _signal.SIG_DFL:
            _signal.signal(_signal.SIGHUP, self._on_hangup)

    def __exit__(self, *_: object) -> None:
        _signal.signal(_signal.SIGHUP, self._before)

    def _on_hangup(self, *_: object) -> None:
        waited = 0.0
        while not self._client_gone():
            if waited >= EXIT_WITHIN:
                return
            time.sleep(pause := max(0.001, waited / 4))
            waited += pause
        raise HungUp
