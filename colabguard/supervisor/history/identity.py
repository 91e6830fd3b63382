"""Notebook process: tell this notebook's earlier runs from those of other notebooks.

A front end may give the notebook's name. Without one, all that survives a restart is the working
folder, which every Colab notebook shares, and the set-up cells, which the user runs again. So a run
records which cells made each variable, and is recognised when the same cells have made them here.
"""

from __future__ import annotations

import ast
import os
import re
import time
import zlib
from collections.abc import Callable, Container, Iterator
from typing import Literal, TypeVar

from IPython.core.inputtransformer2 import TransformerManager

from colabguard.code.names import changed_by, loop_temporaries, needs_of, parse
from colabguard.rundir.checkpoints import Origin
from colabguard.rundir.runs import Run, RunInfo, this_notebook
from colabguard.transfer.namespace import Namespace

T = TypeVar("T")
# "so far": nothing speaks against it, but the set-up cells that would prove it have not run yet.
Match = Literal["yes", "so far", "unsure", "no"]

_SHARED_FOLDERS = ("/content", "/kaggle/working")
_MOST_CELLS, _SAME_NOTEBOOK = 200, 0.8  # the share of its cells that another kernel of a notebook has run too
_OUR_MAGICS = re.compile(r"get_ipython\(\)\.run_line_magic\('(guard|config|(re)?load_ext)'")


def _checksum(text: str) -> str:
    return f"{zlib.crc32(os.fsencode(text)):08x}"


def _checksum_of_cell(tree: ast.Module) -> str:
    return _checksum("\n".join(text for text in map(ast.unparse, tree.body) if not _OUR_MAGICS.match(text)))


def _checksum_of_cells(cells: set[str]) -> str:
    return _checksum(" ".join(sorted(cells)))


