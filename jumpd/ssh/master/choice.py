"""Whether ssh must log in. That is settled before any credential is refused."""

import asyncio
import contextlib
import os
import subprocess
from collections.abc import Mapping

from jumpd.config.files import stamp
from jumpd.core.causes import Cause, Failure
from jumpd.openssh.query import find_program
from jumpd.ssh import algorithms, internals
from jumpd.ssh.credentials import Credentials
from jumpd.ssh.handshake import Handshake, Proposal
from jumpd.ssh.hop import Hop
from jumpd.ssh.known_hosts import HostKeyJudge

KERBEROS, ONLY_KERBEROS = "it takes your Kerberos ticket", "it takes only Kerberos"
KLIST_WITHIN = 2.0


class NeedsSsh(Failure):
    """The server's offer has shown that only ssh can log in."""

    def __init__(self, hop: Hop, reason: str) -> None:
        super().__init__(Cause.BASTION_UNREACHABLE, f"Only ssh can log in to {hop}, since {reason}.")
        self.reason = reason


def from_settings(hop: Hop, found: Credentials, judge: HostKeyJudge) -> str:
    """The reason that is known before any connection, if there is one."""
    if hop.login.ssh_only:
        return f"ssh_config sets {hop.login.ssh_only[0][0]}"
    if hop.login.gssapi and not hop.login.methods:
        return "ssh_config allows only Kerberos"
    if hop.host_keys.in_dns and not judge.knows_host:
        return "ssh_config sets VerifyHostKeyDNS, and the host's key is not on file"
    for keyword, names in hop.algorithms:
        if not set(names) & set(internals.supported(keyword)):
            return f"jumpd has none of the {algorithms.KEYWORDS[keyword]} that ssh_config allows"
    return found.needs_ssh


def from_offer(hop: Hop, heard: Handshake, ours: Proposal, *, has_ticket: bool) -> str:
    """The reason that the server's algorithms or ways to log in give, if there is one."""
    if heard.proposal and (keyword := algorithms.disagreement(ours, heard.proposal)):
        allowed = dict(hop.algorithms).get(keyword, ())
        shared = [name for name in getattr(heard.proposal, keyword) if name in allowed]
        return f"it needs {shared[0]}, which jumpd lacks" if shared else ""
    if hop.login.gssapi and heard.methods and "gssapi-with-mic" in heard.methods:
        # Many servers offer Kerberos to all, and many clients ask for it with no ticket.
        return ONLY_KERBEROS if not set(heard.methods) & set(hop.login.methods) else KERBEROS * has_ticket
    return ""


async def ticket(env: Mapping[str, str]) -> bytes:
    """Stands for the caller's Kerberos tickets, and changes with `kinit`. Empty if there is none."""
    return await asyncio.to_thread(_ticket, env)


def _ticket(env: Mapping[str, str]) -> bytes:
    if klist := find_program("klist", env):
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            for options in (["-s"], []):
                listed = subprocess.run(
                    [klist, *options],
                    env=env,
                    input=b"",
                    capture_output=True,
                    timeout=KLIST_WITHIN,
                    check=True,
                )
            return b"ticket" + listed.stdout
        return b""
    cache = env.get("KRB5CCNAME", f"/tmp/krb5cc_{os.geteuid()}").removeprefix("FILE:")
    return ascii(("ticket", cache, stamp(cache))).encode() if ":" in cache or os.path.exists(cache) else b""
