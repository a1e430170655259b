"""What a chain's earlier dials have shown, and what a further one would cost."""

import math
from dataclasses import dataclass, field

from jumpd.core.backoff import LoginBackoff
from jumpd.core.causes import Cause, Failure, Unanswered
from jumpd.core.dial_budget import DialBudget
from jumpd.links.addresses import Addresses
from jumpd.links.link import Link
from jumpd.ssh.context import DialContext
from jumpd.ssh.hop import Chain, place_of


@dataclass(eq=False)
class Restraint:
    """The refused logins of one set of credentials at one host."""

    backoff: LoginBackoff = field(default_factory=LoginBackoff)
    refusal: Failure | None = None


@dataclass
class DialHistory:
    chain: Chain
    budget: DialBudget
    restraint: Restraint
    # Those of its first hop, which the chains behind that hop share.
    addresses: Addresses = field(default_factory=Addresses)
    # The history of the hop before.
    parent: "DialHistory | None" = None
    failure: Failure | None = None
    # The same chain as its latest caller wrote it, with that caller's names and ssh.
    spelling: Chain = ()
    # What the last successful login took, and had to offer.
    needs_person: bool = False
    needs_touch: bool = False
    marks: set[bytes] = field(default_factory=set)
    # The latest dial's steps, for `doctor`: name, seconds, detail.
    steps: list[tuple[str, float, str]] = field(default_factory=list)

    @property
    def worked(self) -> bool:
        """Targets come and go, so an earlier daemon's login counts only at a bastion."""
        return self.budget.logged_in if self.chain[-1].is_target else self.budget.worked

    @property
    def troubles_someone(self) -> bool:
        return self.needs_person or self.needs_touch

    @property
    def way(self) -> "list[DialHistory]":
        """Each hop's, from the first to this one."""
        return [*(self.parent.way if self.parent else ()), self]

    @property
    def way_troubles_someone(self) -> bool:
        return any(one.troubles_someone for one in self.way)

    @property
    def has_master(self) -> bool:
        """An ssh would put all its sessions on one `ControlMaster`."""
        return any(hop.control_path for hop in self.spelling)

    def is_on_route(self, link: Link, since: float = math.inf) -> bool:
        """False if an ssh that began then would have taken a newer route, as after docking a laptop.

        A link that is silent is judged as such, and one that is dear to replace is kept.
        """
        return since <= link.root.rerouted_at or link.late or self.way_troubles_someone or self.has_master

    def logs_in_freely(self, context: DialContext) -> bool:
        """Would another link be a TCP connection of its own, and cost nothing but a dial at each hop?"""
        return not (self.chain[0].proxy or (context.for_ssh and self.has_master) or self.way_troubles_someone)

    def blamed(self, failure: Failure, parent: Link | None) -> Failure:
        """Name the hop at fault in a failure to get here. It is an outage if that hop has worked before."""
        if failure.cause is Cause.BASTION_UNREACHABLE and parent and parent.late:
            failure.hop, failure.outage = parent.culprit, True
        elif failure.cause is Cause.BASTION_UNREACHABLE and failure.hop is None:
            if self.chain[-1].is_target and isinstance(failure, Unanswered):
                cause = Cause.TARGET_UNREACHABLE
                return Unanswered(cause, failure.evidence, failure.advice, retryable=True, outage=True)
            failure.hop, failure.outage = place_of(self.chain), self.worked and failure.retryable
        return failure
