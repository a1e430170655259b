"""Each alert is fired by a real fault, has its advice followed, and clears. The Prometheus is real."""

import re
import shlex
import threading
import time
from contextlib import suppress

import pytest

from tests.lab import echo, echoes, free_port, wait_for
from tests.lab.prometheus import MINUTE, RULES, Prometheus, panel
from tests.lab.prompting import CODE_PROMPT, SECRET, PromptingBastion
from tests.lab.site import Site
from tests.lab.terminal import at_terminal


def bastion(lab, name, port, more=""):
    return (
        f'[bastions.{name}]\nhost = "127.0.0.1"\nport = {port}\nuser = "{lab.user}"\n'
        f'identity_files = "~/.ssh/id_ed25519"\nknown_hosts = []\n{more}\n'
    )


def advised(text):
    """The arguments of the last jumpd command that a text names."""
    return shlex.split(re.findall(r"`jumpd (.*?)`", text)[-1])


def follow(jumpd, alert):
    """Run an alert's advice, and return all that it prints."""
    done = jumpd.run(*advised(alert["annotations"]["summary"]))
    return done.stdout + done.stderr


def assert_outlives_a_restart(prometheus, jumpd, alert):
    """`activeAt` would be later if it had cleared even for a moment."""
    jumpd.run("restart", check=True)
    prometheus.wait(f"jumpd_start_timestamp_seconds == {jumpd.metric('jumpd_start_timestamp_seconds')}")
    time.sleep(MINUTE)
    [now] = prometheus.alerts(alert["labels"]["alertname"], **alert["labels"])
    assert (now["state"], now["activeAt"]) == ("firing", alert["activeAt"])


def assert_every_series_in_the_rules_exists(prometheus):
    rules = [rule["query"] for group in prometheus.api("rules")["groups"] for rule in group["rules"]]
    assert len(rules) == RULES.read_text().count("- alert:")
    for rule in rules:
        selectors = re.findall(r"\b(?:jumpd_\w+(?:\{.*?\})?|up\{.*?\})", rule)
        assert selectors, rule
        for selector in selectors:
            found = prometheus.wait(selector)
            for label, choices in re.findall(r'(\w+)=~"(.*?)"', selector):
                assert {series[label] for series in found} == set(choices.split("|"))


def kill(jumpd):
    jumpd.process.kill()
    jumpd.process.wait()


def test_a_kill_shows_in_why_in_an_alert_and_on_the_dashboard(lab):
    site = Site(lab)
    jumpd, prometheus = site.jumpd, Prometheus(lab, site.jumpd)
    site.tunnel()
    prometheus.wait("jumpd_tunnels_open == 1")
    assert_every_series_in_the_rules_exists(prometheus)
    assert prometheus.query(panel("Last crash")) == []
    began = time.time()
    kill(jumpd)
    jumpd.start()
    told = follow(jumpd, prometheus.fires("JumpdCrashed"))
    assert "daemon_died" in told
    assert f"127.0.0.1:{site.echo.port}" in told
    prometheus.wait(f"({panel('Last crash')}) > {began * 1000}")
    prometheus.wait(f"({panel('Cuts in 10 min')}) >= 1")
    prometheus.wait(f"({panel('Uptime')}) < time() - {began}")
    assert prometheus.query(panel("Cuts in this time range")) == [{"bastion": "prod"}]


@pytest.mark.slow
def test_a_dead_daemon_fires_until_it_is_back_and_its_crash_outlives_a_restart(lab):
    jumpd = lab.jumpd()
    prometheus = Prometheus(lab, jumpd)
    kill(jumpd)
    assert "no daemon is running" in follow(jumpd, prometheus.fires("JumpdDown"))
    jumpd.start()
    prometheus.clears("JumpdDown")
    assert_outlives_a_restart(prometheus, jumpd, prometheus.fires("JumpdCrashed"))
    prometheus.clears("JumpdCrashed")
    assert prometheus.query(panel("Last crash"))


@pytest.mark.slow
def test_a_restart_under_an_open_tunnel_and_a_stop_raise_nothing(lab):
    site = Site(lab)
    jumpd, prometheus = site.jumpd, Prometheus(lab, site.jumpd)
    stream = site.tunnel()
    jumpd.run("restart", check=True)
    prometheus.wait("jumpd_predecessors == 1")
    assert echoes(stream.sock)
    stream.sock.close()
    prometheus.wait("jumpd_predecessors == 0")
    time.sleep(2 * MINUTE)
    assert prometheus.query("ALERTS{alertstate='firing'}") == []
    jumpd.run("stop", check=True)
    jumpd.start()
    time.sleep(2 * MINUTE)
    prometheus.shows(prod="up")
    assert prometheus.ever_raised() == set()


