"""Child process: what to tell the notebook of the exception that ended a cell."""

from __future__ import annotations

import contextlib
import dis
import mmap
import sys
import threading
from types import TracebackType

from colabguard.child import frames
from colabguard.model.report import Op
from colabguard.model.request import Raised
from colabguard.rundir import ring


def summarise(error: BaseException, traceback: list[str], memory: mmap.mmap, device_is_sound: bool) -> Raised:
    entries = list(frames.walk(error.__traceback__))
    chain, behind = list[str](), error.__cause__ or error.__context__
    while behind is not None and len(chain) < 5:
        chain.append(f"{type(behind).__name__}: {_text(behind)}")
        behind = behind.__cause__ or behind.__context__
    running, culprit = list[Op](), None
    if entries and "torch" in sys.modules:
        from colabguard.child import culprits

        with contextlib.suppress(Exception):
            running = _running(error, entries, memory)
            culprit = culprits.from_traceback(error) if device_is_sound else None
    stack = [frames.describe(entry.tb_frame, entry.tb_lineno) for entry in entries]
    cls = type(error)
    return Raised(
        cls.__name__,
        cls.__module__,
        _text(error),
        traceback,
        stack[:100] + stack[100:][-100:],
        running,
        chain,
        culprit,
    )


def _text(error: BaseException) -> str:
    try:
        return str(error)[:20_000]
    except Exception:
        return ""


def _running(error: BaseException, entries: list[TracebackType], memory: mmap.mmap) -> list[Op]:
    """The ring keeps the ops that the last C++ exception unwound, which may not be this one."""
    last = entries[-1]
    by_statement = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] in ("RAISE_VARARGS", "RERAISE")
    in_backward = any(entry.tb_frame.f_code.co_name == "_engine_run_backward" for entry in entries)
    lanes = ring.read_lanes(memory)
    for lane in lanes if not isinstance(error, KeyboardInterrupt) else ():
        if lane.thread != threading.get_native_id():
            ours = in_backward
        elif lane.raised_line < 0:  # the Python recorder knows only the line that called the function
            ours = any(entry.tb_lineno == -lane.raised_line for entry in entries)
        else:
            ours = in_backward or (lane.raised_line == last.tb_lineno and not by_statement)
        if lane.raised and ours:
            return lane.raised
    return [op for entry in entries if (op := _module_call(entry))]


def _module_call(entry: TracebackType) -> Op | None:
    import torch

    frame = entry.tb_frame
    if frame.f_code.co_name != "_wrapped_call_impl":
        return None
    scope, op = frame.f_locals, Op(type(frame.f_locals["self"]).__name__, role="module")
    for value in (*scope["args"], *scope["kwargs"].values()):
        if isinstance(value, torch.Tensor) and not value.is_nested:
            op.shapes.append(list(value.shape))
            op.dtypes.append(ring.DTYPES.get(name := str(value.dtype).removeprefix("torch."), name))
            op.devices.append(str(value.device))
    return op
