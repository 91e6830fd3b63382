"""Notebook process: find a run's snapshot to restore or to resume from, and restore it."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from colabguard.model.errors import GuardError, describe
from colabguard.rundir.runs import Run
from colabguard.rundir.snapshots import Snapshot, read_snapshots
from colabguard.supervisor.interrupts import Interrupts
from colabguard.transfer.changes import Changes
from colabguard.transfer.site import Site
from colabguard.transfer.snapshot import PYTHON, read_snapshot
from colabguard.transfer.transaction import NotApplied, Transaction


@dataclass
class Undo:
    """Takes back a cell that raised. A snapshot holds only what had changed when it was taken."""

    changes: Changes
    roots: dict[str, Any]

    def is_current(self, site: Site) -> bool:
        return all(site.namespace.get(name) is value for name, value in self.roots.items())


def with_snapshots(run: Run) -> Run:
    """A resumed run that took no snapshot of its own stands on the one that it came from."""
    seen = set()
    while not run.snapshots() and (earlier := run.info.resumed_from) and earlier not in seen:
        seen.add(earlier)
        if not (folder := run.folder.parent / earlier).is_dir():
            break
        run = Run(folder)
    return run


def no_snapshot(run: Run, problem: str | None = None) -> GuardError:
    if problem is None and run.outcome and run.outcome.failed_snapshots:
        problem = f"none could be written (`%guard report {run.name}` says why)"
    problem = problem or "none was taken (`--snapshot-every N` takes them sooner)"
    return GuardError(f"Run {run.name} has no snapshot to use: {problem}.")


def usable_snapshots(run: Run) -> tuple[list[Snapshot], list[str]]:
    """Newest first, and notes on newer ones that cannot be used. Raises if there is none."""
    snapshots, problems = read_snapshots(run.snapshot_folder)
    usable = []
    for snapshot in snapshots:
        if not snapshot.is_intact():
            problems.append(f"snapshot {snapshot.folder.name} is damaged")
        elif snapshot.info.python not in ("", PYTHON):
            problems.append(f"its snapshot holds code of Python {snapshot.info.python}, and this is {PYTHON}")
        else:
            usable.append(snapshot)
    if not usable:
        raise no_snapshot(run, problems[0] if problems else None)
    passed_over = usable[0].folder != max(run.snapshot_folder.glob("[0-9]*"))
    return usable, [
        f"A newer snapshot could not be read ({problems[0]})."
    ] if passed_over and problems else []


def resumable_snapshot(run: Run) -> Snapshot:
    if not run.has_ended and run.belongs_to_another():
        raise GuardError(f"Cannot resume: run {run.name} is still running in another notebook.")
    snapshot = next((snapshot for snapshot in usable_snapshots(run)[0] if snapshot.info.resumable), None)
    if snapshot is None:
        raise GuardError(
            "Cannot resume: the training loop is inside a function or a library, or draws from an iterator "
            "begun elsewhere, so it cannot be re-entered. `%guard restore` puts the snapshot into your "
            "variables, and you can carry on from there."
        )
    return snapshot


def restore(site: Site, run: Run, undo: Undo | None, *, partial: bool) -> tuple[Snapshot, list[str]]:
    """Returns the snapshot and notes. If it raises, nothing has changed."""
    if not run.has_ended and run.belongs_to_another():
        # Its child empties each snapshot that it has done with, and reading is by mapping.
        with tempfile.TemporaryDirectory() as folder:
            copy = Run(Path(folder, run.name))
            with contextlib.suppress(OSError):  # a snapshot that was not copied whole fails its checksum
                shutil.copytree(run.folder, copy.folder)
            return _restore(site, copy, None, partial)
    return _restore(site, run, undo, partial)


def _restore(site: Site, run: Run, undo: Undo | None, partial: bool) -> tuple[Snapshot, list[str]]:
    snapshots, notes = usable_snapshots(run)
    problem = ""
    for snapshot in snapshots:
        try:
            with Interrupts().held(), Transaction(site, partial=partial) as transaction:
                if undo:
                    transaction.apply(undo.changes)
                changes = read_snapshot(site, snapshot.folder, partial=partial)
                transaction.apply(changes)
        except NotApplied as error:
            raise GuardError(f"{error} `%guard restore {run.name} --partial` restores all else.") from None
        except GuardError:
            raise
        except Exception as error:
            problem = problem or describe(error)
            continue
        notes += [f"A newer snapshot could not be read ({problem})."] if problem else []
        notes += [*changes.notes, *(f"A snapshot cannot hold `{name}`." for name in changes.extra["lost"])]
        return snapshot, notes
    raise GuardError(f"The snapshot of run {run.name} cannot be read ({problem}). Nothing was changed.")
