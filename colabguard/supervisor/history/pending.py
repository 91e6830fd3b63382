"""Notebook process: a run that gets its folder only once it is needed."""

from __future__ import annotations

from collections.abc import Callable

from colabguard.log import log
from colabguard.rundir.runs import Run
from colabguard.supervisor.listener import Listener


class PendingRun:
    """Under `%guard all` most cells are over in a moment, and must not wait for a folder on Drive."""

    def __init__(
        self, begin: Callable[[], tuple[Run, list[str]]], listener: Listener, told: set[str]
    ) -> None:
        """`told` has the warnings not to repeat, and gains the new ones."""
        self._begin, self._listener, self._told = begin, listener, told
        self.opened: Run | None = None
        self.warnings: list[str] = []

    def open(self) -> Run:
        if self.opened is None:
            self.opened, warnings = self._begin()
            self.warnings = [warning for warning in warnings if warning not in self._told]
            self._told.update(warnings)
            log.info("run %s has begun", self.opened.name)
            for warning in self.warnings:
                self._listener.warning(warning)
        return self.opened
