"""Reads the small text files that people write, however they saved them."""

import json
import os
import stat

MAX_FILE = 16 << 20

Stamp = tuple[int, int, int, int] | None


def decode(data: bytes) -> str:
    """Text with plain newlines, from UTF-8 or UTF-16, with or without a BOM."""
    text = data.decode(json.detect_encoding(data), "replace")
    # Files that were joined with cat have a BOM at the start of a line.
    return ("\n" + text).replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n")[1:]


def read_bytes(path: str, limit: int = MAX_FILE) -> bytes:
    # A FIFO would block the open for ever.
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    try:
        mode = os.fstat(descriptor).st_mode
        if not (stat.S_ISREG(mode) or path == os.devnull):
            raise OSError(0, "it is not a regular file")
        with open(descriptor, "rb", closefd=False) as file:
            data = file.read(limit + 1)
    finally:
        os.close(descriptor)
    if len(data) > limit:
        raise OSError(0, f"it is over the limit of {limit // 1024} KiB")
    return data


def read_text(path: str, limit: int = MAX_FILE) -> str:
    return decode(read_bytes(path, limit))


def stamp(path: str) -> Stamp:
    """A value that changes when the file does."""
    try:
        info = os.stat(path)
    except OSError:
        return None
    return info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns
