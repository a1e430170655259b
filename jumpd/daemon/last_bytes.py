"""Sees off what a run's command has left behind, as `core/last_bytes.py` decides."""

import math
from collections.abc import Callable

from jumpd.core.causes import CUTS, Cause, Outcome
from jumpd.core.last_bytes import QUIET, LastBytes, Next
from jumpd.core.text import counted, span
from jumpd.core.tunnel_state import LINGER
from jumpd.listeners.proxy.bypass import Bypass
from jumpd.tunnel.scope import Scope
from jumpd.tunnel.tunnel import SSH_BACKLOG, Tunnel

RUN_ENDED = Outcome(Cause.FINISHED, "The command under `jumpd run` ended and left this tunnel open.")
GIVEN_UP = Outcome(
    Cause.SHUTDOWN, "The command under `jumpd run` failed during an outage. Check your network."
)
_CUTS = {
    Next.CUT_WRITER: Outcome(
        Cause.SHUTDOWN,
        "The command under `jumpd run` ended while this client was still sending. Wait for it.",
    ),
    Next.CUT_STUCK: Outcome(
        Cause.TARGET_SILENT,
        f"The target did not take the client's last bytes within {span(LINGER)}. Check the program there.",
    ),
}
_STILL_FORWARDING = "ending the ssh to {} that the command left running; what it has yet to forward is lost"
ANNOUNCE_AFTER = 1.0
# A master that the run has stopped exits within this time, unless it still has a session.
EXITS_WITHIN = 0.3
# More bytes than an idle ssh sends in the time that it takes to cut a link.
KEEPALIVES = 1024


class _Leftover:
    """One tunnel that was open when the command ended."""

    def __init__(self, tunnel: Tunnel, now: float, drain: float, notify: Callable[[str], None]) -> None:
        self.tunnel, self._began, self._drain, self._notify = tunnel, now, drain, notify
        self._bytes = LastBytes(now, tunnel.bytes_up, drain)
        # When it was dismissed as idle, or as an ssh's that has exited. Its goodbye is then no loss.
        self._idle_since: float | None = None

    @property
    def lost_bytes(self) -> bool:
        life = self.tunnel.life
        cut = life.outcome is not None and life.outcome.cause in CUTS
        return self._idle_since is None and self.tunnel.bytes_up > 0 and (cut or life.silent_for > 0)

    def look(self, now: float, *, failed: bool) -> bool:
        """False once the run need not wait for it."""
        tunnel, link, client = self.tunnel, self.tunnel.link, self.tunnel.client.stream
        if tunnel.awaits_results and tunnel.life.client_left and self._idle_since is None:
            self._idle_since = now
            tunnel.dismiss(RUN_ENDED)
        if tunnel.is_over:
            return False
        in_doubt = link is not None and (link.late or link.failure is not None)
        if self._idle_since is not None:
            if in_doubt and now - self._idle_since > self._drain:
                tunnel.end(RUN_ENDED)
        elif tunnel.request.outlives_run and not client.at_eof and client.alive():
            return now - self._began < EXITS_WITHIN
        elif in_doubt and failed:
            tunnel.end(GIVEN_UP) if now - self._began > self._drain else tunnel.dismiss(RUN_ENDED)
        else:
            self._deliver(now, in_doubt=in_doubt)
        return True

    def _deliver(self, now: float, *, in_doubt: bool) -> None:
        tunnel, link, at_eof = self.tunnel, self.tunnel.link, self.tunnel.client.stream.at_eof
        upstream = tunnel.connection.stream if tunnel.connection else None
        # A live client's keepalives are no loss.
        in_flight = link and link.life.in_flight > (0 if at_eof else KEEPALIVES)
        confirmed = link.life.proven_until if link and in_flight else math.inf
        unsent, is_open = upstream.undelivered if upstream else 0, bool(upstream and not upstream.is_closed)
        delivering = is_open and (unsent > 0 or (in_doubt and at_eof and bool(in_flight)))
        if delivering and tunnel.patience.held:  # The hold has a deadline of its own.
            return
        step = self._bytes.look(
            now, tunnel.bytes_up, unsent, delivering=delivering, at_eof=at_eof, confirmed=confirmed
        )
        if step is Next.DISMISS:
            # An ssh that has sent in bulk may be quiet only because its server's window is full.
            if tunnel.awaits_results and tunnel.bytes_up > SSH_BACKLOG:
                self._notify(_STILL_FORWARDING.format(tunnel.request.alias or tunnel.request.host))
            self._idle_since = None if at_eof else now
            tunnel.dismiss(RUN_ENDED)
        elif step is not Next.WAIT:
            tunnel.end(_CUTS[step])


def _look_at_bypass(bypass: Bypass, state: LastBytes, now: float) -> bool:
    """False once the run need not wait for it."""
    if bypass.is_over:
        return False
    unsent, at_eof = bypass.unsent, bypass.client_finished
    step = state.look(now, bypass.bytes_up, unsent, delivering=unsent > 0, at_eof=at_eof, confirmed=math.inf)
    if bypass.dead or step in _CUTS:
        bypass.cut()
    elif step is Next.DISMISS:
        bypass.dismiss()
    return True


async def deliver(
    scope: Scope, bypasses: list[Bypass], notify: Callable[[str], None], *, failed: bool
) -> bool:
    """Wait until every connection has ended, but for those of an ssh that lives on. False if bytes were lost.

    If the command has `failed`, there is no success to protect, and an outage is not waited out.
    """
    clock, drain = scope.clock, scope.config().limits.drain
    began, announced = clock.now(), False
    tunnels = [_Leftover(tunnel, began, drain, notify) for tunnel in scope]
    states = {bypass: LastBytes(began, bypass.bytes_up, drain) for bypass in bypasses}
    while True:
        now = clock.now()
        awaited = [one for one in tunnels if one.look(now, failed=failed)]
        states = {one: state for one, state in states.items() if _look_at_bypass(one, state, now)}
        if not (count := len(awaited) + len(states)):
            return not (any(one.lost_bytes for one in tunnels) or any(one.lost_bytes for one in bypasses))
        if not announced and now - began >= ANNOUNCE_AFTER:
            announced = True
            notify(f"waiting for the last bytes of {counted(count, 'connection')}; Ctrl-C gives up")
        await clock.wait(scope.emptied, until=now + QUIET / 2)
