"""Notebook process: decode a child's output, keep its end as evidence, and hold back GPU asserts."""

from __future__ import annotations

import codecs
import time
from collections.abc import Callable

from colabguard.diagnosis.asserts import Asserts
from colabguard.model.output import Output

_TAIL, _LONGEST_LINE = 32_000, 16_000
_STREAMS = {"stdout": "stdout", "stderr": "stderr", "fd1": "stdout", "fd2": "stderr"}


class Transcript:
    """A run's printed output, on its way to being shown."""

    def __init__(self, show: Callable[[str, str], None]) -> None:
        self._show = show
        self._decoders = {origin: codecs.getincrementaldecoder("utf-8")("replace") for origin in _STREAMS}
        self._partial, self._held_since = "", 0.0
        self.asserts = Asserts()
        self.output = self.native = ""

    def add(self, output: Output) -> None:
        origin = output.origin
        text = self._decoders[origin].decode(output.data)
        if origin == "fd2":  # an unfinished line may be the first half of an assert
            text = self._partial + text
            end = text.rfind("\n") + 1
            end = end if len(text) - end < _LONGEST_LINE else len(text)
            if end or not self._partial:
                self._held_since = time.monotonic()
            text, self._partial = self.asserts.take(text[:end]), text[end:]
        self._pass(origin, text)

    def flush(self, patience: float = 0.0) -> None:
        if self._partial and time.monotonic() - self._held_since >= patience:
            text, self._partial = self.asserts.take(self._partial), ""
            self._pass("fd2", text)

    def _pass(self, origin: str, text: str) -> None:
        if text:
            if origin.startswith("fd"):
                self.native = (self.native + text[-_TAIL:])[-_TAIL:]
            self.output = (self.output + text[-_TAIL:])[-_TAIL:]
            self._show(_STREAMS[origin], text)
