"""Notebook process: find the snapshot to restore or to resume from, and restore it."""

from __future__ import annotations

import difflib
from dataclasses import dataclass
from typing import Any

from colabguard.model.errors import GuardError, describe
from colabguard.rundir.runs import Run
from colabguard.rundir.snapshots import Snapshot, read_snapshots
from colabguard.supervisor.interrupts import Interrupts
from colabguard.transfer.changes import Changes
from colabguard.transfer.site import Site
from colabguard.transfer.snapshot import PYTHON, read_snapshot

_LIKENESS = 0.6  # of a cell to its edited self


@dataclass
class Undo:
    """Takes back a cell that raised. A snapshot holds only what had changed when it was taken."""

    run: Run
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


def usable_snapshots(run: Run) -> list[Snapshot]:
    """Newest first. Raises if there is none."""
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
        why = problems[0] if problems else "none was taken (`--snapshot-every N` takes them sooner)"
        raise GuardError(f"Run {run.name} has no snapshot to use: {why}.")
    return usable


def to_resume(runs: list[Run], source: str) -> tuple[Run, Snapshot]:
    def is_this_cell(run: Run) -> bool:
        return (
            difflib.SequenceMatcher(None, run.info.source.split(), source.split(), False).ratio() > _LIKENESS
        )

    run = next(filter(is_this_cell, runs), None)
    if run is None:
        raise GuardError(
            "Cannot resume: there is no earlier run of this cell. Run it without --resume to start it."
        )
    if run.has_ended and run.report().kind == "ok":
        raise GuardError(
            "Cannot resume: the last run of this cell finished. Run it without --resume to start again."
        )
    run = with_snapshots(run)
    snapshot = next((snapshot for snapshot in usable_snapshots(run) if snapshot.info.resumable), None)
    if snapshot is None:
        raise GuardError(
            "Cannot resume: the training loop is inside a function or a library, or draws from an iterator "
            "begun elsewhere, so it cannot be re-entered. `%guard restore` puts the snapshot into your "
            "variables, and you can carry on from there."
        )
    return run, snapshot


def restore(site: Site, run: Run, undo: Undo | None) -> tuple[Snapshot, list[str]]:
    """Returns the snapshot and notes. If it raises, nothing has changed."""
    problem = ""
    for snapshot in usable_snapshots(run):
        try:
            changes = read_snapshot(site, snapshot.folder)
        except GuardError:
            raise
        except Exception as error:
            problem = problem or describe(error)
            continue
        with Interrupts().held():
            if undo and undo.run == run:
                undo.changes.apply(site)
                changes = read_snapshot(site, snapshot.folder)
            changes.apply(site)
        lost = [f"A snapshot cannot hold `{name}`." for name in changes.extra["lost"]]
        skipped = [f"A newer snapshot could not be read ({problem})."] if problem else []
        return snapshot, skipped + changes.notes + lost
    raise GuardError(f"The snapshot of run {run.name} cannot be read ({problem}). Nothing was changed.")
