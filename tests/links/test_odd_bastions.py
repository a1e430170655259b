"""Bastions that ignore keepalives, that can't be redialled without a person, or whose rules change."""

import asyncssh
import pytest
from asyncssh.constants import MSG_GLOBAL_REQUEST

from tests.lab import echo, echoes, wait_for
from tests.lab.prompting import CODE_PROMPT, SECRET, PromptingBastion
from tests.lab.terminal import at_terminal
from tests.lab.trips import Trips, bastion, wait_states
from tests.scenes import (
    blocks,
    cuts,
    digest,
    echo_tunnel,
    pieces,
    route,
    seconds_to_exit,
    send_in_background,
    tunnel,
)


class _DeafSession(asyncssh.SSHServer):
    def __init__(self, bastion):
        self._bastion = bastion

    def connection_made(self, conn):
        self._bastion.connections.append(conn)
        process = conn.process_packet

        def drop_global_requests(kind, number, packet):
            if kind != MSG_GLOBAL_REQUEST:
                return process(kind, number, packet)
            self._bastion.keepalives += 1
            return self._bastion.reply == "none"  # asyncssh sends UNIMPLEMENTED for a packet not handled.

        conn.process_packet = drop_global_requests

    def begin_auth(self, username):
        return False

    def connection_requested(self, dest_host, dest_port, orig_host, orig_port):
        return dest_host == "127.0.0.1"


class DeafBastion(PromptingBastion):
    """A stand-in for an appliance whose `reply` to a keepalive is "UNIMPLEMENTED" or "none"."""

    _session = _DeafSession

    def __init__(self, lab, reply):
        self.reply, self.keepalives = reply, 0
        super().__init__(lab)


@pytest.mark.parametrize("reply", ["UNIMPLEMENTED", pytest.param("none", marks=pytest.mark.slow)])
def test_a_bastion_that_answers_no_keepalive_carries_uploads_and_is_still_watched(lab, reply):
    gate = DeafBastion(lab, reply)
    cable, size = lab.proxy(gate), 8 << 20
    jumpd = lab.jumpd(route(cable, dead_after=2, links=1))
    server = lab.server(lambda sock: sock.sendall(digest(pieces(sock)).encode()))
    idle, upload = echo_tunnel(lab, jumpd), tunnel(jumpd, server)
    send_in_background(upload.sock, blocks(size))
    assert upload.sock.recv(64).decode() == digest(blocks(size))
    with pytest.raises(AssertionError, match="waited"):
        seconds_to_exit(idle.process, timeout=3)
    assert echoes(idle.sock)
    assert gate.keepalives and cable.connections == 1 and cuts(jumpd) == []

    control = lab.ssh(gate, options=["-W", f"127.0.0.1:{server.port}"], input=b"".join(blocks(size)))
    assert control.stdout.decode() == digest(blocks(size))

    cable.silence()
    assert seconds_to_exit(idle.process)[0] < 2 + 1
    assert "[bastion_silent]" in idle.finish()[1]


def test_a_new_tunnel_keeps_its_own_deadline_on_a_silent_link_that_needs_a_person(lab):
    gate, server = PromptingBastion(lab), lab.server(echo)
    cable = lab.proxy(gate)
    jumpd = lab.jumpd(bastion(cable))
    terminal = at_terminal(lab, jumpd, "login", "b")
    terminal.answer(CODE_PROMPT, SECRET)
    assert terminal.finish()[0] == 0
    patient = echo_tunnel(lab, jumpd, "--via", "b", "--dead-after", "1h")
    cable.silence()
    early = tunnel(jumpd, server, "--via", "b", "--dead-after", "3s")
    wait_states(jumpd, ["suspect"])
    late = tunnel(jumpd, server, "--via", "b", "--dead-after", "3s")
    assert max(seconds_to_exit(early.process, late.process, timeout=10)) < 3 + 1
    for hasty in early, late:
        assert "[bastion_unreachable]" in hasty.finish()[1]
    cable.restore()
    assert echoes(patient.sock)
    assert (gate.challenges, cable.connections) == (1, 1)


@pytest.mark.parametrize("rule", ["sshd_config", pytest.param("authorized_keys", marks=pytest.mark.slow)])
def test_the_next_try_works_once_the_admin_has_allowed_the_forward(lab, rule):
    allowed = lab.server(echo)
    only = f"127.0.0.1:{allowed.port}"
    if rule == "sshd_config":
        sshd = lab.sshd(config=f"PermitOpen {only}")
    else:
        sshd = lab.sshd(authorized=[f'permitopen="{only}" {lab.key.pub}'])
    jumpd = lab.jumpd(bastion(sshd))
    neighbour, trips = Trips(lab, jumpd, allowed).hold(), Trips(lab, jumpd)
    trips.fail("forward_prohibited")
    sshd.config = ""
    sshd.authorized_keys.write_text(lab.key.pub + "\n")
    sshd.restart()
    trips.succeed()
    trips.succeed()
    assert echoes(neighbour.sock)
    assert sshd.logins() <= 4, "as many as plain ssh"


@pytest.mark.slow
def test_callers_who_kept_being_refused_get_through_after_the_fix_and_earn_no_block(lab):
    net = lab.network(bastion={"config": "AllowTcpForwarding no"})
    sshd = net.bastions[0]
    net.link_to().limit_connections()
    trips = Trips(lab, lab.jumpd(bastion(sshd)), lab.server(echo, host=net.targets[0].host))
    for _ in range(12):
        trips.fail("forward_prohibited")
    sshd.config = ""
    sshd.restart()
    assert lab.ssh(net.targets[0], "true", through=sshd).returncode == 0
    wait_for(lambda: trips.take().cause == "finished", 35, "a fresh login")
    assert net.link_to().blocked() == 0
