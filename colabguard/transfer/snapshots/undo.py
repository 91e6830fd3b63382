"""Child process: take back what a cell changed after its last snapshot, and before it raised.

A snapshot holds only the groups that had changed when it was taken. The others come from the checkpoint
of before the cell.
"""

from __future__ import annotations

import contextlib
from pathlib import Path

import xxhash

from colabguard.log import OptionalFeature
from colabguard.model.checkpoint import Group, Manifest, size_of
from colabguard.model.units import GIB, listed
from colabguard.rundir.checkpoints import Checkpoints
from colabguard.rundir.snapshots import amend, read_info, read_snapshots
from colabguard.transfer.changes import Changes
from colabguard.transfer.checkpoint.loading import GroupLoader
from colabguard.transfer.checkpoint.tracking import Tracker
from colabguard.transfer.namespace import Namespace
from colabguard.transfer.snapshots.group_writer import GroupSnapshotter

_LARGEST = GIB  # a larger one would be loaded beside the one in use


class Undo:
    """Made once the checkpoint after the cell has been taken."""

    def __init__(
        self, before: Manifest, snapshotter: GroupSnapshotter, tracker: Tracker, namespace: Namespace
    ) -> None:
        self.serial, self._tracker, self._namespace = before.serial, tracker, namespace
        saved, scope = snapshotter.in_every_snapshot or set(), namespace.globals
        self._before, self._buffer_holders = before.groups, snapshotter.buffer_holders
        self._values = {
            name: (value, scope[name])
            for name, value in snapshotter.plain_values.items()
            if name not in saved and scope.get(name, value) is not value
        }
        self._groups = [
            (group, keys)
            for group in before.groups
            if saved.isdisjoint(group.names)
            and snapshotter.plain_values.keys().isdisjoint(group.names)
            and (keys := self._keys(group)) != {group.key}
        ]

    def _keys(self, group: Group) -> set[str]:
        return {tracked.key if (tracked := self._tracker.groups.get(name)) else "" for name in group.names}

    def record_in(self, folder: Path) -> None:
        """In the run's snapshots, so that a later child can at least name these variables."""
        before = {name: _key_of(old) for name, (old, _) in self._values.items()}
        before |= {
            name: group.key for group, _ in self._groups for name in group.names if name.isidentifier()
        }
        with contextlib.suppress(OSError):
            for snapshot in read_snapshots(folder)[0] if before else ():
                amend(snapshot, changed_later=before)

    def changes(self, checkpoints: Checkpoints, needed: set[str]) -> Changes:
        """Without the variables that later cells have changed.

        `needed` are the buffers that a snapshot lacks.
        """
        scope, loader = self._namespace.globals, GroupLoader(self._namespace, checkpoints)
        bound = {name: old for name, (old, left) in self._values.items() if scope.get(name) is left}
        gone = needed.difference(*(group.large_buffers for group in self._tracker.groups.values()))
        groups = [
            group for group, keys in self._groups if self._keys(group) == keys and size_of([group]) < _LARGEST
        ]
        holders = set(map(self._buffer_holders.get, gone))
        groups += [
            group for group in self._before if group not in groups and not holders.isdisjoint(group.names)
        ]
        for group in (group for group in groups if not group.lost):
            with OptionalFeature(f"`{group.names[0]}` is as the cell left it, not as it was at the snapshot"):
                bound |= {name: value for name, (place, value) in loader.read(group).items() if place == name}
        return Changes(bound)


def notes_on_later_changes(
    snapshot: Path, undone: Changes, tracker: Tracker, namespace: Namespace
) -> list[str]:
    """Of the variables that are neither taken back, nor as they were before the cell."""
    names = []
    for name, before in read_info(snapshot).changed_later.items():
        if name not in undone.bound and (group := tracker.groups.get(name)):
            now = _key_of(namespace.globals.get(name)) if group.is_pool else group.key
            names += [f"`{name}`"] if now != before else []
    if not names:
        return []
    return [
        f"Not put back to the snapshot's step: {listed(names)}. "
        "The cell had changed that after the snapshot, "
        "before it raised. Run the cell that makes it again."
    ]


def _key_of(plain_value: object) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(plain_value).encode())
