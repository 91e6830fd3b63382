"""Child process: trace one step, in the way that the replay's goal asks for."""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Callable
from typing import Any

import torch

from colabguard.code import frames
from colabguard.libraries.torch import compat
from colabguard.libraries.torch.replay.capture import Capture
from colabguard.libraries.torch.replay.lines import Lines, current_line
from colabguard.libraries.torch.replay.nans import NanTracker
from colabguard.libraries.torch.replay.on_cpu import CpuFirst
from colabguard.libraries.torch.scene import culprits
from colabguard.model.commands import Replay
from colabguard.model.events import Event, Found, NodesTraced
from colabguard.model.findings import Finding
from colabguard.watch.framework import Hit, Tracer


class Writes(compat.dispatch_mode_class()):  # type: ignore[misc]
    """Tells of each op that brings a tensor of the right sizes to the version that autograd complains of."""

    supports_higher_order_operators = True

    def __init__(self, message: str, tell: Callable[[Finding], None]) -> None:
        super().__init__()
        self._wanted = culprits.changed_tensor(message)
        self._tell = tell

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(compat.schema_of(op), "is_mutable", False) and args and not compat.is_in_backward():
            for tensor in compat.tree_leaves(args[0]):
                # Autograd counts the change once the op has returned.
                if isinstance(tensor, torch.Tensor) and not tensor.is_inference():
                    self._compare(op, sorted(tensor.shape), compat.version_of(tensor) + 1)
        return op(*args, **(kwargs or {}))

    def _compare(self, op: Any, sizes: list[int], version: int) -> None:
        if (sizes, version) == self._wanted and (line := current_line()):
            text = frames.source_of(line.file).split("\n")[line.line - 1].strip()
            self._tell(Finding(f"{op.name().partition('.')[0]} changed it in place, in `{text}`."))


class TorchTracer(Tracer):
    """Enters torch's modes for one step. They change results, so only a replay may use them."""

    def __init__(self, replay: Replay, scope: dict[str, Any], send: Callable[[Event], None]) -> None:
        self._send = send
        self._lines = Lines()
        self._nans = NanTracker(self._lines) if replay.goal == "nonfinite" else None
        self._on_cpu = CpuFirst(lambda finding: send(Found(finding))) if replay.goal == "cpu" else None
        self._writes = (
            Writes(replay.error, lambda finding: send(Found(finding))) if replay.goal == "writes" else None
        )
        self._capture = Capture(replay, scope) if replay.goal == "capture" else None
        self._modes: contextlib.ExitStack | None = None

    def start(self) -> None:
        modes = contextlib.ExitStack()
        self._modes = modes
        if self._capture:
            modes.enter_context(self._capture)
        modes.enter_context(self._lines)
        if mode := self._nans or self._on_cpu or self._writes:
            modes.enter_context(torch.compiler.set_stance("force_eager"))
            modes.enter_context(mode)

    def stop(self) -> None:
        modes = self._modes
        self._modes = None
        if modes:
            modes.close()

    def at_cell(self, program: str) -> None:
        if self._capture:
            self._capture.cell(program)

    def at_pass(self, loop: ast.For | ast.While, item: object) -> None:
        if self._capture:
            self._capture.step(loop, item)

    def explain(self, hit: Hit) -> None:
        if self._nans:
            self._send(Found(self._nans.finding(hit.name, hit.tensor.detach())))

    def before_module(self, module: Any, args: Any, kwargs: Any) -> None:
        if self._modes and self._nans:
            self._nans.enters_model((args, kwargs))
        elif self._modes and self._capture:
            self._capture.module(module, args, kwargs)

    def before_backward(self) -> None:
        if self._modes:
            self._send(NodesTraced(self._lines.ranges()))
