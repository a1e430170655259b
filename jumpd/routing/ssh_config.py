"""What ssh would do for a host. `ssh -G` is asked, since no other parser agrees with ssh's own."""

import asyncio
import contextlib
import os
import re
import shutil
import signal
from collections.abc import Mapping
from dataclasses import dataclass, field

from jumpd.config.files import Stamp, read_text, stamp
from jumpd.control.own_way import MARK, MARK_TEST
from jumpd.core.causes import Cause, Failure
from jumpd.core.routes import HopName
from jumpd.net.clock import real_time
from jumpd.ssh.context import in_folder

TIMEOUT = 10.0
MAX_CACHED = 512
# A change to a file is seen at once. What DNS or the local network decides is seen this much later.
FRESH_FOR = 60.0
MAX_RUNNING = 16
MAX_SCANNED = 4 << 20

_READ = re.compile(r"Reading configuration data (.*)|include (.*) matched no files")
# The test for our own mark has the same result for every caller.
_EXECUTED = re.compile(rf"Executing command: '(?!{MARK_TEST}')(.*)'")

Settings = Mapping[str, list[str]]
_usual_keys_of: dict[tuple[str, Stamp], list[str]] = {}


@dataclass
class Answer:
    """Settings by lower-case keyword."""

    settings: Settings = field(default_factory=dict)
    # A `Match exec` ran, or `ssh` is a script, so the answer holds only for that caller at that moment.
    varies: bool = False
    files: dict[str, Stamp] = field(default_factory=dict)
    # The variables that the files name, as they were.
    variables: dict[str, str | None] = field(default_factory=dict)
    expires: float = 0.0
    # No IdentityFile is set, so those listed are the usual ones of this version of ssh.
    usual_keys: bool = True

    def holds_for(self, env: Mapping[str, str]) -> bool:
        if self.varies or real_time() >= self.expires:
            return False
        unchanged = all(stamp(path) == was for path, was in self.files.items())
        return unchanged and all(env.get(name) == was for name, was in self.variables.items())


class SshConfig:
    def __init__(self) -> None:
        self._answers: dict[object, Answer] = {}
        self._running: dict[object, asyncio.Task[Answer]] = {}
        self._turns = asyncio.Semaphore(MAX_RUNNING)

    async def ask(self, source: str | bool, hop: HopName, env: Mapping[str, str], folder: str) -> Answer:
        """What ssh would say, run in that folder with that environment. Without ssh, it says nothing."""
        if source is False:
            return Answer()
        question = (source, hop, env.get("PATH"))
        if (answer := self._answers.get(question)) and answer.holds_for(env):
            return answer
        caller = (question, folder, tuple(env.items()))

        async def run() -> Answer:
            async with self._turns:
                if (answer := self._answers.get(question)) and answer.holds_for(env):
                    return answer
                if len(self._answers) >= MAX_CACHED:
                    self._answers.clear()
                answer = self._answers[question] = await _run(source, hop, {**env, MARK: "1"}, folder)
                return answer

        def ended(task: "asyncio.Task[Answer]") -> None:
            del self._running[caller]
            if not task.cancelled():
                task.exception()  # Its callers may all have left.

        if caller not in self._running:
            self._running[caller] = asyncio.create_task(run())
            self._running[caller].add_done_callback(ended)
        return await asyncio.shield(self._running[caller])

    def close(self) -> None:
        for task in self._running.values():
            task.cancel()


async def _run(source: str | bool, hop: HopName, env: Mapping[str, str], folder: str) -> Answer:
    program = shutil.which("ssh", path=env.get("PATH")) or shutil.which("ssh", path=os.defpath)
    if program is None:
        return Answer(expires=real_time() + FRESH_FOR)
    flags = (("-F", source), ("-l", hop.user), ("-p", hop.port))
    options = [word for flag, value in flags if value and value is not True for word in (flag, str(value))]
    settings, debug = await _ask_ssh(program, options, hop.host, env, folder)
    files = _watched(debug)
    texts = [_text(path) for path in files]
    variables = {name: env.get(name) for text in texts for name in re.findall(r"\$\{(\w+)\}", text)}
    varies = bool(_EXECUTED.search(debug)) or _text(program).startswith("#!")
    keys = settings.get("identityfile", [])
    usual = all(key.startswith("~/.ssh/id_") for key in keys) and keys == await _usual_keys(program, env)
    stamps = {path: stamp(path) for path in files}
    return Answer(settings, varies, stamps, variables, real_time() + FRESH_FOR, usual)


async def _usual_keys(program: str, env: Mapping[str, str]) -> list[str]:
    version = program, stamp(program)
    if version not in _usual_keys_of:
        settings, _ = await _ask_ssh(program, ["-F", os.devnull], "host", env, "/")
        _usual_keys_of[version] = settings.get("identityfile", [])
    return _usual_keys_of[version]


async def _ask_ssh(
    program: str, options: list[str], host: str, env: Mapping[str, str], folder: str
) -> tuple[Settings, str]:
    """The settings, and what ssh said of how it came by them."""
    command = [program, "-G", "-v", "-T", *options]
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        *in_folder(folder, [*command, "--", host]),
        stdin=asyncio.subprocess.DEVNULL, stdout=pipe, stderr=pipe, env=dict(env), start_new_session=True,
    )  # fmt: skip
    try:
        async with asyncio.timeout(TIMEOUT):
            output, debug = map(os.fsdecode, await process.communicate())
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
        if not isinstance(error, TimeoutError):
            raise
        problem = f"`ssh -G {host}` did not end within {TIMEOUT:.0f} s. Check any `Match exec` in ssh_config."
        raise Failure(Cause.BAD_REQUEST, problem) from None
    if process.returncode:
        complaints = [line for line in debug.splitlines() if not line.startswith(("debug", "OpenSSH_"))]
        raise Failure(
            Cause.BAD_REQUEST,
            f"ssh rejects its config: {'; '.join(complaints[:3]) or f'status {process.returncode}'}. "
            f"Correct it until `ssh -G {host}` works.",
        )
    settings: dict[str, list[str]] = {}
    for line in output.splitlines():
        keyword, _, value = line.partition(" ")
        settings.setdefault(keyword.lower(), []).append(value)
    return settings, debug


def aliases_of(host: str, answer: Answer) -> list[str]:
    """The names on each `Host` line whose block has this HostName, in the files that ssh read."""
    has_host = re.compile(rf"""(?im)^\s*hostname[\s=]+"?{re.escape(host)}"?\s*(#.*)?$""")
    blocks = (
        block for path in answer.files for block in re.split(r"(?im)^[ \t]*host[ \t=]+", _text(path))[1:]
    )
    names = (name for block in blocks if has_host.search(block) for name in block.partition("\n")[0].split())
    return [name for name in names if not re.search("[*?!#]", name)][:MAX_RUNNING]


def _text(path: str) -> str:
    try:
        return read_text(path, MAX_SCANNED)
    except OSError:
        return ""


def _watched(debug: str) -> set[str]:
    """Each file that ssh read, and the folders in which a new one could appear."""
    files = {os.path.expanduser("~/.ssh/config")}
    for line in debug.splitlines():
        if found := _READ.search(line):
            path = os.path.expanduser(found[1] or found[2])
            path = os.path.join(os.path.expanduser("~/.ssh"), path)
            files |= {path, os.path.dirname(path)}
    return files
