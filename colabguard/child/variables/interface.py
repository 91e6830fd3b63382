"""Child process: where variables live, as the code that runs a cell sees it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

from colabguard.child.kernel.shell import Execution
from colabguard.model.commands import RunCell
from colabguard.model.events import Event, ResultsKept, ResultsWritten
from colabguard.rundir.scoreboard import MOVED, TO_MOVE, Scoreboard
from colabguard.transfer.buffers.mailboxes import Meter
from colabguard.transfer.namespace import Namespace
from colabguard.transfer.snapshots.format import LoadedSnapshot, SnapshotWriter


class Variables(ABC):
    """The variables of the cells that this child runs."""

    namespace: Namespace

    @abstractmethod
    def catch_up(self, command: RunCell, early: bytes, *, has_failed_imports: bool) -> bool:
        """Catch up with the notebook's process. Return False if only a new child can run the cell."""

    @abstractmethod
    def prepare(self, command: RunCell, data: bytes) -> list[str]:
        """Put in place what a cell needs, and return warnings. Raise GuardError if the cell cannot run."""

    def begin(self) -> None:  # noqa: B027
        """Note that nothing has refused the cell, and that its code is about to run."""

    def wait_for_background(self, command: RunCell, send: Callable[[Event], None]) -> None:  # noqa: B027
        """Wait, after a cell's last line, for work that it has started and whose results would be lost."""

    def free_abandoned(self) -> None:  # noqa: B027
        """Free the device memory that only our own records keep alive, while the cell runs."""

    @abstractmethod
    def notes(self, command: RunCell) -> list[str]:
        """Return what to tell the user once the cell's code has ended."""

    @abstractmethod
    def commit(
        self, command: RunCell, execution: Execution, *, has_failed: bool
    ) -> ResultsWritten | ResultsKept:
        """Make the cell's work last. Without this call, it is rolled back."""

    @abstractmethod
    def release(self) -> None:
        """Clean up after each cell, whether or not it was prepared or committed."""

    def rest(self) -> None:  # noqa: B027
        """Do the work that the notebook need not wait for, after `release`."""

    @property
    @abstractmethod
    def snapshot_writer(self) -> SnapshotWriter | None:
        """The writer of this cell's snapshots. An empty cell and a rebuild have none."""

    @abstractmethod
    def load_snapshot(self, folder: Path, *, after_undo: bool) -> LoadedSnapshot:
        """Apply a snapshot. `after_undo` first takes back what the run that took it had sent back."""

    @abstractmethod
    def buffers_from_before(self) -> set[int]:
        """Return the ids of the variables' tensors and arrays that the cell did not make."""


def meter_on(board: Scoreboard) -> Meter:
    """Return a meter whose progress the notebook can see on the scoreboard."""

    def show(moved: int, total: int) -> None:
        board.words[MOVED] = moved
        board.words[TO_MOVE] = total

    return Meter(show)
