"""`jumpd doctor` names the first step that fails, and its fix."""

import os
import re

import pytest

from tests.lab import free_port
from tests.lab.site import Site

STEPS = ["config", "ports", "route", "DNS", "TCP", "host key", "login", "forward", "target", "helper"]


def steps(done):
    return re.findall(r"(?m)^(ok|note|failed) +(.+?) +\d+ ms  (.*)$", done.stdout)


def failure(jumpd, *arguments):
    """The failed step's name and words. It must be the last."""
    done = jumpd.run("doctor", *arguments)
    *before, (result, name, detail) = steps(done)
    assert (done.returncode, result) == (1, "failed"), done.stdout
    assert "failed" not in [step[0] for step in before]
    return name, detail


def test_a_healthy_way_passes_each_step_and_lists_what_would_go_unnoticed(lab):
    site, target = Site(lab), lab.sshd()
    done = site.jumpd.run("doctor", "127.0.0.1", target.port, check=True)
    assert [step[:2] for step in steps(done)] == [("ok", name) for name in STEPS]
    assert steps(done)[-2][2].startswith("SSH-2.0-OpenSSH")
    assert "a firewall that forgets one flow" in done.stdout

    site.jumpd.write_config('supervise.resume = "1m"\n' + site.config)
    site.jumpd.run("reload", check=True)
    done = site.jumpd.run("doctor", "127.0.0.1", target.port, check=True)
    assert steps(done)[-1][2].startswith("it runs on prod")
    assert "forgets one flow" not in done.stdout
    assert "a bastion's reboot" in done.stdout


def test_with_no_host_it_walks_the_routes_as_far_as_the_login(lab):
    done = Site(lab).jumpd.run("doctor", check=True)
    assert [step[1] for step in steps(done)] == STEPS[:7]


def test_a_config_that_changed_or_broke_is_the_first_thing_named(lab):
    jumpd = lab.jumpd()
    jumpd.write_config("supervise.dead_after = 9")
    name, detail = failure(jumpd)
    assert name == "config"
    assert "jumpd reload" in detail
    jumpd.write_config("supervise.dead_afer = 9")
    done = jumpd.run("doctor")
    assert done.returncode == 2
    assert "dead_afer" in done.stderr


def test_it_names_the_process_that_holds_our_port(lab):
    jumpd = lab.jumpd(start=False)
    lab.local.listen(jumpd.ssh_port)
    name, detail = failure(jumpd)
    assert name == "ports"
    assert f"(pid {os.getpid()}). Stop it, or change listen.ssh." in detail


def test_a_name_that_does_not_resolve_fails_at_dns(lab):
    name, detail = failure(lab.jumpd(host=lab.namespace()), "--via", "bastion.invalid")
    assert name == "DNS"
    assert detail.startswith("[bastion_unreachable] bastion.invalid")


def test_a_bastion_that_refuses_is_blamed_on_its_sshd_and_not_on_the_network(lab):
    port = free_port()
    assert f"its sshd runs on port {port}" in failure(lab.jumpd(), "--via", f"127.0.0.1:{port}")[1]


def test_each_fault_on_the_way_is_put_at_its_own_step(lab):
    site, port = Site(lab), free_port()
    stranger, closed = lab.sshd(authorized=[]), lab.sshd(config="AllowTcpForwarding no")
    for arguments, step, cause in [
        (["127.0.0.2"], "route", "no_route"),
        (["--via", f"127.0.0.1:{port}"], "TCP", "bastion_unreachable"),
        (["--via", stranger.hop], "login", "auth_failed"),
        (["--via", closed.hop, "127.0.0.1", site.echo.port], "forward", "forward_prohibited"),
        (["127.0.0.1", port], "target", "target_refused"),
    ]:
        name, detail = failure(site.jumpd, *arguments)
        assert (name, detail.split()[0]) == (step, f"[{cause}]")


def test_a_bastion_that_stalls_after_its_host_key_fails_at_the_login(lab):
    bastion = lab.sshd(start=False)
    bastion.on_key_lookup("sleep 30")
    bastion.start()
    name, detail = failure(lab.jumpd("supervise.connect_timeout = 1"), "--via", bastion.hop)
    assert (name, detail.split()[0]) == ("login", "[bastion_unreachable]")


def test_a_changed_host_key_fails_with_a_fix_that_works(lab):
    site = Site(lab, start=False)
    site.jumpd.run("run", "--login", "prod", "--", "true", check=True)
    site.bastion.replace_host_key()
    name, detail = failure(site.jumpd)
    assert name == "host key"
    site.jumpd.run(*re.search(r"`jumpd (.*)`", detail)[1].split(), check=True)
    site.jumpd.run("doctor", check=True)


@pytest.mark.parametrize("sshd_config", ["ForceCommand /bin/false", "AllowStreamLocalForwarding no"])
def test_a_bastion_that_cannot_run_the_helper_fails_there(lab, sshd_config):
    site = Site(lab, bastion=sshd_config, start=False)
    site.jumpd.write_config('supervise.helper = "bastion"\n' + site.config)
    name, detail = failure(site.jumpd, "127.0.0.1", lab.sshd().port)
    assert name == "helper"
    assert "prod" in detail


def test_it_tries_the_daemons_environment_and_not_the_shells(lab):
    bastion = lab.sshd()
    config = f'[bastions.prod]\nhost = "127.0.0.1"\nproxy_command = "only-here 127.0.0.1 {bastion.port}"\n'
    jumpd, folder = lab.jumpd(config), lab.folder("bin")
    (folder / "only-here").write_text('#!/bin/sh\nexec jumpd connect --via direct "$@"\n')
    (folder / "only-here").chmod(0o755)
    done = jumpd.run("doctor", env={"PATH": f"{folder}:{jumpd.env['PATH']}"})
    assert done.returncode == 1
    assert re.search(r"only-here: .*not found", steps(done)[-1][2])