@pytest.mark.slow
def test_a_bad_reload_fires_until_a_good_one(lab):
    jumpd = lab.jumpd()
    prometheus = Prometheus(lab, jumpd)
    jumpd.write_config("supervise.dead_aftr = 3")
    assert jumpd.run("reload").returncode
    assert "dead_aftr" in follow(jumpd, prometheus.fires("JumpdReloadFailed"))
    prometheus.wait(f"({panel('Config')}) == 1")
    jumpd.write_config("supervise.dead_after = 3")
    jumpd.run("reload", check=True)
    prometheus.wait(f"({panel('Config')}) == 0")
    wait_for(lambda: not prometheus.alerts("JumpdReloadFailed"), 3 * MINUTE)


@pytest.mark.slow
def test_a_config_with_a_taken_port_fires_for_as_long_as_it_is_taken(lab):
    jumpd, squatter = lab.jumpd(), lab.server(echo)
    prometheus = Prometheus(lab, jumpd)
    jumpd.write_config(
        f'[listen]\nssh = "127.0.0.1:{squatter.port}"\nmetrics = "127.0.0.1:{jumpd.metrics_port}"\n'
    )
    assert jumpd.run("reload").returncode
    alert = prometheus.fires("JumpdReloadFailed")
    assert jumpd.run("restart").returncode
    time.sleep(16 * MINUTE)
    assert prometheus.fires("JumpdReloadFailed")["activeAt"] == alert["activeAt"]
    assert str(squatter.port) in follow(jumpd, alert)
    squatter.close()
    follow(jumpd, alert)
    prometheus.clears("JumpdReloadFailed")


def test_bastions_that_nobody_has_used_are_known_with_no_login_no_prompt_and_one_dial(lab):
    sshd, asking, ran = lab.sshd(), PromptingBastion(lab), lab.dir / "ran"
    cable, dead = lab.proxy(sshd), lab.server(lambda sock: None)
    jumpd = lab.jumpd(
        'routes = [{ targets = "db", via = "asking,inner" }]\n'
        + bastion(lab, "well", cable.port)
        + bastion(lab, "dead", dead.port)
        + bastion(lab, "asking", asking.port)
        + bastion(lab, "inner", sshd.port)
        + bastion(lab, "proxied", free_port(), f'proxy_command = "touch {ran}"')
    )
    prometheus = Prometheus(lab, jumpd)
    alert = prometheus.fires("JumpdBastionUnreachable", bastion="dead")
    prometheus.shows(well="up", dead="down", asking="up", inner="unknown", proxied="unknown")
    assert len(prometheus.alerts("JumpdBastionUnreachable")) == 1
    assert (cable.connections, dead.accepted, sshd.logins(), asking.challenges) == (1, 1, 0, 0)
    assert not ran.exists()
    assert "[bastion_unreachable]" in follow(jumpd, alert)

    jumpd.write_config(bastion(lab, "well", cable.port))
    jumpd.run("reload", check=True)
    prometheus.shows(well="up")
    wait_for(lambda: not prometheus.alerts("JumpdBastionUnreachable"), MINUTE)


@pytest.mark.slow
def test_an_unused_alias_that_is_down_fires_across_a_restart_and_clears_by_itself(lab):
    sshd, ssh_config = lab.sshd(start=False), lab.dir / "ssh_config"
    ssh_config.write_text(f"Host office-gw\n  HostName 127.0.0.1\n  Port {sshd.port}\n")
    jumpd = lab.jumpd(f'ssh_config = "{ssh_config}"\nroutes = [{{ targets = "db", via = "office-gw" }}]')
    prometheus = Prometheus(lab, jumpd)
    alert = prometheus.fires("JumpdBastionUnreachable", bastion="office-gw")
    assert_outlives_a_restart(prometheus, jumpd, alert)
    sshd.start()
    prometheus.clears("JumpdBastionUnreachable")
    prometheus.shows(**{"office-gw": "up"})
    assert sshd.logins() == 0


