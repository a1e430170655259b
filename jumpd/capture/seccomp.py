"""The system calls: a seccomp filter that reports calls to us, and what we may do with the caller.

See seccomp_unotify(2). The numbers are from <linux/seccomp.h>, <linux/filter.h> and <linux/audit.h>.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import select
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple


class Abi(NamedTuple):
    audit_arch: int
    seccomp: int
    connect: int
    getpeername: int
    getsockopt: int
    sendto: int
    recvfrom: int
    recvmsg: int


ABIS = {
    "x86_64": Abi(0xC000003E, 317, 42, 52, 55, 44, 45, 47),
    "aarch64": Abi(0xC00000B7, 277, 203, 205, 209, 206, 207, 212),
}
_PIDFD_OPEN, _PIDFD_GETFD = 434, 438

PR_SET_NAME, PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 15, 36, 38
_SET_MODE_FILTER = 1
_SPEC_ALLOW, _NEW_LISTENER, _WAIT_KILLABLE_RECV = 1 << 2, 1 << 3, 1 << 5
_ALLOW, _USER_NOTIF = 0x7FFF0000, 0x7FC00000
_RECV, _SEND, _ID_VALID, _ADDFD, _SET_FLAGS = 0xC0502100, 0xC0182101, 0x40082102, 0x40182103, 0x40082104
_CONTINUE = _SETFD = _SYNC_WAKE_UP = 1
_NOTIFICATION = struct.Struct("=QI4xi12x6Q")

# Classic BPF. An instruction is (code, instructions to skip if true, to skip if false, operand).
LOAD_WORD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
Instruction = tuple[int, int, int, int]

_libc = ctypes.CDLL(None, use_errno=True)


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _syscall(*arguments: int | bytes) -> int:
    return _checked(_libc.syscall(*(ctypes.c_long(a) if isinstance(a, int) else a for a in arguments)))


def prctl(option: int, value: int | bytes) -> None:
    zero = ctypes.c_ulong(0)
    _checked(
        _libc.prctl(option, ctypes.c_ulong(value) if isinstance(value, int) else value, zero, zero, zero)
    )


def disconnect(sock: socket.socket) -> None:
    """Reset a socket's connection in every process that holds it. Python can't name AF_UNSPEC."""
    _checked(_libc.connect(sock.fileno(), bytes(16), 16))


@contextlib.contextmanager
def bpf_program(*instructions: Instruction) -> Iterator[bytes]:
    """A struct sock_fprog, which is valid inside the block."""
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *one) for one in instructions))
    yield struct.pack("HP", len(instructions), ctypes.addressof(code))


def instructions(abi: Abi, *, names: bool) -> list[Instruction]:
    """Report `connect`, `getpeername` and `getsockopt(SO_ERROR)`. The offsets are of struct seccomp_data.

    For `names`, also report the calls by which a resolver names its server, or learns who has replied.
    """
    report, allow = (RETURN, 0, 0, _USER_NOTIF), (RETURN, 0, 0, _ALLOW)

    def argument(number: int) -> Instruction:
        return LOAD_WORD, 0, 0, 16 + 8 * number

    blocks = {
        abi.connect: [report],
        abi.getpeername: [report],
        abi.getsockopt: [
            *(argument(1), (JUMP_IF_EQUAL, 0, 3, socket.SOL_SOCKET)),
            *(argument(2), (JUMP_IF_EQUAL, 0, 1, socket.SO_ERROR), report, allow),
        ],
    }
    if names:
        sizes = (JUMP_IF_EQUAL, 1, 0, 16), (JUMP_IF_EQUAL, 0, 1, 28)
        blocks[abi.sendto] = [argument(5), *sizes, report, allow]
        blocks[abi.recvfrom] = [argument(4), (JUMP_IF_EQUAL, 1, 0, 0), report, allow]
        blocks[abi.recvmsg] = [report]
    program = [(LOAD_WORD, 0, 0, 4), (JUMP_IF_EQUAL, 1, 0, abi.audit_arch), allow, (LOAD_WORD, 0, 0, 0)]
    for number, block in blocks.items():
        program += [(JUMP_IF_EQUAL, 0, len(block), number), *block]
    return [*program, allow]


def install(abi: Abi, *, names: bool) -> int:
    """Put this process and its descendants under the filter for good. Returns the listener."""
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    flags = _NEW_LISTENER | _SPEC_ALLOW
    with bpf_program(*instructions(abi, names=names)) as program:
        try:
            # From Linux 5.19, a signal can't interrupt a call once we have received it.
            return _syscall(abi.seccomp, _SET_MODE_FILTER, flags | _WAIT_KILLABLE_RECV, program)
        except OSError as error:
            if error.errno != errno.EINVAL:
                raise
            return _syscall(abi.seccomp, _SET_MODE_FILTER, flags, program)


class Call:
    """A system call on a socket, whose thread waits for our answer. The thread may die at any time."""

    def __init__(self, listener: int, notification: bytearray) -> None:
        self._listener = listener
        self._id, self.thread, self.number, *arguments = _NOTIFICATION.unpack(notification)
        self.arguments: list[int] = arguments
        self.fd = self.arguments[0] & 0xFFFFFFFF

    # Answers.

    def proceed(self) -> None:
        """Let the kernel run the call as it was made."""
        self._answer(0, _CONTINUE)

    def finish(self, error: int = 0) -> bool:
        """Return 0 or this errno, without running the call. False if the thread no longer waits."""
        return self._answer(-error, 0)

    def return_count(self, count: int) -> None:
        self._answer(0, 0, count)

    def _answer(self, error: int, flags: int, value: int = 0) -> bool:
        try:
            fcntl.ioctl(self._listener, _SEND, struct.pack("=QqiI", self._id, value, error, flags))
        except OSError:
            return False
        return True

    def check_waiting(self) -> None:
        """Raises FileNotFoundError if the call is over, when its thread's id may be another's."""
        fcntl.ioctl(self._listener, _ID_VALID, struct.pack("=Q", self._id))

    # The caller's memory.

    def read(self, address: int, size: int) -> bytes:
        memory = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(memory, size, _untagged(address))
        finally:
            os.close(memory)

    def give(self, value: bytes, address: int, size_address: int) -> None:
        """Fill in a buffer and its socklen_t, as the kernel would."""
        room = int.from_bytes(self.read(size_address, 4), "little")
        self.write((address, value[:room]), (size_address, struct.pack("I", len(value))))

    def write(self, *pieces: tuple[int, bytes]) -> None:
        memory = os.open(f"/proc/{self.thread}/mem", os.O_WRONLY)
        try:
            self.check_waiting()
            for address, value in pieces:
                os.pwrite(memory, value, _untagged(address))
        finally:
            os.close(memory)

    # The caller's socket.

    def inode(self) -> int:
        return os.stat(f"/proc/{self.thread}/fd/{self.fd}").st_ino

    def protocol(self) -> str:
        """The kernel's name for it, such as TCP, TCPv6, MPTCP or UDP."""
        return os.getxattr(f"/proc/{self.thread}/fd/{self.fd}", "system.sockprotoname").rstrip(b"\0").decode()

    def flags(self) -> int:
        return int(self._fields(f"fdinfo/{self.fd}")["flags"], 8)

    def borrow(self) -> socket.socket:
        """A copy of the socket. Containers often forbid this."""
        process = _syscall(_PIDFD_OPEN, self.process()[0], 0)
        try:
            sock = socket.socket(fileno=_syscall(_PIDFD_GETFD, process, self.fd, 0))
        finally:
            os.close(process)
        with contextlib.ExitStack() as undo:
            undo.callback(sock.close)
            if os.fstat(sock.fileno()).st_ino != self.inode():
                raise OSError(errno.EBADF, "the thread does not share its process's descriptors")
            self.check_waiting()
            undo.pop_all()
        return sock

    def replace(self, sock: socket.socket, flags: int) -> None:
        """Put `sock` in the place of the caller's socket, with the old one's flags."""
        os.set_blocking(sock.fileno(), not flags & os.O_NONBLOCK)
        request = struct.pack("=QIIII", self._id, _SETFD, sock.fileno(), self.fd, flags & os.O_CLOEXEC)
        fcntl.ioctl(self._listener, _ADDFD, request)

    def in_epoll(self) -> bool:
        """Is the socket in an epoll set?"""
        entry = f" ino:{self.inode():x} "
        for fd in os.listdir(f"/proc/{self.thread}/fd"):
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{self.thread}/fd/{fd}") == "anon_inode:[eventpoll]":
                    with open(f"/proc/{self.thread}/fdinfo/{fd}") as registrations:
                        if entry in registrations.read():
                            return True
        return False

    # The caller.

    def process(self) -> tuple[int, str]:
        """Its id and name. A thread may have a name of its own."""
        pid = int(self._fields("status")["Tgid"])
        with open(f"/proc/{pid}/comm", errors="replace") as name:
            return pid, name.read().removesuffix("\n")

    def has_signal(self) -> bool:
        status = self._fields("status")
        return bool((int(status["SigPnd"], 16) | int(status["ShdPnd"], 16)) & ~int(status["SigBlk"], 16))

    def shares_our_network(self) -> bool:
        return os.path.samefile(f"/proc/{self.thread}/ns/net", "/proc/self/ns/net")

    def _fields(self, name: str) -> dict[str, str]:
        with open(f"/proc/{self.thread}/{name}", errors="replace") as file:
            return {key: value for key, _, value in (line.partition(":") for line in file)}


def _untagged(address: int) -> int:
    """On arm64 a pointer's top byte may hold a tag."""
    return address & (1 << 56) - 1


class Notifications:
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self._poll = select.poll()
        self._poll.register(fd, select.POLLIN)
        with contextlib.suppress(OSError):  # From Linux 6.6, the caller hands its core straight to us.
            fcntl.ioctl(fd, _SET_FLAGS, _SYNC_WAKE_UP)

    def receive(self, timeout: float = 0) -> Call | None:
        """The ioctl ignores O_NONBLOCK, and would wait for ever on a listener that has only hung up."""
        if not any(events & select.POLLIN for _, events in self._poll.poll(timeout * 1000)):
            return None
        notification = bytearray(_NOTIFICATION.size)
        try:
            fcntl.ioctl(self.fd, _RECV, notification)
        except (FileNotFoundError, InterruptedError):
            return None
        return Call(self.fd, notification)
