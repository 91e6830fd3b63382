"""What is read of a child from outside, several times a second. process/probes.py does the reading."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from colabguard.model.evidence import Wait
from colabguard.model.report import Op
from colabguard.model.units import MIB


class Room(NamedTuple):
    """The bytes that are free under a limit on memory."""

    free: int
    limit: int

    @property
    def margin(self) -> int:
        """With less than this free, Linux may kill something at any moment."""
        return min(300 * MIB, max(100 * MIB, self.limit // 20))


@dataclass(frozen=True)
class MemorySample:
    """The memory of a child and its subprocesses, and what the machine has left."""

    used: int
    room: Room
    shm: Room | None = None  # in /dev/shm
    reserved: int = 0  # that the child has asked for, whether or not it has touched it yet
    in_subprocesses: int = 0  # of `used`, what they share with nobody


@dataclass(frozen=True)
class Sample:
    """One look at a child. The counts are totals since it accepted the cell."""

    steps: int = 0
    ops: int = 0  # started
    nodes: int = 0  # of backward, finished
    moved: int = 0  # bytes of variables, in the present transfer
    cpu_seconds: float = 0.0
    subprocess_cpu_seconds: float = 0.0  # read only after an interrupt
    is_suspended: bool = False
    trains: bool = False  # its steps are more than the passes of some loop
    waits_on: Wait | None = None
    running: list[Op] | None = None  # read only during a stall
    memory: MemorySample | None = None  # None if it has just died
