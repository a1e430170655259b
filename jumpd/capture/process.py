"""The supervisor as a process: it starts the command, and stays until the last descendant has ended.

A process under the filter can't connect at all once the listener has closed, so the listener belongs
neither to `jumpd run` nor to the daemon. The supervisor is the command's parent and adopts its orphans,
because Yama, as on Ubuntu, lets a process read the memory of its descendants only.
"""

import asyncio
import contextlib
import errno
import os
import platform
import resource
import signal
import socket
import sys
from collections.abc import Callable
from typing import NoReturn

from jumpd.capture import rendezvous, seccomp, sockaddr
from jumpd.capture.orders import Orders
from jumpd.capture.seccomp import Abi, Notifications
from jumpd.capture.supervisor import Supervisor
from jumpd.control import messages
from jumpd.core.address import Address

TRIAL_WITHIN = 10.0
_TRIAL = Address("127.0.0.1", 9)


class CannotCapture(Exception):
    """Why capture can't work here."""


def this_abi() -> Abi:
    if sys.platform != "linux":
        raise CannotCapture("it needs Linux")
    if platform.machine() not in seccomp.ABIS or sys.maxsize < 1 << 32:
        raise CannotCapture("it needs a 64-bit Python on x86-64 or arm64")
    return seccomp.ABIS[platform.machine()]


def start(orders: Orders, execute: Callable[[], NoReturn]) -> tuple[int, socket.socket]:
    """Fork the supervisor, whose child calls `execute` under the filter. Call this before any thread.

    Returns the supervisor's id, and a socket for its messages, each followed by a SIGCHLD. The first is
    `unavailable` (text), `not_run` (errno) or `started` (pid). Then come any `warning` (text),
    and `ended` (status).
    """
    abi, parent = this_abi(), os.getpid()
    # If the supervisor is killed, the command becomes our child, and we can still wait for it.
    seccomp.prctl(seccomp.PR_SET_CHILD_SUBREAPER, 1)
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    if pid := os.fork():
        theirs.close()
        return pid, ours

    def report(kind: str, value: object) -> None:
        with contextlib.suppress(OSError):
            theirs.send(messages.encode({"kind": kind, "value": str(value)}), socket.MSG_DONTWAIT)
            if os.getppid() == parent:
                os.kill(parent, signal.SIGCHLD)

    try:
        seccomp.prctl(seccomp.PR_SET_CHILD_SUBREAPER, 1)
        command, listener = _start_command(abi, execute, names=orders.selection.has_names)
        _detach(keep={theirs.fileno(), listener.fd})
        report("started", command)
        asyncio.run(_serve(listener, abi, orders, command, report))
    except CannotCapture as error:
        report("unavailable", error)
    except OSError as error:
        report("not_run", error.errno)
    finally:
        os._exit(0)


def _start_command(abi: Abi, execute: Callable[[], NoReturn], *, names: bool) -> tuple[int, Notifications]:
    ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    if not (pid := os.fork()):
        try:
            ours.close()
            _become_command(abi, theirs, execute, names=names)
        finally:
            os._exit(126)
    theirs.close()
    with ours:
        try:
            error, descriptors, _, _ = socket.recv_fds(ours, 16, 1)
            if not descriptors:
                raise CannotCapture(_why_no_filter(int(error or errno.EPERM)))
            listener = Notifications(descriptors[0])
            _try_out(listener)
            ours.send(b"go")
            # The socket closes at exec.
            if error := ours.recv(16):
                raise OSError(int(error), "the command did not start")
        except BaseException:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
            raise
    return pid, listener


def _become_command(
    abi: Abi, supervisor: socket.socket, execute: Callable[[], NoReturn], *, names: bool
) -> None:
    try:
        listener = seccomp.install(abi, names=names)
        socket.send_fds(supervisor, [b"0"], [listener])
        os.close(listener)
        with socket.socket() as sock:
            sock.connect_ex(_TRIAL)
        if supervisor.recv(16):
            execute()
    except OSError as error:
        supervisor.send(b"%d" % (error.errno or errno.EINVAL))


def _why_no_filter(number: int) -> str:
    if number == errno.EBUSY and "microsoft" in platform.release().lower():
        return "WSL's mirrored networking, or another capture, watches this process; set networkingMode=nat"
    if number == errno.EBUSY:
        return "this process is under another capture already, or under a sandbox that works the same way"
    if number == errno.EINVAL:
        return "it needs seccomp's user notification, from Linux 5.9"
    return f"seccomp filters are not allowed ({os.strerror(number)})"


def _try_out(listener: Notifications) -> None:
    """Do to the child's trial `connect` all that a real one needs, so that any lack shows now."""
    step = "the filter's reports don't arrive"
    try:
        if (call := listener.receive(TRIAL_WITHIN)) is None:
            raise TimeoutError(errno.ETIMEDOUT, os.strerror(errno.ETIMEDOUT))
        step = "a child's memory and sockets can't be read in /proc"
        if sockaddr.parse(call.read(call.arguments[1], 16)) != _TRIAL or call.protocol() != "TCP":
            raise OSError(errno.ESRCH, "it shows another process")
        step = "a TCP connection on loopback can't be made"
        with socket.socket() as sock, contextlib.closing(rendezvous.Rendezvous(sock)) as opening:
            rendezvous.complete(opening.ours, opening.reservation)
            sock.settimeout(TRIAL_WITHIN)
            sock.send(b"!")
            step = "a child's socket can't be replaced, which needs Linux 5.9"
            call.replace(sock, os.O_CLOEXEC)
        call.finish()
    except OSError as error:
        raise CannotCapture(f"{step} ({error.strerror or error})") from None


def _detach(keep: set[int]) -> None:
    """Hold nothing that anyone waits on: no terminal, pipe, folder or connection to the daemon."""
    os.setsid()
    os.chdir("/")
    seccomp.prctl(seccomp.PR_SET_NAME, b"jumpd-capture")
    null = os.open(os.devnull, os.O_RDWR)
    # Objects from before the fork still own these numbers, so they are covered over and not closed.
    for fd in {int(name) for name in os.listdir("/proc/self/fd")} - keep - {null}:
        os.dup2(null, fd)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))


async def _serve(
    listener: Notifications, abi: Abi, orders: Orders, command: int, report: Callable[[str, object], None]
) -> None:
    loop, alone = asyncio.get_running_loop(), asyncio.Event()
    supervisor = Supervisor(abi, orders, lambda text: report("warning", text))

    def receive() -> None:
        if call := listener.receive():
            supervisor.handle(call)

    def reap() -> None:
        try:
            while (child := os.waitpid(-1, os.WNOHANG))[0]:
                if child[0] == command:
                    report("ended", os.waitstatus_to_exitcode(child[1]))
        except ChildProcessError:
            alone.set()

    loop.set_exception_handler(
        lambda _, context: report(
            "warning", f"capture hit a bug ({context.get('exception')!r}); please report it"
        )
    )
    loop.add_reader(listener.fd, receive)
    loop.add_signal_handler(signal.SIGCHLD, reap)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGCHLD])
    reap()
    await alone.wait()
