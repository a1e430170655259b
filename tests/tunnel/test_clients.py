"""Unmodified ssh, scp, rsync and Terraform, through one bastion and through two."""

import json
import os

import pytest

from tests.lab import JUMPD, keygen, need, remote_exec
from tests.scenes import cuts, route, shell

HOPS = pytest.mark.parametrize("hops", [1, 2])


@HOPS
def test_ssh_and_scp_work_by_every_way_in(lab, hops):
    bastions, target = [lab.sshd() for _ in range(hops)], lab.sshd()
    jumpd = lab.jumpd(route(*bastions))
    original = lab.dir / "original"
    original.write_bytes(os.urandom(3 << 20))
    ways = [
        {"through": jumpd},
        {"through": jumpd, "connect_options": ["--fdpass"]},
        {"through": jumpd.listener()},
    ]
    for number, way in enumerate(ways):
        done = lab.ssh(target, "echo hello; exit 3", **way)
        assert (done.returncode, done.stdout) == (3, "hello\n")
        copy = lab.dir / f"copy{number}"
        assert lab.ssh(target, original, target.remote(copy), program="scp", **way).returncode == 0
        assert copy.read_bytes() == original.read_bytes()
    assert [bastion.logins() for bastion in bastions] == [1] * hops
    assert cuts(jumpd) == []


def test_rsync_works(lab):
    target, jumpd = lab.sshd(), lab.jumpd(route(lab.sshd()))
    (lab.dir / "from").write_bytes(os.urandom(1 << 20))
    shell_option = f"{need('ssh')} -F {lab.ssh_config(target, jumpd)}"
    lab.local.run(
        [need("rsync"), "-e", shell_option, lab.dir / "from", target.remote(lab.dir / "to")], check=True
    )
    assert (lab.dir / "to").read_bytes() == (lab.dir / "from").read_bytes()


@HOPS
@pytest.mark.slow_except("1")
def test_terraform_runs_twenty_resources_on_at_most_four_logins(lab, hops):
    bastions, target = [lab.sshd() for _ in range(hops)], lab.sshd()
    jumpd = lab.jumpd(route(*bastions))
    path = f"{target.tmp}/file-${{count.index}}"
    upload = f'provisioner "file" {{\n content = "body ${{count.index}};"\n destination = "{path}"\n}}'
    hcl = remote_exec(target, f"cat {path}", through=jumpd.listener(), count=20, extra_provisioners=upload)
    done = lab.terraform(hcl).apply("-parallelism=20")
    assert done.returncode == 0, done.stdout
    for number in range(20):
        assert f"run[{number}] (remote-exec): body {number};" in done.stdout
    assert all(bastion.logins() <= 4 for bastion in bastions)
    assert cuts(jumpd) == []


def test_terraform_may_hold_the_bastion_and_its_key_only_in_variables(lab):
    key = keygen(lab.dir / "bastion_key")
    bastion, target, jumpd = lab.sshd(authorized=[key]), lab.sshd(), lab.jumpd()
    give_key = f"""provisioner "local-exec" {{
        command = "{JUMPD} add-key --env KEY"
        environment = {{ KEY = var.key }}
    }}"""
    hcl = remote_exec(
        target, "echo got-in", through=jumpd.listener("via=${var.bastion}"), extra_provisioners=give_key
    )
    hcl = hcl.replace("connection {", "connection {\n bastion_private_key = var.key")
    hcl += 'variable "key" {}\nvariable "bastion" {}\n'
    done = lab.terraform(
        hcl, env=jumpd.env | {"TF_VAR_key": key.private, "TF_VAR_bastion": bastion.hop}
    ).apply()
    assert done.returncode == 0 and "): got-in" in done.stdout, done.stdout
    assert bastion.logins() == 1
    stored = [jumpd.log(), json.dumps(jumpd.status()), *(path.read_text() for path in jumpd.state.iterdir())]
    assert not any(key.private.splitlines()[3] in text for text in stored)


def test_terraform_prints_why_an_open_failed(lab):
    target, jumpd = lab.sshd(start=False), lab.jumpd(route(lab.sshd()))
    done = lab.terraform(remote_exec(target, "true", through=jumpd.listener(), timeout="2s")).apply()
    assert done.returncode == 1
    assert "[target_refused]" in done.stdout


def test_terraform_0_11_applies_through_the_listener(lab):
    target, jumpd = lab.sshd(), lab.jumpd(route(lab.sshd()))
    hcl = remote_exec(target, "echo old-but-fine", through=jumpd.listener(), program="terraform011")
    done = lab.terraform(hcl, program="terraform011").apply()
    assert done.returncode == 0 and "): old-but-fine" in done.stdout, done.stdout


def test_a_cut_reaches_ssh_with_its_cause_by_either_way_in(lab):
    cable, target = lab.proxy(lab.sshd()), lab.sshd()
    jumpd = lab.jumpd(route(cable))
    clients = [shell(lab, target, through) for through in (jumpd, jumpd.listener())]
    cable.reset()
    for client in clients:
        assert client.wait(10) == 255
        assert "cut [bastion_closed]" in client.stderr.read()
