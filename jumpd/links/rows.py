"""A link group's rows in `status`: one for each link, and one for a link that is missing or on its way."""

from typing import Any

from jumpd.core.liveness import LinkState
from jumpd.links.group import GroupState, LinkGroup
from jumpd.links.link import Link
from jumpd.ssh.hop import chain_name


def rows_of(group: LinkGroup) -> list[dict[str, Any]]:
    if not group.links:
        return [] if group.state is GroupState.IDLE else [_row(group, group.state)]
    rows = [
        _row(group, GroupState.SUSPECT if link.state is LinkState.SUSPECT else GroupState.UP, link)
        for link in group.links
    ]
    return [*rows, _row(group, GroupState.DIALING)] if group.dials else rows


def _row(group: LinkGroup, state: GroupState, link: Link | None = None) -> dict[str, Any]:
    rtt, chain = link.life.rtt if link else None, (link or group).chain
    return {
        "name": chain_name(chain),
        "bastion": chain[-1].bastion,
        "address": str(group.hop.address),
        "state": state,
        "rtt_seconds": None if rtt is None else round(rtt, 6),
        "tunnels": link.tunnels if link else 0,
        "message": None if link else group.upkeep.why_no_link,
        "login": link and ("ssh" if link.session.by_ssh else "jumpd"),
        "login_reason": (link and link.session.by_ssh) or None,
        "advice": None,
    }
