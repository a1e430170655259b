"""Run a program as a container's seccomp profile would: `forbid.py SYSCALL ERRNO COMMAND...`."""

import ctypes
import errno
import os
import platform
import sys

from jumpd.capture import seccomp
from jumpd.capture.seccomp import JUMP_IF_EQUAL, LOAD_WORD, RETURN

PR_SET_SECCOMP, MODE_FILTER, RET_ERRNO, RET_ALLOW = 22, 2, 0x50000, 0x7FFF0000

name, error, *command = sys.argv[1:]
number = {"pidfd_getfd": 438, "seccomp": seccomp.ABIS[platform.machine()].seccomp}[name]
seccomp.prctl(seccomp.PR_SET_NO_NEW_PRIVS, 1)
with seccomp.bpf_program(
    (LOAD_WORD, 0, 0, 0),
    (JUMP_IF_EQUAL, 0, 1, number),
    (RETURN, 0, 0, RET_ERRNO | getattr(errno, error)),
    (RETURN, 0, 0, RET_ALLOW),
) as program:
    assert ctypes.CDLL(None).prctl(PR_SET_SECCOMP, ctypes.c_ulong(MODE_FILTER), program) == 0
os.execvp(command[0], command)
