"""Each caller goes where its own ssh would go, and shares a link only where that is known to be the same."""

import json
import random
import re
import shlex
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from tests.lab import JUMPD, Lab, echo, echoes, keygen, need, netcat, read_all, wait_for
from tests.lab.openssh import CHEAP_KEX
from tests.lab.site import NOBODY
from tests.lab.terminal import at_terminal
from tests.lab.tools import need_root
from tests.lab.trips import Trips, bastion, start_agent
from tests.lab.twins import REFUSED, Twins, script
from tests.scenes import route

SEED = 10


@pytest.fixture(scope="module")
def twins():
    if sys.platform != "linux":
        pytest.skip("the test lab needs Linux")
    need_root("looking into sshd's descriptors")
    with Lab() as lab:
        yield Twins(lab)


# Each of these gives an alias's lines, and two callers that differ in one thing, with where each belongs.


def in_two_folders(twins, fill):
    callers = {colour: twins.caller() for colour in ("red", "blue")}
    for colour, caller in callers.items():
        fill(caller.folder, colour)
    return list(callers.items())


def with_two_values(twins, variable, value):
    caller = twins.caller()
    return [(colour, replace(caller, env={variable: str(value(colour))})) for colour in ("red", "blue")]


def with_port_files(twins):
    return in_two_folders(twins, lambda folder, c: (folder / "stage.port").write_text(str(twins.ports[c])))


def each_folder_has_its_own_proxy(twins):
    def fill(folder, colour):
        script(folder / "proxy", f"exec {twins.netcat(colour)}")

    return "ProxyCommand ./proxy", in_two_folders(twins, fill)


def match_exec_tests_a_file(twins):
    lines = f'Match originalhost ALIAS exec "test -e blue"\nPort {twins.blue.port}'
    return lines, in_two_folders(twins, lambda folder, colour: (folder / colour).touch())


def match_exec_reads_a_variable(twins):
    lines = f'Match originalhost ALIAS exec "test $STAGE = blue"\nPort {twins.blue.port}'
    return lines, with_two_values(twins, "STAGE", str)


def the_command_names_a_variable(twins):
    return f"ProxyCommand {twins.netcat('$GATE')}", with_two_values(twins, "GATE", twins.ports.get)


def a_script_finds_a_file_by_a_glob(twins):
    proxy = script(twins.lab.folder("bin") / "proxy", f"exec {twins.netcat('$(cat *.port)')}")
    return f"ProxyCommand {proxy}", with_port_files(twins)


def a_scripts_own_script_reads_a_variable(twins):
    inner = script(twins.lab.folder("bin") / "inner", f"exec {twins.netcat('$GATE')}")
    proxy = script(inner.with_name("proxy"), f"exec {inner}")
    return f"ProxyCommand {proxy}", with_two_values(twins, "GATE", twins.ports.get)


def each_path_has_its_own_wrapper_of_a_well_known_tool(twins):
    def path(colour):
        wrapper = script(twins.lab.folder("bin") / "aws", f"exec {twins.netcat(colour)}")
        return f"{wrapper.parent}:{twins.jumpd.env['PATH']}"

    return "ProxyCommand aws ssm start-session --target %h", with_two_values(twins, "PATH", path)


def a_well_known_tool_reads_its_config_in_the_home_folder(twins):
    def home(colour):
        folder = twins.lab.folder("home")
        (folder / "port").write_text(str(twins.ports[colour]))
        return folder

    tool = script(twins.lab.folder("bin") / "kubectl", f"exec {twins.netcat('$(cat ~/port)')}")
    return f"ProxyCommand {tool} exec -i gate", with_two_values(twins, "HOME", home)


def known_hosts_is_relative(twins):
    """The second folder pins the other bastion's key."""

    def fill(folder, colour):
        (folder / "pinned").write_text(f"* {getattr(twins, colour).host_key.pub}\n")

    red, (_, other) = in_two_folders(twins, fill)
    return "UserKnownHostsFile ./pinned", [red, (REFUSED, other)]


