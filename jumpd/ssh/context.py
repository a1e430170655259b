"""Whoever a login is for: their environment, and their terminal if they have one."""

import os
import re
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

# Variables that choose an account, a cluster or a proxy for the cloud tools used as ProxyCommands.
_IDENTITY = re.compile(
    r"^(AWS|CLOUDSDK|GOOGLE|GCLOUD|GCP|AZURE|ARM|OCI|CF|TUNNEL|TELEPORT|TSH|BOUNDARY|VAULT)_|^KUBECONFIG$"
    r"|(^|_)(PROFILE|ACCOUNT|PROJECT|TENANT|SUBSCRIPTION|REGION|CLUSTER|PROXY)$",
    re.IGNORECASE,
)

# Shows a prompt, with or without echo. None means that the person has left.
Ask = Callable[[str, bool], Coroutine[Any, Any, str | None]]


@dataclass(frozen=True, eq=False)
class DialContext:
    env: Mapping[str, str] = field(default_factory=lambda: os.environ, repr=False)
    cwd: str | None = None
    ask: Ask | None = None
    # Tells the person something, if there is a way to.
    notify: Callable[[str], None] = lambda text: None
    # `jumpd login`: dial even if a failure is remembered, and keep the link.
    force: bool = False

    def absent(self) -> "DialContext":
        """The same caller for work in the background, which may never prompt."""
        return replace(self, ask=None, notify=lambda text: None, force=False)


def identity(env: Mapping[str, str], command: str = "") -> tuple[tuple[str, str], ...]:
    """The part of an environment that may decide where a command leads, and as whom."""
    used = set(re.findall(r"\$\{?(\w+)", command))
    return tuple(
        sorted((name, value) for name, value in env.items() if name in used or _IDENTITY.search(name))
    )
