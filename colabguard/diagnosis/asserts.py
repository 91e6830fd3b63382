"""Find the lines of device-side asserts, of which a GPU prints one per thread. Time is linear."""

from __future__ import annotations

import re

_THREAD = re.compile(
    r"block: \[\d{1,10},\d{1,10},\d{1,10}\], thread: \[\d{1,10},\d{1,10},\d{1,10}\],? Assertion "
)
_END = "` failed."
_BAR = re.compile(r"(?:it/s|s/it)[^\]]{0,200}\]|\[rank\d{1,6}\]: ?|\r")
_MOST_KINDS = 20


class Asserts:
    """Takes a GPU's assert lines out of its output, and counts those of each kind."""

    def __init__(self) -> None:
        self._kinds: dict[str, tuple[str, int]] = {}

    def take(self, text: str) -> str:
        """Count the asserts in some whole lines. Returns the rest of the text."""
        if " Assertion " not in text:
            return text
        rest = []
        for line in re.split(r"(?<=\n)", text):
            if (found := _THREAD.search(line)) is None:
                rest.append(line)
                continue
            start = max((bar.end() for bar in _BAR.finditer(line, 0, found.start())), default=0)
            end = line.find(_END, found.end())
            end = len(line) if end < 0 else end + len(_END)
            key = line[start : found.start()] + line[found.end() : end].rstrip()
            if key in self._kinds or len(self._kinds) < _MOST_KINDS:
                first, count = self._kinds.get(key, (line[start:end].rstrip(), 0))
                self._kinds[key] = first, count + 1
            if "%|" in line[:start]:  # the progress bar that it interrupted
                rest.append(line[:start] + "\n")
            if line[end:].strip() and not _THREAD.search(line, end):
                rest.append(line[end:])
        return "".join(rest)

    def counts(self) -> dict[str, int]:
        return dict(self._kinds.values())
