"""Notebook process: restore or export a run's last usable snapshot."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path

from colabguard.log import log
from colabguard.model.errors import GuardError, NotApplied, describe
from colabguard.rundir.runs import Run
from colabguard.rundir.snapshots import Snapshot
from colabguard.supervisor.history.recovery import usable_snapshots

UseSnapshot = Callable[[Run, Snapshot], list[str]]  # restores or exports it, and returns notes


def use_last_snapshot(run: Run, use: UseSnapshot) -> tuple[Snapshot, list[str]]:
    """Returns the snapshot and notes. If it raises, nothing has changed."""
    if not run.has_ended and run.belongs_to_another():
        # Its child empties each snapshot that it has done with, and reading is by mapping.
        with tempfile.TemporaryDirectory() as folder:
            copy = Run(Path(folder, run.name))
            with contextlib.suppress(OSError):  # a snapshot that was not copied whole fails its checksum
                shutil.copytree(run.folder, copy.folder)
            return _use(copy, use)
    return _use(run, use)


def _use(run: Run, use: UseSnapshot) -> tuple[Snapshot, list[str]]:
    snapshots, notes = usable_snapshots(run)
    problem = ""
    for snapshot in snapshots:
        try:
            said = use(run, snapshot)
        except NotApplied as error:
            raise GuardError(f"{error} `%guard restore {run.name} --partial` restores all else.") from None
        except GuardError:
            raise
        except Exception as error:
            log.warning("snapshot %s cannot be read", snapshot.folder, exc_info=True)
            problem = problem or describe(error)
            continue
        return snapshot, notes + (
            [f"A newer snapshot could not be read ({problem})."] if problem else []
        ) + said
    raise GuardError(f"The snapshot of run {run.name} cannot be read ({problem}). Nothing was changed.")
