"""Drives a jumpd as its users do, and notes what they could depend on."""

import json
import re
import shlex
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.lab import echo, free_port, keygen, wait_for
from tests.lab.site import Site

_DESCRIBE_COMMANDS = """
import click, json
from jumpd.cli.app import jumpd
print(json.dumps(jumpd.to_info_dict(click.Context(jumpd)), default=str))
"""
_JSON_TYPES = {str: "string", int: "number", float: "number", bool: "boolean", list: "array", dict: "object"}


def command_line(lab, program):
    """One line for each command, flag, argument and choice, hidden ones too."""
    python = Path(program).with_name("python")
    top = json.loads(lab.local.run([python, "-c", _DESCRIBE_COMMANDS], check=True).stdout)
    lines = []
    for name, command in {"jumpd": top, **top["commands"]}.items():
        lines.append(name)
        arguments = [one for one in command["params"] if one["param_type_name"] == "argument"]
        for one in command["params"]:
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
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from fields(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from fields(inner, f"{path}[]")


def series(exposition):
    """One line for each series, with all of its labels: a label more splits a series in two."""
    lines = []
    for family in text_string_to_metric_families(exposition):
        for sample in family.samples:
            labels = dict.fromkeys(sample.labels, "*") if family.name == "jumpd_build_info" else sample.labels
            pairs = ",".join(f"{name}={value}" for name, value in sorted(labels.items()))
            lines.append(f"{family.type} {sample.name}{{{pairs}}}")
    return sorted(lines)


class Tour:
    """Runs each command once, with the commands of one program and the daemon of another.

    `outcomes` holds each command line with its exit status and the cause that it printed.
    """

    def __init__(self, lab, commands, daemon):
        self._lab, self._site = lab, Site(lab, bastion="PermitOpen 127.0.0.1:*", start=False)
        self._jumpd = jumpd = self._site.jumpd
        jumpd.program = commands
        jumpd.start(daemon)
        (lab.dir / "bad.toml").write_text("[supervise]\ndead_aftr = 3\n")
        self._words = {
            "ECHO": lab.server(echo).port,
            "CLOSED": free_port(),
            "FREE": free_port(),
            "KEY": keygen(lab.dir / "added").path,
            "CONFIG": jumpd.config_path,
            "BAD_CONFIG": lab.dir / "bad.toml",
            "REPORT": lab.dir / "report.json",
            "STRANGER": lab.sshd(authorized=[]).hop,
            "NOWHERE": f"127.0.0.1:{free_port()}",
        }
        self.outcomes, self.fields, self.series = {}, set(), []

    def _run(self, line, input="", **how):
        words = [self._words.get(word, word) for word in shlex.split(line)]
        done = self._jumpd.run(*words, input=input, **how)
        self._note(line, done.returncode, done.stderr)
        return done.stdout

    def _note(self, line, status, stderr):
        self.outcomes[line] = " ".join([f"exit {status}", *re.findall(r"\[([a-z_]+)\]", stderr)[:1]])

    def _document(self, name, text):
        document = json.loads(text)
        self.fields.update(fields(document, name))
        self.fields.add(f"{name}.version = {document['version']}")

    def without_the_daemon(self):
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
            "run -- /dev/null/program",
        ):
            self._run(line)
        job = f"echo | {self._jumpd.program} connect 127.0.0.1 {self._words['ECHO']}; env; exit 7"
        self._words["JOB"] = job
        env = self._run("run --via prod --identity KEY --login prod --report REPORT -- sh -c JOB")
        self.fields.update(f"run exports {name}" for name in re.findall(r"(?im)^(\w*jumpd_\w+)=", env))
        self._document("report", self._words["REPORT"].read_text())

    def with_the_daemon(self):
        jumpd = self._jumpd
        stream = self._site.tunnel()
        for options in ("--via prod --dead-after 5s --wait=0 --resume 0 --config CONFIG", "--via=direct --"):
            assert self._run(f"connect {options} 127.0.0.1 ECHO", "there and back") == "there and back"
        for line in (
            "connect 127.0.0.1 CLOSED",
            "connect 127.0.0.2 ECHO",
            "connect --via prod 127.0.0.2 ECHO",
            "connect --via NOWHERE 127.0.0.1 ECHO",
            "connect --via STRANGER 127.0.0.1 ECHO",
            "connect 127.0.0.1 0",
            "connect --wait soon 127.0.0.1",
            "add-key KEY --lifetime 1m",
            "login prod",
            "login direct",
            "doctor 127.0.0.1 ECHO",
            "reload",
        ):
            self._run(line)
        self._document("forward", self._run("forward --via prod --listen FREE --json 127.0.0.1 ECHO"))
        wait_for(lambda: "jumpd_link_rtt_seconds{" in jumpd.metrics(), what="a round trip")
        self._document("status", self._run("status --json"))
        self._document("why", self._run("why 127.0.0.1 -n 50 --json"))
        self.series = series(jumpd.metrics())
        self._run("stop --now")
        self._note("connect, when the daemon stops", *stream.finish())
        assert jumpd.process.wait(10) == 0
        for event in ("ready", "tunnel_ended", "stopped"):
            self.fields.update(fields(jumpd.events(event)[0], f"log.{event}"))
        self._document("history", (jumpd.state / "history.jsonl").read_text().splitlines()[0])

    def after_the_daemon(self):
        for line in ("status", "stop", "why", "forget prod"):
            self._run(line)

    def whole(self):
        self.without_the_daemon()
        self.with_the_daemon()
        self.after_the_daemon()
        return self
