"""Notebook process: what a child does between two steps. Looking sends it no signal."""

from __future__ import annotations

import contextlib
import mmap
from collections import Counter, deque
from pathlib import Path

import psutil

from colabguard.model.evidence import Hotspot, Stall
from colabguard.model.report import Op
from colabguard.rundir import ring
from colabguard.supervisor.clock import AwakeClock

_SHORTEST_NOTICE, _TIMES_USUAL = 5.0, 20
_WAITS = {  # part of the name of a function in Linux -> what a thread in it waits for
    "futex": "a lock",
    "nanosleep": "a sleep to end",
    "do_wait": "a subprocess to end",
    "pipe": "a pipe",
    "sk_wait": "the network",
    "unix_stream": "a socket",
    "poll": "a socket, a pipe or a timer",
    "select": "a socket, a pipe or a timer",
    "fuse": "a mounted drive",
    "lock_inode": "a file lock",
}


def cpu_seconds(pid: int) -> float:
    with contextlib.suppress(psutil.Error):
        return sum(psutil.Process(pid).cpu_times()[:2])
    return 0.0


def is_suspended(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


class StallWatch:
    def __init__(self, memory: mmap.mmap, pid: int, clock: AwakeClock) -> None:
        self._ring, self._pid, self._clock = memory, pid, clock
        self._steps = 0
        self._usual: float | None = None
        self.longest = 0.0  # between two steps
        self._cpu: deque[tuple[float, float]] = deque(maxlen=8)
        self.restart()

    def restart(self) -> None:
        self.since = self.last_op = self.last_output = self.last_busy = self._clock.now()
        self._start = self._counts = ring.counts(self._ring)
        self._samples: Counter[tuple[str, str]] = Counter()
        self._examples: dict[tuple[str, str], tuple[Op, Op | None]] = {}

    def look(self, steps: int) -> None:
        now = self._clock.now()
        if not self._cpu or now - self._cpu[-1][0] > 0.25:
            self._cpu.append((now, cpu_seconds(self._pid)))
            if self._cpu[-1][1] - self._cpu[0][1] > 0.1:
                self.last_busy = now
        if steps != self._steps:
            gap = (now - self.since) / max(1, steps - self._steps)
            self._usual = gap if self._usual is None else 0.8 * self._usual + 0.2 * gap
            self._steps, self.longest = steps, max(self.longest, gap)
            self.restart()
            return
        if (counts := ring.counts(self._ring)) != self._counts:
            self._counts, self.last_op = counts, now
        if now - self.since > 0.5:
            running = ring.running(ring.read_lanes(self._ring))
            nodes = [op for op in running if op.role == "node"]
            key = "", ""
            if running:
                op = next((op for op in running if op.role == "op"), running[-1])
                key = nodes[-1].name if nodes else "", op.name
                self._examples[key] = op, nodes[-1] if nodes else None
            self._samples[key] += 1

    def deserves_notice(self, silence: float) -> bool:
        now = self._clock.now()
        if self._usual is not None and now - self.since > max(
            min(_SHORTEST_NOTICE, silence), _TIMES_USUAL * self._usual
        ):
            return now - self.last_output > min(_SHORTEST_NOTICE, silence)
        return now - max(self.since, self.last_output) > max(silence, 2 * (self._usual or 0))

    def summary(self) -> Stall:
        now, total = self._clock.now(), sum(self._samples.values())
        then, used = self._cpu[0] if self._cpu else (now, 0.0)
        hotspots = [
            Hotspot(*self._examples[key], count / total)
            for key, count in self._samples.most_common(4)
            if key in self._examples and count > total / 20
        ]
        return Stall(
            seconds=now - self.since,
            quiet=now - self.last_op,
            cpu=max(0.0, cpu_seconds(self._pid) - used) / max(0.05, now - then),
            ops=self._counts[0] - self._start[0],
            nodes=self._counts[1] - self._start[1],
            stepping=self._usual is not None and now - self.since < max(0.5, 3 * self._usual),
            waits_on=_waits_on(self._pid),
            hotspots=hotspots,
        )


def _waits_on(pid: int) -> str | None:
    with contextlib.suppress(OSError):
        function = Path(f"/proc/{pid}/wchan").read_text()
        return next((what for part, what in _WAITS.items() if part in function), None)
    return None
