"""Which callers may share a link that a ProxyCommand made.

Nothing can tell where a command will lead, so a link is shared only as far as the user has said.
"""

import asyncio
import os
import re
from collections.abc import Mapping

from jumpd.config.schema import Bastion
from jumpd.net.tasks import in_own_thread
from jumpd.ssh.hop import Proxy

LOOK_WITHIN = 5.0
# Variables that choose an account, a cluster or a proxy for the cloud tools used as ProxyCommands.
_IDENTITY = re.compile(
    r"^(AWS|CLOUDSDK|GOOGLE|GCLOUD|GCP|AZURE|ARM|OCI|CF|TUNNEL|TELEPORT|TSH|BOUNDARY|VAULT)_|^KUBECONFIG$"
    r"|^HOME$|(^|_)(PROFILE|ACCOUNT|PROJECT|TENANT|SUBSCRIPTION|REGION|CLUSTER|PROXY)$",
    re.IGNORECASE,
)


async def describe(command: str, own: Bastion, env: Mapping[str, str], cwd: str | None) -> Proxy:
    """The command with what keeps callers apart even under `share = true`: their account and its files."""
    named = set(re.findall(r"\$\{?(\w+)", command))
    identity = tuple(
        sorted((name, value) for name, value in env.items() if name in named or _IDENTITY.search(name))
    )
    # A variable such as KUBECONFIG may hold a relative path too.
    text = " ".join([command, *(value for _, value in identity if "/" in value or "." in value)])
    relative = re.search(r"(?<![\w/.~])\.\.?/", text) or (cwd and await _names_a_file(text, cwd))
    return Proxy(command, identity, own.env, cwd if relative else None)


async def _names_a_file(text: str, folder: str) -> bool:
    """A folder on a dead mount is taken to matter, so that the command is run there as ssh would run it."""
    files = [os.path.join(folder, word) for word in re.findall(r"(?<![\w/.$~-])[\w.][\w./-]*", text)]
    try:
        async with asyncio.timeout(LOOK_WITHIN):
            return await in_own_thread(lambda: any(map(os.path.isfile, files)))
    except TimeoutError:
        return True
