"""When a new ssh logs in afresh though there is a link, since its own login might lead somewhere else.

A later hop's name may have moved, this machine may have a new route, or a load balancer a better bastion.
Such logins are a window of the dial budget apart, but for a new route's. Times are real ones.
"""

import math

from jumpd.core.causes import KEYS_REFUSED, Failure, Place, Unresolved
from jumpd.core.dial_budget import WINDOW
from jumpd.links.dialer import DialHistory
from jumpd.links.link import Link
from jumpd.links.reconcile import Demand


def is_superseded(link: Link, history: DialHistory, since: float) -> bool:
    """For an ssh that began then. A late link is left to its verdict, and one that is dear is kept."""
    if since <= min(link.root.rerouted_at, link.dead_end_since + WINDOW) or link.late:
        return False
    return not (history.way_troubles_someone or history.has_master or link.root.hop.proxy)


def is_fresh(link: Link, since: float) -> bool:
    """Were its later hops' names looked up lately enough, for an ssh that logged in then?"""
    return since <= max(link.origin.looked_up_at + WINDOW, link.origin.dialled_at)


def stale(links: list[Link], demand: Demand, history: DialHistory) -> list[Link]:
    """The links that this caller replaces, to have a later hop's name looked up."""
    old = [link for link in links if not is_fresh(link, min(demand.came, demand.started))]
    return old if old and not demand.settings.links and history.logs_in_freely(demand.context) else []


def dial_failed(links: list[Link], failure: Failure, first_hop: Place, real: float) -> None:
    """A failure that says nothing of where a new login leads leaves the old links in service."""
    if failure.cause in KEYS_REFUSED or isinstance(failure, Unresolved) or failure.hop == first_hop:
        serve_stale(links, real)
        for link in links:
            link.dead_end_since = math.inf
            if failure.cause in KEYS_REFUSED:  # The host key was right, so any new route leads to this host.
                link.root.rerouted_at = math.inf


def serve_stale(links: list[Link], real: float) -> None:
    """No new answer is to be had, so the latest one lasts for another window."""
    if latest := max(links, key=lambda link: link.origin.dialled_at, default=None):
        latest.origin.looked_up_at = max(latest.origin.looked_up_at, real)
