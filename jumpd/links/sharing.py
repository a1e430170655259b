"""Which callers may use a link: those who could have made its login themselves."""

from collections.abc import Callable

from jumpd.ssh.context import DialContext
from jumpd.ssh.hop import Hop
from jumpd.ssh.session import Session

MAX_AGENTS = 4096


class Sharing:
    def __init__(self, hop: Hop, session: Session, maker: DialContext, parent: "Sharing | None") -> None:
        self.maker, self._parent, self._used_ticket = maker.unattended(), parent, session.used_ticket
        # Only a key from the caller's own agent is one that another caller might lack.
        self._agent_key = session.agent_key if hop.login.agent is None else None
        # The agents that hold that key. None, or a run, stands for its callers that bring no agent.
        self._agents: set[object] = {maker.agent or maker.run, maker.run}

    def serves(self, context: DialContext) -> bool:
        """A link that logged in with an agent's key serves the callers whose own agent holds it too."""
        borrows = context.agent is None and context.run in self._agents
        has_key = self._agent_key is None or context.agent in self._agents or borrows
        # A link that a run made with Kerberos serves other callers only if they have the same ticket cache.
        own_ticket = self._used_ticket and self.maker.run and context.run is not self.maker.run
        has_key &= not own_ticket or context.ticket_cache == self.maker.ticket_cache
        return has_key and (self._parent is None or self._parent.serves(context))

    def admits(self, context: DialContext, offers: Callable[[bytes], bool]) -> bool:
        """Could this caller have made the link's login with the keys that it `offers`?"""
        if self._agent_key and offers(self._agent_key):
            kept = self._agents if len(self._agents) < MAX_AGENTS else set()
            self._agents = kept | {context.agent or context.run}
        return self.serves(context)
