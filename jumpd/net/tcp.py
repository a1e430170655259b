"""Socket options and the kernel's counters. The helper ships this, so it suits Python 3.6.

The counters are Linux's. Where they are missing they read as None, and plain TCP keepalive stands in.
"""

import contextlib
import fcntl
import socket
import struct
import sys
import termios
from typing import Dict, Optional

from jumpd.core.tcpwatch import TcpSample

LINUX = sys.platform.startswith("linux")
TCP_RTO_MAX_MS = 44  # Linux 6.15
NEVER_MS = 7 * 86400 * 1000
MAX_KEEPALIVES = 127
# For this long after a cut, a peer that comes back is told of it.
TELL_WITHIN = 300.0
# A bastion gets this long to pass on what it has acknowledged, since its sshd drops the rest at our close.
PASSED_ON_WITHIN = 2.0
_TCP_ESTABLISHED, _TCP_CLOSE = b"\x01", b"\x07"


def set_option(sock: socket.socket, name: str, value: int) -> bool:
    """Set a TCP option where this system has it."""
    if name == "TCP_KEEPIDLE" and not hasattr(socket, name):
        name = "TCP_KEEPALIVE"  # Its name on macOS.
    number = TCP_RTO_MAX_MS if name == "TCP_RTO_MAX_MS" and LINUX else getattr(socket, name, None)
    if number is None:
        return False
    try:
        sock.setsockopt(socket.IPPROTO_TCP, number, value)
    except OSError:
        return False
    return True


def retry_promptly(sock: socket.socket, patience: float) -> None:
    """Cap TCP's back-off, so that an outage's silence ends soon after the outage does.

    The kernel gives up after 15 retries, which the cap would bring to 15 s. A huge user timeout
    lifts that for data. For window probes nothing does, so 15 of them must outlast `patience`.
    """
    if set_option(sock, "TCP_USER_TIMEOUT", NEVER_MS):
        set_option(sock, "TCP_RTO_MAX_MS", int(min(max(1000, 80 * patience), 120000)))


def keep_alive(sock: socket.socket, dead_after: float, patience: float) -> None:
    """Make an idle socket ask for answers, so that TcpWatch has something to count.

    Where the counters can't be read, TcpWatch gives no verdict, so the kernel has to give up by itself.
    """
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    blind = sample(sock) is None or unacknowledged(sock) is None
    gap = int(min(max(1, dead_after // 20, blind * (patience // MAX_KEEPALIVES + 1)), 3600))
    set_option(sock, "TCP_KEEPIDLE", gap)
    set_option(sock, "TCP_KEEPINTVL", gap)
    if blind:
        set_option(sock, "TCP_KEEPCNT", min(max(2, int(patience / gap)), MAX_KEEPALIVES))
    else:
        set_option(sock, "TCP_KEEPCNT", MAX_KEEPALIVES)
        retry_promptly(sock, patience)


def _tcp_info(sock: socket.socket, size: int) -> Optional[bytes]:
    """The start of struct tcp_info. gVisor and WSL 1 refuse it, or fill in too little."""
    try:
        info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, size) if LINUX else b""
    except OSError:
        return None
    return info if len(info) == size else None


def round_trip(sock: socket.socket) -> float:
    info = _tcp_info(sock, 72)
    return float(struct.unpack_from("I", info, 68)[0]) / 1e6 if info else 0.0


def delivered(sock: socket.socket) -> int:
    info = _tcp_info(sock, 128)  # Linux 4.1
    return int(struct.unpack_from("Q", info, 120)[0]) if info else 0


def never_heard(sock: socket.socket) -> bool:
    """It has sent segments, and none has come back."""
    info = _tcp_info(sock, 144)  # Linux 4.2
    sent, received = struct.unpack_from("II", info, 136) if info else (0, 0)
    return bool(sent and not received)


def sample(sock: socket.socket) -> Optional[TcpSample]:
    info = _tcp_info(sock, 60)
    if info is None:
        return None
    since_data, since_ack = struct.unpack_from("II", info, 52)
    return TcpSample(info[2] + info[3], min(since_data, since_ack) / 1000, info[2])


def unacknowledged(sock: socket.socket) -> Optional[int]:
    """Bytes that the kernel has taken from us and the peer has not confirmed."""
    try:
        return int(struct.unpack("i", fcntl.ioctl(sock, termios.TIOCOUTQ, bytes(4)))[0]) if LINUX else None
    except OSError:
        return None


def reset_on_close(sock: socket.socket, wanted: bool = True) -> None:
    """The kernel ends a killed process's sockets with a FIN, which would make half a stream look whole."""
    with contextlib.suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", wanted, 0))


def send_eof(sock: socket.socket) -> None:
    """Half-close. What was sent is now whole, so a close must deliver it and not reset the connection.

    The order matters: macOS sets no option on a socket that is shut in both directions.
    """
    reset_on_close(sock, False)
    sock.shutdown(socket.SHUT_WR)


def reset(sock: socket.socket) -> None:
    reset_on_close(sock)
    sock.close()


def close_reliably(sock: socket.socket) -> None:
    """Close with a FIN, which the kernel sends again until the peer has it, also after we have exited."""
    reset_on_close(sock, False)
    set_option(sock, "TCP_USER_TIMEOUT", int(TELL_WITHIN * 1000))
    with contextlib.suppress(OSError):
        for _ in range(64):  # Unread input would turn the FIN into a reset.
            if not sock.recv(1 << 18):
                break
    sock.close()


class Resets:
    """Resets for peers that are out of reach.

    TCP sends a reset only once, so one sent into an outage leaves the peer holding its locks. Each socket
    is kept until its keepalives are answered again, and is reset then. One without `reset_on_close` has
    written a whole stream, and first gets to deliver that.
    """

    def __init__(self) -> None:
        self.waiting: Dict[socket.socket, float] = {}

    def add(self, sock: socket.socket, now: float) -> None:
        if out_of_reach(sock):
            self.waiting[sock] = now + TELL_WITHIN
        else:
            reset(sock)

    def sweep(self, now: float) -> None:
        for sock, until in list(self.waiting.items()):
            is_whole = _is_open(sock) and not sock.getsockopt(socket.SOL_SOCKET, socket.SO_LINGER)
            is_delivering = is_whole and unacknowledged(sock)
            if not (out_of_reach(sock) or is_delivering):
                until = self.waiting[sock] = min(until, now + PASSED_ON_WITHIN * is_whole)
            if now >= until:
                del self.waiting[sock]
                # A target that has had our FIN can learn only from a reset that its answer was lost.
                lacks_fin = is_whole and not is_delivering and _tcp_info(sock, 1) == _TCP_ESTABLISHED
                close_reliably(sock) if lacks_fin else reset(sock)


def _is_open(sock: socket.socket) -> bool:
    return _tcp_info(sock, 1) not in (None, _TCP_CLOSE)


def out_of_reach(sock: socket.socket) -> bool:
    counters = sample(sock)
    return bool(_is_open(sock) and counters and counters.unanswered and counters.silence >= 1)