def the_key_is_relative(twins):
    red, other = twins.caller(), twins.caller()
    shutil.copy(twins.lab.key.path, red.folder / "key")
    keygen(other.folder / "key")
    return "IdentityFile ./key", [("red", red), (REFUSED, other)]


def one_agent_lacks_the_key(twins):
    lab, caller = twins.lab, twins.caller()
    keys = {"red": twins.agent_key, REFUSED: keygen(caller.folder / "stranger")}
    callers = [(end, replace(caller, env={"SSH_AUTH_SOCK": start_agent(lab, k)})) for end, k in keys.items()]
    return "IdentityFile /nonexistent", callers


def the_user_differs(twins):
    caller = twins.caller()
    return "", [("red", caller), (f"red as {NOBODY}", replace(caller, user="nobody"))]


def the_timers_differ(twins):
    caller = twins.caller()
    return "", [("red", replace(caller, options=("--dead-after", time))) for time in ("5s", "1h")]


@pytest.mark.parametrize(
    "difference",
    [
        each_folder_has_its_own_proxy,
        match_exec_tests_a_file,
        match_exec_reads_a_variable,
        the_command_names_a_variable,
        a_script_finds_a_file_by_a_glob,
        a_scripts_own_script_reads_a_variable,
        each_path_has_its_own_wrapper_of_a_well_known_tool,
        a_well_known_tool_reads_its_config_in_the_home_folder,
        known_hosts_is_relative,
        the_key_is_relative,
        one_agent_lacks_the_key,
        the_user_differs,
        the_timers_differ,
    ],
)
def test_each_of_a_pair_goes_where_its_ssh_goes_in_both_orders_and_at_once(twins, difference):
    rng = random.Random(f"{SEED} {difference.__name__}")
    lines, pair = difference(twins)
    control = twins.alias(lines)
    assert [twins.by_ssh(control, caller) for _, caller in pair] == [end for end, _ in pair]
    for order, at_once in [([0, 1, rng.randrange(2)], 1), ([1, 0, rng.randrange(2)], 1), (crowd(rng), 4)]:
        alias = twins.alias(lines)
        with ThreadPoolExecutor(at_once) as threads:
            trips = [threads.submit(twins.by_jumpd, alias, pair[index][1]) for index in order]
        assert [trip.result() for trip in trips] == [pair[index][0] for index in order], (order, at_once)


def crowd(rng):
    return rng.sample([0, 0, 1, 1], 4)


# Each of these gives an alias, and a function that makes it lead to a colour and returns the caller.


def after(twins, alias, change):
    caller = twins.caller()

    def lead_to(colour):
        change(colour)
        return caller

    return alias, lead_to


def a_file_that_the_proxy_command_reads(twins):
    context = twins.lab.folder("kube") / "context"
    tool = script(context.with_name("kubectl"), f"exec {twins.netcat(f'$(cat {context})')}")
    alias = twins.alias(f"ProxyCommand {tool} exec -i gate")
    return after(twins, alias, lambda colour: context.write_text(str(twins.ports[colour])))


def the_proxy_commands_own_script(twins):
    proxy = twins.lab.folder("bin") / "proxy"
    alias = twins.alias(f"ProxyCommand {proxy}")
    return after(twins, alias, lambda colour: script(proxy, f"exec {twins.netcat(colour)}"))


def a_file_that_match_exec_reads(twins):
    stage = twins.lab.folder("stage") / "stage"
    stage.touch()
    alias = twins.alias(f'Match originalhost ALIAS exec "grep -q blue {stage}"\nPort {twins.blue.port}')
    return after(twins, alias, stage.write_text)


def a_file_that_ssh_config_includes(twins):
    included = twins.lab.folder("conf") / "port"
    alias = twins.alias(f"Include {included}")
    return after(twins, alias, lambda colour: included.write_text(f"Port {twins.ports[colour]}\n"))


