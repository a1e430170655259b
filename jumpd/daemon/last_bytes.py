"""Sees off what a run's command has left behind, as `core/last_bytes.py` decides."""

from collections.abc import Callable

from jumpd.core.causes import Cause, Outcome
from jumpd.core.last_bytes import QUIET, LastBytes, Next
from jumpd.core.text import counted, span
from jumpd.core.tunnel_state import LINGER
from jumpd.listeners.proxy.bypass import Bypass
from jumpd.tunnel.scope import Scope
from jumpd.tunnel.tunnel import Tunnel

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


async def deliver(
    scope: Scope, bypasses: list[Bypass], notify: Callable[[str], None], *, failed: bool
) -> bool:
    """Wait until every connection has ended. False if bytes that a client had written were lost.

    If the command has `failed`, there is no success to protect, and an outage is not waited out.
    """
    clock, drain = scope.clock, scope.config().limits.drain
    began, announced, whole = clock.now(), False, True
    left: dict[Tunnel | Bypass, LastBytes] = {
        one: LastBytes(began, one.bytes_up, drain) for one in (*scope, *bypasses)
    }
    # When each idle client or exited ssh was dismissed. It has lost nothing, even if its goodbye is lost.
    idle: dict[Tunnel | Bypass, float] = {}
    while left:
        now = clock.now()
        for one, state in list(left.items()):
            if isinstance(one, Tunnel) and one.ssh_exited and one not in idle:
                idle[one] = now
                one.dismiss(RUN_ENDED)
            if one.is_over:
                whole &= one in idle or not one.lost_bytes
                del left[one]
            elif isinstance(one, Tunnel) and one.link_in_doubt and (failed or one in idle):
                if now - idle.get(one, began) > drain:
                    one.end(RUN_ENDED if one in idle else GIVEN_UP)
                elif one not in idle:
                    one.dismiss(RUN_ENDED)
            elif one in idle:
                continue
            elif isinstance(one, Bypass) and one.dead:
                one.end(_CUTS[Next.CUT_STUCK])
            elif not one.held:
                at_eof = one.client_finished
                step = state.look(
                    now,
                    one.bytes_up,
                    one.unsent,
                    delivering=one.delivering,
                    at_eof=at_eof,
                    confirmed=one.confirmed,
                )
                if step is Next.DISMISS:
                    if isinstance(one, Tunnel) and one.may_hold_more:
                        notify(_STILL_FORWARDING.format(one.request.alias or one.request.host))
                    idle |= {} if at_eof else {one: now}
                    one.dismiss(RUN_ENDED)
                elif step is not Next.WAIT:
                    one.end(_CUTS[step])
        if left and not announced and now - began >= ANNOUNCE_AFTER:
            announced = True
            notify(f"waiting for the last bytes of {counted(len(left), 'connection')}; Ctrl-C gives up")
        if left:
            await clock.wait(scope.emptied, until=now + QUIET / 2)
    return whole
