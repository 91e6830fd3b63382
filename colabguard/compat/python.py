"""Private names of CPython and of cloudpickle."""

from __future__ import annotations

import copy
import copyreg
import functools
import multiprocessing.process
from collections.abc import Callable
from typing import Any

from cloudpickle.cloudpickle import _BUILTIN_TYPE_NAMES, _builtin_type, _dynamic_class_reduce

# Pickle looks these up by their own names.
BUILTIN_TYPE_NAMES, builtin_type, reduce_enum = _BUILTIN_TYPE_NAMES, _builtin_type, _dynamic_class_reduce


def slot_names(cls: type) -> list[str]:
    names: list[str] = copyreg._slotnames(cls)  # type: ignore[attr-defined]
    return names


def rebuild(original: object, *reduced: Any) -> Any:
    """A new object from the parts that `__reduce__` gives."""
    return copy._reconstruct(original, None, *reduced)  # type: ignore[attr-defined]


def before_each_process(prepare: Callable[[Any], None]) -> None:
    """Have each process of `multiprocessing` call `prepare` with its `Process`, before its target."""
    process: Any = multiprocessing.process.BaseProcess
    real = process._bootstrap

    @functools.wraps(real)
    def _bootstrap(self: Any, *args: Any, **kwargs: Any) -> Any:
        prepare(self)
        return real(self, *args, **kwargs)

    process._bootstrap = _bootstrap


def target_of(process: object) -> Any:
    """The function that a `Process` runs, if it was given one."""
    return getattr(process, "_target", None)