def ssh_config_itself(twins):
    alias = twins.alias(f"# ALIAS\nPort {twins.red.port}")

    def edit(colour):
        line = f"# {alias}\nPort {twins.ports[colour]}"
        twins.config.write_text(re.sub(rf"# {alias}\nPort \d+", line, twins.config.read_text()))

    return after(twins, alias, edit)


def the_network_namespace(twins):
    caller, hosts = twins.caller(), {"red": twins.host, "green": twins.elsewhere()}
    return twins.alias(), lambda colour: replace(caller, host=hosts[colour])


@pytest.mark.parametrize(
    ("change", "other"),
    [
        (a_file_that_the_proxy_command_reads, "blue"),
        (the_proxy_commands_own_script, "blue"),
        (a_file_that_match_exec_reads, "blue"),
        (a_file_that_ssh_config_includes, "blue"),
        (ssh_config_itself, "blue"),
        (the_network_namespace, "green"),
    ],
)
def test_each_call_goes_where_its_ssh_goes_whatever_has_changed_since_the_last(twins, change, other):
    rng = random.Random(f"{SEED} {change.__name__}")
    alias, lead_to = change(twins)
    order = rng.sample(["red", other], 2) + rng.sample(["red", other], 2)
    for colour in order:
        caller = lead_to(colour)
        assert (twins.by_ssh(alias, caller), twins.by_jumpd(alias, caller)) == (colour, colour), order


def test_each_call_goes_where_jumpds_config_on_disk_says(twins):
    """The daemon starts on demand. The edit moves either the route, or the bastion that it names."""
    rng, caller = random.Random(SEED), twins.caller()
    aliases = {colour: twins.alias(f"Port {port}") for colour, port in twins.ports.items()}
    jumpd = twins.lab.jumpd(host=twins.host, start=False)
    for colour in ["red", "blue"] * 3:
        via = rng.choice(["prod", aliases[colour]])
        jumpd.write_config(
            f'ssh_config = "{twins.config}"\nroutes = [{{ targets = "127.0.0.1", via = "{via}" }}]\n'
            f'[bastions.prod]\nhost = "{aliases[colour]}"\n'
        )
        done = jumpd.run("connect", "127.0.0.1", twins.target.port, input="")
        assert (twins.by_ssh(aliases[colour], caller), done.stdout) == (colour, colour), done


@pytest.mark.parametrize("gateway", ["match exec", "proxy command"])
def test_a_nested_ssh_whose_own_host_depends_on_the_caller_is_not_shared(twins, gateway):
    """Each gateway forwards to whichever bastion it is, as two networks with the same addresses would."""
    gateways = {colour: twins.sshd(f"ForceCommand {twins.netcat(colour)}") for colour in twins.ports}
    red, blue = (one.port for one in gateways.values())
    lines = {
        "match exec": f'Match originalhost ALIAS exec "test $GATE = {blue}"\nPort {blue}\n'
        f"Host ALIAS\nPort {red}",
        "proxy command": f"ProxyCommand {twins.netcat('$GATE')}",
    }[gateway]
    alias = twins.alias(f"ProxyCommand ssh -T -F {twins.config} {twins.alias(lines)}")
    for colour, caller in with_two_values(twins, "GATE", lambda colour: gateways[colour].port):
        assert (twins.by_ssh(alias, caller), twins.by_jumpd(alias, caller)) == (colour, colour)


def test_a_nested_ssh_is_run_for_each_caller_as_under_plain_ssh(twins):
    alias, caller = (
        twins.alias(f"ProxyCommand ssh -F {twins.config} -W %h:%p {twins.alias()}"),
        twins.caller(),
    )
    for trip in (twins.by_ssh, twins.by_jumpd):
        before = twins.logins()
        assert [trip(alias, caller) for _ in range(2)] == ["red", "red"]
        assert twins.logins() - before == 4  # The gateway's and the bastion's, each time.


def test_a_proxy_command_that_failed_runs_next_with_the_new_callers_environment(twins):
    proxy = script(
        twins.lab.folder("bin") / "proxy", f"printenv | grep -q ^TICK.T=fresh && {twins.netcat('red')}"
    )
    alias, caller = twins.alias(f"ProxyCommand {proxy}"), twins.caller()
    for ticket, end in [("old", REFUSED), ("fresh", "red")]:
        caller.env = {"TICKET": ticket}
        assert (twins.by_ssh(alias, caller), twins.by_jumpd(alias, caller)) == (end, end)


