"""Decide whose a stored run or checkpoint is. These are pure functions of what was stored.

A front end may give the notebook's name. Without one, all that survives a restart is the working
folder, which every Colab notebook shares, and the set-up cells, which the user runs again. So a run
records which cells made each variable, and a checkpoint records the first cells of its kernel.
"""

from __future__ import annotations

import enum
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from colabguard.rundir.runs import Owner

T = TypeVar("T")

_SHARED_CELLS = 0.8  # the share of its first cells that another kernel of the same notebook has run too


class Ownership(enum.IntEnum):
    """How sure it is that something stored is a given notebook's."""

    OTHER = 0  # it has another name, or another folder
    DOUBTFUL = 1  # only the folder is the same
    SIMILAR = 2  # the set-up cells are alike, but it has not had all that the notebook has
    POSSIBLE = 3  # nothing speaks against it, but the set-up cells that would prove it have not run yet
    LIKELY = 4  # the same set-up cells made the variables
    CERTAIN = 5  # it has the same kernel, or the same name


@dataclass(frozen=True)
class Provenance:
    """What is known of a notebook: of the one that is running, or of one that has stored something."""

    kernel: Owner
    name: str  # empty if the front end gave none
    folder: str
    made_by: Mapping[str, str] | None = None  # of a run: for each variable, a checksum of its makers
    uses: frozenset[str] = frozenset()  # of a run: the variables that its cell works on
    first_cells: frozenset[str] | None = None  # of a checkpoint: their checksums

    @property
    def is_checkpoint(self) -> bool:
        return self.made_by is None and self.first_cells is not None


def ownership(stored: Provenance, notebook: Provenance) -> Ownership:
    """Return how sure it is that something was stored by this notebook."""
    if stored.kernel == notebook.kernel:
        return Ownership.CERTAIN
    if stored.name and notebook.name:
        same_file = os.path.join(stored.folder, stored.name) == os.path.join(notebook.folder, notebook.name)
        return Ownership.CERTAIN if same_file else Ownership.OTHER
    if stored.folder != notebook.folder:
        return Ownership.OTHER
    if stored.made_by is not None and notebook.made_by is not None:
        return _by_variables(stored.made_by, stored.uses, notebook.made_by)
    if stored.first_cells is not None and notebook.first_cells is not None:
        return _by_first_cells(stored.first_cells, notebook.first_cells)
    return Ownership.DOUBTFUL


def _by_variables(theirs: Mapping[str, str], used: frozenset[str], ours: Mapping[str, str]) -> Ownership:
    shared = ours.keys() & theirs.keys()
    only_ours = ours.keys() - shared
    only_theirs = theirs.keys() - shared
    if _conflict(ours, theirs):
        return Ownership.DOUBTFUL
    # Either kernel may have run a few more cells, as long as the run's cell does not depend on them.
    if len(shared) > len(only_ours) and used.isdisjoint(only_ours | only_theirs):
        return Ownership.LIKELY
    return Ownership.SIMILAR if only_ours else Ownership.POSSIBLE


def _by_first_cells(theirs: frozenset[str], ours: frozenset[str]) -> Ownership:
    if ours <= theirs:
        return Ownership.POSSIBLE
    is_similar = len(ours & theirs) >= _SHARED_CELLS * min(len(ours), len(theirs))
    return Ownership.SIMILAR if is_similar else Ownership.DOUBTFUL


def is_same_notebook(first: Provenance, second: Provenance) -> bool:
    """Return whether two stored things seem to come from one notebook."""
    return ownership(first, second) >= Ownership.SIMILAR


def sort_by_owner(
    stored: Mapping[T, Provenance], notebook: Provenance, *, shares_folder: bool
) -> tuple[list[T], list[T]]:
    """Return the things that are this notebook's, and those that may be. Each list keeps its order.

    `shares_folder` says that all notebooks have this working folder, as on Colab.
    """
    levels = {key: ownership(provenance, notebook) for key, provenance in stored.items()}
    unproved = [stored[key] for key, level in levels.items() if Ownership.OTHER < level < Ownership.LIKELY]
    if any(each.is_checkpoint for each in unproved):
        is_unrivalled = _only_one_notebook_began_so(unproved, notebook, shares_folder)
    else:
        is_unrivalled = _only_one_notebook_ran(unproved, shares_folder)
    least = Ownership.POSSIBLE if is_unrivalled else Ownership.LIKELY
    own = [key for key, level in levels.items() if level >= least]
    unsure = [key for key, level in levels.items() if Ownership.OTHER < level < least]
    return own, unsure


def _only_one_notebook_ran(runs: list[Provenance], shares_folder: bool) -> bool:
    """Return whether the folder alone identifies these runs, as no other notebook has worked in it."""
    return not shares_folder and all(
        run.made_by is not None and not _conflict(run.made_by, runs[0].made_by or {}) for run in runs
    )


def _only_one_notebook_began_so(
    checkpoints: list[Provenance], notebook: Provenance, shares_folder: bool
) -> bool:
    """Return whether the cells that have run so far identify these checkpoints.

    A checkpoint is wanted before the set-up cells have run again, so the first of them must do as proof.
    """
    has_proof = bool(notebook.first_cells) or not shares_folder
    fitting = [each for each in checkpoints if ownership(each, notebook) is Ownership.POSSIBLE]
    return has_proof and all(is_same_notebook(each, fitting[0]) for each in fitting)


def _conflict(first: Mapping[str, str], second: Mapping[str, str]) -> bool:
    """Return whether different cells made a variable that both have."""
    return any(first[name] != second[name] for name in first.keys() & second.keys())
