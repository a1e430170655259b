"""For a host that jumpd can't carry: do what ssh would have done, on stdin and stdout."""

import contextlib
import math
import os
import select
import signal
import socket
import sys
import threading
import time

from jumpd.control.client import rights
from jumpd.control.errors import CommandError
from jumpd.openssh.block import ALIVE_INTERVAL, BYPASS
from jumpd.openssh.host import SshHost

_FAMILIES = {"inet": socket.AF_INET, "inet6": socket.AF_INET6}
CHUNK = 1 << 18


def connect_without_daemon(host: SshHost, *, fdpass: bool, keepalive: bool) -> int:
    """`keepalive` means that the block overrode the user's ServerAlive settings, so we enforce them here."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a program would inherit that.
        signal.signal(number, signal.SIG_DFL)
    patience = host.number("serveraliveinterval") * max(1, host.number("serveralivecountmax")) * keepalive
    if not (command := host.shell_command()):
        sock = _connect(host)
        return _pass(sock) if fdpass else _relay(sock, patience)
    # ssh ignores ProxyUseFdpass for a ProxyJump, but it now waits for a socket from us.
    if not (host.jump if fdpass else patience):
        _become(command)
    sock, theirs = socket.socketpair()
    if (child := os.fork()) == 0:
        for fd in (0, 1):
            os.dup2(theirs.fileno(), fd)
        _become(command)
    theirs.close()
    if fdpass:
        return _pass(sock)
    signal.signal(signal.SIGHUP, signal.default_int_handler)
    try:
        return _relay(sock, patience)
    finally:
        os.kill(child, signal.SIGHUP)


def _become(command: str) -> None:
    shell = os.environ.get("SHELL") or "/bin/sh"
    try:
        os.execvpe(shell, [shell, "-c", "exec " + command], {**os.environ, BYPASS: "1"})
    except OSError as error:
        raise CommandError(f"can't run {shell}: {error.strerror}; check SHELL") from None


def _pass(sock: socket.socket) -> int:
    socket.socket(fileno=os.dup(1)).sendmsg([b"\0"], rights((sock.fileno(),)))
    return 0


def _connect(host: SshHost) -> socket.socket:
    """A direct connection, with AddressFamily, BindAddress and BindInterface. ssh keeps the deadline."""
    settings, problem = host.settings, None
    family = _FAMILIES.get(settings.get("addressfamily", ""), socket.AF_UNSPEC)
    try:
        found = socket.getaddrinfo(host.host, host.port, family, socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise CommandError(f"can't look up {host.host}: {getattr(error, 'strerror', error)}") from None
    for attempt in range(host.number("connectionattempts") or 1):
        time.sleep(min(attempt, 1))
        for its_family, kind, _, _, address in found:
            sock = socket.socket(its_family, kind)
            try:
                if "bindaddress" in settings:
                    sock.bind((settings["bindaddress"], 0))
                elif "bindinterface" in settings:
                    _bind_interface(sock, settings["bindinterface"])
                sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, settings.get("tcpkeepalive") == "yes")
                sock.connect(address)
                return sock
            except OSError as error:
                sock.close()
                problem = error
    raise CommandError(f"can't connect to {host.host} port {host.port}: {problem and problem.strerror}")


def _bind_interface(sock: socket.socket, name: str) -> None:
    if sys.platform != "linux":
        raise CommandError("jumpd can't honour BindInterface here; use BindAddress instead")
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, os.fsencode(name))


def _relay(sock: socket.socket, patience: float) -> int:
    """Copy both ways. Once the server has spoken, it has `patience` seconds to answer, if that is not 0."""
    unanswered_since, heard = math.inf, False

    def send() -> None:
        nonlocal unanswered_since
        with contextlib.suppress(OSError):
            while data := os.read(0, CHUNK):
                unanswered_since = min(unanswered_since, time.monotonic())
                sock.sendall(data)
            sock.shutdown(socket.SHUT_WR)

    threading.Thread(target=send, daemon=True).start()
    with contextlib.suppress(OSError), open(1, "wb", closefd=False) as output:
        while True:
            if select.select([sock], [], [], 1 if patience else None)[0]:
                unanswered_since, heard = math.inf, True
                if not (data := sock.recv(CHUNK)):
                    return 0
                output.write(data)
                output.flush()
            # A server need not answer all that ssh sends, so allow time for ssh's next ping, which it must.
            elif heard and time.monotonic() - unanswered_since > patience + ALIVE_INTERVAL:
                raise CommandError(
                    f"the server has not answered for {patience} s, as ServerAliveCountMax allows"
                )
    return 1
