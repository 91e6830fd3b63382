"""Import the user's modules a second time, in another process, and leave existing files as they were.

A module may open its log with "w" as it is imported. A plain kernel runs that line once.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from colabguard.code.origins import is_local_file
from colabguard.files.recording import Recording
from colabguard.log import log
from colabguard.model.process import this_process
from colabguard.model.units import GIB

_LARGEST_OPENED = 2 * GIB  # a module may open a whole data set for writing, and change none of it


class SecondImports:
    """An import hook that protects files from the user's modules, until `remove` is called.

    wrapt's hooks will not do here: they run only after an import, and only for names known beforehand.
    """

    def __init__(self, is_second: Callable[[str], bool]) -> None:
        """Watch the modules at the paths for which `is_second` holds."""
        self._is_second = is_second
        self._searches: set[tuple[int, str]] = set()  # under way. Another hook asks this one in turn.
        sys.meta_path = [self, *sys.meta_path]  # a new list, as an import may be going through the old one

    def remove(self) -> None:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: Any = None, target: ModuleType | None = None) -> Any:
        search = threading.get_ident(), name
        is_reload = name in sys.modules
        if is_reload or search in self._searches:
            return None
        self._searches.add(search)
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._searches.discard(search)
        if (
            spec
            and spec.has_location
            and is_local_file(str(spec.origin))
            and self._is_second(str(spec.origin))
        ):
            _protect_files_from(spec.loader)
        return spec


def _protect_files_from(loader: Any) -> None:
    real = loader.exec_module

    def exec_module(module: ModuleType) -> None:
        vars(loader).pop("exec_module", None)  # another hook may have wrapped the same loader
        with _files_put_back():
            real(module)

    loader.exec_module = exec_module


@contextlib.contextmanager
def second_imports() -> Iterator[None]:
    """Protect files from each of the user's modules that is imported within, as by unpickling."""
    hook = SecondImports(lambda path: True)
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
