"""A curve of bounded size that loses no spike: it keeps the lowest and the highest point of each stretch."""

from __future__ import annotations

import array
from collections.abc import Iterable
from typing import Any

_STRETCHES = 118
# Indexes of doubles. A point is x and y, a stretch is two points, and an x of 0 stands for no point.
_WIDTH = 0
_FIRST = 1
_LAST = 3
_BODY = 5
SIZE = 8 * (_BODY + 4 * _STRETCHES)  # bytes

Points = list[list[float]]


class Curve:
    """A series of points with rising, positive x.

    All its state is in a buffer, which another process may read.
    """

    def __init__(self, buffer: Any = None) -> None:
        self._cells: Any = memoryview(bytearray(SIZE) if buffer is None else buffer).cast("d")

    def add(self, x: float, y: float) -> None:
        """Add a point. A second point at the same x replaces the first."""
        cells = self._cells
        if 0 < cells[_LAST] < x:
            self._settle(cells[_LAST], cells[_LAST + 1], x)
        cells[_LAST + 1] = y
        cells[_LAST] = x

    def _settle(self, x: float, y: float, next_x: float) -> None:
        cells = self._cells
        if not cells[_WIDTH]:
            cells[_FIRST] = x
            cells[_FIRST + 1] = y
            cells[_WIDTH] = min(1.0, next_x - x)
        while (stretch := int((x - cells[_FIRST]) / cells[_WIDTH])) >= _STRETCHES:
            self._widen()
        low = _BODY + 4 * stretch
        high = low + 2
        is_empty = not cells[low]
        if is_empty or y < cells[low + 1]:
            cells[low + 1] = y
            cells[low] = x
        if is_empty or y > cells[high + 1]:
            cells[high + 1] = y
            cells[high] = x

    def _widen(self) -> None:
        """Make one stretch of every two."""
        cells = self._cells
        merged = array.array("d", bytes(32 * _STRETCHES))
        for stretch in range(_STRETCHES // 2):
            start = _BODY + 8 * stretch
            if points := sorted(self._at(range(start, start + 8, 2)), key=lambda point: point[1]):
                merged[4 * stretch : 4 * stretch + 4] = array.array("d", points[0] + points[-1])
        cells[_BODY:] = merged
        cells[_WIDTH] *= 2

    def _at(self, indexes: Iterable[int]) -> Points:
        """Return the valid points at these indexes. A damaged buffer may hold anything."""
        points = ([self._cells[index], self._cells[index + 1]] for index in indexes)
        return [[x, y] for x, y in points if 0 < x < 2**53 and abs(y) < 1e308]

    def points(self) -> Points:
        indexes = [*range(_BODY, len(self._cells), 2), _FIRST, _LAST]
        by_x = {point[0]: point[1] for point in self._at(indexes)}
        return [[int(x) if x.is_integer() else round(x, 2), y] for x, y in sorted(by_x.items())]
