"""When Terraform has exited, its run ends about as soon, and with the same status."""

import os
import signal

import pytest

from tests.lab import remote_exec, wait_for
from tests.lab.office import INSIDE
from tests.scenes import seconds_to_exit

RUNS = [pytest.param(["--resume", "90s"], id="resume"), pytest.param([], id="plain", marks=pytest.mark.slow)]


def uploads(lab, net, size, options):
    """The control's apply and the run's, of a resource whose only step uploads a file."""
    target, applies = net.targets[0], []
    (lab.dir / "payload").write_bytes(os.urandom(size))
    jumpd = lab.jumpd(start=False)
    run = [jumpd.program, "run", "--via", net.bastions[0].hop, "--capture", INSIDE, *options, "--"]
    for name, through, under in (("plain", net.bastions[0], []), ("carried", None, run)):
        connection, _ = remote_exec(target, [], through).split('provisioner "remote-exec"')
        step = f'provisioner "file" {{\nsource = "{lab.dir}/payload"\ndestination = "{target.tmp}/{name}"\n}}'
        applies.append(lab.terraform(f"{connection}{step}\n}}", env=jumpd.env).apply(wait=False, under=under))
    return applies


@pytest.mark.parametrize("options", RUNS)
def test_a_complete_apply_succeeds_though_its_goodbye_is_lost(lab, options):
    waits = f"touch {lab.dir}/done-$$; until [ -e {lab.dir}/go ]; do sleep 0.1; done"
    net = lab.network(target={"config": f'ForceCommand eval "$SSH_ORIGINAL_COMMAND"; {waits}'})
    applies = uploads(lab, net, 100, options)
    wait_for(lambda: len(list(lab.dir.glob("done-*"))) == 2, 60, "both uploads")
    net.link.drop_large(sent=True, over=60)
    (lab.dir / "go").touch()
    seconds_to_exit(*(one.process for one in applies), timeout=18)
    assert [one.process.returncode for one in applies] == [0, 0], applies[1].output()
    assert "may still be running" not in applies[1].output()


@pytest.mark.parametrize("options", RUNS)
def test_an_upload_that_ctrl_c_has_aborted_is_not_sent(lab, options):
    """Terraform has written 2 MB, which would take the line 16 s."""
    net = lab.network()
    net.link.limit(1_000_000)
    applies = uploads(lab, net, 8_000_000, options)
    files = [net.targets[0].tmp / name for name in ("plain", "carried")]
    wait_for(lambda: all(one.exists() and one.stat().st_size > 100_000 for one in files), 60, "both uploads")
    for one in applies:
        os.killpg(one.process.pid, signal.SIGINT)
    plain, carried = seconds_to_exit(*(one.process for one in applies))
    assert carried < plain + 8, applies[1].output()
    assert [one.process.returncode for one in applies] == [1, 1]
