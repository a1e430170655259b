"""Holds a finished run to jumpd's promises."""

import math
import traceback

from jumpd.core.causes import CUTS
from jumpd.core.pacing import WINDOW_POOL

from .scenario import FOR_GOOD

CONNECT_TIMEOUT = 8
SILENCES = ("outage", "outage up", "outage down")
ON_FIRST_BASTION = ("sshd away", "reboot", "frozen sshd")
HARMLESS = ("none", "slowdown")


def broken(world):
    """What went wrong, in words."""
    for error in world.loop.errors:
        yield f"an exception: {error['message']}\n" + "".join(
            traceback.format_exception(error.get("exception"))
        )
    if world.bans:
        yield f"{world.bans[0]} blocked us for too many connections"
    if len(world.service.mute) >= 5:
        yield "the target had five connections with no login, which fail2ban bans"
    for caller in world.callers:
        yield from (f"caller {caller.number}: {problem}" for problem in _caller(world, caller))
    if not world.quiet:
        yield "a socket, a task, a timer or a helper was left behind"
    elif (
        any(group.links for group in world.pool.groups.values())
        or world.pool.dialer.windows.free != WINDOW_POOL
    ):
        yield "a link or its share of the windows was left behind"


def _caller(world, caller):
    record, near, far = caller.record, caller.talker, caller.far
    if record is None:
        yield "it hangs"
        return
    if (near and near.wrong) or (far and far.wrong):
        yield "a wrong byte"
    whole = near and far and near.got_eof and (near.received, far.received) == (far.sent, near.sent)
    if record.ordinary and not (whole or _sshd_may_hide_a_reset(world, caller)):
        counts = [(one.sent, one.received, one.got_eof) if one else None for one in (near, far)]
        yield f"it ended as a success, though bytes were lost: sent, received and EOF were {counts}"
    opening = (caller.opened_awake if caller.opened_at else caller.ended_awake) - caller.began_awake
    if opening > (bound := _open_bound(world.scenario, caller.spec)):
        yield f"its open took {opening:.1f} s, over {bound} s"
    if _always_answers(world.scenario) and any(event == "held" for _, event, _ in caller.notices):
        yield "it was announced as held on a link that worked"
    on_fallback = any(text.startswith("passed over") for _, _, text in caller.notices)
    if (
        near
        and caller.talking_at < world.struck - 0.5
        and not (on_fallback and world.scenario.fault in ON_FIRST_BASTION)
    ):
        yield from _established(world, caller)
    elif world.scenario.fault == "none" and not record.ordinary and not world.scenario.bastion_drops:
        yield f"it failed with {record.cause} on a healthy network"


def _always_answers(scenario):
    """Several connections on one slow line starve each other into real silences."""
    alone = scenario.links == 1 and scenario.way not in ("direct", "fallback")
    return scenario.fault == "none" or (scenario.fault == "slowdown" and alone)


def _sshd_may_hide_a_reset(world, caller):
    """Without the helper, a bastion reports a lost target as a plain end of the stream."""
    return world.scenario.fault == "last leg" and not _helper(world.scenario, caller.spec)


def _open_bound(scenario, spec):
    """Each step has its timeout, a link in doubt has `dead_after`, and a turn to dial takes 31 s."""
    logins = 1 + (scenario.way in ("chain", "fallback")) + (spec.helper == "target")
    return spec.wait + spec.dead_after + (2 * logins + 1) * CONNECT_TIMEOUT + 31 + _allowance(scenario)


def _allowance(scenario):
    """The peer's TCP may back off for as long again as the outage lasted."""
    recovers = scenario.length != FOR_GOOD and scenario.fault in (*SILENCES, "flapping", "sleep", "slowdown")
    return 2 * min(scenario.length, 120) if recovers else 0


def _helper(scenario, spec):
    helper = spec.helper or ("bastion" if spec.resume else None)
    return None if scenario.way == "direct" and helper == "bastion" else helper


def _established(world, caller):
    """For a tunnel that was open when the fault struck: must it survive, or be cut, and by when and why?"""
    scenario, spec, cause = world.scenario, caller.spec, caller.record.cause
    survives, causes, within = _expected(scenario, spec)
    if cause in CUTS:
        if survives:
            yield f"it was cut with {cause}, though it should have survived"
        elif cause not in causes:
            yield f"it was cut with {cause}, which does not fit the fault"
    elif not caller.record.ordinary:
        yield f"an open tunnel ended with {cause}"
    took = caller.ended_at - world.struck
    if within is not None and (took > within or cause not in CUTS):
        yield f"it ended with {cause} after {took:.1f} s, and should have been cut within {within:.1f} s"


