"""Notebook process: what the buttons of a report do, however they are drawn."""

from __future__ import annotations

import math
import time
from collections.abc import Callable

from colabguard.model.errors import GuardError

Say = Callable[[str], None]  # shows a line under the buttons
Action = Callable[[Say], str]  # gets a way to show progress, and returns the result

_DOUBLE_CLICK = 0.5  # seconds; a second click has waited for the first, and is handled right after it


class Buttons:
    """The actions of one report, by their labels."""

    def __init__(self, actions: dict[str, Action]) -> None:
        self._actions, self.names = actions, list(actions)
        self._ended: dict[str, float] = {}

    def click(self, name: str, say: Say) -> None:
        if name not in self._actions or time.monotonic() < self._ended.get(name, -math.inf) + _DOUBLE_CLICK:
            return
        try:
            say(self._actions[name](say))
            self._ended[name] = time.monotonic()
        except (GuardError, KeyboardInterrupt) as error:
            say(str(error) or "Interrupted.")
