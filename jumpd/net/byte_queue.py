"""Bytes that wait their turn, kept in the pieces in which they came.

A bytearray would copy bulk data on the way in, again as it shrinks, and once more on the way out.
"""

# Pieces are merged up to this size, or a trickle would take far more memory than it counts for.
SMALL = 4096


class ByteQueue:
    __slots__ = ("_pieces", "size")

    def __init__(self) -> None:
        self._pieces: list[memoryview] = []
        self.size = 0

    def add(self, data: bytes | memoryview) -> None:
        self.size += len(data)
        if self._pieces and len(self._pieces[-1]) + len(data) <= SMALL:
            data = b"".join((self._pieces.pop(), data))
        self._pieces.append(memoryview(data))

    def take(self, count: int) -> list[memoryview]:
        """The first `count` bytes, of which there must be that many."""
        self.size -= count
        taken = []
        while count:
            piece = self._pieces[0]
            if len(piece) > count:
                piece, self._pieces[0] = piece[:count], piece[count:]
            else:
                del self._pieces[0]
            taken.append(piece)
            count -= len(piece)
        return taken
