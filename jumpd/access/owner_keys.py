"""The keys by which the SSH listener knows its owner, as they are at that moment."""

import asyncio
import contextlib
import itertools
import os

from jumpd.config.files import Stamp, stamp
from jumpd.ssh import keys
from jumpd.ssh.keyring import Keyring, agent_keys

MAX_FILES = 1000


class OwnerKeys:
    def __init__(self, keyring: Keyring) -> None:
        self._keyring = keyring
        # The client key that jumpd made.
        self.generated: set[bytes] = set()
        self._files: dict[str, tuple[tuple[Stamp, Stamp], bytes | None]] = {}

    async def has(self, blob: bytes) -> bool:
        """The agent is not asked here: see `in_agents`, which can be slow."""
        if blob in self.generated or any(key.public_data == blob for key in self._keyring.added):
            return True
        return blob in await asyncio.to_thread(self._in_folder)

    async def in_agents(self) -> set[bytes]:
        answers = await asyncio.gather(*map(agent_keys, self._keyring.agents()), return_exceptions=True)
        return {blob for answer in answers if isinstance(answer, list) for blob in answer}

    def _in_folder(self) -> set[bytes | None]:
        """Keys in ~/.ssh whose private half is there. A colleague's .pub alone grants nothing."""
        files = {}
        with contextlib.suppress(OSError), os.scandir(os.path.expanduser("~/.ssh")) as entries:
            for entry in itertools.islice(entries, MAX_FILES):
                now = stamp(entry.path), stamp(entry.path + ".pub")
                known = self._files.get(entry.path)
                files[entry.path] = known if known and known[0] == now else (now, _public_half(entry.path))
        self._files = files
        return {blob for _, blob in files.values()}


def _public_half(path: str) -> bytes | None:
    try:
        key = keys.read_private(path)
    except (OSError, ValueError):
        return None
    return None if key.public_only else key.public
