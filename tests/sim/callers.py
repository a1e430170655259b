"""The callers of one scenario, and the program that they talk to on the target."""

import random
from dataclasses import dataclass

from jumpd.net.stream import Stream
from jumpd.tunnel.request import Client

from .tcp import Process

PORT = 2222
BANNER = b"SSH-2.0-target\r\n"
_PATTERN = random.Random(0).randbytes(65_521) * 2
_PERIOD = len(_PATTERN) // 2


@dataclass(frozen=True)
class Load:
    """One direction's traffic: `bulk` bytes as fast as they go, from `bulk_at`, and `size` every `gap` s."""

    gap: float = 0.0
    size: int = 80
    bulk: int = 0
    bulk_at: float = 0.0


class Talker:
    """Writes a known sequence of bytes, and checks the one that it reads."""

    def __init__(self, stream, later, salt, load, answers=False):
        self.stream, self._later, self._salt, self._load, self._answers = (
            stream,
            later,
            salt * 977,
            load,
            answers,
        )
        self.sent = self.received = self._owed = 0
        self.wrong = self.finishing = self.got_eof = False
        self.on_data = self.on_eof = lambda: None
        if load.gap:
            later(load.gap, self._tick)
        if load.bulk:
            later(load.bulk_at, lambda: self.say(load.bulk))

    def _expected(self, offset, size):
        start = (self._salt + offset) % _PERIOD
        return _PATTERN[start : start + size]

    def _tick(self):
        if not (self.finishing or self.stream.is_closed):
            self.say(self._load.size)
            self._later(self._load.gap, self._tick)

    def say(self, count):
        self._owed += 0 if self.finishing else count
        self.writable()

    def finish(self):
        self.finishing, self._owed = True, 0
        self.stream.write_eof()

    def writable(self):
        while self._owed and not (self.stream.full or self.stream.is_closed):
            data = self._expected(self.sent, min(self._owed, 32_768))
            self.sent, self._owed = self.sent + len(data), self._owed - len(data)
            self.stream.write(data)

    def data(self, data):
        for start in range(0, len(data), _PERIOD):
            piece = data[start : start + _PERIOD]
            self.wrong |= piece != self._expected(self.received, len(piece))
            self.received += len(piece)
        self.on_data()
        if self._answers and (len(data) < 1000 or self.received % 8 == 0):
            self.say(40)

    def eof(self):
        self.got_eof = True
        self.on_eof()

    def closed(self):
        pass


class _Pipe(Stream):
    """One end of a pair, within the client's machine."""

    other = None

    @property
    def full(self):
        return self.other._paused

    unsent = 0

    def write(self, data):
        if not (self.is_closed or self.other.is_closed or self.other.at_eof):
            self.other._arrived(data)

    def write_eof(self):
        if not (self.is_closed or self.other.is_closed or self.other.at_eof):
            self.other._ended()

    def close(self):
        self.write_eof()
        self.abort()

    def cut(self):
        self.abort()

    def _demand_changed(self):
        if not self._paused:
            self.loop.call_soon(self.other._drained)

    def _release(self):
        pass


class Caller(Client):
    """What a client saw, and when."""

    stderr_hidden = False

    def __init__(self, number, spec, loop, note):
        self.number, self.spec, self._loop, self._note = number, spec, loop, note
        self.ours, theirs = _Pipe(), _Pipe()
        self.ours.other, theirs.other, self.ours.loop, theirs.loop = theirs, self.ours, loop, loop
        super().__init__(theirs)
        self.talker = self.far = self.record = self.began = self.opened_at = self.ended_at = None
        # When it heard the target's first word, when it had no more to say, and when it read the end.
        self.talking_at = self.finished_at = self.eof_at = None
        # The process from which the target saw it come.
        self.came_from = None
        self.notices, self.arrivals = [], []
        self.ours.on_change = self._await_banner
        self.finishing = False

    def opened(self):
        self.opened_at = self._loop.real
        self.ours.write(b"%s%d\n" % (b"SSH-2.0-" if self.spec.ssh else b"hello ", self.number))

    def _await_banner(self):
        if self.ours.inbox.startswith(BANNER if self.spec.ssh else b"!"):
            del self.ours.inbox[: len(BANNER) if self.spec.ssh else 1]
            self.talker = Talker(self.ours, self._loop.call_later, self.number, self.spec.up)
            self.talking_at = self._loop.real
            self.talker.on_data = lambda: self.arrivals.append(self._loop.real)
            self.talker.on_eof = lambda: setattr(self, "eof_at", self._loop.real)
            self.ours.attach(self.talker)
            if self.finishing:
                self.talker.finish()

    def finish(self):
        if not self.finishing:
            self.finishing, self.finished_at = True, self._loop.real
            if self.talker:
                self.talker.finish()

    def leave(self):
        self.finish()
        if self.spec.hangs_up:
            self.stream.hang_up()

    @property
    def whole(self):
        """It read the end after it had finished, and each side has all that the other sent."""
        near, far = self.talker, self.far
        ended = self.finishing and self.eof_at and self.eof_at >= self.finished_at
        return bool(ended and (near.received, far.received) == (far.sent, near.sent))

    def notice(self, text, *, event=""):
        self.notices.append((self._loop.real, event, text))

    async def conclude(self, record):
        self.record, self.ended_at = record, self._loop.real
        self._note(f"caller {self.number} is told: {record.sentence()}")
        await super().conclude(record)
        self.ours.abort()


class Service:
    """The target's program. On one port it starts as sshd does, and on the next it waits for the client."""

    def __init__(self, host, callers):
        self._host, self._callers = host, callers
        self.process = Process()
        # How many more SSH connections it drops, as past MaxStartups.
        self.drops = 0
        # When connections that never spoke were accepted. fail2ban counts those.
        self.mute = {}
        host.listeners[PORT] = self.process, lambda sock: self._accept(sock, ssh=True)
        host.listeners[PORT + 1] = self.process, lambda sock: self._accept(sock, ssh=False)

    def _accept(self, sock, ssh):
        def listen():
            if b"\n" in sock.inbox:
                line, _, rest = bytes(sock.inbox).partition(b"\n")
                sock.inbox[:] = rest
                self.mute.pop(sock, None)
                self._serve(sock, self._callers[int(line[8 if ssh else 6 :])])
            elif sock.at_eof:
                sock.on_change = None
                sock.close()

        if ssh and self.drops:
            self.drops -= 1
            sock.write(b"Exceeded MaxStartups\r\n")
            sock.close()
            return
        if ssh:
            self.mute[sock] = self._host.loop.real
            sock.write(BANNER)
        sock.on_change = listen

    def _serve(self, sock, caller):
        replayed = caller.spec.ssh and not caller.talker
        assert caller.far is None or replayed, "a caller was connected to its target twice"
        caller.came_from = sock.peer.process
        if not caller.spec.ssh:
            sock.write(b"!")
        caller.far = talker = Talker(sock, self._host.later, caller.number, caller.spec.down, caller.spec.ssh)
        talker.on_eof = lambda: (talker.finish(), sock.close())
        sock.attach(talker)
