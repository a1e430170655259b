"""A taken name means what it means on the bastion, and any other what it meant without jumpd."""

import ipaddress
import json
import sys
from pathlib import Path

import pytest

from jumpd.capture.addresses import STAND_INS
from tests.lab import need, wait_for
from tests.lab.office import forbidding
from tests.lab.site import PIPES
from tests.lab.tokens import Realm

from .zones import LONG_TEXTS, MANY, SEARCH, Zones, table

RESOLVERS = pytest.mark.parametrize("resolver", ["glibc", "go", "c-ares", "musl"])
SOURCES = pytest.mark.parametrize("source", ["helper", "dns"])
ANY_SOURCE = pytest.mark.parametrize("source", ["helper", "dns", "neither"])
PATTERNS = "*.corp.test,!pub.corp.test,ssh.example.test:7,mail.example.test:25"
TAKEN = [
    f"{name}.corp.test" for name in ("app", "split", "two", "alias", "none", *(f"p{n}" for n in range(MANY)))
]
OTHERS = ["www.example.test", "printer", "pub.corp.test", "mail.example.test", "none.example.test", "none"]
OTHERS += [f"q{number}.example.test" for number in range(MANY)]
# Prints who answers at each HOST:PORT, or with a third part, at that one of the host's sorted addresses.
WHO = """
import socket, sys
for host, port, *nth in (place.split(":") for place in sys.argv[1:]):
    try:
        host = sorted(socket.gethostbyname_ex(host)[2])[int(nth[0])] if nth else host
        print(socket.create_connection((host, int(port)), 20).recv(9).decode())
    except socket.gaierror:
        print("missing")
"""


def captured(zones, source, *command, patterns=PATTERNS, more=(), **kw):
    options = {"helper": ["--helper", "bastion"], "dns": ["--dns", zones.server], "neither": []}[source]
    return zones.run(*zones.via, *options, *more, "--capture", patterns, "--", *command, **kw)


def who(zones, source, *places, **kw):
    done = captured(zones, source, sys.executable, "-c", WHO, *places, **kw)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def expected(zones, program):
    there, here = table(zones.bastion.host.run([*program, *TAKEN])), table(zones.as_user([*program, *OTHERS]))
    assert there["split.corp.test"] == [zones.target.address] and there["none.corp.test"] == ["missing"]
    assert here["printer"] == [zones.public.address] and here["none.example.test"] == ["missing"]
    return there | here


@RESOLVERS
@pytest.mark.parametrize(
    ("source", "options", "under"),
    [("helper", "", ()), ("dns", "options ndots:5", forbidding("pidfd_getfd"))],
    ids=["helper", "dns, ndots, a container"],
)
@pytest.mark.slow_except("helper-c-ares")
def test_hundreds_of_look_ups_at_once_give_what_each_side_gives(zones, resolver, source, options, under):
    zones.resolv_conf(f"{SEARCH}\n{options}")
    program, mixed = (
        zones.program(resolver),
        [name for pair in zip(TAKEN, OTHERS, strict=False) for name in pair],
    )
    assert table(captured(zones, source, *program, *mixed, OTHERS[-1], under=under)) == expected(
        zones, program
    )


@RESOLVERS
@pytest.mark.parametrize("options", ["", "options ndots:5"])
def test_with_neither_a_taken_name_gets_a_stand_in_and_no_other_name_changes(zones, resolver, options):
    zones.resolv_conf(f"{SEARCH}\n{options}")
    program, others = zones.program(resolver), OTHERS[:10]
    found = table(captured(zones, "neither", *program, "app.corp.test", "app", *others))
    for name in ("app.corp.test", "app"):
        assert ipaddress.ip_address(*found.pop(name)) in STAND_INS
    assert found == table(zones.as_user([*program, *others]))


