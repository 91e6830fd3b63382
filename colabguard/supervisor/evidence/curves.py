"""Notebook process: the curves of a run, thinned so that their size does not grow with it."""

from __future__ import annotations

from collections import deque

from colabguard.model.report import Step
from colabguard.rundir.scoreboard import ENTRIES, Scoreboard

_MOST_POINTS, _MOST_CURVES = 240, 8


class Curves:
    """The metrics of the steps that the child posts on its scoreboard."""

    def __init__(self, board: Scoreboard) -> None:
        self._board, self._read = board, 0
        self._points: dict[str, list[list[float]]] = {}
        self._recent: deque[Step] = deque(maxlen=100)

    def update(self, most: int) -> None:
        end = self._board.words[ENTRIES]
        for step in self._board.steps(self._read, most) if end != self._read else ():
            if self._recent and step.count < self._recent[-1].count:  # the count started again
                self._points.clear()
                self._recent.clear()
            self._recent.append(step)
            for name, value in step.metrics.items():
                if value is not None and (name in self._points or len(self._points) < _MOST_CURVES):
                    _add(self._points.setdefault(name, []), step.count, value)
        self._read = end

    @property
    def last(self) -> Step | None:
        return self._recent[-1] if self._recent else None

    @property
    def rate(self) -> float | None:
        if len(self._recent) < 2 or (seconds := self._recent[-1].seconds - self._recent[0].seconds) <= 0:
            return None
        return (self._recent[-1].count - self._recent[0].count) / seconds

    def points(self) -> dict[str, list[list[float]]]:
        return {name: list(points) for name, points in self._points.items()}


def _add(points: list[list[float]], count: int, value: float) -> None:
    # The last point is always the latest. It stays only if it is far enough from the one before.
    close = len(points) > 2 and points[-1][0] - points[-2][0] < (count - points[0][0]) / _MOST_POINTS
    if close or (points and points[-1][0] == count):
        points.pop()
    points.append([count, value])
    if len(points) > _MOST_POINTS:
        points[:-1] = points[:-1:2]
