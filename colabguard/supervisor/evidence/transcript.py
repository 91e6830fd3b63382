"""Notebook process: decode a child's output, keep its end as evidence, and hold back GPU asserts."""

from __future__ import annotations

import codecs
import re
import time
from collections.abc import Callable

from colabguard.model.events import Output

_THREAD = re.compile(
    r"block: \[\d{1,10},\d{1,10},\d{1,10}\], thread: \[\d{1,10},\d{1,10},\d{1,10}\],? Assertion "
)
_END = "` failed."
_BAR = re.compile(r"(?:it/s|s/it)[^\]]{0,200}\]|\[rank\d{1,6}\]: ?|\r")
_MOST_KINDS = 20

_TAIL = 32_000
_LONGEST_LINE = 16_000
_STREAMS = {"stdout": "stdout", "stderr": "stderr", "fd1": "stdout", "fd2": "stderr"}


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


class Transcript:
    """A run's printed output, on its way to being shown."""

    def __init__(self, show: Callable[[str, str], None]) -> None:
        self._show = show
        self._decoders = {origin: codecs.getincrementaldecoder("utf-8")("replace") for origin in _STREAMS}
        self._partial = ""
        self._held_since = 0.0
        self.asserts = Asserts()
        self.output = ""
        self.native = ""

    def add(self, output: Output) -> None:
        origin = output.origin
        text = self._decoders[origin].decode(output.data)
        if origin == "fd2":  # an unfinished line may be the first half of an assert
            text = self._partial + text
            end = text.rfind("\n") + 1
            end = end if len(text) - end < _LONGEST_LINE else len(text)
            if end or not self._partial:
                self._held_since = time.monotonic()
            self._partial = text[end:]
            text = self.asserts.take(text[:end])
        self._pass(origin, text)

    def flush(self, patience: float = 0.0) -> None:
        if self._partial and time.monotonic() - self._held_since >= patience:
            text = self.asserts.take(self._partial)
            self._partial = ""
            self._pass("fd2", text)

    def _pass(self, origin: str, text: str) -> None:
        if text:
            if origin.startswith("fd"):
                self.native = (self.native + text[-_TAIL:])[-_TAIL:]
            self.output = (self.output + text[-_TAIL:])[-_TAIL:]
            self._show(_STREAMS[origin], text)