def through_listener(twins, alias, port, key):
    options = ["-oStrictHostKeyChecking=no", "-oUserKnownHostsFile=/dev/null", "-oBatchMode=yes"]
    options += [f"-o'{CHEAP_KEX}'", f"-i {key} -p {port} -l via={alias} -W 127.0.0.1:{twins.target.port}"]
    return f"{need('ssh')} -F none {' '.join(options)} 127.0.0.1"


@pytest.mark.parametrize("keyword", ["UserKnownHostsFile", "IdentityFile"])
def test_a_relative_file_is_refused_by_name_for_a_client_with_no_folder(twins, keyword):
    command = through_listener(
        twins, twins.alias(f"{keyword} ./file"), twins.jumpd.ssh_port, twins.lab.key.path
    )
    done = twins.host.run(["sh", "-c", command], input="")
    assert done.stdout == "" and f"{keyword} ./file is relative" in done.stderr, done


@pytest.mark.parametrize("difference", [each_folder_has_its_own_proxy, match_exec_reads_a_variable])
def test_the_listeners_clients_get_the_folder_and_environment_of_their_run(twins, difference):
    lines, (_, (end, caller)) = difference(twins)
    ssh = through_listener(twins, twins.alias(lines), "$TF_VAR_jumpd_port", "$TF_VAR_jumpd_private_key_file")
    command = ["sh", "-c", f"cd / && STAGE=red {ssh}"]
    done = twins.jumpd.run("run", "--", *command, cwd=caller.folder, env=caller.env, input="")
    assert done.stdout == end == "blue", done


def test_the_same_forward_from_another_project_gets_a_port_of_its_own(twins):
    lines, pair = each_folder_has_its_own_proxy(twins)
    alias = twins.alias(lines)
    for end, caller in pair:
        arguments = ["forward", "--json", "--via", alias, "127.0.0.1", twins.target.port]
        port = json.loads(twins.jumpd.run(*arguments, cwd=caller.folder, check=True).stdout)["port"]
        with twins.host.connect("127.0.0.1", port) as sock:
            assert read_all(sock).decode() == end


def test_each_client_of_the_listener_gets_a_proxy_command_of_its_own(twins):
    alias, lead_to = a_file_that_the_proxy_command_reads(twins)
    command = through_listener(twins, alias, twins.jumpd.ssh_port, twins.lab.key.path)
    for colour in ("red", "blue"):
        assert twins.run(["sh", "-c", command], lead_to(colour)).stdout == colour


def test_a_new_forward_gets_a_proxy_command_of_its_own(twins):
    alias, lead_to = a_file_that_the_proxy_command_reads(twins)
    for colour, host in [("red", "127.0.0.1"), ("blue", "localhost")]:
        arguments = ["forward", "--json", "--via", alias, host, twins.target.port]
        port = json.loads(twins.jumpd.run(*arguments, cwd=lead_to(colour).folder, check=True).stdout)["port"]
        with twins.host.connect("127.0.0.1", port) as sock:
            assert read_all(sock).decode() == colour


def test_two_agents_that_hold_the_key_share_a_link(twins):
    alias, before = twins.alias("IdentityFile /nonexistent"), twins.logins()
    for _ in range(2):
        caller = twins.caller(env={"SSH_AUTH_SOCK": start_agent(twins.lab, twins.agent_key)})
        assert twins.by_jumpd(alias, caller) == "red"
    assert twins.logins() - before == 1


# A link behind a ProxyCommand is shared only where the user has said that it is one bastion.


def behind_a_script(lab, gate, **settings):
    """Trips by way of a [bastions] entry, and the cable that counts the script's connections."""
    cable, proxy = lab.proxy(gate), script(lab.dir / "proxy", f'exec {netcat.COMMAND} "$1" "$2"')
    return Trips(lab, lab.jumpd(bastion(cable, proxy_command=f"{proxy} %h %p $STAGE", **settings))), cable


