"""Run a program on a kernel that lacks some things, as gVisor does: `bare_kernel.py NAME,... COMMAND...`."""

import ctypes
import errno
import os
import platform
import socket
import sys
import termios

from jumpd.capture import seccomp
from jumpd.capture.seccomp import JUMP_IF_EQUAL, LOAD_WORD, RETURN

PR_SET_SECCOMP, MODE_FILTER, RET_ERRNO, RET_ALLOW = 22, 2, 0x50000, 0x7FFF0000
SOCKET, IOCTL, GETSOCKOPT = {"x86_64": (41, 16, 55), "aarch64": (198, 29, 209)}[platform.machine()]
NETLINK_SOCK_DIAG = 4
# The system call, the values of its arguments by position, and the error that it then gives.
CALLS = {
    "TCP_INFO": (GETSOCKOPT, {1: socket.IPPROTO_TCP, 2: socket.TCP_INFO}, errno.ENOPROTOOPT),
    "TIOCOUTQ": (IOCTL, {1: termios.TIOCOUTQ}, errno.ENOTTY),
    "sock_diag": (SOCKET, {0: socket.AF_NETLINK, 2: NETLINK_SOCK_DIAG}, errno.EPROTONOSUPPORT),
}


def refusal(number, arguments, error):
    """Filter instructions that skip to their own end at the first word of seccomp_data that differs."""
    code = [(RETURN, 0, 0, RET_ERRNO | error)]
    for offset, value in [
        *((16 + 8 * position, value) for position, value in arguments.items()),
        (0, number),
    ]:
        code = [(LOAD_WORD, 0, 0, offset), (JUMP_IF_EQUAL, 0, len(code), value), *code]
    return code


names, *command = sys.argv[1:]
refusals = [instruction for name in names.split(",") for instruction in refusal(*CALLS[name])]
seccomp.prctl(seccomp.PR_SET_NO_NEW_PRIVS, 1)
with seccomp.bpf_program(*refusals, (RETURN, 0, 0, RET_ALLOW)) as program:
    assert ctypes.CDLL(None).prctl(PR_SET_SECCOMP, ctypes.c_ulong(MODE_FILTER), program) == 0
os.execvp(command[0], command)
