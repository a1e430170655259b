"""A tunnel goes where its caller meant, on default settings. The same job without jumpd is the control."""

import json
import re
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from jumpd.core.address import Address
from jumpd.core.selection import Claim, Selection
from tests.lab import JUMPD, Lab, echo, echoes, need, netcat, wait_for
from tests.lab.openssh import CHEAP_KEX
from tests.lab.trips import Trips, bastion, wait_states
from tests.lab.twins import script
from tests.scenes import route

CONNECT = "ProxyCommand jumpd connect %h"


class Desk:
    """An ssh_config that jumpd reads too, and servers that say who they are. The daemon starts on demand."""

    def __init__(self, lab, host=None, config=""):
        self.lab, self.host, self.dir = lab, host or lab.local, lab.folder("desk")
        self.file, self.known_hosts = self.dir / "config", self.dir / "known_hosts"
        self.known_hosts.touch()
        self.write("")
        self.jumpd = lab.jumpd(f'ssh_config = "{self.file}"\n{config}', host=self.host, start=False)

    def server(self, who, host=None, **options):
        return self.trust(self.lab.sshd(host or self.host, env={"WHO": who}, **options))

    def trust(self, server):
        with self.known_hosts.open("a") as file:
            file.write(f"* {server.host_key.pub}\n")
        return server

    def write(self, text):
        self.file.write_text(f"""{text}
            Host *
            IdentityFile {self.lab.key.path}
            IdentityAgent none
            BatchMode yes
            UserKnownHostsFile {self.known_hosts}
            GlobalKnownHostsFile /dev/null
            StrictHostKeyChecking yes
            UpdateHostKeys no
            {CHEAP_KEX}
        """)

    def add_block(self, *options):
        self.file.write_text(
            self.jumpd.run("setup", "ssh", *options, check=True).stdout + self.file.read_text()
        )

    def ssh(self, *arguments, under=(), host=None):
        """Who answered."""
        argv = [*under, need("ssh"), "-F", self.file, *arguments, "echo $WHO"]
        return (host or self.host).run(argv, env=self.jumpd.env, cwd=self.dir, check=True).stdout.strip()


def entry(alias, server, *lines):
    return "\n".join([f"Host {alias}", f"HostName {server.address}", f"Port {server.port}", *lines, ""])


# The port.


@pytest.fixture(scope="module")
def two_ports():
    """One host, with an sshd on 22 and another on 2222."""
    with Lab() as lab:
        desk = Desk(lab, lab.namespace())
        desk.trust(gate := lab.sshd(desk.host, port=2200))
        desk.jumpd.write_config(f'ssh_config = "{desk.file}"\n{route(gate)}')
        for port in (22, 2222):
            desk.server(f"port {port}", port=port)
        yield desk


@pytest.mark.parametrize(
    ("lines", "arguments", "port"),
    [
        ("Port 2222", ["app"], 2222),
        ("", ["-p", "2222", "app"], 2222),
        ("", ["app", "-oPort=2222"], 2222),
        ("", ["ssh://app:2222"], 2222),
        ("Port 2222", ["-p", "22", "app"], 22),
    ],
)
def test_connect_with_no_port_takes_the_port_of_the_calling_ssh(two_ports, lines, arguments, port):
    for proxy in ("", CONNECT):
        two_ports.write(f"Host app\nHostName 127.0.0.1\n{lines}\n{proxy}")
        assert two_ports.ssh(*arguments) == f"port {port}"


@pytest.mark.parametrize("line", ['exec jumpd connect "$1"', 'jumpd connect "$1"; exit $?'])
def test_the_port_is_learnt_through_a_wrapper_script(two_ports, line):
    wrapper = script(two_ports.dir / "wrapper", line)
    two_ports.write(f"Host app\nHostName 127.0.0.1\nProxyCommand {wrapper} %h")
    assert two_ports.ssh("-p", "2222", "app") == "port 2222"


def test_a_port_that_is_given_is_kept(two_ports):
    two_ports.write(f"Host app\nHostName 127.0.0.1\nPort 2222\n{CONNECT} 22")
    assert two_ports.ssh("app") == "port 22"


