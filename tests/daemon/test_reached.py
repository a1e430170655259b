"""The file of the ways that have worked is shared by daemons, stays small, and may be lost."""

import asyncio
from types import SimpleNamespace

from jumpd.daemon.reached import Reached
from jumpd.links.pool import MAX_GROUPS
from jumpd.net.signal import Signal
from jumpd.net.tasks import Tasks


def daemon(state, *reaches):
    """Returns the ways that it had been left."""

    async def live():
        worked, tasks = [], Tasks()
        pool = SimpleNamespace(worked=worked, inherit=worked.extend, news=Signal())
        _ = Reached(str(state), pool, tasks)
        inherited = list(worked)
        for way in reaches:
            worked[:] = list(dict.fromkeys([*worked, way]))[-MAX_GROUPS:]
            pool.news.fire()
            await tasks.wait(10)
        return inherited

    return asyncio.run(live())


def test_each_way_is_written_once(tmp_path):
    state = tmp_path / "state"
    assert [daemon(state, "a", "b", "a"), daemon(state, "b", "c")] == [[], ["a", "b"]]
    assert (state / "reached").read_text() == "a\nb\nc\n"


def test_a_full_file_keeps_its_newest_ways(tmp_path):
    (tmp_path / "reached").write_text("".join(f"{number}\n" for number in range(2 * MAX_GROUPS)))
    daemon(tmp_path, "new")
    lines = (tmp_path / "reached").read_text().split()
    assert (len(lines), lines[-2:]) == (MAX_GROUPS, [str(2 * MAX_GROUPS - 1), "new"])


def test_a_file_that_is_garbled_or_cannot_be_used_does_no_harm(tmp_path):
    (tmp_path / "reached").write_bytes(b"\xff\0\na\n")
    assert "a" in daemon(tmp_path)
    assert daemon(tmp_path / "reached", "b") == []
