"""Frames channel data directly, past asyncssh's own packet code.

asyncssh spends some fifty calls and a dozen copies on each packet, several times what
the cipher costs. The two functions below frame channel data in the plainest case only: logged
in, AES-GCM, no key exchange due. The cipher, its keys and its nonces stay asyncssh's, and every
other packet, or any that is at all wrong, goes through asyncssh as usual.
"""

import os
import struct
import time
from typing import Any

from asyncssh import encryption
from asyncssh.constants import MSG_CHANNEL_DATA

from jumpd.ssh.internals import is_open

# A data packet's padding length, kind, channel and data length.
_DATA_HEAD = struct.Struct(">BBII")
_GCM_BLOCK = _GCM_TAG = 16
_MIN_PADDING = 4  # RFC 4253, section 6.


def send_data(chan: Any, pieces: list[memoryview], size: int) -> None:
    """Send `size` bytes on a channel, as `chan.write` would."""
    if not _may_frame(chan, size):
        chan.write(b"".join(pieces))
        return
    conn = chan._conn
    padding = _MIN_PADDING + -(_DATA_HEAD.size + size + _MIN_PADDING) % _GCM_BLOCK
    packet = b"".join(
        (_DATA_HEAD.pack(padding, MSG_CHANNEL_DATA, chan._send_chan, size), *pieces, os.urandom(padding))
    )
    sealed, tag = conn._send_encryption.encrypt_packet(conn._send_seq, len(packet).to_bytes(4), packet)
    conn._send_seq = (conn._send_seq + 1) & 0xFFFFFFFF
    conn._rekey_bytes_sent += len(packet)
    chan._send_window -= size
    conn._send(sealed)
    conn._send(tag)


def _may_frame(chan: Any, size: int) -> bool:
    if chan._send_state != "open" or chan._send_buf:
        return False
    conn = chan._conn
    return (
        0 < size <= min(chan._send_window, chan._send_pktsize)
        and conn._kex_complete
        and type(conn._send_encryption) is encryption.GCMEncryption
        and not (conn._compressor or _rekey_due(conn))
    )


def _rekey_due(conn: Any) -> bool:
    timed_out = conn._rekey_seconds and time.monotonic() >= conn._rekey_time
    return bool(timed_out or conn._rekey_bytes_sent >= conn._rekey_bytes)


def feed(conn: Any, data: bytes) -> bytes:
    """Process a read. Returns the start of a packet that is not whole yet, to be fed again with the rest."""
    start, total = 0, len(data)
    while start < total and is_open(conn):
        if not (conn._auth_final and type(conn._recv_encryption) is encryption.GCMEncryption):
            end = total
        elif conn._packet or conn._inpbuf:
            # asyncssh has the start of a packet. Give it just the rest, so that it ends up with nothing.
            whole = 4 + conn._pktlen + _GCM_TAG if conn._packet else _GCM_BLOCK
            missing = whole - len(conn._packet) - len(conn._inpbuf)
            end = start + missing if missing > 0 else total
        else:
            # Under AES-GCM a packet's length is in the clear.
            length = int.from_bytes(data[start : start + 4])
            end = start + 4 + length + _GCM_TAG
            if end > total and length <= conn._max_recv_pktlen:
                return data[start:]
            if _GCM_BLOCK <= length <= conn._max_recv_pktlen and _take_data(conn, data, start, end):
                start = end
                continue
        conn.data_received(data[start:end])
        start = end
    return b""


def _take_data(conn: Any, data: bytes, start: int, end: int) -> bool:
    if conn._recv_handler != conn._recv_pkthdr or conn._decompressor or not conn._auth_complete:
        return False
    cipher = conn._recv_encryption._cipher
    nonce = cipher._iv
    packet = cipher.verify_and_decrypt(data[start : start + 4], data[start + 4 : end], b"")
    if packet:
        padding, kind, number, size = _DATA_HEAD.unpack_from(packet)
        chan = conn._channels.get(number)
        whole = kind == MSG_CHANNEL_DATA and 0 < size == len(packet) - _DATA_HEAD.size - padding
        if (
            whole
            and padding >= _MIN_PADDING
            and chan
            and chan._recv_state == "open"
            and size <= chan._recv_window
        ):
            conn._recv_seq = (conn._recv_seq + 1) & 0xFFFFFFFF
            chan._accept_data(packet[_DATA_HEAD.size : -padding])
            return True
    cipher._iv = nonce  # asyncssh reads the same packet again, and judges it.
    return False
