"""Which callers may use a link that logged in with an agent's key: those whose own agent holds it too."""

from jumpd.ssh.context import DialContext
from jumpd.ssh.hop import Hop

MAX_REMEMBERED = 4096


class Sharing:
    def __init__(self, hop: Hop, context: DialContext, agent_key: bytes | None) -> None:
        # Only a key from the caller's own agent is one that another caller might lack.
        self.agent_key = agent_key if hop.login.agent is None else None
        self._agents: set[str | None] = {None, context.agent}

    def has_key(self, context: DialContext) -> bool:
        return self.agent_key is None or context.agent in self._agents

    def key_shown(self, context: DialContext) -> None:
        if len(self._agents) >= MAX_REMEMBERED:
            self._agents = {None}
        self._agents.add(context.agent)
