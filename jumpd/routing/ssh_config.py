"""What ssh would do for a host. `ssh -G` is asked, since no other parser agrees with ssh's own."""

import asyncio
import contextlib
import os
import re
import shutil
import signal
import time
from collections.abc import Mapping
from dataclasses import dataclass

from jumpd.config.files import Stamp, stamp
from jumpd.core.causes import Cause, Failure
from jumpd.core.routes import HopName

TIMEOUT = 10.0
MAX_CACHED = 512
# A change to a file is seen at once. What `Match exec` or DNS decides is seen this much later.
FRESH_FOR = 60.0
FRESH_FOR_MATCH_EXEC = 2.0

_READ = re.compile(r"Reading configuration data (.*)|include (.*) matched no files")

Settings = Mapping[str, list[str]]


@dataclass
class _Answer:
    settings: Settings
    files: dict[str, Stamp]
    expires: float

    def fresh(self) -> bool:
        return time.monotonic() < self.expires and all(stamp(path) == was for path, was in self.files.items())


class SshConfig:
    def __init__(self) -> None:
        self._answers: dict[object, asyncio.Task[_Answer]] = {}

    async def ask(
        self, source: str | bool, hop: HopName, env: Mapping[str, str], identity: object
    ) -> Settings:
        """Settings by lower-case keyword; none without ssh. `identity` is what of `env` matters."""
        if source is False:
            return {}
        key = (source, hop, identity)
        task = self._answers.get(key)
        if task is None or (task.done() and (task.exception() or not task.result().fresh())):
            if len(self._answers) >= MAX_CACHED:
                self._answers = {key: task for key, task in self._answers.items() if not task.done()}
            task = self._answers[key] = asyncio.create_task(_run(source, hop, env))
            task.add_done_callback(lambda done: done.cancelled() or done.exception())
        return (await asyncio.shield(task)).settings

    def close(self) -> None:
        for task in self._answers.values():
            task.cancel()


async def _run(source: str | bool, hop: HopName, env: Mapping[str, str]) -> _Answer:
    program = shutil.which("ssh", path=env.get("PATH")) or shutil.which("ssh", path=os.defpath)
    if program is None:
        return _Answer({}, {}, time.monotonic() + FRESH_FOR)
    command = [program, "-G", "-v", "-T"]
    for flag, value in (("-F", source), ("-l", hop.user), ("-p", hop.port)):
        if value and value is not True:
            command += [flag, str(value)]
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *command, "--", hop.host, stdin=asyncio.subprocess.DEVNULL, stdout=pipe, stderr=pipe, env=env,
        start_new_session=True,
    )  # fmt: skip
    try:
        async with asyncio.timeout(TIMEOUT):
            output, debug = map(os.fsdecode, await process.communicate())
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        if not isinstance(error, TimeoutError):
            raise
        problem = (
            f"`ssh -G {hop.host}` did not end within {TIMEOUT:.0f} s. Check any `Match exec` in ssh_config."
        )
        raise Failure(Cause.BAD_REQUEST, problem) from None
    if process.returncode:
        complaints = [line for line in debug.splitlines() if not line.startswith(("debug", "OpenSSH_"))]
        raise Failure(
            Cause.BAD_REQUEST,
            f"ssh rejects its config: {'; '.join(complaints[:3])}. "
            f"Correct it until `ssh -G {hop.host}` works.",
        )
    settings: dict[str, list[str]] = {}
    for line in output.splitlines():
        keyword, _, value = line.partition(" ")
        settings.setdefault(keyword.lower(), []).append(value)
    lifetime = FRESH_FOR_MATCH_EXEC if "Executing command" in debug else FRESH_FOR
    return _Answer(settings, {path: stamp(path) for path in _watched(debug)}, time.monotonic() + lifetime)


def _watched(debug: str) -> set[str]:
    """Each file that ssh read, and the folders in which a new one could appear."""
    files = {os.path.expanduser("~/.ssh/config")}
    for line in debug.splitlines():
        if found := _READ.search(line):
            path = os.path.expanduser(found[1] or found[2])
            path = os.path.join(os.path.expanduser("~/.ssh"), path)
            files |= {path, os.path.dirname(path)}
    return files
