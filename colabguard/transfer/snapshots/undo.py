"""Take back what a cell changed after its last snapshot, and before it raised.

A cell that raises keeps its work, as a plain one does. A snapshot holds only what had changed when it
was taken, so anything that changed later must first go back to what it was before the cell.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from colabguard.log import OptionalFeature
from colabguard.model.checkpoint import Group, Manifest, size_of
from colabguard.model.units import GIB, listed
from colabguard.rundir.checkpoints import Checkpoints
from colabguard.rundir.snapshots import SnapshotInfo, amend, read_info, read_snapshots
from colabguard.transfer.adapters.memory import MemoryComponent
from colabguard.transfer.changes import Changes
from colabguard.transfer.checkpoint.loading import GroupLoader
from colabguard.transfer.checkpoint.tracking import Tracker
from colabguard.transfer.namespace import Namespace
from colabguard.transfer.pickling.components import Patch
from colabguard.transfer.send import Sent
from colabguard.transfer.snapshots.anchors import buffers_needed, read_anchors
from colabguard.transfer.snapshots.format import LoadedSnapshot
from colabguard.transfer.snapshots.group_writer import GroupWriter

_LARGEST_GROUP = GIB  # a larger one would be loaded beside the one in use


@dataclass
class Undo:
    """What takes back the end of a cell that raised. An empty one takes back nothing."""

    kept: Changes = field(default_factory=Changes)  # the earlier values, as far as they are in memory
    # The variables that it relies on, as the cell left them.
    left: dict[str, Any] = field(default_factory=dict)
    earlier_groups: EarlierGroups | None = None  # the other earlier values, if a checkpoint has them

    def is_current(self, namespace: Namespace) -> bool:
        """Return whether no later cell has bound one of the variables that it relies on."""
        return not self._rebound(namespace)

    def changes(self, namespace: Namespace, snapshot: Path) -> Changes:
        """Return what to apply before this snapshot. A variable that a later cell has changed is left out."""
        rebound = self._rebound(namespace)
        bound = {name: value for name, value in self.kept.bound.items() if name not in rebound}
        if self.earlier_groups:
            bound |= self.earlier_groups.load(namespace, buffers_needed(read_anchors(snapshot)))
        return dataclasses.replace(self.kept, bound=bound)

    def record_in(self, snapshots: Path) -> None:
        """Note in a run's snapshots what changed after them, so that a later child can at least name it."""
        before = {name: _key_of(value) for name, value in self.kept.bound.items()}
        if self.earlier_groups:
            before |= self.earlier_groups.keys_before()
        with contextlib.suppress(OSError):
            for snapshot in read_snapshots(snapshots)[0] if before else ():
                amend(snapshot, changed_later=before)

    def _rebound(self, namespace: Namespace) -> set[str]:
        return {name for name, value in self.left.items() if namespace.globals.get(name) is not value}


def undo_of_patches(
    namespace: Namespace, changes: Changes, sent: Sent, snapshots: list[SnapshotInfo]
) -> Undo:
    """Make the undo of a marked cell, just before its changes are applied to the notebook's variables.

    What every snapshot overwrites need not be kept a second time, and may not fit.
    """

    def in_all(numbers: Iterable[Iterable[int]]) -> set[int]:
        return {id(sent.object(number)) for number in set.intersection(*map(set, numbers))}

    memory = in_all(info.memory for info in snapshots)
    overwritten = {
        component: in_all(info.overwritten.get(component, ()) for info in snapshots)
        for component in snapshots[0].overwritten
    }

    def is_covered(patch: Patch) -> bool:
        if patch.content is None:  # it has nothing to take back, and would keep its object alive
            return True
        if isinstance(patch.component, MemoryComponent):
            return id(patch.target) in memory
        return id(patch.target) in overwritten.get(type(patch.component).__name__, ())

    covered_variables = set.intersection(*(set(info.names) for info in snapshots)) - sent.names
    untouched = (sent.names & namespace.globals.keys()) - {*changes.bound, *changes.deleted}
    return Undo(
        kept=changes.inverse(namespace, is_covered, covered_variables),
        left={name: namespace.globals[name] for name in untouched},
    )


