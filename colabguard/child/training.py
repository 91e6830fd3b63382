"""Child process: turn torch's events during one cell into steps, a loss and a check of the weights."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from colabguard.child import frames
from colabguard.child.finite import FiniteCheck
from colabguard.child.steps import Steps
from colabguard.transfer.adapters import device

if TYPE_CHECKING:
    from colabguard.child.torch_hooks import TorchHooks

_STEP_WRAPPER = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__
_PROVEN, _FAST_STEP = 100, 0.002  # steps, seconds


class Training:
    def __init__(self, hooks: TorchHooks, steps: Steps, finite: FiniteCheck) -> None:
        self._hooks, self._steps, self.finite = hooks, steps, finite
        self._loss: Any = None
        self._scaled = self._stepped = False
        self._as_one = 0  # the id of the optimizer whose ops are not being recorded
        self.on_module: Callable[[Any, Any, Any], None] | None = None
        self.on_backward: Callable[[], None] | None = None

    def before_module(self, module: Any, args: Any, kwargs: Any, depth: int) -> None:
        if not depth:
            self.record_each_op()
            self.finite.note_inputs(args, kwargs)
        if id(module) not in self.finite.modules:
            with self._hooks.unrecorded():
                self.finite.watch_module(module)
        if self.on_module:
            with self._hooks.unrecorded():
                self.on_module(module, args, kwargs)

    def before_scale(self, scaler: Any, loss: Any, *_: Any) -> None:
        self._loss, self._scaled = loss, True

    def before_backward(self, roots: Any, *_: Any) -> None:
        roots = [roots] if isinstance(roots, torch.Tensor) else roots
        roots = (
            [root for root in roots if isinstance(root, torch.Tensor)] if type(roots) in (list, tuple) else []
        )
        # A checkpoint calls backward from inside backward.
        if roots and torch._C._current_graph_task_id() == -1:
            self._loss, self._scaled = self._loss if self._scaled else roots[0], False
            self._steps.note_backward()
            if not self._steps.has_optimizer:
                with self._hooks.unrecorded():
                    self.finite.watch_variables()
            if self.on_backward:
                self.on_backward()
        self._hooks.recorder.before_backward(roots)

    def after_backward(self, *_: Any) -> None:
        if (
            not self._steps.has_optimizer
            and torch._C._current_graph_task_id() == -1
            and not device.is_capturing()
        ):
            with self._hooks.unrecorded(), contextlib.suppress(RuntimeError):  # under vmap, say
                self.finite.note_gradients()

    def before_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if not self.finite.watches(optimizer):
            with self._hooks.unrecorded():
                self.finite.watch_optimizer(optimizer)
        # Most of a tiny model's ops are its optimizer's, so once those have proved sound they get one
        # record between them. A closure would run the model in there.
        count, plain = self._steps.count, len(args) == 1 and not kwargs and not self._as_one
        fast = count > _PROVEN and self._steps.last.seconds < count * _FAST_STEP
        if fast and plain and type(optimizer).__module__.startswith("torch.optim."):
            self._hooks.recorder.enter(optimizer, ())
            self._hooks.recorder.enable(False)
            self._as_one = id(optimizer)

    def record_each_op(self) -> None:
        """Also called at the next module and at the cell's end, as a step may raise."""
        if self._as_one:
            self._hooks.recorder.enable(True)
            self._hooks.recorder.exit(self._as_one)
            self._as_one = 0

    def after_step(self, optimizer: Any, *_: Any) -> None:
        self.record_each_op()
        self._stepped = True
        stack = list(frames.outward(sys._getframe(1)))
        # An optimizer may step another one, or its base class.
        if [frame.f_code is _STEP_WRAPPER for frame in stack].count(True) <= 1 and not device.is_capturing():
            self._steps.optimizer_stepped(id(optimizer), stack)

    def before_scaled_step(self, scaler: Any, optimizer: Any, *_: Any) -> None:
        self._stepped = False

    def after_scaled_step(self, scaler: Any, optimizer: Any, *_: Any) -> None:
        if not self._stepped:  # the scaler skipped it
            self.after_step(optimizer)

    def take_loss(self) -> float | None:
        loss, self._loss = self._loss, None
        try:
            return float(loss.item()) if isinstance(loss, torch.Tensor) and loss.numel() == 1 else None
        except (RuntimeError, TypeError):
            return None
