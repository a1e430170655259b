"""One `ssh` master. It ends with its link, and with the daemon, whose death hangs up its terminal."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from collections import deque
from collections.abc import Callable, Mapping

from jumpd.control.paths import in_folder
from jumpd.net.tasks import Tasks, in_own_thread
from jumpd.ssh.proxy_terminal import ProxyTerminal

GRACE = 0.5
MAX_LINE = 4096
LINES_KEPT = 4


class Master:
    def __init__(self) -> None:
        self._loop, self._cleanup = asyncio.get_running_loop(), contextlib.ExitStack()
        self._process: subprocess.Popen[bytes] | None = None
        self._ending, self.exited = asyncio.Event(), asyncio.Event()
        self._readers: list[Callable[[], None]] = []
        self._partial = b""
        # The last lines of its log that are not debug output.
        self.complaints: deque[str] = deque(maxlen=LINES_KEPT)
        # Told of each line of its log, and of what it writes on stderr and on its terminal.
        self.on_log: Callable[[str], None] = lambda line: None
        self.on_stderr: Callable[[bytes], None] = lambda data: None
        self.on_terminal: Callable[[bytes], None] = lambda data: None
        # Not TMPDIR, since a socket's path is short.
        self.folder = tempfile.mkdtemp(prefix="jumpd-ssh-", dir="/tmp")
        self._cleanup.callback(self.remove_folder)

    def remove_folder(self) -> None:
        """Call this once we are connected, so that nobody else can reach the master's socket."""
        shutil.rmtree(self.folder, ignore_errors=True)

    def start(
        self, command: list[str], env: Mapping[str, str], cwd: str, wire: int | None, tasks: Tasks
    ) -> None:
        """`wire` is its connection to the server, unless it makes its own. Raises OSError."""
        self.terminal = ProxyTerminal(lambda data: self.on_terminal(data))
        self._cleanup.callback(self.terminal.close)
        os.mkfifo(log := os.path.join(self.folder, "log"), 0o600)
        # Open for writing too, so that it never reads as ended.
        self._watch(os.open(log, os.O_RDWR | os.O_NONBLOCK), self._logged)
        errors, to_errors = os.pipe()
        self._watch(errors, lambda data: self.on_stderr(data))
        try:
            self._process = subprocess.Popen(
                self.terminal.wrap(in_folder(cwd, command)),
                stdin=subprocess.DEVNULL if wire is None else wire,
                stdout=subprocess.DEVNULL if wire is None else wire,
                stderr=to_errors,
                env=env,
                cwd="/",
                start_new_session=True,
            )
        finally:
            os.close(to_errors)
        tasks.spawn(self._attend(self._process))

    def _watch(self, fd: int, heard: Callable[[bytes], None]) -> None:
        def read() -> None:
            with contextlib.suppress(BlockingIOError):
                if data := os.read(fd, 1 << 16):
                    heard(data)
                else:
                    self._loop.remove_reader(fd)

        os.set_blocking(fd, False)
        self._loop.add_reader(fd, read)
        self._readers.append(read)
        self._cleanup.callback(os.close, fd)
        self._cleanup.callback(self._loop.remove_reader, fd)
        self._cleanup.callback(self._readers.remove, read)

    def _logged(self, data: bytes) -> None:
        *lines, partial = (self._partial + data).split(b"\n")
        self._partial = partial[:MAX_LINE]
        for line in (one[:MAX_LINE].decode("utf-8", "replace").strip() for one in lines):
            if line.strip("@") and not line.startswith(
                ("debug", "OpenSSH_", "Authenticated ", "Transferred:", "Bytes per")
            ):
                self.complaints.append(line)
            self.on_log(line)

    def catch_up(self) -> None:
        """Read what it has written so far."""
        for read in list(self._readers):
            read()

    async def _attend(self, process: "subprocess.Popen[bytes]") -> None:
        exit = asyncio.ensure_future(in_own_thread(process.wait))
        exit.add_done_callback(lambda _: self._ending.set())
        try:
            await self._ending.wait()
            self._signal(signal.SIGTERM)
            await asyncio.wait([exit], timeout=GRACE)
            self.catch_up()
        finally:
            exit.cancel()
            self._signal(signal.SIGKILL)
            self._cleanup.close()
            self.exited.set()

    def _signal(self, number: int) -> None:
        if self._process and self._process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, number)

    def end(self) -> None:
        self._ending.set()
        if self._process is None:
            self._cleanup.close()
