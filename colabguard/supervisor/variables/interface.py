"""Notebook process: where variables live, as the code that runs a cell sees it.

The child's half is in child/variables/.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any

from colabguard.model.cell import Cell
from colabguard.model.commands import Copies
from colabguard.model.events import ResultsWritten
from colabguard.model.evidence import Evidence
from colabguard.model.findings import Runtime
from colabguard.rundir.runs import Run
from colabguard.rundir.snapshots import Snapshot
from colabguard.supervisor.history.recovery import Resumed
from colabguard.supervisor.listener import Listener


@dataclass(frozen=True)
class Inputs:
    """What a child needs to have a cell's variables. It keeps none alive, and serves a replay too."""

    location: Copies
    data: bytes
    module_versions: dict[str, int]
    stored: frozenset[str]  # the large buffers among them


@dataclass(frozen=True)
class Committed:
    """What a cell has left behind."""

    changed: set[str] = field(default_factory=set)  # the variables that hold its work
    results: list[Any] = field(default_factory=list)  # for `Out`
    error: BaseException | None = None  # its own exception, if that could come back
    notes: list[str] = field(default_factory=list)


class Checkout(ABC):
    """The variables while one cell has them. It ends with `commit` or with `roll_back`."""

    inputs: Inputs
    notes: list[str]

    @abstractmethod
    def while_child_loads(self) -> None:
        """Do what would otherwise hold up `commit`."""

    @abstractmethod
    def commit(self, written: ResultsWritten, evidence: Evidence, snapshots: list[Snapshot]) -> Committed:
        """Leave the variables as a plain cell would have. If this raises, they are as they were before."""

    @abstractmethod
    def roll_back(self) -> None:
        """Leave the variables as they were before the cell."""


class Variables(ABC):
    """The notebook's variables, wherever they live."""

    @abstractmethod
    def note_code(self, python: str) -> None:
        """After any code has run."""

    @abstractmethod
    def used_by(self, cell: Cell) -> set[str]:
        """The names of those that a cell works on."""

    @abstractmethod
    def prepare(
        self, cell: Cell, run: Run, resumed: Resumed | None, runtime: Runtime, listener: Listener
    ) -> Checkout:
        """Make them ready for a child that has this runtime. Raises GuardError if the cell cannot run."""

    @abstractmethod
    def restore(self, run: Run, *, partial: bool) -> tuple[Snapshot, list[str]]:
        """Put a run's last snapshot into them. Returns it, and notes. If this raises, nothing has changed."""

    @abstractmethod
    def tidy(self, keep: Inputs | None) -> None:
        """After each cell: delete the files that no later cell needs, except those of `keep`."""
