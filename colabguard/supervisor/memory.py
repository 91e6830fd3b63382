"""Notebook process: follow the memory of a child and its subprocesses during one run."""

from __future__ import annotations

import contextlib
import shutil
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

from colabguard.model.evidence import Memory, Stop
from colabguard.model.units import MIB
from colabguard.supervisor.limits import Limits, Room, read_numbers


class _Sample(NamedTuple):
    time: float
    steps: int
    used: int


def memory_of(pid: int, *, exact: bool = False) -> int:
    """Without file pages, which Linux can drop. `exact` is slower, and splits what forks share."""
    if exact and "Pss_Anon" in (shares := read_numbers(Path(f"/proc/{pid}/smaps_rollup"))):
        return shares["Pss_Anon"] + shares.get("Pss_Shmem", 0)
    if "RssAnon" in (status := read_numbers(Path(f"/proc/{pid}/status"))):
        return status["RssAnon"] + status.get("RssShmem", 0)
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).memory_info().rss
    return 0


class MemoryWatch:
    def __init__(self, limits: Limits, most: int | None) -> None:
        self._limits, self._most = limits, most
        self._kills = limits.oom_kills()
        self._first: _Sample | None = None
        self._recent: deque[_Sample] = deque(maxlen=40)
        self._room: Room | None = None
        self._room_until, self._room_below = 0.0, 0
        self._shm: tuple[int, int] | None = None
        self._shared, self._next_exact = 0, 0.0
        self.used = 0
        self.is_tight = most is not None

    def look(self, pids: list[int], steps: int) -> Stop | None:
        """Returns the limit that has been reached."""
        now, used = time.monotonic(), sum(map(memory_of, pids))
        if len(pids) < 2:
            self._shared = 0
        elif now > self._next_exact or used - self._shared > (self._most or used):
            self._shared = max(0, used - sum(memory_of(pid, exact=True) for pid in pids))
            self._next_exact = now + max(2.0, 200 * (time.monotonic() - now))
        if not used:  # it has just died
            return None
        self.used = used = max(0, used - self._shared)
        self._recent.append(sample := _Sample(now, steps, used))
        if self._first is None or steps < self._first.steps or (steps and not self._first.steps):
            self._first = sample
        with contextlib.suppress(OSError):
            total, _, free = shutil.disk_usage("/dev/shm")
            self._shm = min(self._shm or (free, total), (free, total))
        # This is most of the cost of a look, and on two cores the child pays for that too.
        if self._room is None or self.is_tight or now > self._room_until or used > self._room_below:
            self._room = self._limits.room()
            self._room_until, self._room_below = now + 1, used + self._room.free // 16
        room = self._room
        self.is_tight = room.free < 4 * _margin(room) or used > 0.5 * (self._most or float("inf"))
        if self._most and used > self._most:
            return "max-memory"
        # A run that sits near the limit without growing is healthy.
        growing = used - min(sample.used for sample in self._recent) > max(MIB, room.free // 2)
        return "machine-memory" if room.free < _margin(room) and growing else None

    def still_runs_out(self) -> Callable[[], bool]:
        """A test of whether memory is nearly gone, and has gone on shrinking since this call."""
        before = self._limits.room()
        reserve = _margin(before) // 3
        return lambda: self._limits.room().free < min(reserve, before.free - reserve)

    def summary(self, stop: Stop | None, holders: list[str]) -> Memory:
        per_step = per_second = None
        if self._first and (grown := (last := self._recent[-1]).used - self._first.used) > 0:
            per_second = grown / (last.time - self._first.time)
            per_step = grown / (last.steps - self._first.steps) if last.steps > self._first.steps else None
        limit = self._most if stop == "max-memory" else self._room.limit if self._room else None
        killed = self._limits.oom_kills() > self._kills
        return Memory(self.used, limit, per_step, per_second, killed, holders, *self._shm or (None, None))


def _margin(room: Room) -> int:
    return min(300 * MIB, max(100 * MIB, room.limit // 20))
