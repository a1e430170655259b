"""The helper reaches only what its server would forward to, and only the helper is believed."""

import json
import queue
import socket
import struct

import pytest

from jumpd.resume.protocol import DATA, END, READY, frame
from tests.lab import echo, echoes, read_all
from tests.lab.permit_list import PermitListBastion
from tests.lab.site import Site
from tests.scenes import route, seconds_to_exit, tunnel

DROPBEAR = "dropbear_2024.84"
RESUME = ("--resume", "30s")


def guards(jumpd):
    return [one["guard"] for one in jumpd.status()["tunnels"]]


@pytest.mark.parametrize("software", [DROPBEAR, "unheard_of_1.0"])
def test_the_helper_keeps_to_a_servers_list_at_the_cost_of_one_connection(lab, software):
    """The server is an asyncssh stand-in for Dropbear 2024.84."""
    listed, other = lab.server(echo), lab.server(echo)
    jumpd = lab.jumpd(route(PermitListBastion(lab, software, f"127.0.0.1:{listed.port}")))
    for _ in range(2):
        streams = [tunnel(jumpd, listed, *RESUME) for _ in range(4)]
        assert all(echoes(stream.sock) for stream in streams)
    assert guards(jumpd) == ["helper"] * 8
    assert listed.accepted <= 8 + 1
    stream = tunnel(jumpd, other, *RESUME)
    stream.sock.shutdown(socket.SHUT_WR)
    assert "[forward_prohibited]" in stream.finish()[1]
    assert other.accepted == 0
    jumpd.run("stop", "--now", check=True)


def test_a_list_that_allows_every_port_of_loopback_is_not_taken_for_no_list(lab):
    """The server is an asyncssh stand-in for Dropbear 2024.84."""
    other = lab.server(echo, address="127.0.0.2")
    jumpd = lab.jumpd(route(PermitListBastion(lab, DROPBEAR, "127.0.0.1:*")))
    stream = tunnel(jumpd, other, *RESUME)
    stream.sock.shutdown(socket.SHUT_WR)
    assert "[forward_prohibited]" in stream.finish()[1]
    assert other.accepted == 0


def test_an_unrestricted_openssh_costs_the_target_no_connection(lab):
    site = Site(lab)
    streams = [tunnel(site.jumpd, site.echo, *RESUME) for _ in range(6)]
    assert all(echoes(stream.sock) for stream in streams)
    assert (guards(site.jumpd), site.echo.accepted) == (["helper"] * 6, 6)


def test_a_question_that_the_server_never_answers_holds_no_tunnel_past_its_deadline(lab):
    """A firewall that drops packets looks the same. The server is an asyncssh stand-in."""
    listed, other = lab.server(echo), lab.server(echo)
    bastion = PermitListBastion(lab, DROPBEAR, f"127.0.0.1:{listed.port}", silent=True)
    jumpd = lab.jumpd(route(bastion, connect_timeout=2, keepalive_interval=0.2, helper="bastion"))
    stream = tunnel(jumpd, listed)
    stream.sock.settimeout(10)
    assert echoes(stream.sock) and guards(jumpd) == ["helper"]
    streams = [tunnel(jumpd, other) for _ in range(6)]
    # One after the other, they would take 12 s.
    assert max(seconds_to_exit(*(stream.process for stream in streams))) < 7
    assert all("[target_unreachable]" in stream.finish()[1] for stream in streams)
    jumpd.run("stop", "--now", check=True)


def test_a_clients_reset_reaches_the_target_as_a_reset(lab):
    ends = queue.Queue()

    def note_end(sock):
        try:
            echo(sock)
            ends.put("end of file")
        except ConnectionResetError:
            ends.put("reset")

    jumpd, server = Site(lab).jumpd, lab.server(note_end)
    done = jumpd.run("forward", "--json", *RESUME, server.address, server.port, check=True)
    for end, linger in [("end of file", 0), ("reset", 1)]:
        with lab.local.connect("127.0.0.1", json.loads(done.stdout)["port"]) as client:
            assert echoes(client) and guards(jumpd) == ["helper"]
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", linger, 0))
        assert ends.get(timeout=10) == end


# It has seen jumpd's greeting, and knows that the stream has carried one `ping`.
FORGERIES = {
    "no proof": frame(READY, (4).to_bytes(8)) + frame(DATA, b"forged"),
    "a wrong proof": frame(READY, (4).to_bytes(8) + b"0" * 32) + frame(DATA, b"forged"),
    "a clean end": frame(END, b'{"reason": "closed", "detail": ""}'),
}


@pytest.mark.parametrize("forgery", FORGERIES)
def test_another_program_on_the_helpers_socket_is_not_believed(lab, forgery):
    site = Site(lab)
    stream = site.tunnel(*RESUME)
    (path,) = site.bastion.tmp.glob("jumpd-*/socket")
    impostor = lab.local.socket(socket.AF_UNIX)
    impostor.bind(str(path.with_name("new")))
    impostor.listen()
    impostor.settimeout(20)
    path.with_name("new").rename(path)
    site.cable.reset()
    with impostor.accept()[0] as sock:
        assert sock.recv(4096)
        sock.sendall(FORGERIES[forgery])
        stream.sock.settimeout(5)
        assert read_all(stream.sock) == b""
    status, said = stream.finish()
    assert status == 1 and "[resume_failed]" in said, said