@pytest.mark.parametrize("lines", ["Host 127.0.0.1", "Host app\nHostName 127.0.0.1"])
def test_another_caller_that_gives_no_port_is_refused_if_ssh_config_sets_one(two_ports, lines):
    two_ports.write(f"{lines}\nPort 2222\n{CONNECT}")
    done = two_ports.jumpd.run("connect", "127.0.0.1", input="SSH-2.0-test\r\n", errors="replace")
    assert (done.returncode, done.stdout) == (2, ""), done
    assert "%p" in done.stderr


def test_another_caller_gets_port_22_if_only_other_hosts_have_a_port(two_ports):
    two_ports.write(f"Host db\nHostName 127.0.0.2\nPort 2222\nHost *\n{CONNECT}")
    stream = two_ports.jumpd.spawn("connect", "127.0.0.1", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    assert stream.stdout.readline().startswith(b"SSH-2.0-")
    assert "127.0.0.1:22" in [tunnel["target"] for tunnel in two_ports.jumpd.status()["tunnels"]]
    stream.kill()


PARAMIKO = """
import sys, paramiko
host = paramiko.SSHConfig.from_path(sys.argv[1]).lookup("app")
client = paramiko.SSHClient()
client.set_missing_host_key_policy(paramiko.AutoAddPolicy)
proxy = paramiko.ProxyCommand(host["proxycommand"]) if "proxycommand" in host else None
try:
    client.connect(host["hostname"], int(host["port"]), key_filename=host["identityfile"], sock=proxy,
                   allow_agent=False, look_for_keys=False, banner_timeout=2)
    print(client.exec_command("echo $WHO")[1].read().decode().strip())
except paramiko.SSHException:
    print(proxy.process.wait(), proxy.process.stderr.read().decode())
"""


def test_paramiko_is_refused_and_the_advice_works(two_ports):
    def paramiko(proxy):
        two_ports.write(f"Host app\nHostName 127.0.0.1\nPort 2222\n{proxy}")
        argv = [sys.executable, "-c", PARAMIKO, two_ports.file]
        return two_ports.host.run(argv, env=two_ports.jumpd.env, check=True).stdout.strip()

    said = paramiko(CONNECT)
    assert said.startswith("2 ") and "%p" in said, said
    assert paramiko(f"{CONNECT} %p") == paramiko("") == "port 2222"


# The destination of a ProxyCommand, now.


def test_a_context_that_is_switched_between_two_ssh_is_followed(lab):
    desk = Desk(lab)
    clusters, context = {name: desk.server(name) for name in ("old", "new")}, desk.dir / "context"
    kubectl = script(desk.dir / "kubectl", f"exec {netcat.COMMAND} 127.0.0.1 $(cat {context})")
    desk.write(
        f"Host gate\nProxyCommand {kubectl} exec -i gate\n"
        + entry("app", desk.server("app"), "ProxyJump gate")
    )

    def logins():
        for cluster in clusters.values():
            context.write_text(str(cluster.port))
            assert desk.ssh("app") == "app"
        return [cluster.logins() for cluster in clusters.values()]

    assert logins() == [1, 1]
    desk.add_block()
    assert logins() == [2, 2]
    assert len(desk.jumpd.events("tunnel_opened")) == 2


def behind_a_command(lab, before="", config=""):
    """Trips by way of `gate`, and a function that gives the id of each process that its command has had."""
    desk = Desk(lab, config=config)
    runs = desk.dir / "runs"
    runs.touch()
    proxy = script(
        desk.dir / "proxy", f'echo $$ >>{runs}\n{before.format(runs=runs)}\nexec {netcat.COMMAND} "$@"'
    )
    desk.write(entry("gate", desk.server("gate"), f"ProxyCommand {proxy} %h %p"))
    desk.jumpd.start()
    return Trips(lab, desk.jumpd), lambda: [int(pid) for pid in runs.read_text().split()]


def test_a_proxy_command_runs_for_each_of_twelve_in_a_row_and_ends_with_its_tunnel(lab):
    trips, runs = behind_a_command(lab)
    for _ in range(12):
        trips.succeed("gate", timeout=10)  # The budget would hold the sixth back for longer.
    assert len(runs()) == 12
    wait_for(lambda: not set(runs()) & set(lab.local.processes.pids()), what="the commands to end")
    wait_states(trips.jumpd, [])


@pytest.mark.lengthy
def test_callers_who_wait_for_the_dial_budget_go_as_soon_as_their_bastion_works_again(lab):
    desk = Desk(lab)
    gate = desk.server("gate")
    desk.write(
        entry("app", desk.server("app"), "ProxyJump gate", "ConnectTimeout 20")
        + entry("gate", gate, f"ProxyCommand {netcat.COMMAND} %h %p")
    )
    desk.add_block()
    gate.stop_listener()
    for _ in range(3):
        failed = desk.host.run([need("ssh"), "-F", desk.file, "app", "true"], env=desk.jumpd.env)
        assert "[bastion_unreachable]" in failed.stderr
    gate.start()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(desk.ssh, ["app"] * 4)) == ["app"] * 4


