"""The keys by which the SSH listener knows its owner, as they are at that moment."""

import asyncio
import os
from collections.abc import Awaitable, Callable

import asyncssh

from jumpd.config.files import Stamp, stamp
from jumpd.net.sockets import EXHAUSTED
from jumpd.ssh import keys
from jumpd.ssh.keyring import Keyring, agent_keys

MAX_FILES = 1000


class OwnerKeys:
    def __init__(self, keyring: Keyring, bastion_files: Callable[[], Awaitable[set[str]]]) -> None:
        self._keyring, self._bastion_files = keyring, bastion_files
        # The key that jumpd made for one `jumpd run`, and the file of the one that it made to last.
        self.generated: set[bytes] = set()
        self._client_key: str | None = None
        self._files: dict[str, tuple[tuple[Stamp, Stamp], bytes | None]] = {}

    def use_client_key(self, path: str) -> None:
        """Make the lasting key if it is missing, and bring its other two files into line with it."""
        key, self._client_key = keys.own_key(path), path
        if keys.read_public(path + ".pub") != key.public_data:
            key.write_public_key(path + ".pub")
        # A certificate holds its signer's key whole.
        if key.public_data not in (keys.read_public(path + "-cert.pub") or b""):
            with open(path + "-cert.pub", "w") as file:
                file.write(certificate_for(key) + "\n")

    async def is_own(self, blob: bytes) -> bool:
        """Is it a key that jumpd made? The file is read each time, so that removing it revokes the key."""
        path = self._client_key
        return blob in self.generated or (
            path is not None and blob == await asyncio.to_thread(_public_half, path)
        )

    async def has(self, blob: bytes) -> bool:
        """The agent is not asked here: see `in_agents`, which can be slow."""
        if await self.is_own(blob) or any(key.public_data == blob for key in self._keyring.added):
            return True
        return blob in await asyncio.to_thread(self._in_folder)

    async def opens_a_bastion(self, blob: bytes) -> bool:
        """Is it a key with which jumpd itself logs in to a configured bastion?"""
        paths = await self._bastion_files()
        return await asyncio.to_thread(lambda: blob in map(_public_half, paths))

    async def in_agents(self) -> set[bytes]:
        answers = await asyncio.gather(*map(agent_keys, self._keyring.agents()), return_exceptions=True)
        if error := next((answer for answer in answers if isinstance(answer, OSError)), None):
            raise error
        return {blob for answer in answers if isinstance(answer, list) for blob in answer}

    def _in_folder(self) -> set[bytes | None]:
        """Keys in ~/.ssh whose private half is there. A colleague's .pub alone grants nothing."""
        files, folder = {}, os.path.expanduser("~/.ssh")
        readable = os.access(folder, os.R_OK) and os.path.isdir(folder)
        for path in (
            os.path.join(folder, name) for name in (os.listdir(folder) if readable else [])[:MAX_FILES]
        ):
            now, known = (stamp(path), stamp(path + ".pub")), self._files.get(path)
            files[path] = known if known and known[0] == now else (now, _public_half(path))
        self._files = files
        return {blob for _, blob in files.values()}


def certificate_for(key: asyncssh.SSHKey) -> str:
    """A certificate that the key signs for itself. It grants nothing that the key does not.

    Terraform pairs the bastion's key with the target's `certificate` unless it is given another, and then
    prints the private key in its error message.
    """
    return key.generate_user_certificate(key, "jumpd").export_certificate().decode().strip()


def _public_half(path: str) -> bytes | None:
    try:
        key = keys.read_private(path)
    except (OSError, ValueError) as error:
        if getattr(error, "errno", None) in EXHAUSTED:  # The key may well be the owner's.
            raise
        return None
    return None if key.public_only else key.public
