"""Stands in for a stdin or stdout that the daemon is not given: a file, a terminal or most pipes."""

import contextlib
import os
import select
import threading

from jumpd.control.errors import CommandError

CHUNK = 1 << 18
# After a cut, what had arrived gets this long to reach the client.
LAST_BYTES = 0.5


class Copier:
    def __init__(self, *, copy_in: bool, copy_out: bool) -> None:
        self.source, self.sink = 0, 1
        self._writer: threading.Thread | None = None
        self._error: OSError | None = None
        self._feed: int | None = None
        if copy_in:
            self.source, self._feed = os.pipe()
        if copy_out:
            drain, self.sink = os.pipe()
            self._writer = threading.Thread(target=self._copy, args=(drain, 1, drain), daemon=True)
            self._writer.start()

    def read_input(self) -> None:
        """Until this is called, stdin is untouched, so that another program can still take the stream."""
        feed, self._feed = self._feed, None
        if feed is not None:
            threading.Thread(target=self._copy, args=(0, feed, feed), daemon=True).start()

    def _copy(self, source: int, sink: int, own: int) -> None:
        """Copy until the source ends or the sink's reader leaves. Either descriptor may be non-blocking."""
        readable, writable = select.poll(), select.poll()
        readable.register(source, select.POLLIN)
        readable.register(sink, 0)  # An error is reported whatever is asked for.
        writable.register(sink, select.POLLOUT)
        try:
            while not dict(readable.poll()).get(sink, 0) & select.POLLERR:
                with contextlib.suppress(BlockingIOError):
                    if not (data := memoryview(os.read(source, CHUNK))):
                        os.dup2(os.open(os.devnull, os.O_WRONLY), sink)  # The reader sees the end.
                        break
                    while data and writable.poll():
                        with contextlib.suppress(BlockingIOError):
                            data = data[os.write(sink, data) :]
        except BrokenPipeError:
            pass
        except OSError as error:
            self._error = error
        finally:
            os.close(own)

    def finish(self, *, whole: bool) -> None:
        """Wait until everything has been written out. The rest of a cut stream is not worth a long wait."""
        if self._writer:
            os.close(self.sink)
            self._writer.join(None if whole else LAST_BYTES)
        if self._error:
            raise CommandError(f"can't copy the stream: {self._error.strerror}")
