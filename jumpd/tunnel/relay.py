"""Copies between two Streams, with half-close and back-pressure each way."""

from collections.abc import Callable

from jumpd.net.stream import Stream
from jumpd.targets.monitor import TargetMonitor

HEAD = 32


class _Pump:
    """Reads `source` into `sink`."""

    on_eof: Callable[[], None] | None = None

    def __init__(self, source: Stream, sink: Stream, monitor: TargetMonitor) -> None:
        self.source, self.sink, self.monitor = source, sink, monitor
        self.count = 0
        self.passed_eof = False
        self.other: _Pump = self

    def data(self, data: bytes) -> None:
        self.count += len(data)
        self.sink.write(data)
        if self.sink.full:
            self.source.pause()

    def eof(self) -> None:
        if self.on_eof:
            self.on_eof()
        self.passed_eof = True
        self.sink.write_eof()
        if self.other.passed_eof:
            self.sink.close()
            self.source.close()

    def closed(self) -> None:
        # After a failure the sink stays open: the tunnel ends it, in a way that shows the cut.
        if not self.source.failure:
            self.sink.cut() if self.source.was_reset else self.sink.close()

    def writable(self) -> None:
        self.sink.resume()


class _Up(_Pump):
    spoke = True
    # The client's first bytes, in which an SSH client names its program.
    head = b""

    def data(self, data: bytes) -> None:
        self.monitor.wrote = self.spoke = True
        self.head = self.head or data[:HEAD]
        super().data(data)


class _Down(_Pump):
    other: _Up
    # Told of each of the target's turns in the conversation, until it returns False.
    on_turn: Callable[[bytes], bool] | None = None

    def data(self, data: bytes) -> None:
        self.monitor.heard = True
        if self.on_turn and self.other.spoke:
            self.other.spoke = False
            if not self.on_turn(data):
                self.on_turn = None
        super().data(data)


class Relay:
    def __init__(self, client: Stream, upstream: Stream, monitor: TargetMonitor) -> None:
        self.up, self.down = _Up(client, upstream, monitor), _Down(upstream, client, monitor)
        self.up.other, self.down.other = self.down, self.up

    def start(self, already_up: int, on_turn: Callable[[bytes], bool]) -> None:
        self.up.count, self.up.head = already_up, bytes(self.up.source.inbox[:HEAD])
        del self.up.source.inbox[:already_up]
        self.down.on_turn = on_turn
        self.down.source.attach(self.down)
        self.up.source.attach(self.up)
