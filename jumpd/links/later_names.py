"""A later hop's name is looked up by the hop before, so only a new login shows where it leads now.

An answer is trusted for the dial budget's window. Times are real ones.
"""

from jumpd.core.causes import KEYS_REFUSED, Failure, Place, Unresolved
from jumpd.core.dial_budget import WINDOW
from jumpd.links.dialer import DialHistory
from jumpd.links.link import Link
from jumpd.links.reconcile import Demand


def is_fresh(link: Link, since: float) -> bool:
    """`since` is when the caller's own ssh would have logged in."""
    return link.origin.looked_up_at >= since - WINDOW or link.origin.dialled_at >= since


def stale(links: list[Link], demand: Demand, history: DialHistory) -> list[Link]:
    """The links that this caller replaces with a new login."""
    old = [link for link in links if not is_fresh(link, min(demand.came, demand.started))]
    return old if old and not demand.settings.links and history.logs_in_freely(demand.context) else []


def shows_no_move(failure: Failure, first_hop: Place) -> bool:
    """This failed dial says nothing of where the name leads."""
    return failure.cause in KEYS_REFUSED or isinstance(failure, Unresolved) or failure.hop == first_hop


def serve_stale(links: list[Link], real: float) -> None:
    """No new answer is to be had, so the latest one lasts for another window."""
    if latest := max(links, key=lambda link: link.origin.dialled_at, default=None):
        latest.origin.looked_up_at = max(latest.origin.looked_up_at, real)