def test_the_proxy_commands_of_callers_who_come_together_run_side_by_side(lab):
    trips, runs = behind_a_command(lab, "until [ $(wc -l <{runs}) -ge 7 ]; do sleep 0.1; done")
    with ThreadPoolExecutor(7) as threads:
        list(threads.map(lambda _: trips.succeed("gate", timeout=15), range(7)))
    assert len(runs()) == 7


def test_a_limit_on_dials_that_the_user_set_binds_proxy_commands_too(lab):
    trips, runs = behind_a_command(lab, config="limits.dials = 2")
    for _ in range(2):
        trips.succeed("gate")
    third = trips.jumpd.connect(trips.server.address, trips.server.port, "--via", "gate")
    wait_for(lambda: trips.jumpd.status()["tunnels"], what="the third caller")
    third.sock.settimeout(1)
    with pytest.raises(TimeoutError):
        echoes(third.sock)
    assert len(runs()) == 2


# The user.


def test_the_first_user_on_the_command_line_chooses_the_bastion(lab):
    desk = Desk(lab)
    gates = {user: desk.server(user) for user in (lab.user, "nobody")}
    desk.write(
        "".join(f"Match originalhost app user {user}\nProxyJump {gate.hop}\n" for user, gate in gates.items())
        + entry("app", desk.server("app"))
    )

    def logins():
        assert desk.ssh(f"{lab.user}@app", "-l", "nobody") == "app"
        return [gate.logins() for gate in gates.values()]

    assert logins() == [1, 0]
    desk.add_block()
    assert logins() == [2, 0]
    assert len(desk.jumpd.events("tunnel_opened")) == 1


# The network namespace.


@pytest.fixture
def two_networks(lab):
    """The same addresses lead to other hosts in `vpn`, whose namespace is returned with the desk."""
    desk, vpn = Desk(lab, lab.namespace()), lab.namespace()
    for name, host in (("home", desk.host), ("vpn", vpn)):
        gate, app = desk.server("gate", host), desk.server(name, host, port=2222)
    desk.write(entry("gate", gate) + entry("app", app, "ProxyJump gate"))
    return desk, vpn


def entering(host):
    return [need("nsenter"), f"--net=/proc/{host.pid}/ns/net"]


@pytest.mark.parametrize("first_daemon", ["a service", "on demand, in the other one"])
def test_an_ssh_leaves_from_its_own_network_namespace(two_networks, first_daemon):
    desk, vpn = two_networks
    assert (desk.ssh("app"), desk.ssh("app", host=vpn)) == ("home", "vpn")
    desk.add_block()
    if first_daemon == "a service":
        desk.jumpd.start()
    assert [desk.ssh("app", host=host) for host in (vpn, desk.host) * 2] == ["vpn", "home"] * 2
    for host in (vpn, desk.host):
        status = host.run([JUMPD, "status", "--json"], env=desk.jumpd.env, check=True).stdout
        assert len(json.loads(status)["links"]) == 1


