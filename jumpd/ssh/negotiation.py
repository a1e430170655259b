"""The algorithms that jumpd's SSH listener offers, fitted to each client.

The client's order decides (RFC 4253, 7.1), and OpenSSH lists slower ciphers ahead of AES-GCM. One offer
for all would either slow it down or shut out the clients that lack AES-GCM. So the listener holds its
KEXINIT back until it has seen the client's.
"""

import asyncio
from dataclasses import asdict, replace
from typing import Any

from jumpd.ssh import internals
from jumpd.ssh.algorithms import KEYWORDS, disagreement
from jumpd.ssh.handshake import Handshake, Proposal

# The fastest first.
CIPHER_TIERS = (
    ("aes128-gcm@openssh.com", "aes256-gcm@openssh.com"),
    ("aes128-ctr", "aes192-ctr", "aes256-ctr"),
    ("chacha20-poly1305@openssh.com",),
)
_CURVES = ("curve25519", "mlkem", "ecdh-sha2-nistp")
# A client may itself be waiting for our KEXINIT. It then gets the whole offer.
CLIENT_GOES_FIRST_WITHIN = 0.25


def full_offer(host_key_algorithms: tuple[str, ...]) -> Proposal:
    """No CBC and no SHA-1. A stranger chooses the exchange, so none may cost us much."""
    groups = ("diffie-hellman-group14-sha256", "diffie-hellman-group16-sha512")
    kex = [
        name for name in internals.supported("kexalgorithms") if name.startswith(_CURVES) or name in groups
    ]
    macs = [name for name in internals.supported("macs") if name.startswith(("hmac-sha2-", "umac-128"))]
    return Proposal(
        kexalgorithms=tuple(sorted(kex, key=lambda name: not name.startswith("curve25519"))),
        hostkeyalgorithms=host_key_algorithms,
        ciphers=sum(CIPHER_TIERS, ()),
        macs=tuple(name for name in macs if "96" not in name),
        compression=("none",),
    )


def fitted(offer: Proposal, client: Proposal) -> Proposal:
    if disagreement(client, offer):
        return offer  # The client's own error then lists all that it could have had.
    # Dropbear sends its first exchange packet on a guess, which is right only if both sides list the same
    # exchange first. asyncssh takes it for right whenever that exchange is chosen, so make the two agree.
    chosen = next(name for name in client.kexalgorithms if name in offer.kexalgorithms)
    return replace(
        offer,
        kexalgorithms=tuple(sorted(offer.kexalgorithms, key=lambda name: name != chosen)),
        ciphers=next(tier for tier in CIPHER_TIERS if set(tier) & set(client.ciphers)),
    )


class Negotiation:
    """The first key exchange of one client's connection."""

    def __init__(self, conn: Any, offer: Proposal) -> None:
        self._conn, self._offer = conn, offer
        self._timer: asyncio.TimerHandle | None = None
        self._client: Proposal | None = None
        handshake = Handshake()
        handshake.on_proposal = self._client_proposed
        handshake.watch(conn)
        conn._send_kexinit = self._hold_back

    def _hold_back(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(CLIENT_GOES_FIRST_WITHIN, self._send, self._offer)

    def _client_proposed(self, client: Proposal) -> None:
        self._client = client
        Handshake.stop(self._conn)
        self._send(fitted(self._offer, client))

    def _send(self, offer: Proposal) -> None:
        conn, timer, self._timer = self._conn, self._timer, None
        if timer and internals.is_open(conn):
            timer.cancel()
            del conn._send_kexinit
            conn._kex_algs = [name.encode() for name in offer.kexalgorithms]
            conn._enc_algs = [name.encode() for name in offer.ciphers]
            conn._send_kexinit()

    def failure(self) -> str | None:
        """Both offers, if they have nothing in common under some keyword."""
        if self._client is None or not (keyword := disagreement(self._client, self._offer)):
            return None
        theirs, ours = (", ".join(asdict(one)[keyword]) for one in (self._client, self._offer))
        software = self._conn.get_extra_info("client_version", "")
        return f"no common {KEYWORDS[keyword]}: {software:.100} offers {theirs:.900}; jumpd offers {ours}"
