"""Notebook process: tell a click that was made just now from one that waited behind a running cell."""

from __future__ import annotations

import datetime
import time
from typing import Any

_QUEUED = 2.0  # seconds; a request that was waiting has begun this soon after the cell before it


class Clicks:
    """Knows when the kernel was busy, and when a message from the front end was sent.

    A message carries the time by the browser's clock, which may be far from ours. A request that
    finds the kernel idle shows the offset between the two clocks.
    """

    def __init__(self, shell: Any) -> None:
        self._kernel = getattr(shell, "kernel", None)
        self._offsets: dict[str, float] = {}  # by front-end session
        self._latest_offset: float | None = None
        self._is_busy, self._idle_since = False, 0.0

    def cell_began(self, *_: object) -> None:
        self._is_busy = True
        if sent := self._message():
            session, when = sent
            offset = time.time() - when
            if time.time() < self._idle_since + _QUEUED:  # it may have waited behind the last cell
                offset = min(offset, self._offsets.get(session, offset))
            self._offsets[session] = self._latest_offset = offset

    def cell_ended(self, *_: object) -> None:
        self._is_busy, self._idle_since = False, time.time()

    def was_made_while_busy(self) -> bool:
        """Of the message that is being handled."""
        if self._is_busy:  # ipykernel 7 can handle it on another thread, beside the cell
            return True
        if (sent := self._message()) is None or self._latest_offset is None:
            return False
        session, when = sent
        # A page that was reloaded has a new session, and the same clock.
        return when + self._offsets.get(session, self._latest_offset) < self._idle_since

    def _message(self) -> tuple[str, float] | None:
        header = self._kernel.get_parent("shell").get("header", {}) if self._kernel else {}
        if isinstance(date := header.get("date"), datetime.datetime):
            return str(header.get("session")), date.timestamp()
        return None
