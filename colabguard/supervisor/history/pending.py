"""Notebook process: a run that gets its folder only once it is needed."""

from __future__ import annotations

from collections.abc import Callable

from colabguard.log import log
from colabguard.rundir.runs import Run
from colabguard.supervisor.listener import Listener


class PendingRun:
    """Under `%guard all` most cells are over in a moment, and must not wait for a folder on Drive."""

    def __init__(self, begin: Callable[[], tuple[Run, list[str]]], listener: Listener) -> None:
        self._begin, self._listener = begin, listener
        self.opened: Run | None = None
        self.warnings: list[str] = []

    def open(self) -> Run:
        if self.opened is None:
            self.opened, self.warnings = self._begin()
            log.info("run %s has begun", self.opened.name)
            for warning in self.warnings:
                self._listener.warning(warning)
        return self.opened
