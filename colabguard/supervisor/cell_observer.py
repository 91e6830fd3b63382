"""Notebook process: learn from each cell, guarded or plain, what later guarded cells will need."""

from __future__ import annotations

import contextlib
import sys
from dataclasses import dataclass

from colabguard.code.names import imports_in, parse
from colabguard.code.origins import is_local
from colabguard.supervisor.history.archive import Archive
from colabguard.supervisor.history.identity import NotebookIdentity
from colabguard.supervisor.history.secrets import NotebookSecrets
from colabguard.supervisor.process.pool import ChildPool
from colabguard.supervisor.variables.switch import VariablesSwitch


@dataclass
class CellObserver:
    """Tells the parts of the supervisor of the code that has run."""

    variables: VariablesSwitch
    children: ChildPool
    secrets: NotebookSecrets
    identity: NotebookIdentity
    archive: Archive

    def note_code(self, python: str) -> None:
        """After any cell, however it ended: the child must share the effects of its imports."""
        self.secrets.note_code(python)
        self.variables.current.note_code(python)
        for name in imports_in(parse(python)):
            if name in sys.modules and not is_local(sys.modules[name]):
                self.children.imports[name] = None

    def note_cell(self, python: str, *, guarded: bool) -> None:
        """After a cell has run to its end, or may have. What a plain one makes anew is no result of a run."""
        with contextlib.suppress(RecursionError):  # `ast.unparse` gives up sooner than the compiler
            made = self.identity.note_cell(python)
            if not guarded:
                self.archive.forget_results(made)
