"""The algorithms that jumpd offers a server, and the reason when the two have none in common."""

import re
from collections.abc import Callable, Sequence
from dataclasses import asdict

from jumpd.core.causes import Cause, Failure
from jumpd.ssh import internals, keys
from jumpd.ssh.handshake import Proposal
from jumpd.ssh.hop import Hop

# Without ssh_config: OpenSSH's defaults, since asyncssh's include SHA-1.
_DEFAULTS: dict[str, Callable[[str], bool]] = {
    "kexalgorithms": lambda name: "sha1" not in name and not name.startswith(("gss-", "rsa")),
    "hostkeyalgorithms": lambda name: name.startswith(("ssh-ed25519", "ecdsa-sha2-nistp", "rsa-sha2-")),
    "ciphers": lambda name: "gcm" in name or name.endswith("-ctr") or name.startswith("chacha"),
    "macs": lambda name: name.startswith(("hmac-sha2-", "umac-")) and "96" not in name,
}
KEYWORDS = {
    "kexalgorithms": "KexAlgorithms",
    "hostkeyalgorithms": "HostKeyAlgorithms",
    "ciphers": "Ciphers",
    "macs": "MACs",
    "compression": "Compression",
}
# Compression costs the daemon's one thread too much, so it is used only where the server insists.
_COMPRESSION = ("none", "zlib@openssh.com", "zlib")
_RSA_SHA2 = ("rsa-sha2-512", "rsa-sha2-256")


def openssh_release(version: str) -> tuple[int, int] | None:
    """(7, 4) for `SSH-2.0-OpenSSH_7.4`, and None for another make."""
    found = re.match(r"SSH-[\d.]+-OpenSSH_(?:for_Windows_)?(\d{1,3})\.(\d{1,3})", version)
    return (int(found[1]), int(found[2])) if found else None


def propose(hop: Hop, prefer: Callable[[Sequence[str]], list[str]], server_version: str) -> Proposal:
    """What ssh_config allows of what asyncssh has. `prefer` orders the host key types."""
    configured, chosen = dict(hop.algorithms), {}
    for keyword, default in _DEFAULTS.items():
        have, wanted = internals.supported(keyword), configured.get(keyword)
        chosen[keyword] = [name for name in wanted if name in have] if wanted else list(filter(default, have))
        if not chosen[keyword]:
            raise Failure(
                Cause.BAD_REQUEST,
                f"jumpd has none of the {KEYWORDS[keyword]} set for {hop}: {_listed(wanted or ())}. "
                f"Allow one that it has, such as {next(filter(default, have))}.",
            )
    if "hostkeyalgorithms" not in configured:
        # ssh's order. Dropbear 2022.83 offers RSA even with no such key, and crashes if that is chosen.
        chosen["hostkeyalgorithms"].sort(key=lambda name: ("rsa" in name, "ecdsa" in name))
    if re.match(r"SSH-[\d.]+-OpenSSH_6\.(5|6(?!\.1))", server_version):
        # SSH_BUG_CURVE25519PAD: these get one such exchange in 512 wrong.
        sound = [name for name in chosen["kexalgorithms"] if name != "curve25519-sha256@libssh.org"]
        chosen["kexalgorithms"] = sound or chosen["kexalgorithms"]
    return Proposal(
        kexalgorithms=tuple(chosen["kexalgorithms"]),
        hostkeyalgorithms=tuple(prefer(chosen["hostkeyalgorithms"])),
        # AES-GCM costs a quarter less CPU than chacha20, and is as strong.
        ciphers=tuple(sorted(chosen["ciphers"], key=lambda name: "gcm" not in name)),
        macs=tuple(chosen["macs"]),
        compression=_COMPRESSION,
    )


def disagreement(client: Proposal, server: Proposal) -> str | None:
    """The first keyword under which the two share no algorithm."""
    theirs = asdict(server)
    chosen = {
        keyword: next((name for name in names if name in theirs[keyword]), None)
        for keyword, names in asdict(client).items()
    }
    if (chosen["ciphers"] or "").endswith(("-gcm@openssh.com", "-poly1305@openssh.com")):
        del chosen["macs"]  # These ciphers need none.
    return next((keyword for keyword, name in chosen.items() if name is None), None)


def explain_disagreement(hop: Hop, ours: Proposal, theirs: Proposal) -> Failure | None:
    if (keyword := disagreement(ours, theirs)) is None:
        return None
    setting, offered = KEYWORDS[keyword], getattr(theirs, keyword)
    have = internals.supported(keyword) if keyword in _DEFAULTS else []
    if usable := [name for name in offered if name in have]:
        advice = f"If you trust it, add `{setting} +{usable[0]}` for this host in ssh_config."
    else:
        advice = f"jumpd has none of those. Ask its owner to allow {getattr(ours, keyword)[0]} too."
    what = f"{hop} and jumpd can't agree on {setting}: it offers only {_listed(offered)}."
    return Failure(Cause.BASTION_UNREACHABLE, f"{what} {advice}")


def _listed(names: Sequence[str]) -> str:
    return f"{', '.join(names):.400}" or "an empty list"


def takes_only_sha1(server_version: str, listed: Sequence[str] | None) -> bool:
    """Does the server seem to know no better signature for an RSA key? `listed` is its server-sig-algs."""
    if openssh_release(server_version) == (7, 4):
        return False
    return listed is None or ("ssh-rsa" in listed and not set(listed) & set(_RSA_SHA2))


def signature_names(blob: bytes, accepted: Sequence[str] | None, server_version: str = "") -> list[str]:
    """The names under which a key may be offered, the best first. SHA-1 only where ssh_config asks for it.

    The allowances for old servers are those of OpenSSH's compat.c.
    """
    kind = keys.kind(blob)
    if not kind.startswith("ssh-rsa"):
        return [kind] if accepted is None or kind in accepted else []
    sha2 = [kind.replace("ssh-rsa", name) for name in _RSA_SHA2]
    sha2 = [name for name in sha2 if accepted is None or name in accepted]
    sha1 = [kind] if accepted and kind in accepted else []
    release = openssh_release(server_version)
    if release and release < (7, 8) and kind != "ssh-rsa":
        return sha1  # SSH_BUG_SIGTYPE: the SHA-2 names of certificates came with 7.8.
    if release == (7, 4):
        return sha2[:1] or sha1  # SSH_BUG_SIGTYPE74: it takes SHA-2 signatures, but does not list them.
    return sha2 + sha1
