"""Sizes, durations and counts, as people write them."""

from __future__ import annotations

import re
from collections.abc import Sequence

MIB = 1 << 20
GIB = 1 << 30

_NUMBER = r"(\d+(?:\.\d+)?|\.\d+)"
_SECONDS_IN = {
    **dict.fromkeys(("ms", "millisecond", "milliseconds"), 0.001),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}


def parse_duration(text: str) -> float:
    """Return the seconds in a text such as `90`, `90s`, `10 min` or `1h30m`."""
    part = rf"{_NUMBER}\s*([a-z]+)\s*"
    word = text.strip().lower()
    try:
        if re.fullmatch(f"(?:{part})+", word):
            seconds = sum(float(count) * _SECONDS_IN[unit] for count, unit in re.findall(part, word))
        else:
            seconds = float(word)
    except (KeyError, ValueError):
        seconds = 0
    if not 0 < seconds < 1e9:
        raise ValueError(f"{text!r} is not a number of seconds above 0, or a time such as 10m or 1h30m")
    return seconds


def parse_size(text: str) -> int:
    """Return the bytes in a text such as `500MB`.

    `2GB`, `2G` and `2GiB` all mean 2 * 2**30, as they do to Docker and to `free`.
    """
    found = re.fullmatch(rf"{_NUMBER}\s*(?:([kmgt])i?)?b?", text.strip().lower())
    size = int(float(found[1]) * 1024 ** " kmgt".index(found[2] or " ")) if found else 0
    if size < MIB:
        raise ValueError(f"{text!r} is not a size of 1MB or more, such as 500MB or 8GB")
    return size


def size_text(size: float) -> str:
    for unit, scale in (("GB", GIB), ("MB", MIB), ("kB", 1024)):
        if size >= scale:
            return f"{size / scale:.{1 if size < 100 * scale else 0}f} {unit}"
    return f"{size:.0f} bytes"


def duration_text(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"
    minutes = int(seconds // 60)
    return f"{minutes} min" if minutes < 120 else f"{minutes // 60} h {minutes % 60} min"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def as_sentence(text: str) -> str:
    """Return the text with a capital first. `str.capitalize` would lower the rest, names included."""
    return text[:1].upper() + text[1:]


def listed(items: Sequence[str], most: int = 8) -> str:
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")
