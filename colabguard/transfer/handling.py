"""Decide, for each type, how its objects are pickled and in which ways they can change."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from colabguard.transfer.facets import Facet

if TYPE_CHECKING:
    from colabguard.transfer.writer import Writer

Reducer = Callable[["Writer", Any], Any]


@dataclass(frozen=True)
class Handling:
    reduce: Reducer | None = None  # None: pickle's own way, at C speed
    facets: tuple[Facet, ...] = ()
    blank: Callable[[Any], tuple[Any, ...]] | None = None  # (function, args) for an empty one to patch
    fragile: bool = False  # rebuilding it runs code of others, which may fail


# Each module has HANDLINGS: qualified name of a base class -> Handling, or a function of the class.
_ALWAYS = ("code", "memory", "getstate", "adapters.stdlib", "adapters.files", "adapters.jupyter")
_BY_PACKAGE = {
    "torch": ("adapters.tensors", "adapters.torch"),
    "accelerate": ("adapters.torch",),
    "numpy": ("adapters.numpy",),
    "pandas": ("adapters.pandas",),
    "PIL": ("adapters.pillow",),
    "keras": ("adapters.keras",),
    "wandb": ("adapters.wandb",),
}
_table: dict[str, Handling | Callable[[type], Handling | None]] = {}
_loaded: set[str] = set()


def _load(modules: tuple[str, ...]) -> None:
    for name in modules:
        if name not in _loaded:
            _table.update(importlib.import_module(f"colabguard.transfer.{name}").HANDLINGS)
            _loaded.add(name)


class Handlings(dict[type, Handling]):
    """A cache for one transfer. It lives no longer, because a notebook's classes change."""

    def __missing__(self, cls: type) -> Handling:
        from colabguard.transfer import getstate
        from colabguard.transfer.instances import generic

        _load(_ALWAYS)
        for base in cls.__mro__:
            _load(_BY_PACKAGE.get(str(base.__module__).partition(".")[0], ()))
        for base in cls.__mro__:
            entry = _table.get(f"{base.__module__}.{base.__qualname__}")
            if found := entry(cls) if callable(entry) else entry:
                break
        else:
            found = getstate.handling(cls) or generic(cls)
        self[cls] = found
        return found


def _refuse(writer: Writer, obj: object) -> Any:
    raise TypeError("it belongs to one process")


BOUND = Handling(_refuse)
