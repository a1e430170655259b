"""What is told of a tunnel: its record once it has ended, and its row in `status` until then."""

import time
from typing import Any

from jumpd.core.causes import CUTS, ORDINARY, Outage, Outcome, Record
from jumpd.core.text import printable
from jumpd.core.tunnel_state import TunnelState
from jumpd.net.clock import timestamp
from jumpd.tunnel.tunnel import Tunnel


def record_of(tunnel: Tunnel, outcome: Outcome) -> Record:
    """The record that it would leave if it ended now."""
    connection, hint = tunnel.connection, tunnel.hint
    no_helper = connection.no_helper if connection and outcome.cause in CUTS else None
    return Record(
        **_always(tunnel),
        cause=outcome.cause.value,
        message=printable((outcome.cause in ORDINARY and hint) or outcome.message, 2000),
        ended_at=timestamp(),
        duration_seconds=round(tunnel.clock.real() - tunnel.began, 3),
        resumes=tunnel.patience.resumes,
        silent_seconds=tunnel.life.silent_for,
        advice=hint or no_helper or "",
    )


def row_of(tunnel: Tunnel) -> dict[str, Any]:
    connection, patience, clock = tunnel.connection, tunnel.patience, tunnel.clock
    probed = connection and tunnel.monitor and tunnel.monitor.guards(connection.stream)
    held = patience.held and tunnel.life.state is TunnelState.OPEN
    notes = [*connection.passed_over, connection.no_helper] if connection else []
    notes += [f"waiting: {tunnel.waits_for.evidence}"] if tunnel.waits_for else []
    return _always(tunnel) | {
        "guard": "probe" if probed else connection.guard if connection else "none",
        "state": "held" if held else tunnel.life.state.value,
        "source": tunnel.request.source,
        "age_seconds": round(clock.real() - tunnel.began, 3),
        "hold_left_seconds": round(max(0.0, patience.deadline - clock.now()), 1) if held else None,
        "note": printable("; ".join(filter(None, notes)), 2000) or None,
    }


def _always(tunnel: Tunnel) -> dict[str, Any]:
    request, real = tunnel.request, tunnel.clock.real()
    epoch = time.time() - real
    return {
        "id": tunnel.id,
        "target": tunnel.target,
        "alias": request.alias,
        "run": request.context.run.pid if request.context and request.context.run else None,
        "route": tunnel.route,
        "bastion": tunnel.bastion,
        "fallback": printable(tunnel.connection.fallback, 100) if tunnel.connection else "",
        "open_seconds": round(tunnel.open_seconds, 3),
        "link_up_seconds": round(tunnel.link_up_seconds, 3),
        "client": request.program or tunnel.client.program,
        "bytes_up": tunnel.bytes_up,
        "bytes_down": tunnel.bytes_down,
        "held_seconds": round(tunnel.patience.time_held(real), 3),
        "outages": [
            Outage(
                hop=printable(one.place.name),
                bastion=one.place.bastion,
                began_at=timestamp(epoch + one.began),
                ended_at=None if one.ended is None else timestamp(epoch + one.ended),
                avoided=one.avoided,
            )
            for one in tunnel.patience.outages
        ],
    }
