"""Probes and verdicts, on a scripted clock."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jumpd.core.probing import ProbeResult, Reason, TargetWatch


def play(script=None, answer=None, proven=lambda now: now, seconds=120):
    """Returns when probes went out, and when the verdict came."""
    watch, probes = TargetWatch(0), []
    for now in (step / 4 for step in range(4 * seconds)):
        if script:
            script(watch, now)
        if reason := watch.probe_wanted(now, 20):
            watch.probe_sent(now, reason)
            probes.append((now, reason))
            if answer:
                watch.probe_ended(now, answer)
        if watch.convicts(now, 20, proven(now)):
            return probes, now
    return probes, None


def test_writes_that_a_quiet_target_took_long_before_the_probe_do_not_use_a_hold_up():
    watch = TargetWatch(0)
    for now in range(1, 300):
        watch.client_wrote(now)
    watch.probe_sent(300, Reason.IDLE)
    assert watch.away_for(316, 20) == 16 + 7


def test_an_idle_dead_target_is_probed_once_and_convicted():
    assert play() == ([(10, Reason.IDLE)], 26)


def test_an_unanswered_ping_brings_the_probe_forward():
    assert play(lambda watch, now: now == 2 and watch.client_wrote(now)) == ([(7, Reason.SUSPICION)], 23)


def test_a_probe_that_was_lost_with_its_link_is_soon_sent_again():
    def lose_the_link(watch, now):
        if now == 12:
            watch.probe_ended(now, ProbeResult.NO_VERDICT)
            watch.probe_link_lost(now)

    assert play(lose_the_link) == ([(10, Reason.IDLE), (14, Reason.IDLE)], 30)


def test_answered_pings_need_no_probe():
    def keepalive(watch, now):
        if now % 6 == 5.75:
            watch.client_wrote(now)
        if now % 6 == 0:
            watch.target_spoke(now, now)

    assert play(keepalive, seconds=3600) == ([], None)


def test_a_healthy_idle_target_is_probed_every_five_minutes():
    probes, verdict = play(answer=ProbeResult.CONNECTED, seconds=1000)
    assert [now for now, _ in probes] == [10, 315.25, 620.5, 925.75] and verdict is None


def test_refusal_is_life_no_route_is_silence_and_a_prohibition_is_neither():
    assert [
        play(answer=one)[1] for one in (ProbeResult.REFUSED, ProbeResult.UNREACHABLE, ProbeResult.NO_VERDICT)
    ] == [
        None,
        26,
        None,
    ]


def test_a_congested_link_convicts_nobody():
    assert play(proven=lambda now: min(now, 15))[1] is None
    assert play(proven=lambda now: now - 30)[1] == 40 + 16 + 30


def test_bytes_during_an_unanswered_probe_end_the_probing():
    assert play(lambda watch, now: now == 15 and watch.target_spoke(now, now)) == ([(10, Reason.IDLE)], None)


def test_a_probe_that_lands_late_restores_the_guard():
    watch = TargetWatch(0)
    watch.probe_sent(10, Reason.IDLE)
    watch.convicts(10, 20, 10)
    watch.target_spoke(15, 15)
    assert watch.blind
    watch.probe_ended(17, ProbeResult.CONNECTED)
    assert not watch.blind


@pytest.mark.slow
@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(st.integers(), st.sampled_from([1, 5, 20, 120]), st.sampled_from([0.001, 0.02, 0.3]))
def test_the_ration_holds_over_days(seed, dead_after, activity):
    chance, watch = random.Random(seed), TargetWatch(0)
    landed, flying = [], None
    for now in range(0, 2 * 86400, 2):
        if chance.random() < activity:
            watch.client_wrote(now)
        if chance.random() < activity / 4:
            watch.target_spoke(now, now)
        if reason := watch.probe_wanted(now, dead_after):
            watch.probe_sent(now, reason)
            flying = (now + chance.choice([0, 0, 0, 7, 127]), reason)
        if flying and now >= flying[0]:
            answer = chance.choice([ProbeResult.CONNECTED] * 5 + list(ProbeResult))
            watch.probe_ended(now, answer)
            landed += [(now, flying[1])] * (answer is ProbeResult.CONNECTED)
            flying = None

    def least_span(count, *reasons):
        times = [now for now, reason in landed if reason in reasons]
        return min(
            (later - earlier for earlier, later in zip(times, times[count - 1 :], strict=False)), default=1e9
        )

    assert len(landed) > 50
    assert least_span(5, *Reason) > 600  # fail2ban
    assert least_span(15, *Reason) > 1800  # sshguard
    assert least_span(2, Reason.IDLE) >= 300
    assert least_span(3, Reason.SUSPICION) > 600


def behind_a_firewall(writes_from):
    """Port 22 is silent, and the spare port refuses. Returns when the verdict came, if one did."""
    watch = TargetWatch(0)
    for now in (step / 4 for step in range(4 * 600)):
        if now >= writes_from and now % 15 == 0:
            watch.client_wrote(now)
        if reason := watch.probe_wanted(now, 20):
            watch.probe_sent(now, reason)
        elif watch.spare_wanted(now, 20, now):
            watch.spare_sent(now)
            watch.spare_ended(now, ProbeResult.REFUSED)
        if watch.convicts(now, 20, now):
            return now
    return None


def test_a_refusal_on_the_spare_port_excuses_idleness_and_never_an_unanswered_write():
    assert behind_a_firewall(writes_from=1e9) is None
    assert 60 < behind_a_firewall(writes_from=60) <= 60 + 15 + 27
