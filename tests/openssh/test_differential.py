"""Seeded ssh_configs and command lines lead to one place with the block, inside a run, and with neither."""

import re
from pathlib import Path
from random import Random

import pytest

from tests.lab import JUMPD, need, wait_for
from tests.lab.netcat import COMMAND as NETCAT

from .estate import TARGETS

NAMES = ["app", "App2", "db-1", "db-2.internal", "web.internal", "dev-1.internal", "10.9.8.7"]
PATTERNS = ["db-*", "*.internal", "dev-*", "10.9.*", "*.internal !db-*", "app App2", "db-?"]
LINES_PER_SEED = 4


def draw_config(rng, estate, folder):
    ports = [estate.servers[name].port for name in TARGETS]
    ssh = f"ssh -F {folder}/config"

    def way():
        hop = rng.choice(["b1", "b2", "b3"])
        return rng.choice(
            [
                *[f"ProxyJump {hop}"] * 3,
                "ProxyJump b1,b3",
                f"ProxyJump {estate.lab.user}@b1:{estate.servers['b2'].port}",
                "ProxyJump none",
                f"ProxyCommand {ssh} -q -W %h:%p {hop}",
                f"ProxyCommand {ssh} {hop} -o Port={estate.servers['b3'].port} -W [%h]:%p",
                f"ProxyCommand {ssh} {hop} {NETCAT} %h %p",
                f"ProxyCommand {NETCAT} %h %p",
            ]
        )

    def section():
        name, pattern = rng.choice(NAMES), rng.choice(PATTERNS)
        heading = rng.choice(
            [
                *[f"Host {name}", f"Host {pattern}"] * 3,
                f"Match originalhost {pattern.replace(' ', ',')}",
                f'Match originalhost {name} exec "{rng.choice(["true", "false"])}"',
                f"Match originalhost {name} user {estate.lab.user}",
                f"Match final originalhost {name}",
            ]
        )
        master = [
            f"ControlPath {folder}/${{CASE}}-{rng.choice(['%C', '%n'])}",
            "ControlMaster auto",
            "ControlPersist 1",
        ]
        others = [[f"Port {rng.choice(ports)}"], ["User nobody"], ["ServerAliveInterval 7"], master, [], []]
        return "\n  ".join([heading, way(), *rng.choice(others)]) + "\n"

    (folder / "included").write_text(section() + section())
    sections = [section() for _ in range(rng.randint(3, 6))] + [f"Host *\nInclude {folder}/included\n"]
    sections += rng.choice([[], [], ["Host b3\nProxyJump b2\n"]])
    rng.shuffle(sections)
    addresses = "".join(f"Host {name}\nHostName 127.0.0.1\nPort {rng.choice(ports)}\n" for name in NAMES)
    return f"{''.join(sections)}{addresses}Host *\n{estate.text}"


def draw_line(rng, estate):
    name, user, port = rng.choice(NAMES), estate.lab.user, estate.servers[rng.choice(TARGETS)].port
    return rng.choice(
        [
            *[[name]] * 5,
            [f"{user}@{name}"],
            [f"ssh://{user}@{name}:{port}"],
            [name, f"-qp{port}", "-l", user],
            ["-J", "b2", name],
            ["-oProxyJump=b1,b2", name],
            ["-o", "ProxyCommand=none", name],
            ["-o", "ConnectTimeout=20", "-l", "nobody", name],
        ]
    )


def trip(estate, argv, env):
    """How it ended, who answered, and the users and forwards that each server was asked for."""
    marks = {name: len(one.log()) for name, one in estate.servers.items()}
    done = estate.lab.local.run([*argv, "echo $WHO"], env=env)
    logs = {name: one.log()[marks[name] :] for name, one in estate.servers.items()}
    seen = r"userauth-request for user (\S+)|direct_tcpip: .* target \S+ port (\d+)"
    return done.returncode, done.stdout, {name: set(re.findall(seen, log)) for name, log in logs.items()}


@pytest.mark.parametrize("version", ["system", "newest"])
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 16))])
def test_each_command_line_reaches_the_same_host_as_the_same_user_by_the_same_way(shared, seed, version):
    rng, folder, jumpd = Random(seed), shared.lab.folder("d"), shared.jumpd
    ssh = Path(need("ssh") if version == "system" else need("sshd10")).with_name("ssh")
    env = jumpd.env | {"PATH": f"{ssh.parent}:{jumpd.env['PATH']}", "CASE": "setup"}
    (config := folder / "config").write_text(plain := draw_config(rng, shared, folder))
    jumpd.write_config(f'ssh_config = "{config}"\nsupervise.link_idle = 0.5')
    jumpd.run("reload", check=True)
    block = jumpd.run("setup", "ssh", env=env, check=True).stdout
    for number in range(LINES_PER_SEED):
        line, trips = draw_line(rng, shared), {}
        ways = {
            "neither": ("", []),
            "block": (block, []),
            "run": (block * (number % 2), [JUMPD, "run", "--"]),
        }
        for way, (top, under) in ways.items():
            config.write_text(top + plain)
            trips[way] = trip(shared, [*under, "ssh", "-F", config, *line], env | {"CASE": f"{number}{way}"})
            # A link that is still up would not be seen again in its bastion's log.
            wait_for(lambda: not jumpd.metric("jumpd_links", state="up"), what="the links to close")
        assert trips["block"] == trips["neither"] == trips["run"], (line, block + plain)
        assert trips["neither"][0] == 0 or any("nobody" in str(seen) for seen in trips["neither"][2].values())
