"""The keys to offer one hop, in order, read afresh for each login."""

import asyncio
import os
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

import asyncssh

from jumpd.net.sockets import EXHAUSTED
from jumpd.report.log import warn_once
from jumpd.ssh import keys
from jumpd.ssh.algorithms import signature_names
from jumpd.ssh.certificates import certificate_flaw, certifies, is_early
from jumpd.ssh.context import DialContext
from jumpd.ssh.hop import Hop, LoginRules
from jumpd.ssh.keyring import PROMPT, Held, Keyring
from jumpd.ssh.keys import KeyFile


@dataclass(frozen=True)
class Credential:
    """A key or certificate to show, and what signs for it: a file's key, or an agent's."""

    source: str
    # None for an encrypted PEM file with no .pub beside it, until it is unlocked.
    blob: bytes | None
    file: KeyFile | None = None
    agent: tuple[str, bytes] | None = None


@dataclass
class Credentials:
    # Reads everything again.
    afresh: Callable[[], Awaitable["Credentials"]]
    offers: list[Credential] = field(default_factory=list)
    # Why something that was configured can't be used.
    problems: list[str] = field(default_factory=list)
    # The keys that are in memory only.
    added: list[asyncssh.SSHKey] = field(default_factory=list)
    # The agent's socket, which is empty if the agent has failed, and any pending request for its keys.
    agent: str = ""
    awaited: "asyncio.Task[Held] | None" = None
    # Why some key can be used only by ssh.
    needs_ssh: str = ""

    @property
    def marks(self) -> set[bytes]:
        """A key counts as new once an agent holds it, and a certificate once its time has come."""
        return {
            offer.blob + b"agent" * bool(offer.agent) + b"early" * is_early(offer.blob, time.time())
            for offer in self.offers
            if offer.blob
        }

    def doubts(self, user: str) -> list[str]:
        """Why a server may refuse a certificate. It is offered all the same, since our clock may be wrong."""
        flaws = (
            (offer, offer.blob and certificate_flaw(offer.blob, user, time.time())) for offer in self.offers
        )
        return [f"the certificate of {offer.source} {flaw}" for offer, flaw in flaws if flaw]


def _read_files(rules: LoginRules, problems: list[str]) -> tuple[list[tuple[str, KeyFile]], dict[bytes, str]]:
    """Each key file with its path, and the path of each certificate."""
    files, certificates = [], {}
    for path in rules.identity_files:
        try:
            if not os.path.exists(path) and (public := keys.read_public(path + ".pub")):
                files.append((path, KeyFile(public, public_only=True)))
            else:
                files.append((path, keys.read_private(path)))
        except OSError as error:
            # Out of descriptors: fail now, since a login without this key would count against us on the
            # server.
            if error.errno in EXHAUSTED:
                raise
            if not (rules.usual_files and isinstance(error, FileNotFoundError)):
                problems.append(f"{path} can't be read: {error.strerror}")
        except ValueError as error:
            problems.append(f"{path} can't be used: {error}")
            if public := keys.read_public(path + ".pub"):
                files.append((path, KeyFile(public)))
        if certificate := keys.read_public(path + "-cert.pub"):
            certificates[certificate] = path + "-cert.pub"
    for path in rules.certificate_files:
        if certificate := keys.read_public(path):
            certificates[certificate] = path
        else:
            problems.append(f"{path} is missing or is not a certificate")
    return files, certificates


async def gather(hop: Hop, keyring: Keyring, context: DialContext) -> Credentials:
    """sshd allows few tries, so keys that the user has named go first, and the rest in ssh's order."""
    rules, found = hop.login, Credentials(partial(gather, hop, keyring, context))
    if "publickey" not in rules.methods:
        found.problems.append("PubkeyAuthentication or PreferredAuthentications rules out keys")
        return found
    files, certificates = await asyncio.to_thread(_read_files, rules, found.problems)
    agents = (context.run.keyring if context.run else keyring).agents(context.agent)
    agent = next(iter(agents), "") if rules.agent is None else rules.agent
    held, bound = list[bytes](), set[bytes]()
    try:
        if agent and (await asyncio.wait([listing := keyring.listing(agent)], timeout=PROMPT))[0]:
            held, bound = listing.result()
        elif agent:
            found.awaited = listing
        found.agent = agent
    except ValueError as error:
        found.problems.append(str(error))

    def with_certificates(source: str, public: bytes | None, file: KeyFile | None) -> list[Credential]:
        if public is None:
            return [Credential(source, None, file)]
        if (keys.rsa_bits(public) or rules.least_rsa_bits) < rules.least_rsa_bits:
            found.problems.append(f"RequiredRSASize rules out {source}")
            return []
        signer = (agent, public) if file is None else None
        return [
            *(Credential(source, blob, file, signer) for blob in certificates if certifies(blob, public)),
            *(Credential(source, blob, agent=(agent, blob)) for blob in held if certifies(blob, public)),
            Credential(source, public, file, signer),
        ]

    def added(key: asyncssh.SSHKey) -> list[Credential]:
        return with_certificates("a key from add-key", key.public_data, KeyFile(key.public_data, key))

    from_files, also_held, locked = [], [], []
    for path, file in files:
        if file.private or file.public in held:
            from_files += (offers := with_certificates(path, file.public, file if file.private else None))
            also_held += offers if file.public in held else []
        elif file.encrypted:
            locked += with_certificates(path, file.public, file)
        else:
            kind = "is a public or hardware key"
            if file.public and not (file.public_only or keys.kind(file.public).startswith("sk-")):
                kind = "is a key that only an agent can use"
            found.problems.append(f"{path} {kind}, and no agent holds it; run ssh-add")
            if file.public and not (file.public_only or found.awaited):
                found.needs_ssh = f"jumpd can't sign with {path}, and no agent holds it"
    found.added = [*(hop.run.keyring.added if hop.run else ()), *keyring.added]
    from_added = [offer for key in found.added for offer in added(key)]
    from_agent = [
        o for blob in held if not rules.identities_only for o in with_certificates("the agent", blob, None)
    ]
    if rules.usual_files:
        # The caller's own ssh would not see an agent that is only lent to it.
        first = also_held + from_agent if agent in (rules.agent, context.agent) else []
        ordered = from_added + first + from_files + from_agent + locked
    else:
        ordered = from_files + from_added + locked + from_agent
    seen: set[bytes | None] = set()
    for offer in ordered:
        if offer.blob is None or (
            offer.blob not in seen and signature_names(offer.blob, rules.key_algorithms)
        ):
            found.offers.append(offer)
        elif offer.blob not in seen:
            found.problems.append(f"PubkeyAcceptedAlgorithms rules out {offer.source}")
        seen.add(offer.blob)
    if any(offer.agent and offer.agent[1] in bound for offer in found.offers):
        found.needs_ssh = "a key in the agent is bound to a host"
    if locked and rules.keychain:
        found.needs_ssh = f"the keychain may have the passphrase of {locked[0].source}"
    offered = {offer.blob for offer in found.offers}
    for certificate, path in certificates.items():
        if (
            certificate not in offered
            and None not in offered
            and not any(blob and certifies(certificate, blob) for blob in seen)
        ):
            found.problems.append(f"{path} certifies none of the keys at hand")
    for problem in found.problems:
        warn_once("credential_unusable", problem)
    return found
