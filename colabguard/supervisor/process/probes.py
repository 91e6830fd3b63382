"""Notebook process: read what a child is doing, from outside. Looking sends it no signal."""

from __future__ import annotations

import contextlib
import dataclasses
import shutil
import time
from pathlib import Path

import psutil

from colabguard.model.evidence import Wait
from colabguard.model.report import Op
from colabguard.rundir import ring, scoreboard
from colabguard.supervisor.monitor.monitor import Monitor
from colabguard.supervisor.monitor.samples import MemorySample, Room, Sample
from colabguard.supervisor.monitor.state import RunStage
from colabguard.supervisor.process.child import Child
from colabguard.supervisor.process.machine import MachineMemory, read_numbers

_WAITS: dict[str, Wait] = {  # by a part of the name of the function in Linux that a thread sleeps in
    "futex": "lock",
    "nanosleep": "sleep",
    "do_wait": "subprocess",
    "pipe": "pipe",
    "sk_wait": "network",
    "unix_stream": "socket",
    "poll": "poll",
    "select": "poll",
    "fuse": "drive",
    "lock_inode": "file lock",
}


class Probe:
    """Takes the samples of one run."""

    def __init__(self, child: Child, machine: MachineMemory, max_memory: int | None) -> None:
        self._child, self._machine, self._max_memory = child, machine, max_memory
        self.pid = child.process.pid or 0
        self.family: list[psutil.Process] = []  # the child and its subprocesses, as last found
        self._oom_kills = machine.oom_kills()
        self._shared, self._next_exact = 0, 0.0
        self._room: Room | None = None
        self._room_until, self._room_below = 0.0, 0

    def find_family(self) -> None:
        self.family = self._child.process.family()

    def saw_oom_kill(self) -> bool:
        return self._machine.oom_kills() > self._oom_kills

    def running_ops(self) -> list[Op]:
        return ring.running(ring.read_lanes(self._child.ring))

    def sample(self, monitor: Monitor) -> Sample:
        """With no more than the monitor needs at present: on two cores, the child pays for each look too."""
        sample = Sample(
            cpu_seconds=cpu_seconds(self.pid),
            is_suspended=_is_suspended(self.pid),
            waits_on=_waits_on(self.pid),
            memory=self._memory(monitor.memory.is_tight),
        )
        if monitor.state.stage is RunStage.SUBMITTED:
            return sample
        words, (ops, nodes) = self._child.board.words, ring.counts(self._child.ring)
        return dataclasses.replace(
            sample,
            steps=words[scoreboard.GOOD_STEPS],
            trains=bool(words[scoreboard.TRAINS]),
            ops=ops,
            nodes=nodes,
            moved=words[scoreboard.MOVED],
            interrupts=words[scoreboard.INTERRUPTS],
            running=self.running_ops() if monitor.wants_ops else None,
        )

    def _memory(self, is_tight: bool) -> MemorySample | None:
        now, pids = time.monotonic(), [process.pid for process in self.family] or [self.pid]
        if not (total := sum(map(memory_of, pids))):
            return None
        if len(pids) < 2:
            self._shared = 0
        elif now > self._next_exact or total - self._shared > (self._max_memory or total):
            self._shared = max(0, total - sum(memory_of(pid, exact=True) for pid in pids))
            self._next_exact = now + max(2.0, 200 * (time.monotonic() - now))
        used = max(0, total - self._shared)
        # Reading the room is most of the cost of a sample.
        if self._room is None or is_tight or now > self._room_until or used > self._room_below:
            self._room = self._machine.room()
            self._room_until, self._room_below = now + 1, used + self._room.free // 16
        return MemorySample(used, self._room, _room_in_shm())


def memory_of(pid: int, *, exact: bool = False) -> int:
    """Without file pages, which Linux can drop. `exact` is slower, and splits what forks share."""
    if exact and "Pss_Anon" in (shares := read_numbers(Path(f"/proc/{pid}/smaps_rollup"))):
        return shares["Pss_Anon"] + shares.get("Pss_Shmem", 0)
    if "RssAnon" in (status := read_numbers(Path(f"/proc/{pid}/status"))):
        return status["RssAnon"] + status.get("RssShmem", 0)
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).memory_info().rss
    return 0


def cpu_seconds(pid: int) -> float:
    with contextlib.suppress(psutil.Error):
        return sum(psutil.Process(pid).cpu_times()[:2])
    return 0.0


def _is_suspended(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    return False


def _waits_on(pid: int) -> Wait | None:
    with contextlib.suppress(OSError):
        function = Path(f"/proc/{pid}/wchan").read_text()
        return next((wait for part, wait in _WAITS.items() if part in function), None)
    return None


def _room_in_shm() -> Room | None:
    with contextlib.suppress(OSError):
        usage = shutil.disk_usage("/dev/shm")
        return Room(usage.free, usage.total)
    return None
