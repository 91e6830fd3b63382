"""Notebook process: the buttons of a report, what they do, and which clicks on them still count.

They are made of core ipywidgets, for which Colab needs no other widget manager.
"""

from __future__ import annotations

import datetime
import math
import time
from collections.abc import Callable
from html import escape
from typing import Any

import ipywidgets

from colabguard.model.errors import GuardError

Say = Callable[[str], None]  # shows a line under the buttons
Action = Callable[[Say], str]  # gets a callback that shows progress, and returns the result

_DOUBLE_CLICK = 0.5  # seconds; a second click has waited for the first, and is handled right after it

_QUEUED = 2.0  # seconds; a request that was waiting has begun this soon after the cell before it


class Buttons:
    """The actions of one report, by their labels."""

    def __init__(self, actions: dict[str, Action]) -> None:
        self._actions = actions
        self.names = list(actions)
        self._ended: dict[str, float] = {}

    def click(self, name: str, say: Say) -> None:
        if name not in self._actions or time.monotonic() < self._ended.get(name, -math.inf) + _DOUBLE_CLICK:
            return
        try:
            say(self._actions[name](say))
            self._ended[name] = time.monotonic()
        except (GuardError, KeyboardInterrupt) as error:
            say(str(error) or "Interrupted.")


class Clicks:
    """A record of when the kernel was busy, to compare with when a front end's message was sent.

    A message carries the time by the browser's clock, which may be far from ours. A request that
    finds the kernel idle shows the offset between the two clocks.
    """

    def __init__(self, shell: Any) -> None:
        self._kernel = getattr(shell, "kernel", None)
        self._offsets: dict[str, float] = {}  # by front-end session
        self._latest_offset: float | None = None
        self._is_busy = False
        self._idle_since = 0.0

    def cell_began(self, *_: object) -> None:
        self._is_busy = True
        if sent := self._message():
            session, when = sent
            offset = time.time() - when
            if time.time() < self._idle_since + _QUEUED:  # it may have waited behind the last cell
                offset = min(offset, self._offsets.get(session, offset))
            self._offsets[session] = offset
            self._latest_offset = offset

    def cell_ended(self, *_: object) -> None:
        self._is_busy = False
        self._idle_since = time.time()

    def was_made_while_busy(self) -> bool:
        """Return whether the click that is being handled was made while a cell was running."""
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


def as_controls(buttons: Buttons) -> Any:
    status = ipywidgets.HTML()

    def say(text: str) -> None:
        # As HTML, since a Label would hand `$` to MathJax.
        status.value = (
            f'<div role="status" style="white-space: pre-wrap; line-height: 1.5">{escape(text)}</div>'
        )

    row = [ipywidgets.Button(description=name, layout={"width": "auto"}) for name in buttons.names]
    for button in row:
        button.on_click(lambda clicked: buttons.click(clicked.description, say))
    return ipywidgets.VBox([ipywidgets.HBox(row), status])
