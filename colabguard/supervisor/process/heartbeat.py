"""Notebook process: save what a child is doing now and then, in case the whole machine is lost."""

from __future__ import annotations

import time
from concurrent import futures

from colabguard.rundir.childdir import ChildDir
from colabguard.rundir.folders import save_last_seen
from colabguard.rundir.runs import HEARTBEAT
from colabguard.supervisor.slow_disks import in_background

_FIRST_AFTER, _LAST_WAIT = 1.0, 0.5


class Heartbeat:
    """Copies a child's ring and scoreboard to its run's folder, which may lie on a slow Drive."""

    def __init__(self, folder: ChildDir) -> None:
        self._folder = str(folder.path)
        self._next = time.monotonic() + _FIRST_AFTER
        self._saving: futures.Future[None] | None = None

    def beat_if_due(self) -> None:
        if time.monotonic() >= self._next and (self._saving is None or self._saving.done()):
            self._next = time.monotonic() + HEARTBEAT
            self._saving = in_background(lambda: save_last_seen(self._folder))

    def finish(self) -> None:
        """Before the report is stored, which replaces the copy."""
        if self._saving:
            futures.wait([self._saving], _LAST_WAIT)