@SOURCES
def test_any_record_is_the_bastions_also_over_tcp(zones, source):
    asked = ["_kerberos._tcp.corp.test SRV", "long.corp.test TXT", "six.corp.test AAAA", "app.corp.test +tcp"]
    asked += ["alias.corp.test CNAME", f"-x {zones.target.address}"]
    script = "; ".join(f"{need('dig')} +short {one} | sort" for one in asked)
    there = zones.bastion.host.run(["sh", "-c", script]).stdout
    assert "kdc.corp.test." in there and LONG_TEXTS[-1] in there
    done = captured(zones, source, "sh", "-c", f"{script}; {need('dig')} +short example.test TXT")
    assert done.stdout == there + '"public"\n'


def test_with_neither_a_query_that_can_not_be_answered_says_once_what_cures_it(zones):
    done = captured(
        zones, "neither", "sh", "-c", f"for t in SRV TXT; do {need('dig')} app.corp.test $t; done"
    )
    assert done.stderr.count("--helper bastion, or --dns") == 1


@ANY_SOURCE
def test_each_name_leads_to_its_own_host(zones, source):
    places = {
        "split.corp.test:7": "inside",
        "app:7": "inside",
        "printer:7": "public",
        "pub.corp.test:7": "public",
        "ssh.example.test:7": "inside",
        "ssh.example.test:8": "public",
        "www.example.test:7": "public",
        f"{zones.public.address}:8": "public",
        "none.example.test:7": "missing",
    }
    assert who(zones, source, *places) == list(places.values())


@ANY_SOURCE
@pytest.mark.parametrize("patterns", ["*", "*:7"])
def test_under_a_catch_all_a_name_with_two_addresses_leads_to_the_bastions(zones, source, patterns):
    assert who(zones, source, "split.corp.test:7", "split.corp.test:8", patterns=patterns) == [
        "inside",
        "inside" if patterns == "*" else "public",
    ]
    control = f"{' '.join(zones.ssh(zones.bastion.address))} -W split.corp.test:7"
    assert zones.as_user(["sh", "-c", control.replace(" -F ", " -n -F ")]).stdout == "inside"


@SOURCES
def test_a_program_reaches_the_address_that_it_chose_and_the_record_has_the_name(zones, source):
    report = zones.home / "report.json"
    assert who(zones, source, "two.corp.test:7:0", "two.corp.test:7:1", more=["--report", report]) == [
        "inside",
        "other",
    ]
    assert {one["target"] for one in json.loads(report.read_text())["tunnels"]} == {"two.corp.test:7"}


def test_a_name_in_the_bastions_hosts_file_works(zones):
    assert who(zones, "helper", "inhosts.corp.test:7") == ["inside"]


@pytest.mark.parametrize("order", [1, -1])
def test_an_address_that_both_sides_use_keeps_one_meaning(zones, order):
    names = ["shared.corp.test", "shared.example.test"][::order]
    found = table(captured(zones, "helper", *zones.program("musl"), *names, "clash.corp.test"))
    assert found[names[0]] == ["192.0.2.9"]
    assert all(ipaddress.ip_address(*found[name]) in STAND_INS for name in (names[1], "clash.corp.test"))


@SOURCES
def test_in_an_outage_other_names_still_work_and_a_taken_one_waits_as_its_connection_would(zones, source):
    link, script = zones.network.link_to(0), '"$@" printer:7 && "$@" app.corp.test:7'
    link.silence()
    try:
        command = "sh", "-c", script, "sh", sys.executable, "-c", WHO
        run = captured(zones, source, *command, more=["--wait", "60s"], wait=False, **PIPES)
        assert run.stdout.readline() == "public\n"
    finally:
        link.restore()
    assert run.communicate(timeout=60)[0] == "inside\n"


def test_kinit_finds_its_server_by_an_srv_record(zones):
    realm = Realm(zones.lab, zones.target.host, "CORP.TEST", 88)
    folder = zones.project({"krb5.conf": "[libdefaults]\ndefault_realm = CORP.TEST\ndns_lookup_kdc = true\n"})
    (folder / "keytab").write_bytes((realm.dir / "user").read_bytes())
    env = {"KRB5_CONFIG": folder / "krb5.conf", "KRB5CCNAME": folder / "cache"}
    kinit = [need("kinit"), "-k", "-t", folder / "keytab", zones.lab.user]
    assert "Cannot find KDC" in zones.as_user(kinit, env=env).stderr
    for source in ("helper", "dns"):
        done = captured(zones, source, *kinit, env=env)
        assert (done.returncode, "no network fault" in done.stderr) == (0, True), done.stderr


