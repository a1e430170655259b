"""For a host that jumpd can't carry: do what ssh would have done, on stdin and stdout."""

import contextlib
import os
import signal
import socket
import sys
import threading

from jumpd.cli.own_way import OwnWay
from jumpd.control.client import rights
from jumpd.control.errors import CommandError
from jumpd.control.own_way import AS_HOP, MARK

_FAMILIES = {"inet": socket.AF_INET, "inet6": socket.AF_INET6}


def step_aside(own: OwnWay, *, fdpass: bool) -> int:
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and a program would inherit that.
        signal.signal(number, signal.SIG_DFL)
    if command := own.shell_command():
        if fdpass and own.jump:
            return _pass_command(command)
        _become(command, MARK if own.jump else AS_HOP)
    sock = _connect(own)
    if fdpass:
        return _pass(sock)
    threading.Thread(target=_send, args=(sock,), daemon=True).start()
    with contextlib.suppress(OSError), open(1, "wb", closefd=False) as output:
        while data := sock.recv(1 << 18):
            output.write(data)
            output.flush()
        return 0
    return 1


def _become(command: str, mark: str) -> None:
    shell = os.environ.get("SHELL") or "/bin/sh"
    try:
        os.execvpe(shell, [shell, "-c", "exec " + command], {**os.environ, mark: "1"})
    except OSError as error:
        raise CommandError(f"can't run {shell}: {error.strerror}; check SHELL") from None


def _pass(sock: socket.socket) -> int:
    socket.socket(fileno=os.dup(1)).sendmsg([b"\0"], rights((sock.fileno(),)))
    return 0


def _pass_command(command: str) -> int:
    """ssh ignores ProxyUseFdpass for a ProxyJump, but it now waits for a socket from us."""
    for_ssh, for_command = socket.socketpair()
    if os.fork() == 0:
        for fd in (0, 1):
            os.dup2(for_command.fileno(), fd)
        _become(command, MARK)
    return _pass(for_ssh)


def _connect(own: OwnWay) -> socket.socket:
    """A direct connection, with AddressFamily, BindAddress and BindInterface. ssh keeps the deadline."""
    settings, problem = own.settings, None
    try:
        family = _FAMILIES.get(settings.get("addressfamily", ""), socket.AF_UNSPEC)
        for found, kind, _, _, address in socket.getaddrinfo(own.host, own.port, family, socket.SOCK_STREAM):
            sock = socket.socket(found, kind)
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
    except OSError as error:
        problem = error
    raise CommandError(f"can't connect to {own.host} port {own.port}: {problem and problem.strerror}")


def _bind_interface(sock: socket.socket, name: str) -> None:
    if sys.platform != "linux":
        raise CommandError("jumpd can't honour BindInterface here; use BindAddress instead")
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, os.fsencode(name))


def _send(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):
        while data := os.read(0, 1 << 18):
            sock.sendall(data)
        sock.shutdown(socket.SHUT_WR)
