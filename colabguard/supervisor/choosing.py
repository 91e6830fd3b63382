"""Notebook process: which run is meant when the user names none.

The wrong run overwrites work. So only this notebook's runs are considered, and in doubt the
candidates are listed for the user to name one.
"""

from __future__ import annotations

import ast
import difflib
import re
from collections.abc import Sequence

from colabguard.model.errors import GuardError
from colabguard.rundir.runs import Run
from colabguard.supervisor.archive import Archive
from colabguard.supervisor.recovery import no_snapshot, with_snapshots
from colabguard.transfer.names import needs_of, parse

_FARTHEST_EDIT = 0.4  # the share of its words in which a cell may differ from its edited self
_CLEARLY_NEARER = 2  # times
_LISTED = 5


def to_report(archive: Archive) -> Run:
    own, unsure = archive.own_runs()
    if own:
        return own[0]
    raise _none_of_ours(archive, unsure, "%guard report")


def to_restore(archive: Archive) -> Run:
    """The latest failure that left a snapshot. A typo or a short healthy cell since does not hide it."""
    own, unsure = archive.own_runs()
    saved = [run for run in own if _has_snapshot(run)]
    if not saved:
        if own and not any(map(_has_snapshot, unsure)):
            raise no_snapshot(next((run for run in own if _got_going(run)), own[0]))
        raise _none_of_ours(archive, list(filter(_has_snapshot, unsure)), "%guard restore")
    run = next((run for run in saved if not _has_finished(run)), saved[0])
    check_not_outdated(archive, run)
    return run


def check_not_outdated(archive: Archive, run: Run) -> None:
    """Raises if restoring the run would overwrite what a later one has achieved."""
    for later in archive.own_runs()[0]:
        if later.info.started <= run.info.started or not _left_results(later):
            continue
        if later.info.resumed_from and _has_finished(later):
            what, saved = "That cell has since been resumed and has finished", with_snapshots(later)
        elif later.snapshots() or later.report().curves or _is_alike(later, run.info.source):
            what, saved = f"Cell [{later.info.cell}] has run since", run
        else:
            continue
        raise GuardError(
            f"{what}, and a snapshot would overwrite its results. Nothing was changed. "
            f"To go back all the same: `%guard restore {saved.name}`."
        )


def to_resume(archive: Archive, source: str) -> Run:
    """The last run of this very cell, else of the one that it is clearly an edit of."""
    own, unsure = archive.own_runs()
    distances = _similar_cells(archive, own, source)
    if not distances:
        if candidates := [run for run in unsure if _is_alike(run, source) and _has_snapshot(run)]:
            raise _none_of_ours(archive, candidates, "%%guarded --resume")
        raise GuardError(
            "Cannot resume: this notebook has no earlier run of this cell. Run it without --resume to "
            "start it, or name one of `%guard runs` with `--resume RUN`."
        )
    resumable = [run for run in distances if not _has_finished(run) and _has_snapshot(run)]
    if exact := [run for run, distance in distances.items() if not distance]:
        best, rivals = exact[0], []
    else:
        # A cell that finished before the last failure is not what the user has come back for.
        since = resumable[0].info.started if resumable else 0
        contenders = [run for run in distances if run in resumable or run.info.started > since]
        best, *others = sorted(contenders, key=distances.__getitem__)
        rivals = [run for run in others if distances[run] < _CLEARLY_NEARER * distances[best]]
    if not rivals and best in resumable and (exact or not _works_on_other_variables(best, source)):
        return best
    if rivals or best in resumable:
        problem = (
            "Cannot resume: this cell has not run as it is now, and it is not clear which run it continues."
        )
    elif _has_finished(best):
        problem = "Cannot resume: the last run of this cell finished. Run it without --resume to start again."
    else:
        problem = f"Cannot resume. {no_snapshot(best)}"
    nearest = sorted(resumable, key=distances.__getitem__)
    raise GuardError(problem + (f" You can name a run:{_commands(archive, nearest)}" if nearest else ""))


def _similar_cells(archive: Archive, runs: list[Run], source: str) -> dict[Run, float]:
    """The last run of each cell that is like this one, newest first, with the cell's distance from it.

    Runs are of one cell if they have the same text, or if one resumed the other.
    """
    distances: dict[Run, float] = {}
    successors: dict[str | None, Run] = {}  # by the text of a run, and by the name of one that it resumed
    for run in filter(_got_going, runs):
        text = archive.source_of(run)
        words = " ".join(_words(text))
        last = successors.get(run.name) or successors.get(words) or run
        for key in (words, run.info.resumed_from):
            successors.setdefault(key, last)
        if (distance := _distance(text, source)) < _FARTHEST_EDIT:
            distances[last] = min(distance, distances.get(last, distance))
    return distances


def _works_on_other_variables(run: Run, source: str) -> bool:
    """A cell that was copied, to train `model_b` in place of `model_a`, is no edit of the first."""
    loops = (node for node in parse(run.info.source).body if isinstance(node, ast.For | ast.While | ast.With))
    carried = set().union(*(needs_of(ast.unparse(loop)).required for loop in loops))
    saved = {name for snapshot in with_snapshots(run).snapshots() for name in snapshot.info.names}
    return bool((carried & saved) - set(re.findall(r"\w+", source)))


def _words(source: str) -> list[str]:
    """Without comments and layout."""
    return (ast.unparse(parse(source)) or source).split()


def _distance(first: str, second: str) -> float:
    return 1 - difflib.SequenceMatcher(None, _words(first), _words(second), autojunk=False).ratio()


def _is_alike(run: Run, source: str) -> bool:
    return _distance(run.info.source, source) < _FARTHEST_EDIT


def _has_snapshot(run: Run) -> bool:
    """A damaged one counts: the user must hear of it, and not be given an older run's."""
    return any(with_snapshots(run).snapshot_folder.glob("[0-9]*"))


def _has_finished(run: Run) -> bool:
    return run.outcome is not None and run.outcome.kind == "ok"


def _got_going(run: Run) -> bool:
    """A run that ended at a typo must not hide the one before it."""
    return run.outcome is None or run.outcome.good_steps > 0 or _has_finished(run) or _has_snapshot(run)


def _left_results(run: Run) -> bool:
    return run.outcome is not None and run.outcome.variables_kept and run.outcome.good_steps > 0


def _commands(archive: Archive, runs: Sequence[Run], command: str = "%%guarded --resume") -> str:
    return "".join(f"\n  {command} {run.name}\n      {archive.describe(run)}" for run in runs[:_LISTED])


def _none_of_ours(archive: Archive, unsure: list[Run], command: str) -> GuardError:
    if unsure:
        return GuardError(
            "It is not certain that these runs are this notebook's. Nothing was changed. Run the same "
            f"set-up cells as before, or name one:{_commands(archive, unsure, command)}"
        )
    return GuardError(
        f"This notebook has no runs in {archive.runs.folder}. "
        f"`%guard runs` lists those of all notebooks, and `{command} RUN` takes any of them."
    )
