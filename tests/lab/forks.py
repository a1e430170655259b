"""Starts a jumpd daemon or command by a fork, which spares it the imports: nearly all of its start-up.

`conftest.py` turns this on, except for the tests that are about how a process starts or ends.
"""

import functools
import json
import os
import select
import signal
import socket
import subprocess
import sys
from pathlib import Path

enabled = False
# `connect` and `run` depend on their parent, their terminal and their descriptors, so they are never forked.
_PLAIN = {
    *("check", "close", "doctor", "forget", "forward", "keys"),
    *("login", "logout", "reload", "setup", "status", "stop", "why"),
}
# The interpreter and the dynamic linker read these before a fork could set them.
_READ_AT_START = ("PYTHON", "LD_", "LANG", "LC_", "TZ")


def suits(args, env, usual_env):
    def at_start(variables):
        return {name: value for name, value in variables.items() if name.startswith(_READ_AT_START)}

    plain = list(args) == ["serve"] or (args and args[0] in _PLAIN)
    return enabled and plain and at_start(env) == at_start(usual_env)


@functools.cache
def _server(**env):
    """It exits when we do. Its last argument is for jumpd, which knows its own kind by the command line."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        argv = [sys.executable, "-P", Path(__file__).with_name("fork_server.py"), "jumpd"]
        return ours, subprocess.Popen(argv, stdin=theirs, env=env, start_new_session=True)


class Forked:
    """As much of Popen as the lab needs."""

    stdin = stdout = stderr = returncode = None

    def __init__(self, argv, server_env, stdout, stderr, **request):
        self.args = list(map(str, argv))
        self._news, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            text = json.dumps(request | {"argv": self.args}).encode()
            socket.send_fds(
                _server(**server_env)[0], [text], [one.fileno() for one in (theirs, stdout, stderr)]
            )
        self._news.settimeout(60)
        self.pid = int(self._news.recv(16))

    def _ends_within(self, seconds):
        if self.returncode is None:
            (poll := select.poll()).register(self._news, select.POLLIN)
            if poll.poll(None if seconds is None else 1000 * seconds):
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

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)
