"""Notebook process: where this kernel's checkpoints are written, and their copy in the folder of runs.

The child writes to a local disk. If the folder of runs is elsewhere, as on Drive, a thread copies them there.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import queue
import threading
import time
from pathlib import Path

from colabguard.log import BestEffort, log
from colabguard.model.checkpoint import Manifest, size_of
from colabguard.model.errors import GuardError, describe
from colabguard.model.units import MIB
from colabguard.rundir.checkpoints import CHECKPOINTS, Checkpoints, Origin
from colabguard.rundir.disk import is_on_drive, mount_advice, unmounted_drive
from colabguard.rundir.runs import new_name
from colabguard.supervisor.history.catalogue import Catalogue, prune_checkpoints
from colabguard.supervisor.history.retention import Limits
from colabguard.supervisor.process.scratch import Scratch
from colabguard.supervisor.waiting import unless_stalled

_BETWEEN_LOGS = 2.0  # seconds: writing the log after each of many quick cells would slow them by a fifth
_GROWTH = 1.1  # by which this kernel's checkpoint must grow before older ones are looked at again


class CheckpointStore:
    """The checkpoints of this kernel, and the room that they take from earlier ones."""

    def __init__(self, catalogue: Catalogue, scratch: Scratch) -> None:
        self._catalogue = catalogue
        folder = catalogue.folder
        name = new_name(time.time())
        self.local = Checkpoints(folder / CHECKPOINTS / name)
        try:
            if is_on_drive(folder):
                raise OSError
            unless_stalled(self.local.create)
        except OSError:  # the copying then says what is wrong
            self.local = Checkpoints(scratch.path / CHECKPOINTS / name)
            self.local.create()
        self._origin: Origin | None = None
        self._wanted: queue.SimpleQueue[tuple[Path, int, int]] = queue.SimpleQueue()
        self._notes: list[str] = []
        self._told: set[str] = set()
        self._made_room_at: tuple[Path, float] | None = None
        self._log_target: Checkpoints | None = None  # while the stored log of cells is out of date
        self._log_written = -math.inf
        threading.Thread(target=self._work, name="colabguard checkpoints", daemon=True).start()

    def note_origin(self) -> None:
        """Record whose checkpoints these are. Call it before a checkpoint is taken."""
        origin = self._catalogue.identity.origin()
        if origin != self._origin or not self.local.origin_file.exists():
            with contextlib.suppress(OSError):  # the checkpoint will fail too, and say why
                self.local.create()
                self.local.write_origin(origin)
                self._origin = origin

    def publish(self, size: int, disk_limit: int) -> None:
        """Have a new checkpoint copied to the folder of runs, and old ones pruned. This does not wait."""
        self._wanted.put((self._catalogue.folder, size, disk_limit))

    def take_notes(self) -> list[str]:
        return [self._notes.pop(0) for _ in range(len(self._notes))]

    def _work(self) -> None:
        while True:
            try:
                folder, size, disk_limit = self._wanted.get(
                    timeout=_BETWEEN_LOGS if self._log_target else None
                )
            except queue.Empty:
                self._write_log()
                continue
            if self._wanted.empty():
                try:
                    self._publish(folder, size, disk_limit)
                except Exception as error:
                    log.warning("a checkpoint could not be copied", exc_info=True)
                    self._tell_once(
                        f"Checkpoints are not reaching {folder}, so a lost runtime would cost them", error
                    )

    def _write_log(self) -> None:
        """Store the log of cells beside the checkpoint that was published last."""
        assert self._log_target is not None
        with BestEffort("storing the log of cells"):
            self._log_target.write_cells(self._catalogue.identity.cells.to_store())
        self._log_target = None
        self._log_written = time.monotonic()

    def _tell_once(self, problem: str, error: Exception) -> None:
        if problem not in self._told and self._wanted.empty():  # else its files may just have been replaced
            self._told.add(problem)
            self._notes.append(f"{problem} ({describe(error)}).")

    def _publish(self, folder: Path, size: int, disk_limit: int) -> None:
        if mount := unmounted_drive(folder):
            raise GuardError(mount_advice(mount))
        target = Checkpoints(folder / CHECKPOINTS / self.local.name)
        if target != self.local and (manifest := self.local.newest()):
            _copy(self.local, target, manifest, disk_limit)
        self._log_target = target
        if time.monotonic() > self._log_written + _BETWEEN_LOGS:
            self._write_log()
        last = self._made_room_at
        if last is None or last[0] != folder or size > last[1]:
            self._made_room_at = folder, _GROWTH * size + MIB
            self._notes += prune_checkpoints(folder, Limits(disk_limit))


def _copy(source: Checkpoints, target: Checkpoints, manifest: Manifest, disk_limit: int) -> None:
    """Copy a checkpoint to another folder. The previous one there stays whole until this one is."""
    target.create()
    previous = [older for older in itertools.islice(target.manifests(), 1) if older.serial != manifest.serial]
    has = {group.key for older in previous for group in older.all_groups}
    target.copy_groups(source, (group for group in manifest.all_groups if group.key not in has))
    target.write_origin(source.origin())
    target.commit(manifest)
    both_fit = size_of(part for kept in (manifest, *previous) for part in kept.parts) <= disk_limit
    if previous:
        target.keep_only([manifest, *previous] if both_fit else [manifest])
