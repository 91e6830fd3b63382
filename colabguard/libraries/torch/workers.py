"""A subprocess of the child: have a DataLoader worker describe its exceptions, and die with a stack."""

from __future__ import annotations

import faulthandler
import functools
import sys
from collections.abc import Callable
from typing import Any

from colabguard.child.kernel import crash_handlers
from colabguard.child.scene import batches
from colabguard.child.scene.raised import summarise
from colabguard.child.values import WorkerFailure
from colabguard.compat.python import target_of
from colabguard.libraries.torch import compat
from colabguard.log import BestEffort


def _prepare(process: Any) -> None:
    if getattr(target_of(process), "__name__", "") == compat.WORKER_LOOP:
        crash_handlers.label("loader", "DataLoader worker")
        compat.wrap_worker_signal_handlers(_outranked)
        _describe_exceptions(compat.exception_wrapper_class())


def _describe_exceptions(wrapper_class: Any) -> None:
    """torch sends only the text of a worker's exception. Its frames are described while they exist."""
    real = wrapper_class.__init__

    @functools.wraps(real)
    def wrap(wrapper: Any, *args: Any, **kwargs: Any) -> None:
        real(wrapper, *args, **kwargs)
        with BestEffort("describing a worker's exception"):
            batches.forget()  # those of the process that this was forked from
            if error := sys.exc_info()[1]:
                wrapper.failure = WorkerFailure(*summarise(error, [], [], can_read_values=True))

    wrapper_class.__init__ = wrap


def _outranked(install: Callable[[], None]) -> Callable[[], None]:
    """A worker replaces faulthandler with handlers that print one fixed line."""

    def install_ours_last() -> None:
        faulthandler.disable()
        install()
        crash_handlers.rearm()

    return install_ours_last


WORKERS = _prepare
