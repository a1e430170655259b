"""Drives a jumpd as its users do, and notes what they could depend on."""

import json
import re
import shlex
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.lab import echo, echoes, free_port, keygen, wait_for
from tests.lab.site import Site

_DESCRIBE_COMMANDS = """
import click, json
from jumpd.cli.app import jumpd
print(json.dumps(jumpd.to_info_dict(click.Context(jumpd)), default=str))
"""
_JSON_TYPES = {str: "string", int: "number", float: "number", bool: "boolean", list: "array", dict: "object"}
# The manual names these labels, and not their values.
_ANY_VALUE = {"le", "version", "python"}
# The manual says of the log only that this event has these.
_TUNNEL_ENDED = ("event", "target", "route", "cause", "message", "seconds", "bytes_up", "bytes_down")
_EXPORTED = r"(?m)^(JUMPD_SOCKET|\w+_VAR_jumpd_\w+|(?i:\w+_proxy)=\w+://)"


def command_line(lab, program):
    """One line for each command, flag, argument and choice that is not hidden."""
    python = Path(program).with_name("python")
    top = json.loads(lab.local.run([python, "-c", _DESCRIBE_COMMANDS], check=True).stdout)
    lines = []
    for name, command in {"jumpd": top, **top["commands"]}.items():
        lines.append(name)
        arguments = [one for one in command["params"] if one["param_type_name"] == "argument"]
        for one in command["params"]:
            if one.get("hidden"):
                continue
            if one in arguments:
                forms = [f"argument {arguments.index(one) + 1}{'...' if one['nargs'] < 0 else ''}"]
            else:
                forms = [flag if one["is_flag"] else f"{flag} VALUE" for flag in one["opts"]]
            traits = [f" = {choice}" for choice in one["type"].get("choices", ())]
            traits += [" repeats"] * one["multiple"] + [" is optional"] * (not one["required"])
            lines += [f"{name} {form}{trait}" for form in forms for trait in ["", *traits]]
    return sorted(lines)


