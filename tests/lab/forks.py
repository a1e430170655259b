"""Starts a jumpd daemon or command by a fork, which spares it the imports: nearly all of its start-up.

`conftest.py` turns this on, except for the tests that are about how a process starts or ends.
"""

import functools
import json
import select
import socket
import subprocess
import sys
from pathlib import Path

from .release import CURRENT

# These can be forked in a test of a daemon's life too.
CLIENTS = {
    *("add-key", "check", "close", "doctor", "forget", "forward", "keys"),
    *("login", "logout", "reload", "setup", "status", "stop", "why"),
}
ALL = CLIENTS | {"connect", "run", "serve"}
commands = set()
# The interpreter and the dynamic linker read these before a fork could set them.
_READ_AT_START = ("PYTHON", "LD_", "LANG", "LC_", "TZ")


def suits(argv, env, usual_env):
    def at_start(variables):
        return {name: value for name, value in variables.items() if name.startswith(_READ_AT_START)}

    is_listed = argv[0] == CURRENT and len(argv) > 1 and argv[1] in commands
    return is_listed and at_start(env) == at_start(usual_env)


@functools.cache
def _server(**env):
    """It exits when we do. Its last argument is for jumpd, which knows its own kind by the command line."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        argv = [sys.executable, "-P", Path(__file__).with_name("fork_server.py"), "jumpd"]
        return ours, subprocess.Popen(argv, stdin=theirs, env=env, start_new_session=True)


class Forked(subprocess.Popen):
    """Popen makes the pipes and talks through them. The fork server starts the process and waits for it."""

    def __init__(self, argv, server_env, place, **streams):
        self._server = _server(**server_env)[0]
        # A daemon starts its successor from whatever is installed by then.
        forks_daemon = "serve" in commands and argv[1] != "serve"
        self._request = place | {"argv": list(map(str, argv)), "forks_daemon": forks_daemon}
        super().__init__(argv, **streams)

    def _execute_child(self, *arguments):
        ends = arguments[10:16]  # Both ends of stdin, stdout and stderr, or -1 for what is inherited.
        streams = [number if end < 0 else end for number, end in enumerate([ends[0], ends[3], ends[5]])]
        self._news, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            socket.send_fds(self._server, [json.dumps(self._request).encode()], [theirs.fileno(), *streams])
        self._close_pipe_fds(*ends)
        self._news.settimeout(60)
        self.pid = int(self._news.recv(16))

    def _ends_within(self, seconds):
        if self.returncode is None:
            (poll := select.poll()).register(self._news, select.POLLIN)
            if poll.poll(None if seconds is None else 1000 * max(seconds, 0)):
                with self._news:
                    self.returncode = int(self._news.recv(16))
        return self.returncode is not None

    def poll(self):
        self._ends_within(0)
        return self.returncode

    def wait(self, timeout=None):
        if not self._ends_within(timeout):
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode
