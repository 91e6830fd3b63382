"""Decide what is deleted from the folder of runs. These are pure functions, which the catalogue obeys."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from colabguard.supervisor.history.ownership import Provenance, is_same_notebook

MOST_FAILED_RUNS = 100
MOST_FINISHED_RUNS = 50
MOST_CHECKPOINTS = 3  # of one notebook


@dataclass(frozen=True)
class StoredRun:
    """A run of this kernel, or of one that has ended."""

    folder: Path
    has_finished: bool
    snapshot_size: int


@dataclass(frozen=True)
class StoredCheckpoint:
    """The checkpoints of a kernel that has ended."""

    folder: Path
    provenance: Provenance
    size: int
    has_variables: bool


@dataclass(frozen=True)
class Limits:
    """How much may be kept."""

    disk_limit: int
    current_run: Path | None = None  # if it has failed, its snapshots stay whatever their size
    keeps_last_failure: bool = False  # so do those of the latest failure that has any


@dataclass(frozen=True)
class Deletion:
    """One thing that is to go."""

    folder: Path
    what: Literal["run", "snapshots", "checkpoint", "only checkpoint"]


def is_within_limits(snapshot_sizes: Sequence[int], disk_limit: int) -> bool:
    """Return whether no run need go, however each ended. That saves reading their reports."""
    return sum(snapshot_sizes) <= disk_limit and len(snapshot_sizes) <= MOST_FINISHED_RUNS


def to_delete(
    limits: Limits,
    runs: Sequence[StoredRun] = (),
    checkpoints: Sequence[StoredCheckpoint] = (),
    used: int = 0,
) -> list[Deletion]:
    """Return what must go of these runs and checkpoints, which are given newest first.

    The snapshots of runs are held against the limit by themselves. Checkpoints give way until all that
    is `used` in the folder fits.
    """
    return [
        *_snapshots_over_limit(runs, limits),
        *_surplus_runs(runs),
        *_checkpoints_over_limit(checkpoints, limits.disk_limit, used),
    ]


def _snapshots_over_limit(runs: Sequence[StoredRun], limits: Limits) -> Iterator[Deletion]:
    """Yield the oldest snapshots that do not fit. No finished run's displace a failure's."""
    failed = [run for run in runs if run.snapshot_size and not run.has_finished]
    finished = [run for run in runs if run.snapshot_size and run.has_finished]
    protected = [run for run in failed if run.folder == limits.current_run]
    if limits.keeps_last_failure:
        protected += failed[:1]
    kept = 0
    for run in (*failed, *finished):
        if kept + run.snapshot_size <= limits.disk_limit or run in protected:
            kept += run.snapshot_size
        else:
            yield Deletion(run.folder, "snapshots")


def _surplus_runs(runs: Sequence[StoredRun]) -> Iterator[Deletion]:
    """Yield the oldest runs. For half of the finished ones, having a snapshot counts for more than age."""
    failed = [run for run in runs if not run.has_finished]
    finished = [run for run in runs if run.has_finished]
    half = MOST_FINISHED_RUNS // 2
    older = sorted(finished[half:], key=lambda run: not run.snapshot_size)
    for run in (*failed[MOST_FAILED_RUNS:], *older[half:]):
        yield Deletion(run.folder, "run")


def _checkpoints_over_limit(
    checkpoints: Sequence[StoredCheckpoint], limit: int, used: int
) -> Iterator[Deletion]:
    """Yield the empty ones, then the oldest. A notebook's last goes only when nothing else is left."""
    useful = []
    for checkpoint in checkpoints:
        if checkpoint.has_variables:
            useful.append(checkpoint)
        else:
            used -= checkpoint.size
            yield Deletion(checkpoint.folder, "checkpoint")

    newer = {
        checkpoint.folder: sum(
            is_same_notebook(checkpoint.provenance, other.provenance) for other in useful[:at]
        )
        for at, checkpoint in enumerate(useful)
    }
    oldest_first = useful[::-1]
    for checkpoint in sorted(oldest_first, key=lambda each: not newer[each.folder]):
        if used > limit or newer[checkpoint.folder] >= MOST_CHECKPOINTS:
            used -= checkpoint.size
            yield Deletion(checkpoint.folder, "checkpoint" if newer[checkpoint.folder] else "only checkpoint")
