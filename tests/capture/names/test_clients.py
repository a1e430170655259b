"""Real programs under --proxy and --capture. The control is the bare program, or `ssh -D`."""

import subprocess
import sys

import pytest

from tests.lab import need, wait_for
from tests.lab.office import INSIDE, forbidding

LIBRARY = "import sys, {0}\nfor url in sys.argv[1:]: print({0}.get(url).text, end='')"
# As in WinRM, a login holds for its connection alone.
NTLM_SERVER = """
import base64, http.server, spnego
class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, context = "HTTP/1.1", None
    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        token, reply = base64.b64decode(self.headers.get("Authorization", "")[5:]), b""
        if token and (self.context or token[8] == 1):
            self.context = self.context or spnego.server(protocol="ntlm")
            reply = self.context.step(token) or b""
        self.send_response(200 if self.context and self.context.complete else 401)
        self.send_header("WWW-Authenticate", f"NTLM {base64.b64encode(reply).decode()}".strip())
        self.send_header("Content-Length", "0")
        self.end_headers()
server = http.server.ThreadingHTTPServer(("", 5985), Handler)
print(flush=True)
server.serve_forever()
"""
NTLM_CLIENT = """
import requests, requests_ntlm
session, url = requests.Session(), "http://app.corp.test:5985/"
print(session.post(url, "a", auth=requests_ntlm.HttpNtlmAuth("LAB\\\\ann", "pw")).status_code)
print(session.post(url, "b").status_code)
"""


@pytest.fixture(scope="module")
def pages(shared_zones):
    zones = shared_zones
    for host, word in ((zones.target.host, "inside"), (zones.public.host, "public")):
        zones.web(host, zones.project({"page": word + "\n"}))
    return ["http://split.corp.test/page", "http://www.example.test/page", "http://split.corp.test/page"]


def python(source):
    return ["env", f"PYTHONPATH={need('clients')}", sys.executable, "-c", source]


@pytest.mark.parametrize("way", ["--proxy", "--capture"])
@pytest.mark.parametrize("client", ["curl", "requests", "httpx", "go"])
@pytest.mark.slow_except("curl---proxy", "curl---capture", "httpx---proxy", "go---capture")
def test_a_client_reaches_hosts_that_are_taken_and_hosts_that_are_not(zones, pages, client, way):
    argv = {"curl": [need("curl"), "-fsS"], "go": zones.program("go")}.get(client) or python(
        LIBRARY.format(client)
    )
    assert zones.as_user([*argv, *pages]).stdout.split() == ["public"] * 3
    done = zones.run(*zones.via, way, "*.corp.test", "--", *argv, *pages)
    assert sorted(done.stdout.split()) == ["inside", "inside", "public"], done.stderr


def test_dns_serves_the_proxy_too(zones, pages):
    zones.bastion.host.set_resolv_conf("nameserver 127.0.0.1\n")
    try:
        options = [*zones.via, "--proxy", "*.corp.test"]
        assert zones.run(*options, "--", need("curl"), "-f", pages[0]).returncode == 22
        assert zones.run(*options, "--dns", zones.server, "--", need("curl"), pages[0]).stdout == "inside\n"
    finally:
        zones.bastion.host.set_resolv_conf(f"nameserver {zones.server}\n")


def test_ntlm_logs_in_over_plain_http(zones):
    users = zones.project({"users": "LAB:ann:pw\n"}) / "users"
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    zones.target.host.spawn(python(NTLM_SERVER), env={"NTLM_USER_FILE": users}, **streams).stdout.readline()
    curl = [
        need("curl"),
        "-so/dev/null",
        "-w%{http_code}",
        "--ntlm",
        "-uLAB\\ann:pw",
        "-da",
        "http://app.corp.test:5985/",
    ]
    zones.as_user([*zones.ssh(zones.bastion.address), "-ND", "1080"], wait=False)
    wait_for(lambda: zones.as_user([*curl, "-xsocks5h://127.0.0.1:1080"]).stdout == "200", what="the control")
    proxy = [*zones.via, "--proxy", "*.corp.test", "--"]
    assert zones.run(*proxy, *curl).stdout == "200"
    assert zones.run(*proxy, *python(NTLM_CLIENT)).stdout == "200\n200\n"


@pytest.mark.parametrize("by", ["name", "address"])
def test_curl_with_an_interface_connects(zones, pages, by):
    curl = [need("curl"), "-fsSm10", "--interface", "eth0" if by == "name" else zones.client.address]
    assert zones.as_user([*curl, pages[1]]).stdout == "public\n"
    done = zones.run(*zones.via, "--capture", INSIDE, "--", *curl, f"http://{zones.target.address}/page")
    assert done.stdout == "inside\n", done.stderr


def test_a_lost_epoll_registration_is_reported_past_a_hundred_open_files(zones):
    late = "import os, select, socket; files = [os.dup(1) for _ in range(100)]; s = socket.socket(); "
    late += f"(e := select.epoll()).register(s); s.connect(('{zones.target.address}', 7))"
    done = zones.run(*zones.via, "--capture", INSIDE, "--", *python(late), under=forbidding("pidfd_getfd"))
    assert "allow pidfd_getfd here" in done.stderr


def test_a_closed_local_port_still_fails_under_the_proxy(zones):
    curl = [need("curl"), "-s", "http://localhost:9/"]
    assert zones.as_user(curl).returncode and zones.run(*zones.via, "--proxy", INSIDE, "--", *curl).returncode
