"""Which callers one link may serve, among those whose link key is the same.

The key holds all that can be read from the settings. Two things can't be: what an unknown
ProxyCommand makes of a caller's folder and environment, and which keys a caller's agent holds. A
caller is admitted once its own ProxyCommand has led to this host's key, and once its own
credentials are seen to include the key that logged in.
"""

from jumpd.ssh.context import DialContext
from jumpd.ssh.hop import Hop

MAX_REMEMBERED = 4096


class Sharing:
    def __init__(self, hop: Hop, context: DialContext, agent_key: bytes | None) -> None:
        # Only a key from the caller's own agent is one that another caller might lack.
        self.agent_key = agent_key if hop.login.agent is None else None
        self._opaque = bool(hop.proxy and hop.proxy.opaque)
        self._agents: set[str | None] = {None, context.agent}
        self._fingerprints = {context.fingerprint} if self._opaque else set()

    def has_key(self, context: DialContext) -> bool:
        return self.agent_key is None or context.agent in self._agents

    def leads_here(self, context: DialContext) -> bool:
        return not self._opaque or context.fingerprint in self._fingerprints

    def key_shown(self, context: DialContext) -> None:
        if len(self._agents) >= MAX_REMEMBERED:
            self._agents = {None}
        self._agents.add(context.agent)

    def host_shown(self, context: DialContext) -> None:
        if len(self._fingerprints) >= MAX_REMEMBERED:
            self._fingerprints.clear()
        self._fingerprints.add(context.fingerprint)
