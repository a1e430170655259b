"""A uid with no passwd entry and no home, with or without ssh."""

import os
import random
import shutil

import pytest

from tests.lab import JUMPD, echo
from tests.lab.office import show_programs


@pytest.mark.parametrize("has_ssh", [True, False], ids=["ssh", "no ssh"])
@pytest.mark.parametrize("home", ["/", None])
@pytest.mark.slow_except("/-ssh", "None-no ssh")
def test_a_run_works_and_keeps_what_it_has_learnt(lab, home, has_ssh):
    network, uid = lab.network(), random.SystemRandom().randrange(200_000, 2_000_000)
    client, bastion, server = network.client, network.bastions[0], lab.server(echo, network.targets[0].host)
    show_programs(client)
    lab.dir.chmod(0o755)
    lab._cleanup.callback(shutil.rmtree, f"/tmp/jumpd-{uid}", ignore_errors=True)
    os.chown(key := shutil.copy(lab.key.path, lab.dir / "ci"), uid, uid)
    if not has_ssh:
        client.run(["mount", "--bind", "/dev/null", "/usr/bin/ssh"], check=True)
    env = ["env", "-i", f"PATH={os.path.dirname(JUMPD)}:/usr/bin:/bin", *([f"HOME={home}"] if home else [])]
    user = ["setpriv", f"--reuid={uid}", "--regid=0", "--clear-groups", "--", *env, "jumpd"]
    run = [*user, "run", "--via", f"root@{bastion.address}", "--identity", key, "--resume", "90s"]
    send = f"import socket; s = socket.create_connection(('{server.address}', {server.port})); "
    send += "s.sendall(b'ping'); print(s.recv(4).decode())"
    first = client.run([*run, "--capture", "10.201.0.0/24", "--", "python", "-c", send], cwd="/")
    assert (first.returncode, first.stdout) == (0, "ping\n"), first.stderr
    second = client.run([*run, "--", "jumpd", "connect", server.address, server.port], cwd="/", input="ping")
    assert (second.stdout, second.stderr) == ("ping", "jumpd: 1 tunnel, no network fault seen\n")
    assert client.run([*user, "why"], cwd="/", check=True).stdout.count(server.address) == 2