def test_inside_a_run_an_ssh_in_another_namespace_keeps_its_own_way(two_networks):
    desk, vpn = two_networks
    desk.add_block()
    assert desk.ssh("app", under=[JUMPD, "run", "--", *entering(vpn)]) == "vpn"


def test_inside_a_run_a_connect_from_another_namespace_is_refused(two_networks):
    desk, vpn = two_networks
    connect = [*entering(vpn), JUMPD, "connect", "127.0.0.1", "2222"]
    done = desk.jumpd.run("run", "--via", "gate", "--", *connect, input="SSH-2.0-test\r\n", errors="replace")
    assert done.returncode != 0 and done.stdout == "", done
    assert "namespace" in done.stderr


# What means "this machine".


@pytest.fixture(scope="module")
def two_loopbacks():
    """A function that makes a desk. Its machine and the bastion `gw` each have an sshd on loopback."""
    with Lab() as lab:
        on_loopback = {"config": "ListenAddress 127.0.0.1"}
        network = lab.network(targets=0, bastion=on_loopback | {"env": {"WHO": "bastion"}})
        servers = [lab.sshd(network.client, port, env={"WHO": "here"}, **on_loopback) for port in (22, 2222)]

        def make(config):
            desk = Desk(lab, network.client, config)
            for server in servers + network.bastions:
                desk.trust(server)
            desk.write(entry("gw", network.bastions[0]))
            return desk

        yield make


def by_route(targets):
    return f'routes = [{{ targets = "{targets}", via = "gw" }}]'


@pytest.mark.parametrize(
    ("config", "setup", "under"),
    [
        pytest.param("", [], [JUMPD, "run", "--via", "gw", "--"], id="run --via"),
        pytest.param("", ["--via", "gw"], [], id="setup --via"),
        pytest.param(by_route("*"), [], [], id="a route for *"),
    ],
)
def test_an_ssh_to_this_machine_stays_here(two_loopbacks, config, setup, under):
    desk, places = two_loopbacks(config), [["127.0.0.1"], ["-p", "2222", "localhost"]]
    assert [desk.ssh(*place) for place in places] == ["here", "here"]
    desk.add_block(*setup)
    for place in places:
        assert desk.ssh(*place, under=under) == "here"


@pytest.mark.parametrize(
    ("config", "setup", "under"),
    [
        pytest.param(
            "", [], [JUMPD, "run", "--via", "gw", "--capture", "127.0.0.1:22", "--"], id="--capture"
        ),
        pytest.param("", ["--via", "gw", "--hosts", "127.0.0.1"], [], id="--hosts"),
        pytest.param(by_route("127.0.0.0/8"), [], [], id="a route"),
    ],
)
def test_loopback_that_is_named_is_the_bastions(two_loopbacks, config, setup, under):
    desk = two_loopbacks(config)
    assert desk.ssh("-J", "gw", "127.0.0.1") == "bastion"
    desk.add_block(*setup)
    assert desk.ssh("127.0.0.1", under=under) == "bastion"


@pytest.mark.parametrize(
    ("wide", "host", "neighbour"),
    [
        ("*", "metadata.google.internal", "db.internal"),
        ("*.internal", "metadata.google.internal", "db.google.internal"),
        ("*", "host.docker.internal", "db.internal"),
        ("*.internal", "host.docker.internal", "db.internal"),
        ("*", "fd00:ec2::254", "fd00::1"),
        ("fd00::/8", "fd00:ec2::254", "fd00::1"),
        ("fd00::/8", "fd00:ec2::23", "fd00::1"),
    ],
)
def test_a_wide_pattern_leaves_this_machines_own_services_unless_they_are_named(wide, host, neighbour):
    """Only the matcher is asked. Nothing may be sent to these."""
    selection = Selection.parse([wide])
    assert not selection.takes(Address(host, 80))
    assert selection.claim(host) == Claim()
    assert selection.takes(Address(neighbour, 80))
    assert Selection.parse([wide, host]).takes(Address(host, 80))