class NotebookIdentity:
    """What is known of the notebook that this kernel serves."""

    def __init__(self, namespace: Namespace, *, is_hosted: bool) -> None:
        self._namespace, self.folder = namespace, os.getcwd()
        self.names: Callable[[], Container[str]] = lambda: namespace.globals  # of the variables that exist
        self.cells: dict[str, None] = {}  # checksums of the first cells that made variables
        self._name = ""
        self._shares_folder = is_hosted or self.folder in _SHARED_FOLDERS
        self._made_by: dict[str, set[str]] = {}  # for each variable, checksums of cells
        self._set_at: dict[tuple[str, str], float] = {}  # by a variable and such a cell

    @property
    def name(self) -> str:
        """As Jupyter or VS Code gives it, else empty.

        VS Code's is a variable, which may move to the child.
        """
        given = os.environ.get("JPY_SESSION_NAME") or self._namespace.globals.get("__vsc_ipynb_file__")
        self._name = str(given or self._name)
        return self._name

    def note_cell(self, python: str) -> set[str]:
        """After a cell has run. Returns the variables that it has made anew."""
        tree = parse(python)
        for inner in _timed_code(tree):
            self.note_cell(inner)
        if not (names := changed_by(tree) - loop_temporaries(tree)):
            return set()
        cell, read = _checksum_of_cell(tree), needs_of(python).required
        if len(self.cells) < _MOST_CELLS:
            self.cells[cell] = None
        for name in names:  # after `model = model.to(device)`, the cell that built it still counts
            self._made_by[name] = {cell, *self._made_by.get(name, ())} if name in read else {cell}
            self._set_at[name, cell] = time.time()
        return names - read

    def assigned_since(self, run: RunInfo) -> set[str]:
        """The variables that other cells have set since a run. Empty if only the same cells ran again."""
        own = _checksum_of_cell(parse(TransformerManager().transform_cell(run.source)))
        is_as_then = (  # whether or not the run's own cell had run before
            run.made_by[name] in (_checksum_of_cells(cells | {own}), _checksum_of_cells(cells - {own}))
            for name, cells in self._made_by.items()
            if run.made_by and name in run.made_by and cells != {own}
        )
        if all(is_as_then):
            return set()
        return {name for (name, cell), when in self._set_at.items() if when > run.started and cell != own}

    def new_run(self, cell: int, source: str, uses: set[str], resumed: Run | None) -> RunInfo:
        return RunInfo(
            this_notebook(), time.time(), _checksum(self.name or self.folder), cell, source,
            resumed.name if resumed else None, self.name, self.folder, self._variables(), sorted(uses),
        )  # fmt: skip

    def sort(self, runs: list[Run]) -> tuple[list[Run], list[Run]]:
        """The runs that are this notebook's, and those that may be. Each list keeps its order."""
        variables = self._variables()
        matches = {run: self._match(run.info, variables) for run in runs}
        # The folder alone will do if only one notebook has ever worked in it.
        nameless = [run.info.made_by for run, match in matches.items() if match in ("so far", "unsure")]
        alone = not self._shares_folder and all(
            made_by is not None and not any(_conflicts(made_by, nameless[0] or {})) for made_by in nameless
        )
        accepted = ("yes", "so far") if alone else ("yes",)
        return (
            [run for run, match in matches.items() if match in accepted],
            [run for run, match in matches.items() if match not in (*accepted, "no")],
        )

    def origin(self) -> Origin:
        """For this kernel's checkpoints."""
        return Origin(this_notebook(), self.name, self.folder, list(self.cells))

    def sort_origins(self, origins: dict[T, Origin]) -> tuple[list[T], list[T]]:
        """As `sort` does, for checkpoints, newest first.

        Those must be known before any set-up cell has run.
        """
        named = [key for key, origin in origins.items() if self.name and origin.name]
        if own := [key for key in named if is_same_notebook(origins[key], self.origin())]:
            return own, []
        nearby = [key for key, origin in origins.items() if key not in named and origin.folder == self.folder]
        fitting = [key for key in nearby if self.cells.keys() <= set(origins[key].cells)]
        has_proof = bool(self.cells) or not self._shares_folder
        if has_proof and all(is_same_notebook(origins[key], origins[fitting[0]]) for key in fitting):
            return fitting, [key for key in nearby if key not in fitting]
        return [], nearby

    def _variables(self) -> dict[str, str]:
        made_by, names = self._made_by.items(), self.names()
        return {name: _checksum_of_cells(cells) for name, cells in made_by if name in names}

    def _match(self, run: RunInfo, ours: dict[str, str]) -> Match:
        if run.owner == this_notebook():
            return "yes"
        if self.name and run.name:
            same_place = os.path.join(self.folder, self.name) == os.path.join(run.folder, run.name)
            return "yes" if same_place else "no"
        if run.made_by is None:  # stored with nothing but a checksum of its name or its folder
            if self.name and run.notebook == _checksum(self.name):
                return "yes"
            return "unsure" if run.notebook == _checksum(self.folder) else "no"
        if run.folder != self.folder:
            return "no"
        theirs, used = run.made_by, set(run.uses or ())
        only_ours, only_theirs = ours.keys() - theirs.keys(), theirs.keys() - ours.keys()
        if any(_conflicts(ours, theirs)) or only_ours & used:
            return "unsure"
        # Either kernel may have run a few more cells, as long as the run's cell does not depend on them.
        if len(ours.keys() & theirs.keys()) > len(only_ours) and not only_theirs & used:
            return "yes"
        return "unsure" if only_ours else "so far"


def is_same_notebook(first: Origin, second: Origin) -> bool:
    if first.name and second.name:
        return os.path.join(first.folder, first.name) == os.path.join(second.folder, second.name)
    fewest, shared = min(len(first.cells), len(second.cells)), len(set(first.cells) & set(second.cells))
    return first.folder == second.folder and shared >= _SAME_NOTEBOOK * fewest


def _timed_code(tree: ast.Module) -> Iterator[str]:
    """The Python under `%%time` and `%%capture`, which IPython has turned into a string."""
    for node in tree.body:
        match node:
            case ast.Expr(
                ast.Call(
                    ast.Attribute(attr="run_cell_magic"),
                    [ast.Constant("time" | "capture"), _, ast.Constant(str(body))],
                )
            ):
                yield TransformerManager().transform_cell(body)


def _conflicts(first: dict[str, str], second: dict[str, str]) -> Iterator[str]:
    """The variables that different cells made."""
    return (name for name in first.keys() & second.keys() if first[name] != second[name])
