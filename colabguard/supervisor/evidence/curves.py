"""Notebook process: the curves of a run, its last step and its pace."""

from __future__ import annotations

from collections import deque

from colabguard.model.curve import Curve, Points
from colabguard.model.report import Step
from colabguard.rundir.scoreboard import DEVICE_MEMORY, ENTRIES, Scoreboard


class Curves:
    """What the child posts on its scoreboard as it steps, and the memory that it takes meanwhile."""

    def __init__(self, board: Scoreboard) -> None:
        self._board, self._read = board, 0
        self._recent: deque[Step] = deque(maxlen=256)
        self.memory, self.device_memory = Curve(), Curve()  # bytes, by second

    def update(self, most: int) -> None:
        end = self._board.words[ENTRIES]
        for step in self._board.steps(self._read, most) if end != self._read else ():
            if self._recent and step.count < self._recent[-1].count:  # the count started again
                self._recent.clear()
            elif self._recent and step.count == self._recent[-1].count:
                self._recent.pop()
            self._recent.append(step)
        self._read = end

    def note_memory(self, seconds: float, used: int) -> None:
        for curve, size in ((self.memory, used), (self.device_memory, self._board.words[DEVICE_MEMORY])):
            if size:
                curve.add(seconds, size)

    @property
    def last(self) -> Step | None:
        return self._recent[-1] if self._recent else None

    @property
    def rate(self) -> float | None:
        if len(self._recent) < 2 or (seconds := self._recent[-1].seconds - self._recent[0].seconds) <= 0:
            return None
        return (self._recent[-1].count - self._recent[0].count) / seconds

    def points(self) -> dict[str, Points]:
        """A scoreboard of version 1 has no curves, and only its last steps to make them from."""
        if curves := self._board.curves():
            return curves
        for step in self._recent:
            for name, value in step.metrics.items():
                if value is not None:
                    curves.setdefault(name, []).append([step.count, value])
        return curves
