"""What counts as the owner's key, and for how long."""

import shlex
import subprocess

import pytest

from tests.cli.test_setup import apply, terraform_project
from tests.lab import Key, echo, keygen
from tests.lab.site import as_nobody
from tests.lab.trips import Trips, bastion, certify, start_agent
from tests.listeners.test_ssh_listener import visit


def agent_at(lab, path, key, **user):
    agent = lab.local.spawn(["ssh-agent", "-D", "-a", path], stdout=subprocess.PIPE, cwd="/", **user)
    assert agent.stdout.readline()
    lab.local.run(["ssh-add", key.path], env={"SSH_AUTH_SOCK": path}, check=True)
    return agent


@pytest.mark.parametrize("whose", ["a caller's", "the daemon's"])
def test_another_users_agent_at_the_path_of_the_owners_is_not_the_owners(lab, whose):
    own, strangers = keygen(lab.dir / "own"), keygen(lab.dir / "strangers")
    path = lab.folder("shared") / "agent"
    lab.dir.chmod(0o711)
    path.parent.chmod(0o1777)
    env, agent = {"SSH_AUTH_SOCK": str(path)}, agent_at(lab, path, own)
    gate = lab.sshd(authorized=[strangers])
    trips = Trips(lab, lab.jumpd(bastion(gate), env=env if whose == "the daemon's" else {}))
    trips.succeed("direct", env=env if whose == "a caller's" else {})
    assert visit(trips.jumpd, own, trips.server) == "echo"
    agent.terminate()
    agent.wait()
    agent_at(lab, path, strangers, **as_nobody())
    for user in ("jumpd", "via=direct"):
        assert visit(trips.jumpd, strangers, trips.server, user) == "refused"
    assert "not by you" in trips.fail("auth_failed", env=env)
    assert gate.logins() == 0


def test_a_caller_whose_agent_has_gone_leaves_the_owners_agent_in_use(lab):
    key = keygen(lab.dir / "own")
    trips = Trips(lab, lab.jumpd())
    for path in (start_agent(lab, key), str(lab.dir / "gone")):
        trips.succeed("direct", env={"SSH_AUTH_SOCK": path})
        assert visit(trips.jumpd, key, trips.server) == "echo"


@pytest.mark.parametrize("daemon", ["run", "serve"])
def test_terraform_with_a_certificate_works_and_prints_no_key(lab, daemon):
    project, authority = terraform_project(lab), keygen(lab.dir / "authority")
    project.target.authorized_keys.write_text(f"cert-authority {authority.pub}\n")
    certificate = certify(authority, lab.key, "-n", lab.user)
    main = project.dir / "main.tf"
    main.write_text(
        main.read_text().replace("connection {", f'connection {{\ncertificate = file("{certificate}")')
    )
    if daemon == "run":
        project.works(project.prefix + apply("terraform"))
    else:
        project.jumpd.start()
        project.works(["sh", "-ec", f"{project.commented('export ')}\n{shlex.join(apply('terraform'))}"])
    assert "PRIVATE KEY" not in project.output()


def test_a_client_key_that_was_printed_is_revoked_by_removing_it_and_replaced_by_a_reload(lab):
    jumpd, server = lab.jumpd(), lab.server(echo)
    path = jumpd.state / "client_key"

    def copy(with_certificate):
        """asyncssh offers the certificate that lies beside a key, and then the key."""
        folder = lab.folder("copy")
        for file in jumpd.state.glob("client_key*"):
            if with_certificate or "cert" not in file.name:
                (folder / file.name).write_bytes(file.read_bytes())
        return Key(folder / path.name)

    def answers(keys):
        return [visit(jumpd, key, server) for key in keys]

    printed = [copy(False), copy(True)]
    assert answers(printed) == ["echo", "echo"]
    path.unlink()
    assert answers(printed) == ["refused", "refused"]
    jumpd.run("reload", check=True)
    fresh = [copy(False), copy(True)]
    assert fresh[0].pub != printed[0].pub
    assert answers(printed + fresh) == ["refused", "refused", "echo", "echo"]


def test_a_certificate_counts_only_if_jumpds_own_key_signed_it(lab):
    jumpd, server, stranger = lab.jumpd(), lab.server(echo), keygen(lab.dir / "stranger")
    for authority in (stranger, lab.key):
        certify(authority, stranger, "-n", "jumpd")
        assert visit(jumpd, stranger, server) == "refused"


# After a suspend the wall clock and CLOCK_BOOTTIME have moved on, and CLOCK_MONOTONIC has not.
SLEEPING_CLOCKS = """
import os, time

def slept():
    return os.stat(os.path.join(os.path.dirname(__file__), "slept")).st_size

clock_gettime, wall = time.clock_gettime, time.time
time.clock_gettime = lambda clock: clock_gettime(clock) + slept() * (clock != time.CLOCK_MONOTONIC)
time.time = lambda: wall() + slept()
"""


def sleepy_daemon(lab, config=""):
    """A daemon, and a function that stands in for its machine's sleeping so many seconds."""
    folder = lab.folder("clocks")
    (folder / "sitecustomize.py").write_text(SLEEPING_CLOCKS)
    (folder / "slept").touch()

    def sleep(seconds):
        with (folder / "slept").open("ab") as file:
            file.write(bytes(seconds))

    return lab.jumpd(config, env={"PYTHONPATH": str(folder)}), sleep


def test_a_sleep_counts_towards_max_age(lab):
    gate = lab.sshd()
    jumpd, sleep = sleepy_daemon(lab, "supervise.links = 1\n" + bastion(gate, max_age="1h"))
    trips = Trips(lab, jumpd)
    trips.hold()
    for seconds, logins in [(60, 1), (3600, 2)]:
        sleep(seconds)
        trips.succeed()
        assert gate.logins() == logins


def test_a_sleep_counts_towards_an_added_keys_lifetime(lab):
    key = keygen(lab.dir / "added")
    gate = lab.sshd(authorized=[key])
    jumpd, sleep = sleepy_daemon(lab, bastion(gate))
    trips = Trips(lab, jumpd)
    jumpd.run("add-key", "--lifetime", "1h", key.path, check=True)
    for seconds, answer in [(60, "echo"), (3600, "refused")]:
        sleep(seconds)
        assert visit(jumpd, key, trips.server) == answer
    trips.fail("auth_failed")
