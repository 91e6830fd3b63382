"""Child process: which ops an exception came out of."""

from __future__ import annotations

import dis
import mmap
import threading
from types import TracebackType

import torch

from colabguard.child import frames
from colabguard.libraries.torch import compat
from colabguard.model.report import Op
from colabguard.rundir import ring


def failing_ops(error: BaseException, memory: mmap.mmap) -> list[Op]:
    """The ring keeps the ops that the last C++ exception unwound, which may not be this one."""
    entries = list(frames.walk(error.__traceback__))
    last = entries[-1]
    by_statement = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] in ("RAISE_VARARGS", "RERAISE")
    in_backward = any(entry.tb_frame.f_code.co_name == compat.RUN_BACKWARD for entry in entries)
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
    frame = entry.tb_frame
    if frame.f_code.co_name != compat.MODULE_CALL:
        return None
    scope, op = frame.f_locals, Op(type(frame.f_locals["self"]).__name__, role="module")
    for value in (*scope["args"], *scope["kwargs"].values()):
        if isinstance(value, torch.Tensor) and not value.is_nested:
            op.shapes.append(list(value.shape))
            op.dtypes.append(ring.DTYPES.get(name := str(value.dtype).removeprefix("torch."), name))
            op.devices.append(str(value.device))
    return op