def test_a_bastions_entry_is_shared_by_callers_with_the_same_folder_and_environment(lab):
    trips, cable = behind_a_script(lab, lab.sshd())
    callers = [{}, {"cwd": lab.folder("project")}, {"env": {"JOB": "2"}}]
    for count, caller in enumerate(callers, 1):
        trips.succeed(**caller)
        assert cable.connections == count
    for caller in callers:
        trips.succeed(**caller)
    assert cable.connections == 3


def test_a_run_is_shared_by_callers_with_the_same_folder_and_environment(twins):
    alias, before = twins.alias(f"ProxyCommand {twins.netcat('red')}"), twins.logins()
    connect = shlex.join([JUMPD, "connect", "--via", alias, "127.0.0.1", str(twins.target.port)])
    lines = f"{connect}; {connect}; {connect}; JOB=2 {connect}; cd /; {connect}"
    assert twins.run([JUMPD, "run", "--", "sh", "-c", lines], twins.caller()).stdout == "red" * 5
    assert twins.logins() - before == 3


@pytest.mark.parametrize("said_by", ["jumpd login", "share = true"])
def test_one_bastion_is_shared_by_all_but_callers_with_another_account_or_named_variable(lab, said_by):
    gate = lab.sshd()
    trips, cable = behind_a_script(lab, gate, **{"share": True} if said_by == "share = true" else {})
    if said_by == "jumpd login":
        trips.jumpd.run("login", "b", check=True)
    for job in "12":
        trips.succeed(cwd=lab.folder("project"), env={"JOB": job})
    assert (cable.connections, gate.logins()) == (1, 1)
    for count, variable in enumerate(["AWS_PROFILE", "STAGE"], 2):
        trips.succeed(env={variable: "other"})
        assert (cable.connections, gate.logins()) == (count, count)


@pytest.mark.parametrize("way", ["tcp", "proxy_command", "ssh_config's ProxyCommand"])
def test_after_a_login_callers_from_anywhere_share_one_second_factor(lab, way):
    gate = lab.sshd(second_factor=True)
    cable, command = lab.proxy(gate), f"{script(lab.dir / 'proxy', f'exec {netcat.COMMAND} $@')} %h %p"
    if way == "ssh_config's ProxyCommand":
        file = lab.ssh_config(cable)
        file.write_text(f"Host b\nHostName {cable.address}\nProxyCommand {command}\n{file.read_text()}")
        config = f'ssh_config = "{file}"'
    else:
        config = bastion(cable) if way == "tcp" else bastion(cable, proxy_command=command)
    trips = Trips(lab, lab.jumpd(config))
    terminal = at_terminal(lab, trips.jumpd, "login", "b")
    terminal.answer("Password", gate.code)
    assert terminal.finish()[0] == 0
    for folder in [lab.folder("project") for _ in range(2)] * 2:
        trips.succeed(cwd=folder, env={"JOB": folder.name})
    assert (cable.connections, gate.logins()) == (1, 1)


def test_callers_who_each_need_a_slow_proxy_command_are_not_timed_out(lab):
    gate, proxy = lab.sshd(), script(lab.dir / "proxy", f"sleep 0.8; exec {netcat.COMMAND} $@")
    config = "supervise.connect_timeout = 2\n" + bastion(gate, proxy_command=f"{proxy} %h %p")
    trips = Trips(lab, lab.jumpd(config))
    with ThreadPoolExecutor(5) as threads:
        list(threads.map(lambda job: trips.succeed(env={"JOB": job}), "12345"))


# Routes are never shortened in silence.


