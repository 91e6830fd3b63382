"""Child process: learn when a module has been imported, before the importing code goes on."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Iterable
from typing import Any


class _Finder:
    def __init__(self, packages: set[str], then: Callable[[str], None]) -> None:
        self._packages, self._then = packages, then

    def find_spec(self, name: str, path: Any = None, target: object = None) -> Any:
        if name not in self._packages:
            return None
        others = (finder.find_spec(name, path) for finder in sys.meta_path if not isinstance(finder, _Finder))
        spec: Any = next(filter(None, others), None)
        if spec and spec.origin:
            real = spec.loader.exec_module

            def exec_module(module: types.ModuleType) -> None:
                real(module)
                del spec.loader.exec_module
                self._packages.discard(name)
                self._then(name)

            spec.loader.exec_module = exec_module
        return spec


def after_import(packages: Iterable[str], then: Callable[[str], None]) -> None:
    """Call `then` with the name of each of these modules, once it has loaded."""
    sys.meta_path.insert(0, _Finder(set(packages), then))
