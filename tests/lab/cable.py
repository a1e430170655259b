"""Point-to-point cables between namespaces. None uses ARP, so a fault never shows as a failure of that."""

import fcntl
import os
import struct
import subprocess
import sys
from pathlib import Path

# Without ARP a device addresses frames to its own MAC, so both ends must have the same one.
_VETH = "address 02:00:00:00:00:01"

TUNSETIFF, TUNSETOFFLOAD = 0x400454CA, 0x400454D0
IFF_TUN, IFF_NO_PI, IFF_VNET_HDR = 0x1, 0x1000, 0x4000
TUN_F_CSUM, TUN_F_TSO4 = 0x1, 0x2


def join(left, left_name, right, right_name, delay_ms=0):
    """Make a device in each namespace, with `delay_ms` as the round trip. Each has yet to be set `up`."""
    if not delay_ms:
        left.ip(f"link add {left_name} {_VETH} type veth peer name {right_name} {_VETH} netns {right.pid}")
        return None
    fds = [left.inside(lambda: _open_tun(left_name)), right.inside(lambda: _open_tun(right_name))]
    script = Path(__file__).with_name("delay.py")
    line = left.spawn(
        [sys.executable, "-IS", script, *fds, delay_ms / 2000], pass_fds=fds, stdin=subprocess.PIPE
    )
    for fd in fds:
        os.close(fd)
    return line


def up(name):
    """The `ip` command that readies one end. The long queue holds a burst while a delay line is busy."""
    return f"link set {name} arp off txqueuelen 10000 up"


def _open_tun(name):
    """Segmentation offload moves 64 KiB at a time, yet keeps the ordinary MTU that a slow link needs."""
    fd = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(fd, TUNSETIFF, struct.pack("16sH22x", name.encode(), IFF_TUN | IFF_NO_PI | IFF_VNET_HDR))
    fcntl.ioctl(fd, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4)
    return fd