@pytest.mark.slow
def test_a_dead_bastion_that_is_given_another_address_has_one_row_and_the_old_is_left_alone(lab):
    site, replacement = Site(lab), lab.sshd()
    jumpd, prometheus = site.jumpd, Prometheus(lab, site.jumpd)
    stream = site.tunnel()
    site.bastion.kill()  # The cable still counts whoever dials it.
    stream.finish()
    prometheus.fires("JumpdBastionUnreachable", bastion="prod")
    moved = f'host = "localhost"\nport = {replacement.port}'
    jumpd.write_config(site.config.replace(f'host = "127.0.0.1"\nport = {site.cable.port}', moved))
    jumpd.run("reload", check=True)
    dialled = site.cable.connections
    prometheus.clears("JumpdBastionUnreachable")
    prometheus.shows(prod="up")
    site.tunnel()
    assert [(link["bastion"], link["state"]) for link in jumpd.status()["links"]] == [("prod", "up")]
    time.sleep(35)  # Longer than the gap between redials, or between checks.
    assert site.cable.connections == dialled
    assert prometheus.states() == {"prod": "up"}


@pytest.mark.slow
def test_the_advice_for_an_inner_hop_goes_by_its_route(lab):
    outer, inner = lab.sshd(), lab.sshd(start=False)
    jumpd = lab.jumpd(
        'routes = [{ targets = "db", via = "outer,inner" }]\n'
        + bastion(lab, "outer", outer.port, "unattended = true")
        + bastion(lab, "inner", inner.port)
    )
    prometheus = Prometheus(lab, jumpd)
    alert = prometheus.fires("JumpdBastionUnreachable", bastion="inner")
    assert f"127.0.0.1:{inner.port} refused a connection from outer" in follow(jumpd, alert)
    prometheus.shows(outer="up", inner="down")
    inner.start()
    jumpd.run(*advised(alert["annotations"]["summary"]), check=True)
    prometheus.clears("JumpdBastionUnreachable")
    prometheus.shows(outer="up", inner="up")


@pytest.mark.slow
def test_what_doctor_fails_to_do_moves_no_alert(lab):
    site, asking = Site(lab), PromptingBastion(lab)
    others = {"dead": free_port(), "refusing": lab.sshd(authorized=[]).port, "asking": asking.port}
    jumpd = site.jumpd
    more = "".join(bastion(lab, name, port) for name, port in others.items())
    jumpd.write_config(f"supervise.probe = false\n{site.config}{more}")
    jumpd.run("reload", check=True)
    prometheus = Prometheus(lab, jumpd)
    for name, cause in zip(others, ("bastion_unreachable", "auth_failed", "login_required"), strict=True):
        assert f"[{cause}]" in jumpd.run("doctor", "--via", name).stdout
    assert "[target_refused]" in jumpd.run("doctor", "127.0.0.1", free_port()).stdout
    time.sleep(3 * MINUTE)
    assert prometheus.ever_raised() == set()
    assert prometheus.states()["dead"] == "unknown"


@pytest.mark.slow
def test_a_refused_login_fires_across_a_restart_until_one_works(lab):
    site = Site(lab)
    jumpd, prometheus = site.jumpd, Prometheus(lab, site.jumpd)
    site.bastion.authorized_keys.write_text("")
    assert jumpd.run("connect", "127.0.0.1", site.echo.port).returncode
    alert = prometheus.fires("JumpdLoginFailing", bastion="prod", result="auth_failed")
    assert_outlives_a_restart(prometheus, jumpd, alert)
    time.sleep(11 * MINUTE)
    prometheus.shows(prod="login refused")
    assert "[auth_failed]" in follow(jumpd, alert)
    site.bastion.authorized_keys.write_text(lab.key.pub)
    jumpd.run(*advised(follow(jumpd, alert)), check=True)  # It holds back, and says how to try at once.
    prometheus.clears("JumpdLoginFailing")
    jumpd.run("logout", "prod", check=True)
    time.sleep(3 * MINUTE)
    assert prometheus.alerts("JumpdLoginFailing") == []


@pytest.mark.slow
def test_a_lost_link_that_needs_a_person_fires_until_one_logs_in(lab):
    cable = lab.proxy(PromptingBastion(lab))
    jumpd = lab.jumpd(bastion(lab, "prod", cable.port))
    prometheus = Prometheus(lab, jumpd)

    def answer(*command):
        terminal = at_terminal(lab, jumpd, *command)
        terminal.answer(CODE_PROMPT, SECRET)
        assert terminal.finish()[0] == 0

    answer("login", "prod")
    prometheus.wait('jumpd_links{state="up"} == 1')
    cable.reset()
    alert = prometheus.fires("JumpdLoginFailing", bastion="prod", result="login_required")
    prometheus.shows(prod="login required")
    answer(*advised(follow(jumpd, alert)))
    prometheus.clears("JumpdLoginFailing")


