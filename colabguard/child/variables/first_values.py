"""Child process: give each cell of a rebuild the values that it read when it first ran."""

from __future__ import annotations

import pickle
from typing import Any

from colabguard.code.cells import analyse
from colabguard.model.checkpoint import Input, PastCell
from colabguard.model.errors import GuardError
from colabguard.model.units import listed
from colabguard.rundir.checkpoints import Checkpoints
from colabguard.transfer import process_settings
from colabguard.transfer.buffers.store import Digests
from colabguard.transfer.checkpoint.group_files import is_intact
from colabguard.transfer.checkpoint.grouping import pool_of
from colabguard.transfer.checkpoint.inputs import PROCESS, UNKNOWN, key_of_left_out
from colabguard.transfer.checkpoint.loading import GroupLoader
from colabguard.transfer.checkpoint.pickles import Entry
from colabguard.transfer.checkpoint.saving import Checkpointer
from colabguard.transfer.graph import locations
from colabguard.transfer.namespace import Namespace
from colabguard.transfer.receive import CODE


class FirstValues:
    """The inputs of some cells: the present variables where those are unchanged, and else earlier copies."""

    def __init__(
        self,
        namespace: Namespace,
        checkpointer: Checkpointer,
        checkpoints: Checkpoints,
        cells: list[PastCell],
        targets: set[str],
    ) -> None:
        """Plan the inputs of each cell, and raise GuardError if one is gone.

        `targets` are the variables that the cells hand on to each other.
        """
        self._namespace = namespace
        self._checkpointer = checkpointer
        self._checkpoints = checkpoints
        self._now = checkpointer.tracker.entries()
        self._digests = Digests()
        self._plans: list[list[tuple[Input, list[str], bool]]] = []  # what to bind, and is it unchanged
        handed_on: set[str] = set()
        for cell in cells:
            wanted = [(each, sorted(set(each.read) - handed_on)) for each in self._inputs_of(cell)]
            self._plans.append([(each, names, self._is_unchanged(each)) for each, names in wanted if names])
            self._refuse_if_gone(cell, self._plans[-1])
            handed_on |= targets & analyse(cell.python).assigns

    def _inputs_of(self, cell: PastCell) -> list[Input]:
        if (inputs := self._checkpointer.inputs.of(cell)) is not None:
            return inputs
        # Its checkpoint has no record of them. Modules and functions are seldom replaced, but data is.
        read = self._checkpointer.tracker.read_by(cell.python) & self._now.keys()
        data = [name for name in read if not issubclass(type(self._now[name][1]), CODE)]
        return [Input(data, [], UNKNOWN)]

    def _is_unchanged(self, each: Input) -> bool:
        if not each.names:
            return each.key == key_of_left_out(each.read[0], self._checkpointer.lost.values())
        if not self._now.keys() >= set(each.names):
            return False
        group = self._checkpointer.tracker.groups.get(each.names[0])
        if group and group.names == each.names:
            return group.key == each.key
        # Another variable may only have joined the group since.
        return self._checkpointer.tracker.pickle(each.names, self._now).key(self._digests) == each.key

    def _refuse_if_gone(self, cell: PastCell, plan: list[tuple[Input, list[str], bool]]) -> None:
        gone = [
            f"`{name}`"
            for each, names, is_unchanged in plan
            if not (is_unchanged or (each.kept and is_intact(self._checkpoints, each.kept)))
            for name in names
            if name != PROCESS
        ]
        if gone:
            raise GuardError(
                f"Cell [{cell.number}] read {listed(gone)}, which may have changed since, "
                "and no copy of that was kept."
            )

    def bind(self, index: int) -> list[str]:
        """Bind the inputs of one cell, and return the names whose values differ from the present ones."""
        differing = []
        for each, names, is_unchanged in self._plans[index]:
            if names == [PROCESS]:
                self._apply_settings(each)
                continue
            entries = self._now if is_unchanged else self._read(each)
            for name in names:
                locations.write(self._namespace, *entries[name])
                if not (is_unchanged or _is_same_plain_value(entries[name], self._now.get(name))):
                    differing.append(name)
        return differing

    def _read(self, each: Input) -> dict[str, Entry]:
        assert each.kept is not None
        return GroupLoader(self._namespace, self._checkpoints).read(each.kept)

    def _apply_settings(self, each: Input) -> None:
        """Put back the working folder, the environment and the random state."""
        if not (each.kept and is_intact(self._checkpoints, each.kept)):
            return
        saved = self._read(each)[PROCESS][1]
        generators = process_settings.in_use(process_settings.GENERATORS).keys() & saved["settings"].keys()
        values: dict[str, Any] = {name: pickle.loads(saved["settings"][name]) for name in generators}
        values["environment"] = {
            name: text for name, text in saved["environment"].items() if type(text) is str
        }
        values["process"] = {key: text for key, text in saved["process"].items() if type(text) is str}
        process_settings.apply(values, (*process_settings.EARLY, *process_settings.GENERATORS))


def _is_same_plain_value(first: Entry, now: Entry | None) -> bool:
    is_plain = now is not None and pool_of(first[1]) is not None and type(first[1]) is type(now[1])
    return bool(is_plain and now and first[1] == now[1])
