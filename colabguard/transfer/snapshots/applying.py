"""Apply a snapshot to the variables. Resume, restore and export all do it here, in both modes."""

from __future__ import annotations

from pathlib import Path

from colabguard.transfer.changes import Changes, Transaction
from colabguard.transfer.namespace import Namespace
from colabguard.transfer.offload import Offload
from colabguard.transfer.snapshots.format import LoadedSnapshot
from colabguard.transfer.snapshots.reading import read_snapshot
from colabguard.transfer.snapshots.undo import Undo


def apply_snapshot(
    namespace: Namespace,
    folder: Path,
    undo: Undo,
    offload: Offload,
    transaction: Transaction | None,
    *,
    partial: bool = False,
) -> LoadedSnapshot:
    """Take back what the run did after the snapshot, then put the snapshot into the variables.

    The undo goes first, because the snapshot's anchors lead over the objects as they were before.
    Copies that are thrown away on failure need no transaction. The caller must refill the offload.
    With `partial`, a part that the snapshot needs and that does not exist here gets a placeholder.
    """

    def apply(changes: Changes) -> None:
        if transaction:
            transaction.apply(changes)
        else:
            changes.apply(namespace)

    undone = undo.changes(namespace, folder)
    apply(undone)
    snapshot = read_snapshot(namespace, folder, offload, partial=partial)
    apply(snapshot.changes)
    snapshot.undone = {name for name in undone.bound if isinstance(name, str)}
    return snapshot


def restore_snapshot(namespace: Namespace, folder: Path, undo: Undo, *, partial: bool) -> LoadedSnapshot:
    """Apply a snapshot for good. If this raises, nothing has changed."""
    offload = Offload(namespace)
    try:
        with Transaction(namespace, partial=partial) as transaction:
            snapshot = apply_snapshot(namespace, folder, undo, offload, transaction, partial=partial)
        del transaction  # it holds what has been replaced
    finally:
        notes = offload.refill()
    snapshot.notes.extend(notes)
    snapshot.notes.extend(f"A snapshot cannot hold `{name}`." for name in snapshot.lost)
    return snapshot
