"""Notebook process: when to take a checkpoint of what callbacks and threads change between cells."""

from __future__ import annotations

import math
from collections.abc import Callable

_CHEAP = 0.05  # seconds, for a checkpoint that is worth taking between any two callbacks
_QUIET = 0.2  # seconds after a callback, as a slider sends many in a row
_REST_AFTER_CALLBACKS = 5  # times the cost of the last checkpoint
_REST_WITH_THREADS = 20  # the same
_SHORTEST_WITH_THREADS = 2.0


class IdleCheckpoints:
    """Says when a checkpoint is due, so that checkpoints take a small share of the child's time."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._due = math.inf
        self._began = 0.0
        self._ended = 0.0
        self._cost = 0.0

    @property
    def is_outdated(self) -> bool:
        """Whether the variables may have changed since the last checkpoint."""
        return self._due < math.inf

    @property
    def is_due(self) -> bool:
        return self._clock() >= self._due

    @property
    def is_cheap(self) -> bool:
        return self._cost < _CHEAP

    def on_callback(self) -> None:
        rested = self._ended + _REST_AFTER_CALLBACKS * self._cost
        self._due = min(self._due, max(self._clock() + _QUIET, rested))

    def on_begin(self) -> None:
        self._began = self._clock()
        self._due = math.inf

    def on_end(self, *, has_background_work: bool) -> None:
        self._ended = self._clock()
        self._cost = self._ended - self._began
        if has_background_work:
            self._due = self._ended + max(_SHORTEST_WITH_THREADS, _REST_WITH_THREADS * self._cost)
