"""Decide when a run is stopped for its memory, and summarise how that grew."""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

from colabguard.model.evidence import Memory, Stop
from colabguard.model.units import MIB
from colabguard.supervisor.monitor.state import MemorySample, Room

_RECENT = 40  # samples
_LARGE_REQUEST = 200 * MIB


class _Reading(NamedTuple):
    time: float
    steps: int
    used: int


class _Request(NamedTuple):
    size: int
    used_before: int
    reserved: int  # in all, after it


class MemoryLimits:
    """Holds a run to `--max-memory`, and stops it just before Linux would kill something."""

    def __init__(self, max_memory: int | None) -> None:
        self._max_memory = max_memory
        self._first: _Reading | None = None  # that growth is measured from
        self._recent: deque[_Reading] = deque(maxlen=_RECENT)
        self._room: Room | None = None
        self._least_shm: Room | None = None
        self._last: MemorySample | None = None
        self._request: _Request | None = None  # the last large one
        self.is_tight = max_memory is not None  # then it must be sampled more often

    @property
    def used(self) -> int:
        return self._recent[-1].used if self._recent else 0

    def start_from(self, sample: MemorySample | None) -> None:
        """Take the memory from before the cell, whose first line may allocate before the first sample."""
        self._last = sample

    def add(self, sample: MemorySample, steps: int, now: float) -> Stop | None:
        """Record a sample, and return the limit that has been reached, if any."""
        used = sample.used
        room = sample.room
        most = self._max_memory or math.inf
        self._note_request(sample)
        reading = _Reading(now, steps, used)
        self._recent.append(reading)
        # What is loaded before the first step is no growth per step.
        if self._first is None or steps < self._first.steps or (steps and not self._first.steps):
            self._first = reading
        self._room = room
        self._least_shm = min(filter(None, (self._least_shm, sample.shm)), default=None)
        self.is_tight = room.free < 4 * room.margin or used > most / 2
        if used > most:
            return "max-memory"
        # A run that sits near the limit without growing is healthy.
        is_growing = used - min(reading.used for reading in self._recent) > max(MIB, room.free // 2)
        return "machine-memory" if room.free < room.margin and is_growing else None

    def _note_request(self, sample: MemorySample) -> None:
        """Note a large block, which is reserved at once and filled afterwards.

        Many small blocks may add up to as much between two samples, but each is filled before the next.
        """
        last = self._last or sample
        self._last = sample
        size = sample.reserved - last.reserved
        unfilled = size - (sample.used - last.used)
        if size > max(_LARGE_REQUEST, last.used // 2) and unfilled > min(size / 4, _LARGE_REQUEST):
            self._request = _Request(size, last.used, sample.reserved)
        elif self._request and sample.reserved < self._request.reserved - self._request.size // 2:
            self._request = None  # it has been freed

    def _allocation(self) -> int | None:
        """Return the size of the last large block, if filling it accounts for most of the growth since."""
        request = self._request
        last = self._last
        if request is None or last is None:
            return None
        grown = last.used - request.used_before
        reserved_later = last.reserved - request.reserved
        return request.size if reserved_later < grown / 4 and grown < 1.25 * request.size else None

    def summary(self, stop: Stop | None) -> Memory:
        per_step = None
        per_second = None
        if (first := self._first) and (last := self._recent[-1]).used > first.used:
            grown = last.used - first.used
            per_second = grown / (last.time - first.time) if last.time > first.time else None
            per_step = grown / (last.steps - first.steps) if last.steps > first.steps else None
        limit = self._room.limit if self._room else None
        shm_free, shm_total = self._least_shm or (None, None)
        return Memory(
            used=self.used,
            limit=self._max_memory if stop == "max-memory" else limit,
            per_step=per_step,
            per_second=per_second,
            allocation=self._allocation(),
            in_subprocesses=self._last.in_subprocesses if self._last else 0,
            shm_free=shm_free,
            shm_total=shm_total,
        )


def is_running_out(before: Room, now: Room) -> bool:
    """Return whether memory is nearly gone and still shrinking, which leaves no time for a survey."""
    reserve = before.margin // 3
    return now.free < min(reserve, before.free - reserve)
