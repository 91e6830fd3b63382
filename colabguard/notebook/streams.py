"""Notebook process: write the child's text to the notebook's streams, in order and within bounds."""

from __future__ import annotations

import sys
import time
from typing import Any

from colabguard.model.units import MIB, size_text

_ALLOWANCE, _PER_SECOND, _TAIL = 16 * MIB, 20_000, 20_000
_MOST_SWITCHES = 100  # per tick; each costs a round trip to the kernel's output thread


class Streams:
    """The notebook's stdout and stderr, with a cap on a flood of output."""

    def __init__(self, files: Any = sys) -> None:
        """`files` has them as its `stdout` and `stderr`."""
        self._files = files
        self._began, self._written, self._dropped = time.monotonic(), 0, 0
        self._tail: list[tuple[str, str]] = []
        self._pending: str | None = None
        self._switches = 0

    def write(self, stream: str, text: str) -> None:
        room = _ALLOWANCE + _PER_SECOND * (time.monotonic() - self._began) - self._written
        if self._dropped and room > 10 * _TAIL:
            self.finish()
        if self._dropped or len(text) > room:
            self._drop(stream, text)
        else:
            self._write(stream, text)

    def _write(self, stream: str, text: str) -> None:
        if self._pending not in (None, stream) and self._switches < _MOST_SWITCHES:
            self._switches += 1
            self.flush()
        getattr(self._files, stream).write(text)
        self._pending, self._written = stream, self._written + len(text)

    def _drop(self, stream: str, text: str) -> None:
        self._dropped += len(text)
        earlier = self._tail.pop()[1] if self._tail and self._tail[-1][0] == stream else ""
        self._tail = [*self._tail[-3:], (stream, (earlier + text[-_TAIL:])[-_TAIL:])]

    def flush(self) -> None:
        if self._pending:
            getattr(self._files, self._pending).flush()
        self._pending = None

    def tick(self) -> None:
        self._switches = 0
        self.flush()

    def finish(self) -> None:
        """The end of a flood is shown, as the last words are the ones that matter."""
        if omitted := self._dropped - sum(len(text) for _, text in self._tail):
            self._write("stderr", f"\n[colabguard left out {size_text(omitted)} of output]\n")
        for stream, text in self._tail:
            self._write(stream, text)
        self._tail, self._dropped = [], 0
        self.flush()
