"""An upgrade leaves an old daemon running, or an old command in a script. Each understands the other."""

import socket
from pathlib import Path

import pytest

from tests.lab import JUMPD, echoes, free_port
from tests.lab.prompting import CODE_PROMPT, PUSH_NOTICE, SECRET, PromptingBastion
from tests.lab.release import released, source
from tests.lab.site import Site
from tests.lab.terminal import Terminal

from . import observe, recorded


@pytest.fixture(params=["released commands", "released daemon"])
def programs(request):
    """The program of the commands, and that of the daemon."""
    return (released(), JUMPD) if request.param == "released commands" else (JUMPD, released())


def test_the_daemons_that_the_released_jumpd_starts_are_the_released_code(lab):
    python = Path(released()).with_name("python")
    found = lab.local.run([python, "-Pc", "import jumpd.control.client as client; print(client.__file__)"])
    assert (path := Path(found.stdout.strip())).is_relative_to(python.parents[1])
    assert path.read_text() == source("jumpd/control/client.py")


def test_every_request_gets_the_released_outcome(lab, programs):
    tour = observe.Tour(lab, *programs)
    tour.with_the_daemon()
    assert tour.outcomes == {line: recorded("outcomes")[line] for line in tour.outcomes}
    documents = ("status", "why", "forward")
    assert {line for line in recorded("fields") if line.startswith(documents)} - tour.fields == set()


def test_prompts_notices_and_passed_sockets(lab, programs):
    commands, daemon = programs
    jumpd, target = lab.jumpd(start=False), lab.sshd()
    jumpd.start(daemon)
    asking, pushing = PromptingBastion(lab), PromptingBastion(lab, "push")
    person = Terminal(lab, jumpd.host, [commands, "login", f"{asking.hop},{pushing.hop}"], jumpd.env, False)
    person.answer(CODE_PROMPT, SECRET)
    person.expect(PUSH_NOTICE)
    pushing.answer_push(True)
    assert person.finish()[0] == 0, person.screen

    proxy = [f"-oProxyCommand={commands} connect --fdpass --via {asking.hop} %h %p", "-oProxyUseFdpass=yes"]
    done = lab.ssh(target, "echo in", options=proxy, env=jumpd.env)
    assert done.stdout == "in\n", done.stderr


def test_serve_takes_over_the_forwards_of_an_on_demand_daemon(lab, programs):
    site = Site(lab, start=False)
    jumpd = site.jumpd
    jumpd.program, successor = programs
    stream = site.tunnel()
    address = jumpd.run("forward", "--dead-after", "9s", "127.0.0.1", site.echo.port, check=True).stdout
    jumpd.start(successor)
    with lab.local.connect("127.0.0.1", int(address.split(":")[1])) as sock:
        assert echoes(sock)
    assert echoes(stream.sock)
    stream.sock.shutdown(socket.SHUT_WR)
    assert stream.finish() == (0, "")


def test_the_released_daemon_refuses_an_option_that_it_would_ignore(lab):
    jumpd = lab.jumpd(start=False)
    jumpd.start(released())
    done = jumpd.run("connect", "--helper", "target", "127.0.0.1", free_port(), input="")
    assert done.returncode == 1 and "restart it" in done.stderr
