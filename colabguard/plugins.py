"""Find what the files in libraries/ provide, without the core naming any of them.

A library is a file that is named for its package, or a folder whose `__init__.py` lists `PACKAGES`.
Beyond that list, nothing of it is loaded until this process has imported one of those packages.
"""

from __future__ import annotations

import functools
import importlib
import pkgutil
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from colabguard.log import OptionalFeature

T = TypeVar("T")


@dataclass(frozen=True)
class _Library:
    module: str
    packages: tuple[str, ...]
    parts: frozenset[str] | None = None  # the modules in its folder; None for a single file
    preload: bool = False
    loop_modules: tuple[str, ...] = ()


def _find(package: str) -> Iterator[_Library]:
    for found in pkgutil.iter_modules(importlib.import_module(package).__path__):
        name = f"{package}.{found.name}"
        if not found.ispkg:
            yield _Library(name, (found.name,))
        elif hasattr(folder := importlib.import_module(name), "PACKAGES"):
            parts = frozenset(part.name for part in pkgutil.iter_modules(folder.__path__))
            yield _Library(
                name,
                folder.PACKAGES,
                parts,
                getattr(folder, "PRELOAD", False),
                getattr(folder, "LOOP_MODULES", ()),
            )
        else:  # a group, such as trackers/
            yield from _find(name)


@functools.cache
def _libraries() -> list[_Library]:
    return list(_find("colabguard.libraries"))


def preloaded_packages() -> list[str]:
    """Those that a child imports as it starts, if they are installed."""
    return [package for library in _libraries() if library.preload for package in library.packages]


def loop_modules() -> list[str]:
    """Those that hold a library's own training loop, to which a child attaches as they are imported."""
    return [module for library in _libraries() for module in library.loop_modules]


class ExtensionPoint(Generic[T]):
    """One way in which libraries plug in. Calling it gives what the libraries in use provide.

    The point "settings" takes the constant `SETTINGS`, from a folder's settings.py or from a single file.
    """

    def __init__(self, name: str, *, without_it: str) -> None:
        """`without_it` tells the user what is lost if a library's part cannot be loaded."""
        self._name, self._without_it = name, without_it
        self._loaded: dict[str, T | None] = {}

    @functools.cached_property
    def _candidates(self) -> list[_Library]:
        return [library for library in _libraries() if library.parts is None or self._name in library.parts]

    def __call__(self) -> list[T]:
        return self._provided_by(
            library for library in self._candidates if any(map(sys.modules.get, library.packages))
        )

    def named_in(self, text: str) -> list[T]:
        """What the libraries provide whose packages some code mentions, imported or not."""
        # A single file would be loaded whole, and may import its package.
        folders = (
            library
            for library in self._candidates
            if library.parts is not None or library.packages[0] in sys.modules
        )
        return self._provided_by(
            library for library in folders if any(package in text for package in library.packages)
        )

    def _provided_by(self, libraries: Iterable[_Library]) -> list[T]:
        return [found for library in libraries if (found := self._load(library)) is not None]

    def _load(self, library: _Library) -> T | None:
        if library.module not in self._loaded:
            found, name = None, library.module if library.parts is None else f"{library.module}.{self._name}"
            with OptionalFeature(self._without_it.format(library.packages[0])):
                found = getattr(importlib.import_module(name), self._name.upper(), None)
            self._loaded[library.module] = found
        return self._loaded[library.module]
