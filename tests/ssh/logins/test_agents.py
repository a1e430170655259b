"""Nobody is asked twice, and an agent that waits for its person is waited for."""

import socket
import threading
import time
from contextlib import suppress

import pytest

from tests.lab import JUMPD, keygen
from tests.lab.trips import start_agent

from .gate import Gate


@pytest.mark.parametrize(("setting", "prompts"), [("yes", 1), ("1h", 1), ("no", 2)])
def test_add_keys_to_agent_saves_the_second_passphrase(lab, setting, prompts):
    key = keygen(lab.folder("locked") / "key", passphrase="sesame")
    gate, target = Gate(lab, lab.sshd(authorized=[key]), key=False), lab.sshd(authorized=[key])
    gate.known_hosts.write_text(gate.cable.known_hosts + target.known_hosts)
    gate.ssh_config.write_text(
        f"AddKeysToAgent {setting}\nIdentityFile {key.path}\n{gate.ssh_config.read_text()}"
    )
    for number, way in enumerate(["ProxyJump=gate", f"ProxyCommand={JUMPD} connect --via gate %h %p"], 1):
        env = gate.jumpd.env | gate.askpass("sesame") | {"SSH_AUTH_SOCK": start_agent(lab)}
        argv = ["ssh", "-F", gate.ssh_config, "-o", way, "-p", target.port, target.address, "echo hi"]
        assert lab.local.run(argv, env=env).stdout == "hi\n"
        assert len(gate.asked) == number * prompts


def locked_agent(lab, seconds, *keys):
    """It answers nothing until `seconds` after it is first asked, as a locked password manager does."""
    real, path, unlocked = start_agent(lab, *keys), lab.folder("manager") / "sock", []
    listener = lab.local.socket(socket.AF_UNIX)
    listener.bind(str(path))
    listener.listen()

    def relay(client):
        unlocked.append(time.monotonic() + seconds)
        time.sleep(max(0, unlocked[0] - time.monotonic()))
        with suppress(OSError), client, socket.socket(socket.AF_UNIX) as agent:
            agent.connect(real)
            while size := client.recv(4):
                agent.sendall(size + client.recv(int.from_bytes(size), socket.MSG_WAITALL))
                client.sendall(agent.recv(1 << 16))

    def serve():
        with suppress(OSError):
            while True:
                threading.Thread(target=relay, args=(listener.accept()[0],), daemon=True).start()

    threading.Thread(target=serve, daemon=True).start()
    return {"SSH_AUTH_SOCK": str(path)}


@pytest.mark.lengthy
def test_a_password_manager_is_waited_for_and_named(lab):
    gate = Gate(lab, lab.sshd(), key=False)
    done = gate.connect(env=(agent := locked_agent(lab, 11, lab.key)))
    assert done.stdout == "ping"
    assert f"waiting for the agent at {agent['SSH_AUTH_SOCK']}" in done.stderr
    assert gate.control(locked_agent(lab, 1, lab.key))


def test_an_agent_that_never_answers_does_not_hold_up_a_key_file(lab):
    assert Gate(lab, lab.sshd()).connect(env=locked_agent(lab, 3600)).stdout == "ping"