def undo_of_groups(
    namespace: Namespace, writer: GroupWriter, before: Manifest, checkpoints: Checkpoints, tracker: Tracker
) -> Undo:
    """Make the undo of a cell under `%guard all`, once the checkpoint after it has been taken."""
    saved = writer.in_every_snapshot or set()
    earlier = {
        name: value
        for name, value in writer.plain_values.items()
        if name not in saved and namespace.globals.get(name, value) is not value
    }
    covered = saved | writer.plain_values.keys()
    return Undo(
        kept=Changes(earlier),
        left={name: namespace.globals[name] for name in earlier},
        earlier_groups=EarlierGroups(before, checkpoints, tracker, covered, writer.buffer_holders),
    )


class EarlierGroups:
    """The groups that a cell changed and its snapshots lack, in the checkpoint of before the cell."""

    def __init__(
        self,
        before: Manifest,
        checkpoints: Checkpoints,
        tracker: Tracker,
        covered: set[str],
        buffer_holders: dict[str, str],
    ) -> None:
        self.checkpoint = before
        self._checkpoints = checkpoints
        self._tracker = tracker
        self._buffer_holders = buffer_holders
        self._changed = [
            (group, keys_as_left)
            for group in before.groups
            if covered.isdisjoint(group.names) and (keys_as_left := self._present_keys(group)) != {group.key}
        ]

    def keys_before(self) -> dict[str, str]:
        """Return the key that the group of each changed variable had before the cell."""
        return {name: group.key for group, _ in self._changed for name in group.names if name.isidentifier()}

    def load(self, namespace: Namespace, needed_buffers: set[str]) -> dict[str, Any]:
        """Load the groups that are as the cell left them, and those with a buffer that a snapshot lacks."""
        groups = [
            group
            for group, keys_as_left in self._changed
            if self._present_keys(group) == keys_as_left and size_of([group]) < _LARGEST_GROUP
        ]
        gone = needed_buffers.difference(*(group.large_buffers for group in self._tracker.groups.values()))
        holders = set(map(self._buffer_holders.get, gone))
        groups += [
            group
            for group in self.checkpoint.groups
            if group not in groups and not holders.isdisjoint(group.names)
        ]

        loader = GroupLoader(namespace, self._checkpoints)
        variables: dict[str, Any] = {}
        for group in groups:
            if group.lost:
                continue
            with OptionalFeature(f"`{group.names[0]}` is as the cell left it, not as it was at the snapshot"):
                entries = loader.read(group)
                variables |= {name: value for name, (place, value) in entries.items() if place == name}
        return variables

    def _present_keys(self, group: Group) -> set[str]:
        return {tracked.key if (tracked := self._tracker.groups.get(name)) else "" for name in group.names}


def changed_since(snapshot: Path, namespace: Namespace, tracker: Tracker) -> list[str]:
    """Return the variables that its cell changed after a snapshot, and that are not as before that cell."""
    names = []
    for name, before in read_info(snapshot).changed_later.items():
        if group := tracker.groups.get(name):
            now = _key_of(namespace.globals.get(name)) if group.is_pool else group.key
            if now != before:
                names.append(name)
    return names


def note_on_later_changes(changed: list[str], snapshot: LoadedSnapshot) -> list[str]:
    """Tell the user which of the variables that `changed_since` gave were not taken back."""
    if not (names := [f"`{name}`" for name in changed if name not in snapshot.undone]):
        return []
    return [
        f"Not put back to the snapshot's step: {listed(names)}. "
        "The cell had changed that after the snapshot, before it raised. Run the cell that makes it again."
    ]


def _key_of(plain_value: object) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(plain_value).encode())