def test_a_jumpd_that_the_proxy_command_runs_on_another_host_is_not_taken_for_this_one(twins):
    """The gateway's `jumpd connect` leads to blue. From here, the same address is red."""
    gateway = twins.sshd(f"ForceCommand {twins.netcat('blue')}")
    remote = twins.alias(f"Port {gateway.port}")
    alias, caller = (
        twins.alias(f"ProxyCommand ssh -F {twins.config} {remote} jumpd connect %h %p"),
        twins.caller(),
    )
    assert (twins.by_ssh(alias, caller), twins.by_jumpd(alias, caller)) == ("blue", "blue")


@pytest.mark.parametrize(
    "command",
    [
        "jumpd connect --config {config}",
        "JUMPD_CONFIG={config} jumpd connect",
        "JUMPD_SOCKET={socket} JUMPD_CONFIG= jumpd connect",
    ],
)
def test_a_proxy_command_that_asks_another_daemon_takes_that_daemons_route(lab, command):
    """Only the other daemon's route goes through the gateway."""
    gate, gateway, runtime = lab.sshd(), lab.sshd(), lab.folder("run")

    def serve(config):
        jumpd = lab.jumpd(config, env={"JUMPD_SOCKET": "", "XDG_RUNTIME_DIR": str(runtime)}, start=False)
        jumpd.spawn("serve")
        wait_for(lambda: jumpd.run("status").returncode == 0, 30, "the daemon")
        return jumpd

    other = serve(route(gateway))
    command = command.format(config=other.config_path, socket=next(runtime.glob("jumpd/*.sock")))
    Trips(lab, serve(bastion(gate, proxy_command=f"env {command} %h %p"))).succeed()
    assert (gateway.logins(), gate.logins()) == (1, 1)


def test_a_hop_at_the_listeners_port_is_dialled_if_the_listener_is_off(lab):
    """The namespace has jumpd's usual port free."""
    host = lab.namespace()
    hop = lab.sshd(host, port=22022)
    jumpd = lab.jumpd("[listen]\nssh = false\nmetrics = false", host=host)
    last = lab.sshd(host)
    Trips(lab, jumpd, lab.server(echo, host)).succeed(f"localhost:22022,{last.hop}")
    assert (hop.logins(), last.logins()) == (1, 1)


def test_a_hop_at_the_listeners_port_behind_a_proxy_jump_is_that_hosts_own(lab):
    network = lab.network()
    jump = network.bastions[0]
    inner, server = (
        lab.sshd(jump.host, port=22022, config="ListenAddress 127.0.0.1"),
        lab.server(echo, jump.host),
    )
    config = lab.dir / "ssh_config"
    config.write_text(
        f"Host inner\nHostName localhost\nPort 22022\nProxyJump {jump.hop}\n"
        f"Host *\nIdentityFile {lab.key.path}\nUserKnownHostsFile /dev/null\nStrictHostKeyChecking no\n"
    )
    ssh = ["ssh", "-F", config, "-W", f"{server.address}:{server.port}", "inner"]
    assert (network.client.run(ssh, input="ping").stdout, inner.logins()) == ("ping", 1)
    jumpd = lab.jumpd(f'ssh_config = "{config}"\n[listen]\nssh = "127.0.0.1:22022"\nmetrics = false')
    Trips(lab, jumpd, server).succeed("inner")
    assert inner.logins() == 2


@pytest.mark.parametrize(("typo", "why"), [("ncc %h %p", "ncc"), ("nc %h %z", "%z is not a token")])
def test_a_way_that_is_passed_over_is_named_to_the_client_the_log_and_status(lab, typo, why):
    server = lab.server(echo)
    jumpd = lab.jumpd(
        f'routes = [{{ targets = "*", via = "b", fallback = "direct" }}]\n'
        f'[bastions.b]\nhost = "127.0.0.1"\nproxy_command = "{typo}"\n'
    )
    stream = jumpd.connect(server.address, server.port)
    assert echoes(stream.sock)
    (tunnel,) = jumpd.status()["tunnels"]
    shown = jumpd.run("status", check=True).stdout
    stream.sock.close()
    logged = "".join(event["message"] for event in jumpd.events("way_passed_over"))
    for words in (stream.finish()[1], logged, tunnel["note"] or "", shown):
        assert "passed over b and took direct" in words and why in words
