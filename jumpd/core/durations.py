"""Durations as users write them."""

import re

# Long enough for any hold or link age, and small enough for every timer and socket option.
LONGEST = 30 * 86400.0

MAX_LENGTH = 64
_UNITS = {"ms": 0.001, "s": 1.0, "m": 60.0, "min": 60.0, "h": 3600.0, "d": 86400.0}
_NUMBER = r"(\d+(?:\.\d+)?|\.\d+)"
_PART = re.compile(_NUMBER + r" ?(ms|min|[smhd]) ?")


def parse_duration(value: object) -> float:
    """Seconds from a number, or from text such as `500ms`, `15s` or `1m30s`."""
    text = str(value).strip().lower()
    if isinstance(value, int | float) and not isinstance(value, bool):
        seconds = float(min(value, 2 * LONGEST))
    elif len(text) > MAX_LENGTH:
        raise ValueError(f'{text[:40]!r} is too long for a duration; write seconds, or "500ms", "15s", "2m"')
    elif re.fullmatch(_NUMBER, text):
        seconds = float(text)
    elif text and not _PART.sub("", text):
        seconds = sum(float(number) * _UNITS[unit] for number, unit in _PART.findall(text))
    else:
        raise ValueError(f'{str(value)[:40]!r} is not a duration; write seconds, or "500ms", "15s", "2m"')
    if not 0 <= seconds <= LONGEST:
        raise ValueError(f"{str(value)[:40]!r} is out of range; use 0 to 30d")
    return seconds