def _expected(scenario, spec):
    """(It must survive, the causes that a cut may have, the time by which it must be cut or None.)"""
    fault, length, helper, way = scenario.fault, scenario.length, _helper(scenario, spec), scenario.way
    timeout = max(spec.dead_after, spec.resume)
    silent = {"resume_failed"} if spec.resume else {"target_silent" if way == "direct" else "bastion_silent"}
    closed = {"resume_failed"} if spec.resume else {"target_reset" if way == "direct" else "bastion_closed"}
    # A ProxyCommand hides TCP's counters, and nothing caps the back-off of its socket.
    blind = way == "proxy"
    # Up to a second of what was under way still arrives after the fault.
    slack = 2.0 + 3 * scenario.rtt
    # What was written before a process froze is still being sent after it.
    backlog = sum(one.up.bulk + one.down.bulk for one in scenario.callers) / scenario.rate
    # After an outage our own TCP resends within this.
    resend = 4.6
    # A held tunnel may wait this long for its turn in the dial budget, and then for the login.
    redial = 27

    if fault in HARMLESS:
        return True, set(), None
    if fault in SILENCES:
        recovers = (2 * length + 3 if blind else length + resend) < timeout
        survives = recovers or length + redial < spec.resume
        # With only one direction lost, the helper may hear us or we it, and a direct socket sees either.
        must_cut = length > timeout + slack + (12 if blind or helper == "target" else 0)
        # A direct socket with nothing to send hears the target's retransmissions until they have backed off.
        must_cut &= not (way == "direct" and fault == "outage up" and not helper)
        # With no acknowledgements to see, a lost upload looks like a slow one while the hop's data arrives.
        uploading = blind and fault == "outage up" and any(one.up.bulk for one in scenario.callers)
        late = 0 if fault == "outage" else 12 if uploading else 3
        return survives, silent, timeout + slack + late if must_cut else None
    if fault == "flapping":
        return (
            not blind and scenario.flaps[0] + resend + scenario.flaps[1] + 3 < spec.dead_after,
            silent,
            None,
        )
    if fault == "mtu":
        uploads = spec.up.bulk and not spec.resume and scenario.links == 1 and spec.up.bulk_at > 7.1
        return (
            False,
            silent | {"resume_failed"},
            timeout + slack + 6 + 12 * (way != "one hop") if uploads else None,
        )
    if fault == "sleep":
        if spec.resume:
            return length + 10 < spec.resume, silent, length + 1 if length > timeout + 7 else None
        # The bastion gives up on unacknowledged data after 15 minutes.
        return length < 500, closed | silent, None
    if fault in ("new address", "moved"):
        return length + 5 < spec.resume, silent, None if spec.resume else timeout + slack
    if fault == "reset":
        return bool(spec.resume), closed, None if spec.resume else 1.0
    if fault == "sshd away":
        return length + redial < spec.resume, closed, None if spec.resume else 1.0
    if fault == "reboot":
        outlives = helper == "target" or way == "chain"
        survives = outlives and length + redial < spec.resume
        return survives, closed | silent, None if spec.resume and outlives else timeout + slack
    if fault == "frozen sshd":
        elsewhere = way == "fallback" and helper == "target" and spec.resume
        bound = timeout + slack + min(backlog, 6)
        return (
            length + 2 < timeout or bool(elsewhere),
            silent,
            bound if length > bound and not elsewhere else None,
        )
    if fault in ("frozen helper", "killed helper"):
        bound = spec.dead_after + 13 + 2 * backlog if fault == "frozen helper" else 6 + backlog
        must_cut = helper and (fault == "killed helper" or length > bound)
        survives = not helper or (fault == "frozen helper" and length + 3 < spec.dead_after)
        return survives, {"resume_failed"}, bound if must_cut else None
    assert fault == "last leg"
    if helper == "target":
        causes = {"resume_failed" if spec.resume else "target_silent"}
        return 2 * length + 3 < timeout, causes, timeout + slack + 2 if length == FOR_GOOD else None
    watched = helper or spec.ssh
    survives = not watched or 2 * length + 2 < 0.8 * spec.dead_after
    bound = spec.dead_after + 5 if helper else 1.3 * spec.dead_after + 6
    return (
        survives,
        {"target_silent"},
        bound if (helper or (spec.ssh and spec.up.gap)) and length == math.inf else None,
    )