# The config as it is on disk.


class Edits:
    """A config whose one route leads through the bastion `a` or `b`."""

    def __init__(self, lab):
        self.gates = {name: lab.sshd() for name in "ab"}
        self.jumpd = lab.jumpd(start=False)
        self.trips = Trips(lab, self.jumpd)
        self.write("a")

    def write(self, via, more=""):
        tables = "".join(bastion(gate, name) for name, gate in self.gates.items())
        self.jumpd.write_config(f'{tables}[[routes]]\ntargets = "127.0.0.1"\nvia = "{via}"\n{more}\n')

    def connect(self):
        return self.jumpd.run(*self.trips.arguments(None), input="ping")

    def route_taken(self):
        stream = self.trips.hold(None)
        newest = self.jumpd.status()["tunnels"][-1]
        stream.sock.close()
        stream.finish()
        return newest["route"]


def test_a_daemon_that_started_on_demand_gives_the_error_of_an_edited_config(lab):
    edits = Edits(lab)
    edits.write("b", 'resum = "1m"')
    alone = edits.connect()
    assert (alone.returncode, edits.jumpd.pid) == (2, None)
    edits.write("a")
    held = edits.trips.hold(None)
    edits.write("b", 'resum = "1m"')
    for _ in range(2):
        done = edits.connect()
        assert (done.returncode, done.stdout) == (2, ""), done
        assert alone.stderr.removeprefix("jumpd: ").strip() in done.stderr
    assert echoes(held.sock)
    edits.write("b")
    assert edits.route_taken() == "b"


@pytest.mark.parametrize("reloaded", [False, True])
def test_a_service_keeps_its_old_config_and_status_says_so(lab, reloaded):
    edits = Edits(lab)
    jumpd = edits.jumpd
    jumpd.start()
    edits.write("b", 'resum = "1m"')
    if reloaded:
        assert jumpd.run("reload").returncode == 2
    assert edits.route_taken() == "a"
    assert "resum" in jumpd.run("status").stdout
    assert "resum" in jumpd.status()["daemon"]["config_problem"]
    edits.write("b")
    jumpd.run("reload", check=True)
    assert (edits.route_taken(), jumpd.status()["daemon"]["config_problem"]) == ("b", None)


# The state folder.


def refuses_a_changed_key(trips, gate, via):
    held = trips.hold(via)
    gate.replace_host_key()
    held.finish()
    assert "changed host key" in trips.fail("host_key_rejected", via)


def test_an_edit_counts_after_the_state_folder_is_deleted(lab):
    edits = Edits(lab)
    assert edits.route_taken() == "a"
    edits.jumpd.state.rename(lab.dir / "deleted")  # In one step, since the daemon is writing there.
    edits.write("b")
    assert edits.route_taken() == "b"


def test_a_host_key_is_saved_after_the_state_folder_is_deleted(lab):
    edits = Edits(lab)
    edits.trips.hold("a")
    edits.jumpd.state.rename(lab.dir / "deleted")  # In one step, since the daemon is writing there.
    edits.trips.succeed("b")
    learnt = edits.gates["b"].host_key.pub
    refuses_a_changed_key(edits.trips, edits.gates["b"], "b")
    assert learnt in (edits.jumpd.state / "known_hosts").read_text()
    assert edits.jumpd.state.stat().st_mode & 0o777 == 0o700


def test_a_host_key_that_cannot_be_saved_is_remembered_and_the_caller_is_told(lab):
    host = lab.namespace()
    gate = lab.sshd(host)
    jumpd = lab.jumpd(bastion(gate), host=host)
    host.run(["mount", "--bind", "-o", "ro", jumpd.state, jumpd.state], check=True)
    trips = Trips(lab, jumpd, lab.server(echo, host))
    first = trips.take()
    assert first.cause == "finished"
    refuses_a_changed_key(trips, gate, "b")
    assert "can't be saved" in first.message


# A route that is never used.