def fields(value, path):
    """One line for each field of a JSON value, and one for its type unless it is null."""
    yield path
    if value is not None:
        yield f"{path}: {_JSON_TYPES[type(value)]}"
    if isinstance(value, dict) and path != "status.daemon":  # The manual does not say what that holds.
        for key, inner in value.items():
            yield from fields(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from fields(inner, f"{path}[]")


def series(exposition):
    """One line for each metric with all of its labels, as one more splits a series, and one to a value."""
    lines = set()
    for family in text_string_to_metric_families(exposition):
        for sample in family.samples:
            lines.add(f"{family.type} {sample.name}{{{','.join(sorted(sample.labels))}}}")
            if family.name != "jumpd_probes":  # Its results are not listed either.
                labels = sample.labels.items()
                lines.update(f"{family.name} {k}={v}" for k, v in labels if k not in _ANY_VALUE)
    return sorted(lines)


class Tour:
    """Runs the commands of one program.

    `outcomes` holds each command line with its exit status and the cause that it printed.
    """

    def __init__(self, lab, program):
        self._lab, self._site = lab, Site(lab, start=False)
        self._jumpd = jumpd = self._site.jumpd
        jumpd.program = program
        (lab.dir / "bad.toml").write_text("[supervise]\ndead_aftr = 3\n")
        self._words = {
            "ECHO": lab.server(echo).port,
            "CLOSED": free_port(),
            "FREE": free_port(),
            "KEY": keygen(lab.dir / "added").path,
            "CONFIG": jumpd.config_path,
            "BAD_CONFIG": lab.dir / "bad.toml",
            "REPORT": lab.dir / "report.json",
            "SUMMARY": lab.dir / "summary.md",
        }
        self.outcomes, self.fields, self.series = {}, set(), []

    def _run(self, line, input="", **how):
        words = [self._words.get(word, word) for word in shlex.split(line)]
        done = self._jumpd.run(*words, input=input, **how)
        self._note(line, done.returncode, done.stderr)
        return done.stdout

    def _note(self, line, status, stderr):
        self.outcomes[line] = " ".join([f"exit {status}", *re.findall(r" \[([a-z_]+)\]:", stderr)[:1]])

    def _document(self, name, text):
        document = json.loads(text)
        self.fields.update(fields(document, name))
        self.fields.add(f"{name}.version = {document['version']}")
        return document

    def without_a_daemon(self):
        for line in (
            "--version",
            "no-such-command",
            "check",
            "--config BAD_CONFIG check",
            "serve --config BAD_CONFIG",
            "connect",
            "connect --no-such-flag 127.0.0.1",
            "setup no-such-tool",
            "add-key /dev/null/key",
            "completion bash",
            "status",
            "stop",
        ):
            self._run(line)

    def private_daemons(self):
        connect = f"echo | {self._jumpd.program} connect 127.0.0.1"
        self._words["JOB"] = f"{connect} {self._words['ECHO']}; env; exit 7"
        self._words["DOOMED_JOB"] = f"{connect} {self._words['CLOSED']}"
        for options, command in (
            ("--via prod --identity KEY --login prod --proxy *.internal --summary SUMMARY", "sh -c JOB"),
            ("--dead-after 5s --wait 0", "sh -c DOOMED_JOB"),
            ("--capture routes,*.internal:22,!10.0.0.5 --fail-if-unused", "true"),
        ):
            env = self._run(line := f"run {options} --report REPORT -- {command}")
            self.fields.update(f"run exports {name}" for name in re.findall(_EXPORTED, env))
            report = self._document("report", self._words["REPORT"].read_text())
            self.outcomes[line] += f", verdict {report['verdict']}"
        assert self._words["SUMMARY"].read_text()
        self._run("run -- /dev/null/program")

    def tunnels(self):
        self._words |= {
            "STRANGER": self._lab.sshd(authorized=[]).hop,
            "NO_FORWARDS": self._lab.sshd(config="AllowTcpForwarding no").hop,
            "NOWHERE": f"127.0.0.1:{free_port()}",
            "USER": self._lab.user,
        }
        self._jumpd.start()
        for options in (
            "--via prod --dead-after 5s --wait=0 --resume 0 --config CONFIG",
            "--helper bastion --target-user USER --quiet",
            "--via=direct --",
        ):
            assert self._run(f"connect {options} 127.0.0.1 ECHO", "there and back") == "there and back"
        for line in (
            "connect 127.0.0.1 CLOSED",
            "connect 127.0.0.2 ECHO",
            "connect --via NO_FORWARDS 127.0.0.1 ECHO",
            "connect --via NOWHERE 127.0.0.1 ECHO",
            "connect --via STRANGER 127.0.0.1 ECHO",
            "connect 127.0.0.1 0",
            "connect --wait soon 127.0.0.1",
            "login prod",
            "login direct",
            "doctor 127.0.0.1 ECHO",
            "reload",
            "stop",
            "why --failed --since 1h --via prod",
            "forget prod",
        ):
            self._run(line)

    def looking_and_undoing(self):
        jumpd = self._jumpd
        jumpd.start()
        stream = self._site.tunnel("--resume", "1m", "--helper", "bastion")
        self._site.cable.reset()
        assert echoes(stream.sock)
        wait_for(lambda: jumpd.events("tunnel_held") and jumpd.events("tunnel_resumed"), what="the events")

        self._run("add-key KEY")
        (key,) = self._document("keys", self._run("keys --json"))["keys"]
        self.fields.add(f"add-key lasts {round(key['left_seconds'] / 3600)} h")
        self._document("forward", self._run("forward --via prod --listen FREE --json 127.0.0.1 ECHO"))
        wait_for(lambda: "jumpd_link_rtt_seconds{" in jumpd.metrics(), what="a round trip")
        (tunnel,) = self._document("status", self._run("status --json"))["tunnels"]

        self._words |= {"ID": tunnel["id"], "FINGERPRINT": key["fingerprint"]}
        self._run("close ID no-such-id")
        self._note("connect, when it is closed", *stream.finish())
        self._document("keys --remove", self._run("keys --remove FINGERPRINT --json"))
        self._document("forward --remove", self._run("forward --remove FREE --json"))
        self._document("why", self._run("why 127.0.0.1 -n 50 --json"))
        self.series = series(jumpd.metrics())
        self._run("logout prod --now")

        stream = self._site.tunnel()
        self._run("stop --now")
        self._note("connect, when the daemon stops", *stream.finish())
        assert jumpd.process.wait(10) == 0
        ended = jumpd.events("tunnel_ended")[0]
        self.fields.update(fields({name: ended[name] for name in _TUNNEL_ENDED}, "log.tunnel_ended"))
        self._document("history", (jumpd.state / "history.jsonl").read_text().splitlines()[0])


# Each part gets a lab of its own, and a fixture of its name.
PARTS = ("without_a_daemon", "private_daemons", "tunnels", "looking_and_undoing")


def tour(lab, program, part):
    getattr(seen := Tour(lab, program), part)()
    return {"outcomes": seen.outcomes, "fields": sorted(seen.fields), "series": seen.series}
