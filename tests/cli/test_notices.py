"""What `jumpd connect` shows while a tunnel is held, read off a real tmux."""

import os
import shlex
import socket
import subprocess

import pytest

from jumpd import __version__
from jumpd.control import messages
from tests.lab import JUMPD, need, wait_for
from tests.lab.site import Site

# A full-screen program: it draws on the alternate screen, parks the cursor, and echoes there.
DRAWING = r"printf '\033[?1049h\033]2;editor\007\033[1;1Htop\033[12;1Hbottom\033[5;9H'; cat >/dev/null"
HELD = {"kind": "notice", "event": "held", "text": "app:22: the link is silent"}
RESUMED = {"kind": "notice", "event": "resumed", "text": "app:22: it is back"}


class Tmux:
    """A tmux server of the test's own, with one pane that outlasts its command."""

    def __init__(self, lab, command, env):
        self._host, self._env = lab.client, env
        self._argv = [need("tmux"), "-f", "/dev/null", "-S", lab.folder("tmux") / "socket"]
        self._run("new-session", "-d", "-x", "80", "-y", "12", f"{command}; exec sleep 600")

    def _run(self, *arguments):
        return self._host.run([*self._argv, *arguments], env=self._env, check=True).stdout

    def value(self, text):
        return self._run("display-message", "-p", text).rstrip("\n")

    def screen(self):
        return self._run("capture-pane", "-p", "-e", "-J") + self.value("cursor #{cursor_x},#{cursor_y}")

    def type(self, *keys):
        self._run("send-keys", *keys)

    def wait_title(self, fits):
        wait_for(lambda: fits(self.value("#{pane_title}")), 20, "the title to change")


def test_a_hold_leaves_a_full_screen_program_as_it_was_and_shows_in_the_title(lab):
    site, target = Site(lab), lab.sshd()
    options = {"through": site.jumpd, "options": ["-tt"], "connect_options": ["--resume", "60s"]}
    tmux = Tmux(lab, shlex.join(lab.ssh_argv(target, DRAWING, **options)), site.jumpd.env)
    wait_for(lambda: "bottom" in (now := tmux.screen()) and now.endswith("cursor 8,4"), 20, "the drawing")
    drawn = tmux.screen()
    assert tmux.value("#{pane_title} #{window_bell_flag}") == "editor 0"

    site.cable.silence()
    tmux.wait_title(lambda title: title.startswith("jumpd: "))
    assert (tmux.screen(), tmux.value("#{window_bell_flag}")) == (drawn, "1")
    site.cable.restore()
    tmux.wait_title(lambda title: title == "editor")
    assert tmux.screen() == drawn
    tmux.type("alive")
    wait_for(lambda: "        alive" in tmux.screen(), what="the echo")

    site.cable.silence()
    tmux.wait_title(lambda title: title.startswith("jumpd: "))
    tmux.type("Enter", "~.")  # The user gives up, and ssh hangs up on `connect`.
    tmux.wait_title(lambda title: title == "editor")


class ScriptedDaemon:
    """A stand-in on the control socket, so that a test can choose each message."""

    def __init__(self, lab):
        self.env = {"JUMPD_SOCKET": str(lab.dir / "control.sock")}
        self._listener = lab.local.socket(socket.AF_UNIX)
        self._listener.bind(self.env["JUMPD_SOCKET"])
        self._listener.listen()
        self._listener.settimeout(10)
        self._lab = lab

    def accept(self):
        """The request."""
        self._sock = self._lab._own(self._listener.accept()[0])
        self._sock.settimeout(10)
        assert self._receive()["op"] == "hello"
        self.send({"kind": "hello", "version": __version__, "mode": "foreground", "pid": "1"})
        return self._receive()

    def _receive(self):
        received = bytearray()
        while not (request := messages.take(received, messages.MAX_REQUEST)):
            received += self._sock.recv(1 << 16)
        return request

    def send(self, *replies):
        self._sock.sendall(b"".join(map(messages.encode, replies)))


def test_the_title_names_the_event_stays_text_and_comes_back_after_a_cut(lab):
    daemon = ScriptedDaemon(lab)
    command = rf"printf '\033]2;mine\007'; stty raw; true | {JUMPD} connect app | cat"
    tmux = Tmux(lab, command, daemon.env)
    daemon.accept()
    daemon.send({"kind": "notice", "text": "approve the login"}, {"kind": "open"})
    wait_for(lambda: "jumpd: approve the login" in tmux.screen(), what="a line from before the open")
    before = tmux.screen()
    daemon.send(HELD)
    tmux.wait_title(lambda title: title == "jumpd: held: app:22: the link is silent")
    daemon.send({"kind": "notice", "event": "login_needed", "text": "a\a\x1b[2Jb\x9c"})
    tmux.wait_title(lambda title: title == "jumpd: login needed: a??[2Jb?")
    assert tmux.screen() == before
    daemon.send({"kind": "end", "status": "1", "text": "jumpd: app:22 cut [resume_failed]"})
    tmux.wait_title(lambda title: title == "mine")
    assert "cut [resume_failed]" in tmux.screen()


@pytest.mark.parametrize("quiet", [False, True], ids=["plain", "quiet"])
@pytest.mark.parametrize("stderr", ["pipe", "cooked terminal"])
def test_elsewhere_notices_are_plain_lines_and_quiet_leaves_only_the_cause(lab, stderr, quiet):
    daemon, (ours, theirs) = ScriptedDaemon(lab), os.pipe() if stderr == "pipe" else os.openpty()
    with open(ours, "rb", 0) as shown, open(theirs, "wb"):
        argv = [JUMPD, "connect", *["--quiet"] * quiet, "app"]
        client = lab.local.spawn(
            argv, daemon.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=theirs
        )
        daemon.accept()
        daemon.send({"kind": "open"}, HELD, RESUMED, {"kind": "end", "status": "1", "text": "the cause"})
        assert client.wait(10) == 1
        said = b""
        while b"the cause" not in said:
            said += shown.read(4096)
    notices = [] if quiet else [f"jumpd: {HELD['text']}", f"jumpd: {RESUMED['text']}"]
    assert said.decode().replace("\r", "").splitlines() == [*notices, "the cause"]


def test_options_reach_the_daemon_as_fields(lab):
    daemon = ScriptedDaemon(lab)
    argv = [JUMPD, "connect", "--helper", "target", "--target-user=ann", "--quiet", "app"]
    lab.local.spawn(argv, daemon.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    expected = {"helper": "target", "target_user": "ann", "host": "app"}
    assert expected.items() <= daemon.accept().items()
