"""Notebook process: put a snapshot into the notebook's own variables."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from colabguard.log import log
from colabguard.model.errors import GuardError, describe
from colabguard.rundir.runs import Run
from colabguard.rundir.snapshots import Snapshot
from colabguard.supervisor.history.recovery import usable_snapshots
from colabguard.supervisor.interrupts import Interrupts
from colabguard.transfer.changes import Changes
from colabguard.transfer.namespace import Namespace
from colabguard.transfer.snapshot import read_snapshot
from colabguard.transfer.transaction import NotApplied, Transaction


@dataclass
class Undo:
    """What takes back a cell that raised. A snapshot holds only what had changed when it was taken."""

    changes: Changes
    roots: dict[str, Any]

    def is_current(self, namespace: Namespace) -> bool:
        return all(namespace.globals.get(name) is value for name, value in self.roots.items())


def restore_into(
    namespace: Namespace, run: Run, undo: Undo | None, *, partial: bool
) -> tuple[Snapshot, list[str]]:
    """Returns the snapshot and notes. If it raises, nothing has changed."""
    if not run.has_ended and run.belongs_to_another():
        # Its child empties each snapshot that it has done with, and reading is by mapping.
        with tempfile.TemporaryDirectory() as folder:
            copy = Run(Path(folder, run.name))
            with contextlib.suppress(OSError):  # a snapshot that was not copied whole fails its checksum
                shutil.copytree(run.folder, copy.folder)
            return _restore(namespace, copy, None, partial)
    return _restore(namespace, run, undo, partial)


def _restore(namespace: Namespace, run: Run, undo: Undo | None, partial: bool) -> tuple[Snapshot, list[str]]:
    snapshots, notes = usable_snapshots(run)
    problem = ""
    for snapshot in snapshots:
        try:
            with Interrupts().held(), Transaction(namespace, partial=partial) as transaction:
                if undo:
                    transaction.apply(undo.changes)
                changes = read_snapshot(namespace, snapshot.folder, partial=partial)
                transaction.apply(changes)
        except NotApplied as error:
            raise GuardError(f"{error} `%guard restore {run.name} --partial` restores all else.") from None
        except GuardError:
            raise
        except Exception as error:
            log.warning("snapshot %s cannot be read", snapshot.folder, exc_info=True)
            problem = problem or describe(error)
            continue
        notes += [f"A newer snapshot could not be read ({problem})."] if problem else []
        notes += [*changes.notes, *(f"A snapshot cannot hold `{name}`." for name in changes.extra["lost"])]
        return snapshot, notes
    raise GuardError(f"The snapshot of run {run.name} cannot be read ({problem}). Nothing was changed.")
