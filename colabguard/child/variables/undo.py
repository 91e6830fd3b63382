"""Child process: take back what a cell changed after its last snapshot, and before it raised.

A snapshot holds only the groups that had changed when it was taken. The others come from the checkpoint
of before the cell.
"""

from __future__ import annotations

from colabguard.log import OptionalFeature
from colabguard.model.checkpoint import Group, Manifest, size_of
from colabguard.model.units import MIB
from colabguard.rundir.checkpoints import Checkpoints
from colabguard.transfer.changes import Changes
from colabguard.transfer.checkpoint.loading import GroupLoader
from colabguard.transfer.checkpoint.snapshots import GroupSnapshotter
from colabguard.transfer.checkpoint.tracking import Tracker
from colabguard.transfer.namespace import Namespace

_LARGEST = 64 * MIB  # a larger one would be loaded beside the one in use


class Undo:
    """Made once the checkpoint after the cell has been taken."""

    def __init__(
        self, before: Manifest, snapshotter: GroupSnapshotter, tracker: Tracker, namespace: Namespace
    ) -> None:
        self.serial, self._tracker, self._namespace = before.serial, tracker, namespace
        saved, scope = snapshotter.in_every_snapshot or set(), namespace.globals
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
            and size_of([group]) < _LARGEST
            and (keys := self._keys(group)) != {group.key}
        ]

    def _keys(self, group: Group) -> set[str]:
        return {tracked.key if (tracked := self._tracker.groups.get(name)) else "" for name in group.names}

    def changes(self, checkpoints: Checkpoints) -> Changes:
        """Without the variables that later cells have changed."""
        scope, loader = self._namespace.globals, GroupLoader(self._namespace, checkpoints)
        bound = {name: old for name, (old, left) in self._values.items() if scope.get(name) is left}
        for group, keys in self._groups:
            if self._keys(group) == keys and not group.lost:
                with OptionalFeature(
                    f"`{group.names[0]}` is as the cell left it, not as it was at the snapshot"
                ):
                    bound |= {
                        name: value for name, (place, value) in loader.read(group).items() if place == name
                    }
        return Changes(bound)
