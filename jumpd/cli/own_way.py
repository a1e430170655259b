"""A host's own way: how one caller's ssh would reach it if jumpd were not there.

The answer comes from `ssh -G`, run with that caller's program, arguments, folder and environment, and
with the mark that hides jumpd's block. So `-F`, `-l`, `-p`, `-o` and every `Match` count as they do
for the caller. This runs once for each ssh, so it imports little.
"""

import os
import select
import time

from jumpd.cli import ssh_args
from jumpd.control.errors import CommandError
from jumpd.control.messages import Message
from jumpd.control.own_way import AS_HOP, MARK

# Long enough for a `Match exec` that renews a certificate.
ANSWER_WITHIN = 30.0
_SIGKILL = 9
# Without these, a shell only splits a command at its spaces.
_SHELL_SYNTAX = frozenset("\\$`;&|<>(){}*?~#'\"")


def _ssh_g(program: str, arguments: list[str], *, marked: bool = True) -> dict[str, str]:
    """Settings by lower-case keyword."""
    (output, to_output), (errors, to_errors) = os.pipe(), os.pipe()
    files = [
        (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
        (os.POSIX_SPAWN_DUP2, to_output, 1),
        (os.POSIX_SPAWN_DUP2, to_errors, 2),
    ]
    said = {output: b"", errors: b""}
    try:
        env = {**os.environ, MARK: "1"} if marked else os.environ
        pid = os.posix_spawnp(program, [program, "-G", *arguments], env, file_actions=files)
    except OSError as error:
        raise CommandError(f"can't run {program}: {error.strerror}; check PATH") from None
    finally:
        os.close(to_output)
        os.close(to_errors)
    # Only stdout is read to its end. Something that a `Match exec` started may keep stderr.
    reading, deadline = [errors, output], time.monotonic() + ANSWER_WITHIN
    while output in reading:
        if not (ready := select.select(reading, [], [], max(0, deadline - time.monotonic()))[0]):
            os.kill(pid, _SIGKILL)
            raise CommandError(
                f"`ssh -G` did not end within {ANSWER_WITHIN:.0f} s; check any `Match exec` in ssh_config"
            )
        for fd in ready:
            data = os.read(fd, 1 << 16)
            said[fd] = (said[fd] + data)[-(1 << 20) :]
            if not data:
                reading.remove(fd)
    os.close(output)
    os.close(errors)
    if os.waitpid(pid, 0)[1]:
        raise CommandError(f"ssh rejects its config: {os.fsdecode(said[errors]).strip()[-300:]!r}", 2)
    lines = (line.partition(" ") for line in os.fsdecode(said[output]).splitlines())
    return {keyword.lower(): value for keyword, _, value in lines}


def proxy_command(program: str, arguments: list[str]) -> str:
    """With jumpd's block in force."""
    return _ssh_g(program, arguments, marked=False).get("proxycommand", "")


def callers_port() -> str | None:
    """The port that the ssh which runs this ProxyCommand wants. None if the client is no ssh."""
    if hops := os.environ.get("JUMPD_DIALING", "").split():
        fallback: str | None = hops[-1].rpartition(":")[2]  # A daemon runs this command to reach that hop.
    else:
        fallback = None
    try:
        program, *arguments = command = ssh_args.of_client()
    except OSError:
        return fallback
    if not ssh_args.is_ssh(command):
        return fallback
    _check_readable(ssh_args.last(ssh_args.split(arguments)[0], "F"), "add %p to the ProxyCommand")
    return _ssh_g(program, arguments, marked=False).get("port")


def _check_readable(config: str | None, advice: str) -> None:
    if config not in (None, "none", os.devnull) and not os.path.isfile(config or ""):
        raise CommandError(f"ssh's config {config!r} can't be read again; {advice}", 2)


def is_adopting(command: str) -> bool:
    """Whether a ProxyCommand is the one that `jumpd setup` prints."""
    return " connect " in command and " --adopt " in command


class OwnWay:
    """What `ssh ARGUMENTS` would do."""

    def __init__(self, program: str, arguments: list[str]) -> None:
        options, places = ssh_args.split(arguments)
        # Ansible's wrapper puts jumpd first on the command line, where no mark can hide it.
        options = [option for option in options if not is_adopting(option[1] or "")]
        self._program, self._options, self._places = program, options, places
        self.config = ssh_args.last(options, "F")
        _check_readable(self.config, "give `-F` a plain file")
        self.settings = settings = _ssh_g(program, ssh_args.join(options, places))
        if "hostname" not in settings or not places:
            raise CommandError(f"`{program} -G` names no host; jumpd needs OpenSSH 6.8 or later", 2)
        self.host, self.port, self.user = settings["hostname"], settings["port"], settings["user"]
        self.alias = _split_hop(places[0].removeprefix("ssh://"), has_port=places[0].startswith("ssh://"))[1]
        # It is split first, so that a comma in a token's value can't add a hop.
        before, _, last = settings.get("proxyjump", "none").rpartition(",")
        self._before, self._last = self._expand(before), self._expand(last)
        self.jump = ",".join(filter(None, (self._before, self._last)))
        self.command = self._expand(settings.get("proxycommand", "none"))
        if is_adopting(self.command):
            raise CommandError(
                "--adopt works only inside the block that `jumpd setup ssh` prints, and with `printenv` on "
                "PATH; print the block again",
                2,
            )

    @classmethod
    def of_caller(cls, alias: str, port: str | None = None) -> "OwnWay":
        """For the ssh that started this process."""
        try:
            program, *arguments = ssh_args.of_parent()
        except OSError as error:
            raise CommandError(
                f"can't read ssh's command line, so its way to {alias} is unknown: {error.strerror}; "
                "use `jumpd setup ssh --hosts '*'`, which leaves such a caller alone"
            ) from None
        if os.path.basename(program) == "ssh":
            return cls(program, arguments)
        # Some libraries read ssh_config too. They can be followed only if the usual files sent them here.
        arguments = [*(["-p", port] if port else []), "--", alias]
        if not (port and is_adopting(proxy_command("ssh", arguments))):
            raise CommandError(
                f"--adopt was run by {os.path.basename(program)!r} and not by ssh, so the way to {alias} is "
                "unknown; give that program `jumpd connect --via ROUTE %h %p`",
                2,
            )
        return cls("ssh", arguments)

    def _expand(self, text: str) -> str:
        """With the tokens of a ProxyCommand or ProxyJump filled in. `none` is empty."""
        key_name = self.settings.get("hostkeyalias", self.alias)
        tokens = {"h": self.host, "k": key_name, "n": self.alias, "p": self.port, "r": self.user}
        parts = []
        for part in text.split("%%") if text.lower() != "none" else ():
            first, *others = part.split("%")
            if unknown := [other[:1] for other in others if other[:1] not in tokens]:
                raise CommandError(f"%{unknown[0]} in the proxy of {self.alias} is not a token; write %%", 2)
            parts.append(first + "".join(tokens[other[0]] + other[1:] for other in others))
        return "%".join(parts)

    def hops(self) -> tuple[str, str | None] | None:
        """The way as a ProxyJump, and the file that describes its hops. None if only ssh can take it."""
        if self.command:
            return self._hops_of_command()
        if "," in self._last or (self._binds and not self.jump):
            return None
        return self.jump, self.config

    @property
    def _binds(self) -> bool:
        chosen = self.settings.get("addressfamily", "any") != "any"
        return chosen or "bindaddress" in self.settings or "bindinterface" in self.settings

    def _hops_of_command(self) -> tuple[str, str | None] | None:
        """`ssh -W %h:%p bastion` is ProxyJump's older spelling, unless it has options of other kinds."""
        program, *words = (
            word[1:-1] if word[0] == word[-1] and word[0] in "'\"" else word for word in self.command.split()
        )
        options, places = ssh_args.split(words)
        letters = [letter for letter, _ in options if letter]
        if program not in ("ssh", "/usr/bin/ssh", self._program) or _SHELL_SYNTAX & set("".join(words)):
            return None
        if len(places) != 1 or len(set(letters)) < len(letters) or not set(letters) <= set("FNTWalpqx"):
            return None
        if ssh_args.last(options, "W") not in (f"{self.host}:{self.port}", f"[{self.host}]:{self.port}"):
            return None
        user, port, hop = ssh_args.last(options, "l"), ssh_args.last(options, "p"), places[0]
        if ":" in hop or "," in hop or (user and "@" in hop):
            return None
        return f"{user + '@' if user else ''}{hop}{':' + port if port else ''}", ssh_args.last(options, "F")

    @property
    def needs_plain_ssh(self) -> bool:
        """ssh does these two things only for a host with no proxy, so jumpd's would change the outcome."""
        settings = self.settings
        domains = tuple("." + one for one in settings.get("canonicaldomains", "none").split())
        renamed = settings.get("canonicalizehostname") == "true" and self.host.endswith(domains)
        local = self.host in ("localhost", "::1") or self.host.startswith("127.")
        unchecked = settings.get("nohostauthenticationforlocalhost") == "yes" and local
        return (renamed and self.host != self.alias) or (unchecked and not (self.jump or self.command))

    @property
    def control_path_needs_jump(self) -> bool:
        """Only its ProxyJump keeps this host's ControlPath apart from that of its address elsewhere.

        Newer versions of ssh put the ProxyJump into %C, and there is none once jumpd is the proxy. A second
        host with the same address, behind another bastion, would then be handed this host's session.
        """
        path = self.settings.get("controlpath")
        if not (path and self.jump):
            return False
        options = [("o", "ProxyJump=none"), *(one for one in self._options if not ssh_args.sets_way(one))]
        return _ssh_g(self._program, ssh_args.join(options, self._places)).get("controlpath") != path

    def is_named_in(self, patterns: str) -> bool:
        """Does one of --hosts' patterns mean this very host, or loopback, and not hosts in general?"""
        words = patterns.lower().split(",")
        by_name = {self.alias.lower(), self.host.lower()} & set(words)
        return bool(by_name) or (
            self.host.startswith("127.") and any(one.startswith("127.") for one in words)
        )

    def fields(self) -> Message:
        """For the daemon, which reads them in `routing/own_way.py`."""
        fields = {"adopt": self.alias, "own.user": self.user, "own.config": _absolute(self.config)}
        if (hops := self.hops()) is not None:
            fields |= {"own.jump": hops[0], "own.jump_config": _absolute(hops[1])}
        if AS_HOP in os.environ or any(map(ssh_args.sets_way, self._options)):
            fields["own.beats"] = "routes"
        elif self.jump or self.command or ssh_args.last(self._options, "W"):
            # With -W, this ssh is a hop on the way to another host, and --via must not move that host.
            fields["own.beats"] = "via"
        return fields

    def shell_command(self) -> str | None:
        """What ssh would have run as its proxy. None for a direct host."""
        if not self.jump:
            return self.command or None
        from shlex import join

        user, host, port = _split_hop(self._last, has_port=True)
        flags = (("-l", user), ("-p", port), ("-J", self._before), ("-F", self.config))
        words = [word for flag, value in flags if value for word in (flag, value)]
        return join([self._program, *words, "-W", f"[{self.host}]:{self.port}", "--", host])


def _split_hop(text: str, *, has_port: bool) -> tuple[str, str, str]:
    user, _, place = text.rpartition("@")
    host, colon, port = place.rpartition(":")
    if not (has_port and colon and port.rstrip("/").isdigit()):
        host, port = place.rstrip("/"), ""
    return user, host.strip("[]"), port


def _absolute(config: str | None) -> str:
    return os.devnull if config == "none" else os.path.abspath(config) if config else ""
