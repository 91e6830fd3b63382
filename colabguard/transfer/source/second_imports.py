"""Import the user's modules a second time, in another process, and leave existing files as they were.

A module may open its log with "w" as it is imported. A plain kernel runs that line once.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec

from colabguard.compat.import_hook import ImportHook
from colabguard.files.recording import Recording
from colabguard.log import log
from colabguard.model.process import this_process
from colabguard.model.units import GIB
from colabguard.transfer.source.origins import is_local_file

_LARGEST_OPENED = 2 * GIB  # a module may open a whole data set for writing, and change none of it


def watch_imports(is_second: Callable[[str], bool]) -> ImportHook:
    """From now on, protect files from the user's modules at the paths for which `is_second` holds."""

    def around(spec: ModuleSpec) -> AbstractContextManager[None] | None:
        path, is_reload = str(spec.origin), spec.name in sys.modules
        return _files_put_back() if not is_reload and is_local_file(path) and is_second(path) else None

    return ImportHook(around)


@contextlib.contextmanager
def second_imports() -> Iterator[None]:
    """Protect files from each of the user's modules that is imported within, as by unpickling."""
    hook = watch_imports(lambda path: True)
    try:
        yield
    finally:
        hook.remove()


@contextlib.contextmanager
def _files_put_back() -> Iterator[None]:
    if this_process.guards_files:
        yield
        return
    recording = Recording(all_threads=False, largest_opened=_LARGEST_OPENED)
    try:
        recording.include_subprocesses()
        yield
    finally:
        for path in recording.undo(keeps_new=True):
            log.warning("%s could not be put back after an import", path)