def two_routes(lab, first, second):
    host = lab.namespace()
    routes = "".join(f'[[routes]]\nvia = "b"\n{lines}\n' for lines in (first, second))
    return lab.jumpd(bastion(lab.sshd(host)) + routes, host=host, start=False)


WIDE, NARROW = 'targets = "10.0.0.0/16"', 'targets = "10.0.1.0/24"'


def test_check_doctor_and_the_log_name_a_route_that_is_never_used(lab):
    jumpd = two_routes(lab, WIDE, NARROW)
    jumpd.start()
    said = {command: jumpd.run(command, stderr=subprocess.STDOUT).stdout for command in ("check", "doctor")}
    for where, text in (said | {"log": jumpd.log()}).items():
        assert any("is never used" in line and "10.0.1.0/24" in line for line in text.splitlines()), (
            where,
            text,
        )


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (NARROW, WIDE),
        (f"{WIDE}\nports = [22]", NARROW),
        ('targets = ["10.0.0.0/16", "!10.0.1.5"]', NARROW),
    ],
)
def test_a_route_that_some_target_reaches_is_not_called_unused(lab, first, second):
    routes = "".join(f'[[routes]]\nvia = "b"\n{lines}\n' for lines in (first, second))
    assert "is never used" not in lab.jumpd(routes, start=False).run("check", check=True).stderr


# What `setup ansible` prints.


def follow(printed, project):
    """Do what the first line says."""
    line = printed.splitlines(keepends=True)[0]
    if move := re.match(r"# First move (\S+) into the folder (\S+)/,", line):
        (project / move[2]).mkdir()
        shutil.move(project / move[1], project / move[2])
    how, name = re.search(r"(?i)(save this as|append this to) (\S+?)[,.]?\s", line).groups()
    (project / name).parent.mkdir(parents=True, exist_ok=True)
    with (project / name).open("w" if how.lower() == "save this as" else "a") as file:
        file.write(printed)


def rarely(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("group_vars/all.yml", "---\npassword: ours\n"),
        ("group_vars/all.yml", "password: ours"),
        rarely("group_vars/all.yml", "---\npassword: ours\n...\n"),
        rarely("group_vars/all.yaml", "password: ours\n"),
        rarely("group_vars/all", "password: ours\n"),
        rarely("group_vars/all.json", '{"password": "ours"}\n'),
        rarely("group_vars/all/main.yml", "password: ours\n"),
    ],
)
def test_a_projects_variables_hold_when_setup_ansible_is_followed(lab, name, text):
    desk = Desk(lab)
    desk.write(entry("app", desk.server("app"), f"ProxyJump {desk.server('gate').hop}"))
    files = {
        name: text,
        "hosts": "app\n",
        "ansible.cfg": f"[defaults]\ninventory = hosts\n[ssh_connection]\nssh_args = -F {desk.file}\n",
        "roles/db/defaults/main.yml": "password: changeme\n",
        "roles/db/tasks/main.yml": f"- raw: echo {{{{ password | quote }}}} >{desk.dir}/deployed\n",
        "site.yml": "- hosts: all\n  gather_facts: false\n  roles: [db]\n",
    }
    project = lab.folder("project")
    for path, content in files.items():
        (project / path).parent.mkdir(parents=True, exist_ok=True)
        (project / path).write_text(content)

    def deploy():
        done = lab.local.run([need("ansible-playbook"), "site.yml"], cwd=project, env=desk.jumpd.env)
        assert done.returncode == 0, done.stdout + done.stderr
        return (desk.dir / "deployed").read_text()

    assert deploy() == "ours\n"
    printed = desk.jumpd.run("setup", "ansible", cwd=project, check=True).stdout
    follow(printed, project)
    assert deploy() == "ours\n"
    assert desk.jumpd.events("tunnel_opened")


def test_setup_ansible_leaves_the_projects_timeout_alone(lab):
    printed = lab.jumpd(start=False).run("setup", "ansible", check=True).stdout
    assert not re.search(r"(?m)^ansible_\w*timeout", printed)
