"""A subprocess of the child: have a DataLoader worker leave a stack when it dies."""

from __future__ import annotations

import faulthandler
from collections.abc import Callable
from typing import Any

from colabguard.child.kernel import crash_handlers
from colabguard.compat.python import target_of
from colabguard.libraries.torch import compat


def _prepare(process: Any) -> None:
    if getattr(target_of(process), "__name__", "") == compat.WORKER_LOOP:
        crash_handlers.label("loader", "DataLoader worker")
        compat.wrap_worker_signal_handlers(_outranked)


def _outranked(install: Callable[[], None]) -> Callable[[], None]:
    """A worker replaces faulthandler with handlers that print one fixed line."""

    def install_ours_last() -> None:
        faulthandler.disable()
        install()
        crash_handlers.rearm()

    return install_ours_last


WORKERS = _prepare
