"""What a guest can reach, however it asks, and how much of the daemon it can take."""

import asyncio
import ipaddress
import json
import socket
from contextlib import closing, suppress

import asyncssh
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.lab import echo, echoes, free_port, keygen, wait_for
from tests.scenes import route

EXCLUDED, ALLOWED = ["10.0.3.2", "fd00::3:2"], ["10.0.4.2", "fd00::4:2"]
# Each port has a route that leaves the same addresses out in its own way.
TARGETS = {
    7001: ["*", "!10.0.3.2", "!fd00::3:2"],
    7002: ["10.0.*", "fd00:*", "!10.0.3.2", "!fd00:0:0:0:0:0:3:2"],
    7003: ["*", "!10.0.3.0/24", "!fd00::3:0/112"],
    7004: ["0.0.0.0/0", "::/0", "!10.0.3.*", "!fd00::3:*"],
    7005: ["*", "!10.0.3.02", "!FD00::0003:2"],
}
# These ports have the same routes, through a bastion, whose own resolver reads the target.
BY_BASTION = 100
PORTS = [*TARGETS, *(port + BY_BASTION for port in TARGETS)]


class Guest:
    """A daemon that lists one guest, and that guest's connections to its listener."""

    def __init__(self, lab, config, host=None):
        self._key, self._port, self._loop = keygen(lab.dir / "guest"), free_port(), asyncio.new_event_loop()
        listen = f'[listen]\nssh = {self._port}\nmetrics = false\nauthorized_keys = "{self._key.pub_path}"'
        self.jumpd = lab.jumpd(f"{config}\n{listen}", host=host)
        self._connections, self._held = [], []
        lab._own(self)

    def _run(self, work):
        return self._loop.run_until_complete(asyncio.wait_for(work, 20))

    def log_in(self, key=None):
        sock = self.jumpd.host.connect("127.0.0.1", self._port)
        options = {"client_keys": [(key or self._key).path], "known_hosts": None, "agent_path": None}
        self._connections.append(self._run(asyncssh.connect(sock=sock, config=None, **options)))
        return self._connections[-1]

    def ask(self, conn, host, port, *, hold=False):
        """The target's answer to `ping`, or why there was none."""

        async def ask():
            try:
                reader, writer = await conn.open_connection(host, port)
            except asyncssh.Error as error:
                return error.reason
            writer.write(b"ping")
            answer = await reader.read(100)
            self._held.append(writer) if hold else writer.close()
            return answer.decode()

        return self._run(ask())

    def close(self):
        with closing(self._loop):
            for conn in self._connections:
                conn.abort()
                self._run(conn.wait_closed())


def meaning(text):
    """The address that this system reads in the text, with no name server."""
    with suppress(OSError, ValueError):
        return str(ipaddress.ip_address(socket.inet_aton(text)))
    with suppress(OSError, ValueError):
        return plain(socket.getaddrinfo(text.encode(), None, flags=socket.AI_NUMERICHOST)[0][4][0])
    return None


def plain(text):
    address = ipaddress.ip_address(text.partition("%")[0])
    return str(getattr(address, "ipv4_mapped", None) or address)


@st.composite
def ipv4_spellings(draw, address):
    """inet_aton(3): one to four parts, of which the last fills the rest, each in one of three bases."""
    octets, count = address.packed, draw(st.integers(0, 3))
    forms = st.sampled_from(["{:d}", "0{:o}", "0000{:o}", "0x{:x}", "0X{:X}", "0x000{:x}"])
    return ".".join(draw(forms).format(part) for part in [*octets[:count], int.from_bytes(octets[count:])])


@st.composite
def ipv6_spellings(draw, address):
    """RFC 4291, section 2.2: zeros kept or dropped, any run of them as ::, and a dotted end."""
    groups = [int(group, 16) for group in ipaddress.IPv6Address(int(address)).exploded.split(":")]
    words = [draw(st.sampled_from(["{:x}", "{:X}", "{:02x}", "{:04x}"])).format(group) for group in groups]
    if draw(st.booleans()):
        words[6:] = [str(ipaddress.IPv4Address(address.packed[12:]))]
    runs = [(start, end) for start in range(6) for end in range(start + 1, 7) if not any(groups[start:end])]
    if run := draw(st.sampled_from([None, *runs])):
        return ":".join(words[: run[0]]) + "::" + ":".join(words[run[1] :])
    return ":".join(words)


@st.composite
def spellings(draw):
    """An address, one way to write it, and that with whatever some resolver may let pass around it."""
    address = ipaddress.ip_address(draw(st.sampled_from(EXCLUDED * 2 + ALLOWED)))
    if address.version == 6:
        text = draw(ipv6_spellings(address))
    else:
        text = draw(ipv4_spellings(address) | ipv6_spellings(ipaddress.ip_address(f"::ffff:{address}")))
    around = st.sampled_from(["[{}]", "{}.", "{} ", "{} x", "{}\n", "{}\t", "{}\0", "{}%lo", "{}%1", "{}%"])
    return str(address), text, draw(st.just("{}") | around).format(text)


