"""Stands in for a stdin or stdout that the daemon can't wait on: a file or a terminal."""

import os
import threading

from jumpd.control.errors import CommandError


class Copier:
    def __init__(self, *, copy_in: bool, copy_out: bool) -> None:
        self.source, self.sink = 0, 1
        self._writer: threading.Thread | None = None
        self._error: OSError | None = None
        if copy_in:
            self.source, feed = os.pipe()
            threading.Thread(target=self._copy, args=(0, feed, feed), daemon=True).start()
        if copy_out:
            drain, self.sink = os.pipe()
            self._writer = threading.Thread(target=self._copy, args=(drain, 1, drain), daemon=True)
            self._writer.start()

    def _copy(self, source: int, sink: int, own: int) -> None:
        try:
            while data := memoryview(os.read(source, 1 << 18)):
                while data:
                    data = data[os.write(sink, data) :]
        except OSError as error:
            self._error = error
        finally:
            os.close(own)

    def finish(self) -> None:
        """Wait until everything has been written out."""
        if self._writer:
            os.close(self.sink)
            self._writer.join()
        if self._error:
            raise CommandError(f"can't copy the stream: {self._error.strerror}")