@pytest.mark.slow
def test_systemd_resolved_is_covered_by_its_stub_and_by_its_nss_module(lab):
    zones, root = Zones(lab), Path(need("resolved"))
    folder = zones.project(
        {
            "passwd": Path("/etc/passwd").read_text() + "systemd-resolve:x:991:991::/:/bin/false\n",
            "systemd/resolved.conf": f"[Resolve]\nDNS={zones.local_server}\nDomains=home.test\nLLMNR=no\n",
            "nsswitch.conf": "hosts: files resolve [!UNAVAIL=return] dns\n",
        }
    )
    mounts = "".join(
        f"mount --bind {folder}/{name} /etc/{name}; " for name in ("passwd", "systemd", "nsswitch.conf")
    )
    zones.client.run(["sh", "-ec", f"{mounts}mount -t tmpfs tmpfs /run; mkdir /run/systemd"], check=True)
    zones.client.spawn([next(root.rglob("systemd/systemd-resolved"))], stderr=PIPES["stderr"])
    zones.client.set_resolv_conf(f"nameserver 127.0.0.53\noptions edns0 trust-ad\n{SEARCH}\n")
    listening = ["test", "-S", "/run/systemd/resolve/io.systemd.Resolve"]
    wait_for(lambda: zones.client.run(listening).returncode == 0, what="systemd-resolved")
    module = f"LD_LIBRARY_PATH={next(root.rglob('libnss_resolve.so.2')).parent}"
    for program in (zones.program("glibc"), ["env", module, *zones.program("glibc")]):
        found, control = table(captured(zones, "helper", *program, *TAKEN, *OTHERS)), expected(zones, program)
        # For a name with no dot that it can't find, the stub reports a failure and the module a miss.
        assert {found.pop("none")[0], control.pop("none")[0]} <= {"missing", "Temporary"}
        assert found == control


def test_a_program_finds_its_own_address_by_connecting_to_a_name_server(zones):
    code = f"import socket; s = socket.socket(2, 2); s.connect(('{zones.local_server}', 53)); "
    done = captured(zones, "neither", sys.executable, "-c", code + "print(s.getsockname()[0])")
    assert done.stdout == zones.client.address + "\n"


def test_a_slow_name_server_does_not_break_the_ports_that_are_not_taken(lab):
    zones = Zones(lab)
    lab.server(lambda sock: sock.sendall(b"public"), zones.public.host, 8)
    lab.slow_dns(zones.client, {"slow.example.test": zones.public.address}, 3.5)
    assert who(zones, "neither", "slow.example.test:8", patterns="*:7") == ["public"]


@pytest.mark.slow
def test_look_ups_of_12_seconds_cost_no_tunnel_its_helper(lab):
    zones = Zones(lab)
    lab.slow_dns(zones.bastion.host, {"slow.corp.test": zones.target.address}, 12)
    port = lab.server(lambda sock: sock.sendall(b"inside"), zones.target.host).port
    twice = f'"$0" -c "$1" slow.corp.test:{port} && "$0" -c "$1" slow.corp.test:{port}'
    done = captured(zones, "helper", "sh", "-c", twice, sys.executable, WHO, timeout=120)
    assert done.stdout.split() == ["inside"] * 2 and "no helper" not in done.stderr, done.stderr


def test_the_runs_ssh_asks_the_server_of_dns_too(zones):
    """The bastion's own name server does not know this name."""
    server = zones.serve(zones.target.host, {"only.corp.test": zones.target.address})
    ssh = ["ssh", *zones.ssh("only.corp.test", "echo in")[1:]]
    for way in ("--capture", "--proxy"):
        done = zones.run(*zones.via, "--dns", server, way, "*.corp.test", "--", *ssh)
        assert done.stdout == "in\n", done.stderr
