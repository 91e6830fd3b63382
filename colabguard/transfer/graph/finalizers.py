"""Objects that clean up when they go. Of an object and its copy, only one may do that."""

from __future__ import annotations

import types
from collections.abc import Iterable

from colabguard.log import OptionalFeature
from colabguard.transfer.adapters.code import new_class
from colabguard.transfer.pickling.placeholder import kind_of


def has_finalizer(cls: type) -> bool:
    return isinstance(getattr(cls, "__del__", None), types.FunctionType)


def disarm(objects: Iterable[object]) -> None:
    """Keep their `__del__` from running."""
    harmless: dict[type, type] = {}
    for obj in objects:
        cls = type(obj)
        with OptionalFeature(f"The `__del__` of {kind_of(obj)} may run in both processes"):
            if cls not in harmless:
                body = {"__del__": lambda self: None, "__slots__": (), "__module__": cls.__module__}
                harmless[cls] = new_class(type(cls), cls.__name__, (cls,), body)
            object.__setattr__(obj, "__class__", harmless[cls])
