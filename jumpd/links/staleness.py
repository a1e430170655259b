"""When a new ssh logs in afresh though there is a link, since only a login shows where it would get to.

A later hop's name may have moved, and a load balancer may have a bastion that does reach the target.
What a link has shown is trusted for the dial budget's window. Times are real ones.
"""

import math

from jumpd.core.address import Address
from jumpd.core.causes import KEYS_REFUSED, Failure, Place, Unresolved
from jumpd.core.dial_budget import WINDOW
from jumpd.links.dial_history import DialHistory
from jumpd.links.link import Link
from jumpd.links.reconcile import Demand


def is_fresh(link: Link, since: float) -> bool:
    """`since` is when the caller's own ssh would have logged in."""
    return since <= max(link.origin.looked_up_at + WINDOW, link.origin.dialled_at)


def is_dead_end(link: Link, target: Address | None, since: float) -> bool:
    return target in link.dead_ends and since > link.dead_ends[target] + WINDOW


def stale(links: list[Link], demand: Demand, history: DialHistory) -> list[Link]:
    """The links that this caller replaces with a new login."""
    since = -math.inf if demand.settings.links else min(demand.came, demand.started)
    came = -math.inf if history.restraint.refusal else demand.came
    old = [link for link in links if is_dead_end(link, demand.target, came) or not is_fresh(link, since)]
    return old if old and history.logs_in_freely(demand.context) else []


def dial_failed(links: list[Link], failure: Failure, first_hop: Place, real: float) -> None:
    """The old links serve on, unless the failure may show that they lead to the wrong host."""
    if failure.cause in KEYS_REFUSED or isinstance(failure, Unresolved) or failure.hop == first_hop:
        serve_stale(links, real)
    for link in links:
        link.dead_ends.clear()
        if failure.cause in KEYS_REFUSED:  # The host key was right, so any new route leads to this host.
            link.root.rerouted_at = math.inf


def serve_stale(links: list[Link], real: float) -> None:
    """No new answer is to be had, so the latest one lasts for another window."""
    if latest := max(links, key=lambda link: link.origin.dialled_at, default=None):
        latest.origin.looked_up_at = max(latest.origin.looked_up_at, real)
