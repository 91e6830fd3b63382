"""Child process: hold the frames of a guarded cell's exception, as a plain kernel does for `%debug`."""

from __future__ import annotations

import gc
from typing import Any

import psutil

from colabguard.child.debugging.debugger import new_debugger
from colabguard.transfer.buffers.devices import device_support, release_device_memory

_MOST_HELD = 0.1  # of the free memory, and of a device: these are copies, beside the notebook's own


def _private_memory() -> int:
    info = psutil.Process().memory_info()
    return int(info.rss - getattr(info, "shared", 0))


class HeldFailure:
    """The last exception of a cell whose variables were copies, with those copies."""

    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._error: BaseException | None = None
        self._variables: dict[str, Any] = {}
        self._memory_before = 0

    def __bool__(self) -> bool:
        return self._error is not None

    def before_cell(self) -> None:
        self._memory_before = _private_memory()

    def hold(self, error: BaseException) -> None:
        """Unless that takes memory which the notebook may miss."""
        is_small = _private_memory() - self._memory_before < _MOST_HELD * psutil.virtual_memory().available
        if (
            error.__traceback__
            and is_small
            and all(each.largest_share() < _MOST_HELD for each in device_support())
        ):
            self._error, self._variables = error, dict(self._shell.user_ns)

    def release(self) -> None:
        if self:
            self._error, self._variables = None, {}
            gc.collect()
            release_device_memory()

    def debug(self, modules: dict[str, str]) -> None:
        assert self._error is not None
        scope, idle = self._shell.user_ns, dict(self._shell.user_ns)
        scope.update(self._variables)
        try:
            debugger = new_debugger(self._shell, modules)
            debugger.reset()
            debugger.interaction(None, self._error.__traceback__)
        finally:
            scope.clear()
            scope.update(idle)
