"""Notebook process: variables that live here. A cell gets copies, and its changes are patched back."""

from __future__ import annotations

import functools
import shutil
from collections.abc import Callable
from pathlib import Path

import cloudpickle

from colabguard.log import log
from colabguard.model.cell import Cell
from colabguard.model.commands import Copies
from colabguard.model.errors import CannotCross, describe
from colabguard.model.events import ResultsWritten
from colabguard.model.evidence import Evidence
from colabguard.model.findings import Runtime
from colabguard.rundir.folders import overflow_folder
from colabguard.rundir.runs import Run
from colabguard.rundir.snapshots import Snapshot
from colabguard.supervisor.history.recovery import Resumed
from colabguard.supervisor.listener import Listener
from colabguard.supervisor.process.machine import MachineMemory
from colabguard.supervisor.process.scratch import Scratch
from colabguard.supervisor.variables.interface import Checkout, Committed, Inputs, Variables
from colabguard.supervisor.variables.restore import Undo, restore_into
from colabguard.supervisor.variables.transit import in_transit
from colabguard.transfer.buffers.store import Store
from colabguard.transfer.changes import Changes, read_changes
from colabguard.transfer.namespace import Namespace
from colabguard.transfer.pickling.placeholder import live_tokens
from colabguard.transfer.send import SendPlan, Sent, send
from colabguard.transfer.snapshot import read_anchors
from colabguard.transfer.source.module_versions import ModuleVersions
from colabguard.transfer.source.names import (
    Needs,
    assigned_attributes,
    imports_in,
    needs_of,
    parse,
    variables_used,
)

_MOST_UNDOS = 4


class CopiedVariables(Variables):
    """The variables of `%%guarded`."""

    def __init__(self, namespace: Namespace, scratch: Scratch, machine: MachineMemory) -> None:
        self._namespace, self._scratch, self._machine = namespace, scratch, machine
        self._store, self._modules = Store(scratch.path / "store"), ModuleVersions()
        self._assignments: set[tuple[str, ...]] = set()  # `a.b = ...` anywhere in the notebook
        self._undos: dict[Run, Undo] = {}

    def note_code(self, python: str) -> None:
        self._assignments |= assigned_attributes(parse(python))
        if "import" in python or "reload" in python:
            self._modules.update()
        # One that is out of date would keep what the user has deleted alive.
        latest = list(self._undos.items())[-_MOST_UNDOS:]
        self._undos = {run: undo for run, undo in latest if undo.is_current(self._namespace)}

    def used_by(self, cell: Cell) -> set[str]:
        return variables_used(cell.program, self._namespace.globals)

    def prepare(
        self, cell: Cell, run: Run, resumed: Resumed | None, runtime: Runtime, listener: Listener
    ) -> Checkout:
        undo = self._undos.get(resumed.run) if resumed else None
        plan = SendPlan(
            _needs(cell, resumed),
            imports=imports_in(parse(cell.program)),
            assignments=self._assignments,
            extra=undo.changes if undo else None,
            free_memory=self._machine.room().free,
            first_device_use=not runtime.gpus,
            source=cell.python,
        )
        try:
            folder, changes = self._scratch.folder("in"), self._scratch.folder("out")
            with in_transit(listener, "send") as meter:
                sent = send(self._namespace, plan, folder, self._store, meter)
        except OSError as error:
            raise CannotCross(
                f"The variables could not be written ({describe(error)}). The cell did not run."
            ) from None
        copies = Copies(str(folder), str(changes), overflow_folder(str(self._scratch.path)), live_tokens())
        inputs = Inputs(
            copies, cloudpickle.dumps(sent.header), self._modules.update(), frozenset(sent.stored)
        )
        return _Copy(
            inputs, sent, self._namespace, self._modules, listener, functools.partial(self._keep_undo, run)
        )

    def _keep_undo(self, run: Run, undo: Undo) -> None:
        self._undos[run] = undo

    def restore(self, run: Run, *, partial: bool) -> tuple[Snapshot, list[str]]:
        return restore_into(self._namespace, run, self._undos.get(run), partial=partial)

    def tidy(self, keep: Inputs | None) -> None:
        scratch = self._scratch.path
        for path in (*scratch.glob("in-*"), *scratch.glob("out-*"), Path(overflow_folder(str(scratch)))):
            if not (keep and str(path) == keep.location.inputs):
                shutil.rmtree(path, ignore_errors=True)
        self._store.prune(self._store.current().union(keep.stored if keep else ()))


def _needs(cell: Cell, resumed: Resumed | None) -> Needs:
    needs = needs_of(cell.python)
    if cell.program != cell.python:
        inner = needs_of(cell.program)
        needs.required |= inner.required
        needs.optional |= inner.optional
    if resumed:
        links = (anchor.link for anchor in read_anchors(resumed.snapshot.folder))
        needs.optional |= {name for kind, name in links if kind == "global"}
    return needs


class _Copy(Checkout):
    def __init__(
        self,
        inputs: Inputs,
        sent: Sent,
        namespace: Namespace,
        modules: ModuleVersions,
        listener: Listener,
        keep_undo: Callable[[Undo], None],
    ) -> None:
        self.inputs, self.notes = inputs, sent.notes
        self._sent, self._namespace, self._modules = sent, namespace, modules
        self._listener, self._keep_undo = listener, keep_undo

    def while_child_loads(self) -> None:
        self._sent.index()

    def roll_back(self) -> None:
        self._sent.skip_what_the_child_wrote()

    def commit(self, written: ResultsWritten, evidence: Evidence, snapshots: list[Snapshot]) -> Committed:
        namespace, sent = self._namespace, self._sent
        changes = self._read(Path(written.folder))
        inverse = self._inverse(changes, snapshots) if evidence.raised and snapshots else None
        changes.apply(namespace)
        if inverse:
            names = sent.names & (namespace.globals.keys() - changes.bound.keys())
            self._keep_undo(Undo(inverse, {name: namespace.globals[name] for name in names}))

        bound = {name for name in changes.bound if isinstance(name, str)}
        changed = bound if evidence.good_steps else bound & sent.names
        if changes.patches:  # which variables lead to a patched object is not known
            changed |= sent.names
        notes = changes.notes_on_code(modules_were_edited=self._modules.any_edited()) + changes.notes
        error = changes.extra["error"]  # a placeholder, if it could not cross
        return Committed(
            changed,
            changes.extra["results"] or [],
            error if isinstance(error, BaseException) else None,
            notes,
        )

    def _read(self, folder: Path) -> Changes:
        try:
            with in_transit(self._listener, "return") as meter:
                return read_changes(self._namespace, self._sent, folder, meter)
        except Exception as error:
            log.exception("the results cannot be read")
            raise CannotCross(
                f"The cell ran, but its results could not be read here ({describe(error)}). "
                "Your variables are as they were before it."
            ) from None

    def _inverse(self, changes: Changes, snapshots: list[Snapshot]) -> Changes:
        """Memory that every snapshot holds need not be kept a second time."""
        covered = set.intersection(*(set(snapshot.info.memory) for snapshot in snapshots))
        return changes.inverse(self._namespace, {id(self._sent.object(number)) for number in covered})
