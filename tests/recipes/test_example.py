"""The project in examples/terraform, run as its README says."""

import re
import shlex
import shutil

import pytest

from tests.lab import need, wait_for
from tests.lab.daemon import but_for_host_keys
from tests.lab.site import ROOT
from tests.lab.terraform import _need_pty

EXAMPLE = ROOT / "examples/terraform"


@pytest.mark.parametrize("program", ["terraform", pytest.param("tofu", marks=pytest.mark.slow)])
def test_the_example_provisions_through_a_new_bastion_and_through_its_replacement(lab, program):
    _need_pty()
    need("sshd")
    jumpd, project = lab.jumpd(start=False), lab.dir / "example"
    shutil.copytree(EXAMPLE, project, ignore=shutil.ignore_patterns(".*", "*.tfstate*"))
    create, replace, destroy = re.findall(
        r"(?m)^jumpd run -- terraform .*", (EXAMPLE / "README.md").read_text()
    )

    def run(line):
        arguments = [
            need(program) if word == "terraform" else word for word in shlex.split(line, comments=True)
        ]
        env = {"CHECKPOINT_DISABLE": "1", "TF_CLI_ARGS": "-auto-approve -no-color"}
        done = jumpd.run(*arguments[1:], cwd=project, env=env, timeout=120)
        assert done.returncode == 0, done.stdout + done.stderr
        return done

    first, second = run(create), run(replace)
    for done in first, second:
        assert "(remote-exec): hello from app" in done.stdout
        assert "PRIVATE KEY" not in done.stdout
        assert but_for_host_keys(done.stderr) == "jumpd: 1 tunnel, no network fault seen\n"
    hop = f"{lab.user}@127.0.0.1:{(project / '.hosts/bastion/port').read_text().strip()}"
    assert [record["route"] for record in jumpd.why()] == [hop, hop]
    assert "(local-exec): forgot " in second.stdout
    assert len({event["fingerprint"] for event in jumpd.events("host_key_learnt")}) == 2
    run(destroy)
    wait_for(lambda: not lab.local.processes.pids(), what="both sshds to end")
