"""`jumpd why`, and the file behind it."""

import dataclasses
import json
from datetime import UTC, datetime, timedelta

from jumpd.core.causes import Record
from jumpd.report import history
from jumpd.report.history_writer import HistoryWriter
from tests.lab import free_port
from tests.lab.terminal import at_terminal


def refused(jumpd, host="127.0.0.1"):
    """End one tunnel, and return its target."""
    port = free_port()
    assert "[target_refused]" in jumpd.run("connect", host, port).stderr
    return f"{host}:{port}"


def targets(jumpd):
    return [record["target"] for record in jumpd.why()]


def record(number):
    return Record(f"{number:08x}", "db:22", "prod", "finished", "Closed.", "2030-01-01T00:00:00.000Z", 1, 2)


def save(folder, one):
    HistoryWriter(str(folder)).save([one])


def test_why_knows_after_a_kill_a_torn_line_and_a_restart(lab):
    jumpd = lab.jumpd()
    first = refused(jumpd)
    jumpd.process.kill()
    jumpd.process.wait()
    with (jumpd.state / "history.jsonl").open("a") as file:
        file.write('{"version": 1, "id": "torn", "targ')
    assert targets(jumpd) == [first]
    jumpd.start()
    second = refused(jumpd)
    assert targets(jumpd) == [second, first]


def test_a_full_disk_costs_no_tunnel_and_no_record(lab):
    host = lab.namespace()
    jumpd = lab.jumpd(host=host, start=False)
    jumpd.state.mkdir()
    host.run(["mount", "-t", "tmpfs", "-o", "size=64k,mode=700", "tmpfs", jumpd.state], check=True)
    jumpd.start()
    assert "No space left" in host.run(["dd", "if=/dev/zero", f"of={jumpd.state}/filler"]).stderr
    first = refused(jumpd)
    assert targets(jumpd) == [first]
    assert len(jumpd.events("history_not_saved")) == 1
    host.run(["rm", jumpd.state / "filler"], check=True)
    second = refused(jumpd)
    jumpd.stop()
    assert targets(jumpd) == [second, first]


def test_the_history_is_bounded_and_keeps_the_newest(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "MAX_FILE", 10_000)
    for number in range(1000):
        save(tmp_path, record(number))
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 21_500
    kept = history.read(str(tmp_path))
    assert sum(len(history.line(one)) for one in kept) >= history.MAX_FILE
    assert kept == [record(number) for number in range(1000 - len(kept), 1000)]


def test_lines_are_versioned_and_a_later_versions_fields_and_junk_are_passed_over(tmp_path):
    save(tmp_path, record(1))
    path = tmp_path / "history.jsonl"
    assert json.loads(path.read_text())["version"] == 1
    later = dataclasses.asdict(record(2)) | {"version": 2, "colour": "red"}
    with path.open("ab") as file:
        for line in ([], {"id": "x"}, later | {"bytes_up": "many"}, later):
            file.write(b"\xff\0\n" + json.dumps(line).encode() + b"\n")
    assert history.read(str(tmp_path)) == [record(1), record(2)]


def test_why_can_be_narrowed_to_a_host_a_port_or_a_count(lab):
    jumpd = lab.jumpd()
    first, second, other = refused(jumpd), refused(jumpd), refused(jumpd, "127.0.0.2")

    def shown(*arguments):
        return [one["target"] for one in json.loads(jumpd.run("why", "--json", *arguments).stdout)["tunnels"]]

    assert shown("127.0.0.1") == [second, first]
    assert shown(first) == [first]
    assert shown("-n", "1") == [other]
    assert jumpd.run("why", "db").stdout == "No tunnel to db has ended yet.\n"


def with_history(lab, *changes):
    """A stopped jumpd with a record for each set of changes, the first the newest."""
    jumpd = lab.jumpd(start=False)
    jumpd.state.mkdir()
    for number, change in enumerate(changes):
        ended = (datetime.now(UTC) - timedelta(hours=number)).isoformat()
        save(jumpd.state, dataclasses.replace(record(number), ended_at=ended, **change))
    return jumpd


def test_the_filters_work_alone_and_together(lab):
    jumpd = with_history(
        lab,
        {"cause": "client_gone"},
        {"cause": "closed", "route": "gw,Inner"},
        {"cause": "bastion_silent", "route": "office", "bastion": "prod"},
        {"cause": "target_refused", "target": "web:22"},
        {"route": "direct"},
    )
    for arguments, numbers in {
        "--failed": [1, 2, 3],
        "--since 90m": [0, 1],
        "--via prod": [0, 2, 3],
        "--via office": [2],
        "--via gw+inner": [1],
        "--via gw": [1],
        "--via Direct": [4],
        "--failed --via prod --since 150m": [2],
        "--failed --via prod web": [3],
        "--failed -n 1": [1],
    }.items():
        found = json.loads(jumpd.run("why", "--json", *arguments.split()).stdout)["tunnels"]
        assert [int(one["id"]) for one in found] == numbers, arguments
    done = jumpd.run("why", "--failed", "--since", "10m", "--via", "prod")
    assert done.stdout == "No tunnel via prod has failed in the last 10m.\n"
    done = jumpd.run("why", "--since", "yesterday")
    assert done.returncode == 2 and "--since: 'yesterday' is not a duration" in done.stderr


def test_an_ordinary_end_looks_ordinary_and_a_hold_is_shown(lab):
    terraform = {"pid": 7, "name": "terraform"}
    jumpd = with_history(
        lab,
        {"cause": "client_gone", "resumes": 2, "held_seconds": 41.0, "client": terraform},
        {"cause": "client_gone", "silent_seconds": 9.0, "message": "Its last bytes may be lost."},
        {"cause": "client_gone", "bytes_up": 0, "bytes_down": 0, "message": "It never opened."},
    )
    assert [line.split("  ", 2)[2] for line in jumpd.run("why").stdout.splitlines()] == [
        "ended  via prod, 0 s, 1 B up, 2 B down, 2 resumes, held 41 s, for terraform (pid 7)",
        "client_gone  via prod, 0 s, 1 B up, 2 B down",
        "Its last bytes may be lost.",
        "client_gone  via prod, 0 s, 0 B up, 0 B down",
        "It never opened.",
    ]
    assert {one["cause"] for one in jumpd.why()} == {"client_gone"}


def test_why_has_colour_only_on_a_terminal_that_allows_it(lab):
    jumpd = lab.jumpd(env={"TERM": "xterm"})
    target = refused(jumpd)
    head, message = jumpd.run("why").stdout.splitlines()
    assert f"  {target}  target_refused  via direct, " in head
    assert message == "    " + jumpd.why()[0]["message"]
    for no_color in (None, "1"):
        terminal = at_terminal(lab, jumpd, "why", piped=False, env={"NO_COLOR": no_color})
        terminal.expect("bastion")
        assert ("31m" in terminal.screen) == (not no_color)
