"""A program that has imported jumpd once, and forks a copy for each command that `forks.py` asks for.

The copy joins its host's namespaces and its family, takes the command's variables and output, and calls the
same `main` as the installed script. Each request brings a socket, which is told the pid and then the status.
"""

import ctypes
import importlib
import json
import os
import resource
import signal
import socket
import sys
import tempfile

from jumpd.cli import app, lifecycle, main

RLIMIT_LOCKS = 10


def become(request, stdout, stderr):
    os.setsid()
    resource.setrlimit(RLIMIT_LOCKS, (request["mark"], resource.getrlimit(RLIMIT_LOCKS)[1]))
    for namespace in [os.open(path, os.O_RDONLY) for path in request["namespaces"]]:
        if ctypes.CDLL(None, use_errno=True).setns(namespace, 0):
            raise OSError(ctypes.get_errno(), "setns failed")
    os.chdir(request["cwd"])
    for number, source in enumerate([os.open(os.devnull, os.O_RDONLY), stdout, stderr]):
        os.dup2(source, number)
    os.environ.clear()
    os.environ.update(request["env"])
    sys.argv, tempfile.tempdir = request["argv"], None


def watch(pid, caller):
    """The child stays a zombie until the caller has its status, so that its pid can't be reused before."""
    try:
        end = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        os.write(caller, b"%d" % (end.si_status if end.si_code == os.CLD_EXITED else -end.si_status))
        os.read(caller, 1)
    finally:
        os.wait()
        os._exit(0)


def serve():
    """Returns only in a child, which is then ready to run its command."""
    requests = socket.socket(fileno=os.dup(0))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        text, descriptors, _, _ = socket.recv_fds(requests, 1 << 20, 3)
        if not text:
            sys.exit()
        caller, stdout, stderr = descriptors
        if os.fork() == 0:
            requests.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            if pid := os.fork():
                watch(pid, caller)
            become(json.loads(text), stdout, stderr)
            os.write(caller, b"%d" % os.getpid())
            os.closerange(3, 256)
            return
        for descriptor in descriptors:
            os.close(descriptor)


with lifecycle._quick_imports():
    for module in ("daemon.main", *(f"cli.{name}" for name in app.MODULES.values() if name)):
        importlib.import_module(f"jumpd.{module}")
serve()
try:
    main()
except SystemExit as end:
    # click always ends so. Taking the interpreter apart would cost as much as the command.
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(end.code or 0)
