"""Notebook process: put a run's last usable snapshot into the variables."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from pathlib import Path

from colabguard.log import log
from colabguard.model.errors import GuardError, NotApplied, describe
from colabguard.rundir.runs import Run
from colabguard.rundir.snapshots import Snapshot
from colabguard.supervisor.history.recovery import usable_snapshots
from colabguard.supervisor.variables.interface import Variables


def restore_run(variables: Variables, run: Run, *, partial: bool) -> tuple[Snapshot, list[str]]:
    """Returns the snapshot and notes. If it raises, nothing has changed."""
    if not run.has_ended and run.belongs_to_another():
        # Its child empties each snapshot that it has done with, and reading is by mapping.
        with tempfile.TemporaryDirectory() as folder:
            copy = Run(Path(folder, run.name))
            with contextlib.suppress(OSError):  # a snapshot that was not copied whole fails its checksum
                shutil.copytree(run.folder, copy.folder)
            return _restore(variables, copy, partial)
    return _restore(variables, run, partial)


def _restore(variables: Variables, run: Run, partial: bool) -> tuple[Snapshot, list[str]]:
    snapshots, notes = usable_snapshots(run)
    problem = ""
    for snapshot in snapshots:
        try:
            said = variables.restore(run, snapshot, partial=partial)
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
