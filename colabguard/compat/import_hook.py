"""Run code around the import of a module, before the importing code goes on."""

from __future__ import annotations

import contextlib
import sys
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec
from typing import Any

Around = Callable[[ModuleSpec], AbstractContextManager[None] | None]


class ImportHook:
    """Runs each module within the block that `around` gives for it, if any. It lasts until `remove`."""

    def __init__(self, around: Around, names: set[str] | None = None) -> None:
        """With `names`, it looks at no other modules."""
        self._around, self._names = around, names
        self._searches: set[tuple[int, str]] = set()  # under way. Another hook asks this one in turn.
        sys.meta_path = [self, *sys.meta_path]  # a new list, as an import may be going through the old one

    def remove(self) -> None:
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(self, name: str, path: Any = None, target: types.ModuleType | None = None) -> Any:
        search = threading.get_ident(), name
        if search in self._searches or (self._names is not None and name not in self._names):
            return None
        self._searches.add(search)
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        finally:
            self._searches.discard(search)
        if spec and spec.has_location and (block := self._around(spec)):
            _run_within(spec.loader, block)
        return spec


def _run_within(loader: Any, block: AbstractContextManager[None]) -> None:
    real = loader.exec_module

    def exec_module(module: types.ModuleType) -> None:
        vars(loader).pop("exec_module", None)
        with block:
            real(module)

    loader.exec_module = exec_module


def after_import(modules: Iterable[str], then: Callable[[str], None]) -> ImportHook:
    """Call `then` with the name of each of these modules, once it has loaded."""
    awaited = set(modules)

    @contextlib.contextmanager
    def around(spec: ModuleSpec) -> Iterator[None]:
        yield
        awaited.discard(spec.name)
        then(spec.name)

    return ImportHook(around, awaited)
