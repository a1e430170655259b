"""UpdateHostKeys: after a login a server lists its host keys, and proves that it holds the new ones.

The messages are in OpenSSH's PROTOCOL, section 2.5. asyncssh's own handler can't be used, since it
compares the list with known_hosts as asyncssh would have read it.
"""

import asyncio
import contextlib
from collections.abc import Sequence
from typing import Any

from asyncssh.constants import MSG_REQUEST_SUCCESS
from asyncssh.packet import SSHPacket, String

from jumpd.report.log import warn_once
from jumpd.ssh import internals, keys
from jumpd.ssh.hop import Hop
from jumpd.ssh.known_hosts import HostKeyJudge

MAX_KEYS = 16
PROOF_TIMEOUT = 60.0
_PROVE = b"hostkeys-prove-00@openssh.com"


def follow_rotation(conn: Any, hop: Hop, judge: HostKeyJudge, algorithms: Sequence[str]) -> None:
    """`algorithms` are the host key algorithms that are allowed."""
    heard = False

    def announced(packet: SSHPacket) -> None:
        nonlocal heard
        conn._report_global_response(False)
        if judge.may_rotate and not heard:
            heard = True
            conn.create_task(rotate(packet))

    async def rotate(packet: SSHPacket) -> None:
        # An exception that left this task would close the connection.
        try:
            listed = [blob for blob in _strings(packet) if _usable(blob, algorithms)]
            if new := judge.strangers_among(listed):
                async with asyncio.timeout(PROOF_TIMEOUT):
                    unproven = await _unproven(conn, new)
                listed = [blob for blob in listed if blob not in unproven]
        except (ValueError, TimeoutError) as error:
            if internals.is_open(conn):
                why = str(error) or f"no proof came within {PROOF_TIMEOUT:.0f} s"
                warn_once("host_keys_unproven", f"the host keys that {hop} announced are not learnt: {why}")
        else:
            await asyncio.to_thread(judge.rotate, listed)

    conn._process_hostkeys_00_at_openssh_dot_com_global_request = announced


def _strings(packet: SSHPacket) -> list[bytes]:
    found: list[bytes] = []
    while packet:
        if len(found) == MAX_KEYS:
            raise ValueError(f"there are over {MAX_KEYS}")
        found.append(packet.get_string())
    return found


def _usable(blob: bytes, algorithms: Sequence[str]) -> bool:
    kind = keys.kind(blob)
    allowed = kind in algorithms or (kind == "ssh-rsa" and any(one.startswith("rsa-") for one in algorithms))
    with contextlib.suppress(ValueError):
        return allowed and not kind.endswith(internals.CERTIFICATE) and bool(internals.decode_key(blob))
    return False


async def _unproven(conn: Any, blobs: Sequence[bytes]) -> list[bytes]:
    """The keys whose proof rests on SHA-1, which ssh passes over too. A false proof raises ValueError."""
    kind, reply = await conn._make_global_request(_PROVE, *map(String, blobs))
    if kind != MSG_REQUEST_SUCCESS or len(proofs := _strings(reply)) != len(blobs):
        raise ValueError("it would not prove that it holds them")
    for blob, proof in zip(blobs, proofs, strict=True):
        if not internals.decode_key(blob).verify(
            String(_PROVE) + String(conn._session_id) + String(blob), proof
        ):
            raise ValueError(f"its proof for {keys.fingerprint(blob)} is false")
    return [blob for blob, proof in zip(blobs, proofs, strict=True) if keys.kind(proof) == "ssh-rsa"]
