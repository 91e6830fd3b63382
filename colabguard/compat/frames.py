"""Read and trace frames in the same way on every version of Python and IPython."""

from __future__ import annotations

import ctypes
import inspect
import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any

from colabguard.model.report import TOP_LEVEL

_NOT_LENT = 3  # references to `f_locals`: the frame's, ours, and that of `getrefcount`


def function_name(code_name: str) -> str:
    """Return the name that Python itself gives to this code.

    IPython 7.34 renames the top-level code of a cell to `<cell line: N>`.
    """
    return TOP_LEVEL if code_name.startswith("<cell line: ") else code_name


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


def is_function(frame: FrameType) -> bool:
    """Return whether the frame runs a function, and not the top level of a cell or a module."""
    return bool(frame.f_code.co_flags & inspect.CO_OPTIMIZED)


def is_top_level(frame: FrameType) -> bool:
    """Return whether the frame runs the top level of a cell or a module, not a function or a class body."""
    return function_name(frame.f_code.co_name) == TOP_LEVEL


def variables_of(frame: FrameType) -> dict[str, Any]:
    """Return a copy of the frame's own variables, which for the top level are the globals."""
    if is_top_level(frame):
        return dict(top_level_variables(frame))
    live = frame.f_locals
    found = dict(live)
    is_lent = sys.getrefcount(live) > _NOT_LENT  # by `config = locals()`
    if sys.version_info < (3, 13) and is_function(frame) and frame.f_trace is None and not is_lent:
        live.clear()  # this cached copy would keep a step's tensors alive through the next one
    return found


async def cleared_afterwards(coroutine: Any) -> None:
    """Await a coroutine that runs the user's code, and then drop its variables.

    On Python 3.13 its frame stays the caller of each frame that the cell leaves behind, as in a traceback.
    """
    frame = coroutine.cr_frame
    try:
        await coroutine
    finally:
        frame.clear()