@pytest.mark.slow
def test_a_login_that_the_listener_refuses_fires(lab):
    jumpd = lab.jumpd()
    prometheus = Prometheus(lab, jumpd)
    assert lab.ssh(jumpd.listener(), "true", options=["-oPubkeyAuthentication=no"]).returncode
    assert "listener refused a client" in follow(jumpd, prometheus.fires("JumpdListenerRefusing"))
    prometheus.clears("JumpdListenerRefusing")


@pytest.mark.slow
def test_tunnels_that_keep_failing_with_target_unreachable_fire_until_that_stops(lab):
    """The target's queue of connections is full, so its kernel drops each further SYN."""
    site, target = Site(lab, start=False), lab.local.listen()
    target.listen(0)
    port, jumpd = target.getsockname()[1], site.jumpd
    lab.local.connect("127.0.0.1", port)
    jumpd.write_config(f"supervise.connect_timeout = 1\n{site.config}")
    jumpd.start()
    prometheus = Prometheus(lab, jumpd)
    site.tunnel("--wait", "30s")
    forward = int(jumpd.run("forward", "127.0.0.1", port, check=True).stdout.rpartition(":")[2])

    def try_again():
        lab.local.connect("127.0.0.1", forward)
        time.sleep(MINUTE / 8)
        return prometheus.query('ALERTS{alertname="JumpdTunnelsFailing", alertstate="firing"}')

    wait_for(try_again, 12 * MINUTE, "the alert, while that first success still counts")
    alert = prometheus.fires("JumpdTunnelsFailing", cause="target_unreachable")
    assert f"127.0.0.1:{port}" in follow(jumpd, alert)
    site.tunnel()
    wait_for(lambda: not prometheus.alerts("JumpdTunnelsFailing"), 5 * MINUTE)


@pytest.mark.slow
def test_a_cut_fires_across_a_restart_and_a_long_hold_until_it_is_resumed(lab):
    site = Site(lab)
    jumpd, prometheus = site.jumpd, Prometheus(lab, site.jumpd)
    _, held = site.tunnel(), site.tunnel("--resume", "3m")
    site.cable.silence()
    cut = prometheus.fires("JumpdTunnelsCut", bastion="prod", cause="bastion_silent")
    hold = prometheus.fires("JumpdTunnelsHeld", bastion="prod")
    assert_outlives_a_restart(prometheus, jumpd, cut)
    assert prometheus.fires("JumpdTunnelsHeld")["activeAt"] == hold["activeAt"]
    assert "bastion_silent" in follow(jumpd, cut)
    assert "held" in follow(jumpd, hold)
    site.cable.restore()
    prometheus.clears("JumpdTunnelsHeld")
    assert echoes(held.sock)
    prometheus.clears("JumpdTunnelsCut")


@pytest.mark.slow
def test_a_client_over_the_limit_fires(lab):
    site = Site(lab, "[limits]\ntunnels = 1\n")
    jumpd, prometheus = site.jumpd, Prometheus(lab, site.jumpd)
    site.tunnel()
    assert jumpd.run("connect", "127.0.0.1", site.echo.port).returncode
    assert "limits.tunnels" in follow(jumpd, prometheus.fires("JumpdFailingClients", cause="overloaded"))
    prometheus.clears("JumpdFailingClients")


@pytest.mark.slow
def test_a_slow_link_fires_until_it_is_quick(lab):
    sshd, target, slow = lab.sshd(), lab.server(echo), threading.Event()

    def copy(source, sink, may_lag):
        with suppress(OSError):
            while data := source.recv(1 << 16):
                time.sleep(1.5 if may_lag and slow.is_set() else 0)
                sink.sendall(data)

    def relay(client):
        server = lab.local.connect("127.0.0.1", sshd.port, timeout=60)
        threading.Thread(target=copy, args=[client, server, False], daemon=True).start()
        copy(server, client, True)

    jumpd = lab.jumpd(bastion(lab, "far", lab.server(relay).port))
    prometheus = Prometheus(lab, jumpd)
    assert echoes(jumpd.connect("127.0.0.1", target.port, "--via", "far").sock)
    slow.set()
    assert "far" in follow(jumpd, prometheus.fires("JumpdLinkSlow", bastion="far"))
    slow.clear()
    prometheus.clears("JumpdLinkSlow")
