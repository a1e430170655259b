"""Whether the faults on a tunnel's path justify how it ended."""

from jumpd.core.causes import CUTS, ORDINARY

from .world import DEAD_AFTER, ROUTES

# How long after a fault the daemon may still refuse new tunnels, as it backs off.
RECOVERY = 10


def problem(trip, faults):
    """What is wrong with this trip, or None."""
    route = ROUTES[trip.route]
    since = trip.began if trip.opened else trip.began - RECOVERY
    # The daemon may learn that a client has vanished only after a later fault.
    until = max(trip.ended, trip.began + trip.record["seconds"]) if trip.record else trip.ended
    met = [
        f
        for f in faults
        if f.place in route.path and _is_serious(f) and f.began <= until and f.ended >= since
    ]
    # Without a helper, a bastion reports a lost target as a plain end of stream, and only after a write.
    unseen = not route.helper and any(f.place == "target" and f.kind in ("reset", "reboot") for f in met)

    if trip.result == "wrong byte":
        return "a wrong byte"
    if trip.result == "hang" and not (unseen and trip.half_closed):
        return "a hang"
    if trip.opened and not route.resumes and any(_sat_through(trip, fault) for fault in met):
        return "no cut on a link that was silent for well over dead_after"
    if trip.record is None:
        return "an end without a record"
    cause = trip.record["cause"]
    if cause in ORDINARY:
        return "a cut without a cause" if trip.result == "broken" and not unseen else None
    if trip.entry == "connect" and trip.result == "broken" and not (trip.status and cause in trip.stderr):
        return "a failure that its client was not told of"
    if trip.opened and cause not in CUTS:
        return "a cut with the cause of a refusal"
    if not any(not trip.opened or _may_cut(route, fault) for fault in met):
        return "a cut of a healthy tunnel" if trip.opened else "a refusal on a healthy path"
    return None


def _is_serious(fault):
    """A busy machine can stretch a short outage, and TCP's back-off then doubles the silence."""
    return fault.kind != "short outage" or 2 * (fault.ended - fault.began) + 1 >= DEAD_AFTER


def _may_cut(route, fault):
    """With resume, only the helper's death or a fault beyond it is a reason."""
    if not route.resumes:
        return True
    if route.helper == "target":  # a reset there also hits the helper's own connection
        return fault.place == "target" and fault.kind in ("reset", "reboot")
    return fault.place == "target" or (fault.place, fault.kind) == (route.helper, "reboot")


def _sat_through(trip, fault):
    on_link = fault.kind == "long outage" and fault.place != "target"
    return on_link and trip.opened < fault.began and trip.ended > fault.ended