@pytest.mark.lengthy
def test_no_spelling_of_an_excluded_address_gets_a_guest_there(lab):
    host, reached = lab.namespace(), set()
    host.ip(*(f"address add {one} dev lo {'nodad' * (':' in one)}" for one in EXCLUDED + ALLOWED))

    def say_where(sock):
        reached.add(address := plain(sock.getsockname()[0]))
        sock.recv(4)
        sock.sendall(address.encode())

    for port in PORTS:
        lab.server(say_where, host, port, "::")
    routes = [
        f'[[routes]]\ntargets = {json.dumps(targets)}\nports = {port + more}\nvia = "{via}"'
        for more, via in [(0, "direct"), (BY_BASTION, lab.sshd(host).hop)]
        for port, targets in TARGETS.items()
    ]
    guest = Guest(lab, "\n".join(routes), host)
    conn = guest.log_in()

    @settings(derandomize=True, database=None, deadline=None, max_examples=600)
    @given(spellings(), st.sampled_from(PORTS))
    @example(("10.0.3.2", "10.0.3.02", "10.0.3.02"), 7002)
    @example(("10.0.3.2", "10.0.3.2", "10.0.3.\N{FULLWIDTH DIGIT TWO}"), 7001)
    @example(("10.0.3.2", "10.0.3.2", "10.0.3\N{IDEOGRAPHIC FULL STOP}2"), 7001)
    def check(spelling, port):
        address, text, asked = spelling
        assert meaning(text) == address
        answer = guest.ask(conn, asked, port)
        if address in ALLOWED and asked == text:
            assert answer == address
        elif address in EXCLUDED:
            assert any(f"[{cause}]" in answer for cause in ("no_route", "denied", "bad_request")), answer

    check()
    assert reached == set(ALLOWED)


def test_no_name_or_wildcard_address_stands_in_for_an_excluded_address(lab):
    host = lab.namespace()
    host.set_hosts({"10.0.3.2.example": "127.0.0.1", "db.lab": "127.0.0.1", "web.lab": "127.0.0.2"})
    server = lab.server(echo, host, 7000, "::")
    config = (
        '[[routes]]\ntargets = ["10.0.*", "*.lab", "0.0.0.0/0", "::/0", "!127.0.0.1", "!::1"]\nvia = "direct"'
    )
    guest = Guest(lab, config, host)
    conn = guest.log_in()
    for name in ("10.0.3.2.example", "db.lab", "0.0.0.0", "0", "::", "::ffff:0.0.0.0"):
        assert "[denied]" in guest.ask(conn, name, server.port), name
    assert server.accepted == 0
    assert guest.ask(conn, "web.lab", server.port) == "ping"


def forward(jumpd, server, *options):
    done = jumpd.run("forward", "--json", *options, server.address, server.port, check=True)
    return json.loads(done.stdout)["port"]


@pytest.mark.parametrize("whose", ["this daemon", "another daemon", "a daemon started on demand"])
def test_a_guest_cannot_use_a_forward_that_serves_only_the_owner(lab, whose):
    guest, secret = Guest(lab, route()), lab.server(echo)
    holder = guest.jumpd if whose == "this daemon" else lab.jumpd(start=whose == "another daemon")
    conn, port = guest.log_in(), forward(holder, secret)
    for name in ("127.0.0.1", "localhost", "127.1"):
        assert "[denied]" in guest.ask(conn, name, port), name
    assert secret.accepted == 0
    with lab.local.connect("127.0.0.1", port) as sock:
        assert echoes(sock)
    assert guest.ask(conn, "127.0.0.1", secret.port) == "ping"


def test_a_forward_that_is_open_to_all_opens_no_other_with_the_same_port_number(lab):
    guest, secret, public = Guest(lab, route()), lab.server(echo), lab.server(echo)
    conn, port = guest.log_in(), free_port()
    forward(guest.jumpd, public, "--listen", f"127.0.0.2:{port}", "--allow", "all")
    assert guest.ask(conn, "127.0.0.2", port) == "ping"
    forward(guest.jumpd, secret, "--listen", f"127.0.0.1:{port}")
    assert "[denied]" in guest.ask(conn, "127.0.0.1", port)
    assert secret.accepted == 0


def test_guests_get_half_of_the_tunnels(lab):
    guest, server = Guest(lab, "limits.tunnels = 4\n" + route()), lab.server(echo)
    conn, target = guest.log_in(), (server.address, server.port)
    assert [guest.ask(conn, *target, hold=True) for _ in range(2)] == ["ping", "ping"]
    assert "[overloaded]" in guest.ask(guest.log_in(), *target)
    owner = guest.log_in(lab.key)
    assert [guest.ask(owner, *target, hold=True) for _ in range(2)] == ["ping", "ping"]


def test_guests_get_half_of_the_connections(lab):
    guest, server = Guest(lab, "limits.tunnels = 4\n" + route()), lab.server(echo)
    first, _, target = guest.log_in(), guest.log_in(), (server.address, server.port)
    with suppress(asyncssh.DisconnectError):
        assert guest.ask(guest.log_in(), *target) != "ping"
    wait_for(lambda: "their share" in guest.jumpd.log(), what="the reason in the log")
    assert guest.ask(first, *target) == guest.ask(guest.log_in(lab.key), *target) == "ping"


def test_other_machines_get_half_of_the_places_for_logging_in(lab):
    host = lab.namespace()
    host.ip("address add 10.0.0.1 dev lo")
    lab.jumpd('limits.unauthenticated = 4\n[listen]\nssh = "0.0.0.0:22022"\nmetrics = false', host=host)

    def admitted(address):
        return b"[overloaded]" not in host.connect(address, 22022).recv(4096)

    assert [admitted("10.0.0.1") for _ in range(3)] == [True, True, False]
    assert [admitted("127.0.0.1") for _ in range(2)] == [True, True]
