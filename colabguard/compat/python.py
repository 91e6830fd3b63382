"""Private names of CPython and of cloudpickle."""

from __future__ import annotations

import _imp
import copy
import copyreg
import ctypes
import functools
import gc
import multiprocessing.process
import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

from cloudpickle.cloudpickle import _BUILTIN_TYPE_NAMES, _builtin_type, _dynamic_class_reduce

# Pickle looks these up by their own names.
BUILTIN_TYPE_NAMES, builtin_type, reduce_enum = _BUILTIN_TYPE_NAMES, _builtin_type, _dynamic_class_reduce

acquire_import_lock = _imp.acquire_lock
is_import_lock_held = _imp.lock_held


def remembered_results(cached: Any) -> list[Any]:
    """Return what an `lru_cache` holds, which it shows to the garbage collector alone."""
    held = gc.get_referents(cached)
    if cached.cache_parameters()["maxsize"] is None:
        return list(held[1].values())
    return held[2 : 1 + 3 * cached.cache_info().currsize : 3]  # after its type: key, result, type of link


def slot_names(cls: type) -> list[str]:
    names: list[str] = copyreg._slotnames(cls)  # type: ignore[attr-defined]
    return names


def rebuild(original: object, *reduced: Any) -> Any:
    """A new object from the parts that `__reduce__` gives."""
    return copy._reconstruct(original, None, *reduced)  # type: ignore[attr-defined]


def top_level_variables(frame: FrameType) -> Mapping[str, Any]:
    """Return the variables of a cell's or a module's frame, without copying them if that can be avoided.

    On Python 3.13 a comprehension runs in that frame, whose `f_locals` then has only the comprehension's own.
    """
    own = frame.f_locals
    return own if own is frame.f_globals else {**frame.f_globals, **own}


def set_variable(frame: FrameType, name: str, value: object) -> None:
    """Assign to a variable of a running function. Before Python 3.13, `f_locals` is only a copy."""
    frame.f_locals[name] = value
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))


def start_tracing(trace: Callable[..., Any]) -> None:
    """Do what `sys.settrace` does, and allow for `trace_opcodes`."""
    sys._getframe().f_trace_opcodes = True  # Python 3.12 sends no such events unless a frame has asked before
    sys.settrace(trace)


def trace_opcodes(frame: FrameType, trace: Callable[..., Any]) -> None:
    """Have a trace function called for each instruction of a frame."""
    frame.f_trace = trace  # Python 3.13 ignores the flag of a frame that has no trace function yet
    frame.f_trace_opcodes = True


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
    """The function that a `Process` or a `Thread` runs, if it was given one."""
    return getattr(process, "_target", None)
