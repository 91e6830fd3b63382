"""Notebook process: learn from each cell, guarded or plain, what later guarded cells will need."""

from __future__ import annotations

import dataclasses
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass

from IPython.core.inputtransformer2 import TransformerManager

from colabguard.code.cell_log import CellLog, CellRecord
from colabguard.code.cells import analyse
from colabguard.code.origins import is_local
from colabguard.supervisor.history.secrets import NotebookSecrets
from colabguard.supervisor.process.pool import ChildPool
from colabguard.supervisor.variables.switch import VariablesSwitch


@dataclass
class CellObserver:
    """Tells the parts of the supervisor of the code that has run."""

    variables: VariablesSwitch
    children: ChildPool
    secrets: NotebookSecrets
    cells: CellLog

    def note_plain_cell(self, python: str, number: int) -> None:
        """Note a cell that has run in this process. One that is still running is noted again later."""
        self._note_code(python)
        records = self._records(python, number, has_finished=True)
        if not self.cells.ends_with(records[-1]):
            for record in records:
                self.cells.add(record)

    def note_guarded_cell(
        self,
        python: str,
        number: int,
        *,
        has_finished: bool,
        run_started: float | None,
        results: Iterable[str],
    ) -> None:
        """Note a cell that has run in the child. Without `run_started`, it counts as a plain one."""
        self._note_code(python)
        for record in self._records(python, number, has_finished=has_finished):
            self.cells.add(dataclasses.replace(record, run_started=run_started, results=sorted(results)))

    def _note_code(self, python: str) -> None:
        """Note what holds however a cell ended: the child must share the effects of its imports."""
        self.secrets.note_code(python)
        self.variables.current.note_code(python)
        for name in analyse(python).imports:
            if name in sys.modules and not is_local(sys.modules[name]):
                self.children.imports[name] = None

    def _records(self, python: str, number: int, *, has_finished: bool) -> list[CellRecord]:
        """Return the record of a cell, after those of any code under its `%%time` or `%%capture`."""
        records = []
        for body in analyse(python).bodies_of("time", "capture"):
            records += self._records(
                TransformerManager().transform_cell(body), number, has_finished=has_finished
            )
        return [*records, CellRecord.of(python, number, time.time(), has_finished=has_finished)]
