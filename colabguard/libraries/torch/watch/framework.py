"""torch as a framework: what it can say of a process, of a step's frames and of an exception."""

from __future__ import annotations

import dataclasses
import dis
import mmap
import threading
from collections.abc import Callable
from pathlib import Path
from types import TracebackType

import torch

from colabguard.code import frames
from colabguard.libraries.torch import accelerators, compat
from colabguard.libraries.torch.scene import out_of_memory
from colabguard.libraries.torch.watch.hooks import TorchHooks
from colabguard.libraries.torch.watch.training import TorchTraining
from colabguard.log import BestEffort
from colabguard.model.findings import FullDevice, Runtime
from colabguard.model.report import Op
from colabguard.plugins.training import StepSupport
from colabguard.rundir import ring
from colabguard.transfer.namespace import Namespace
from colabguard.watch.framework import Framework, Training


def failing_ops(error: BaseException, memory: mmap.mmap) -> list[Op]:
    """Return the ops that were running when the error was raised, or else the modules in its traceback.

    The ring keeps the ops that the last C++ exception unwound, which may not be this one.
    """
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
    scope = frame.f_locals
    op = Op(type(frame.f_locals["self"]).__name__, role="module")
    for value in (*scope["args"], *scope["kwargs"].values()):
        if isinstance(value, torch.Tensor) and not value.is_nested:
            op.shapes.append(list(value.shape))
            op.dtypes.append(ring.short_dtype(str(value.dtype).removeprefix("torch.")))
            op.devices.append(str(value.device))
    return op


class Torch(Framework):
    """torch's hooks in this child, and what they can say."""

    def __init__(self, ring: mmap.mmap, folder: Path) -> None:
        self._ring = ring
        self._hooks = TorchHooks(ring, folder)
        self._first_node = 0  # of the running cell

    def describe(self, runtime: Runtime) -> Runtime:
        return dataclasses.replace(
            runtime,
            versions=runtime.versions | {"torch": str(torch.__version__)} | accelerators.versions(),
            recorder="python" if self._hooks.limitation else "native",
            limitation=self._hooks.limitation,
        )

    def training(self, namespace: Namespace) -> Training:
        with BestEffort("numbering the cell's first node"):
            self._first_node = compat.next_node_number()
        return TorchTraining(self._hooks, namespace)

    def failing_ops(self, error: BaseException) -> list[Op]:
        return failing_ops(error, self._ring) if error.__traceback__ else []

    def survey_full_device(self, error: BaseException, free_ours: Callable[[], None]) -> FullDevice | None:
        if not out_of_memory.is_about_a_full_device(error):
            return None
        found = out_of_memory.survey(error, free_ours)
        out_of_memory.free_failed_step(error, self._first_node)
        return found


FRAMEWORK = Torch


class Plumbing(StepSupport):
    """Keeps the `step` of an optimizer's code from being taken for a loop's counter."""

    def has_no_loops(self, file: str) -> bool:
        return "/torch/" in file


STEPS = Plumbing()
