"""A program that has imported jumpd once, and forks a copy for each command that `forks.py` asks for.

The copy joins its host's namespaces and its family, takes the command's variables and streams, and calls the
same `main` as the installed script. Each request brings a socket, which is told the pid and then the status.
"""

import ctypes
import gc
import importlib
import json
import os
import resource
import selectors
import socket
import subprocess
import sys
import tempfile
import traceback
from contextlib import suppress
from functools import partial
from types import SimpleNamespace

from jumpd.cli import app, lifecycle, main
from jumpd.control import launch

RLIMIT_LOCKS, PR_SET_DUMPABLE = 10, 4
LIBC = ctypes.CDLL(None, use_errno=True)
# What jumpd imports only at first use.
LATE = ("jumpd.capture.process", "jumpd.capture.lookups", "jumpd.cli.connect", "jumpd.control.askpass")


def become(argv, cwd, env, streams, kept=()):
    """Do what an exec would, run the command, and exit."""
    status = 1
    try:
        os.chdir(cwd)
        for number, source in enumerate(streams):
            os.dup2(source, number)
        for number in {int(name) for name in os.listdir("/proc/self/fd")} - {0, 1, 2, *kept}:
            os.closerange(number, number + 1)
        os.environ.clear()
        os.environ.update(env)
        sys.argv, tempfile.tempdir = argv, None
        sys.stdin = sys.__stdin__ = open(0, closefd=False)  # noqa: SIM115
        sys.stdout = sys.__stdout__ = open(1, "w", closefd=False)  # noqa: SIM115
        sys.stderr = sys.__stderr__ = open(2, "w", 1, errors="backslashreplace", closefd=False)  # noqa: SIM115
        main()
    except SystemExit as end:  # click always ends so.
        status = end.code or 0
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            sys.stdout.flush()
        finally:  # Taking the interpreter apart would cost as much as the command.
            os._exit(status)


class ForkedDaemon(subprocess.Popen):
    """A daemon that a command starts. It is its child, and inherits as it would through an exec."""

    def _execute_child(self, argv, _executable, _preexec, _close, kept, cwd, env, *rest):
        ends = rest[3:9]
        if not (pid := os.fork()):
            os.setsid()
            become(argv[argv.index("-m") + 1 :], cwd, env, [ends[0], ends[3], ends[5]], kept)
        self.pid = pid
        self._close_pipe_fds(*ends)


def join(mark, namespaces, terminal, uid):
    os.setsid()
    if terminal:  # The first terminal that a session's leader opens becomes its controlling one.
        os.open(terminal, os.O_RDWR)
    resource.setrlimit(RLIMIT_LOCKS, (mark, resource.getrlimit(RLIMIT_LOCKS)[1]))
    for namespace in [os.open(path, os.O_RDONLY) for path in namespaces]:
        if LIBC.setns(namespace, 0):
            raise OSError(ctypes.get_errno(), "setns failed")
    if uid:
        os.setgroups([])
        os.setgid(uid)
        os.setuid(uid)
        LIBC.prctl(PR_SET_DUMPABLE, 1, 0, 0, 0)  # Otherwise its files in /proc would stay root's.


def start(request, caller, *streams):
    join(request["mark"], request["namespaces"], request["terminal"], request["uid"])
    os.write(caller, b"%d" % os.getpid())
    if request["forks_daemon"]:
        launch.subprocess = SimpleNamespace(**vars(subprocess) | {"Popen": ForkedDaemon})
    become(request["argv"], request["cwd"], request["env"], streams)


def take_request(requests):
    text, descriptors, _, _ = socket.recv_fds(requests, 1 << 20, 4)
    if not text:
        sys.exit()
    caller, *streams = descriptors
    if not (pid := os.fork()):
        start(json.loads(text), caller, *streams)
    for stream in streams:
        os.close(stream)
    when_readable(os.pidfd_open(pid), partial(tell_status, pid, caller))


def tell_status(pid, caller, pidfd):
    """The child stays a zombie until the caller has its status, so that its pid can't be reused before."""
    close(pidfd)
    end = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
    with suppress(ConnectionError):
        os.write(caller, b"%d" % (end.si_status if end.si_code == os.CLD_EXITED else -end.si_status))
    when_readable(caller, partial(reap, pid))


def reap(pid, caller):
    close(caller)
    os.waitpid(pid, 0)


def when_readable(file, callback):
    selector.register(file, selectors.EVENT_READ, callback)


def close(descriptor):
    selector.unregister(descriptor)
    os.close(descriptor)


with lifecycle._quick_imports():
    importlib.import_module("jumpd.daemon.main")._load_all_code()
    for module in (*LATE, *(f"jumpd.cli.{name}" for name in app.MODULES.values() if name)):
        importlib.import_module(module)
for module in ("rich.console", "rich.table"):
    importlib.import_module(module)
gc.freeze()
selector = selectors.PollSelector()
when_readable(socket.socket(fileno=os.dup(0)), take_request)
while True:
    for key, _ in selector.select():
        key.data(key.fileobj)
