"""Child process: the few places where torch tells us of modules, backward passes and steps.

Modules are seen by wrapping `Module._call_impl`. Global forward hooks would do, but they are
slower and make `torch.compile` warn. Our frames are hidden from Dynamo, so it compiles what it
would have compiled anyway.
"""

from __future__ import annotations

import functools
import mmap
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch._C._dynamo.eval_frame import set_eval_frame
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from colabguard.child import build, last_words
from colabguard.child.recorder import NativeRecorder

if TYPE_CHECKING:
    from colabguard.child.python_recorder import PythonRecorder
    from colabguard.child.training import Training


class Unrecorded:
    """For our own tensor work in the middle of a cell, unseen by the ring and by the user's modes.

    A class, because a generator would cost a fast training step several percent.
    """

    _local = threading.local()

    def __init__(self, recorder: NativeRecorder | PythonRecorder) -> None:
        self._recorder = recorder
        self._guards: tuple[Any, ...] = ()

    def __enter__(self) -> None:
        if not getattr(self._local, "inside", False):
            self._local.inside = True
            self._recorder.enable(False)
            self._guards = torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction()
            for guard in self._guards:
                guard.__enter__()

    def __exit__(self, *error: object) -> None:
        if self._guards:
            for guard in reversed(self._guards):
                guard.__exit__(*error)
            self._local.inside = False
            self._recorder.enable(True)


class TorchHooks:
    def __init__(self, ring: mmap.mmap, fallback: Path) -> None:
        self.training: Training | None = None  # set while a cell runs
        self.limitation: str | None = None
        self._depth = 0
        self._ours: list[Any] = []
        # Before Dynamo is imported: it treats modules specially only if this is the method it saw.
        torch.nn.Module._call_impl = self._wrap_modules(torch.nn.Module._call_impl)  # type: ignore[method-assign]
        import torch._dynamo as dynamo

        self.recorder: NativeRecorder | PythonRecorder
        try:
            self.recorder = NativeRecorder(str(build.recorder(fallback)), ring)
        except (build.Unavailable, OSError) as error:
            from colabguard.child.python_recorder import PythonRecorder

            self.recorder = PythonRecorder(ring)
            self.limitation = (
                f"The Python recorder was used, because {error}. It cannot see the ops inside a torch "
                "function or a backward node, or ops on other threads."
            )
        self.recorder.end_cell()
        scaler: Any = torch.amp.GradScaler
        torch.autograd.backward = self._around(
            torch.autograd.backward, before="before_backward", after="after_backward"
        )
        scaler.scale = self._around(scaler.scale, before="before_scale")
        scaler.step = self._around(scaler.step, before="before_scaled_step", after="after_scaled_step")
        register_optimizer_step_pre_hook(self._telling("before_step"))
        register_optimizer_step_post_hook(self._telling("after_step"))
        self._label_ranks()
        for function in self._ours:
            dynamo.eval_frame.skip_code(function.__code__)
        os.register_at_fork(after_in_child=lambda: setattr(self, "training", None))

    def _wrap_modules(self, original: Any) -> Any:
        compiling = torch.compiler.is_compiling

        @functools.wraps(original)
        def _call_impl(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if compiling() or (training := self.training) is None:
                return original(module, *args, **kwargs)
            compiler = set_eval_frame(None)
            try:
                training.before_module(module, args, kwargs, self._depth)
                self.recorder.enter(module, (*args, *kwargs.values()) if kwargs else args)
            finally:
                set_eval_frame(compiler)
            self._depth += 1
            try:
                return original(module, *args, **kwargs)
            finally:
                self._depth -= 1
                compiler = set_eval_frame(None)
                self.recorder.exit(id(module))
                set_eval_frame(compiler)

        self._ours.append(_call_impl)
        return _call_impl

    def _telling(self, event: str) -> Any:
        """A function that calls the method `event` of the running cell's `Training`."""

        def tell(*args: Any) -> None:
            if torch.compiler.is_compiling() or self.training is None:
                return
            compiler = set_eval_frame(None)
            try:
                getattr(self.training, event)(*args)
            finally:
                set_eval_frame(compiler)

        self._ours.append(tell)
        return tell

    def _around(self, original: Any, before: str, after: str = "") -> Any:
        tell_before, tell_after = self._telling(before), self._telling(after) if after else None

        @functools.wraps(original)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(*args, **kwargs)
            tell_before(*args, *kwargs.values())
            result = original(*args, **kwargs)
            if tell_after:
                tell_after(*args, *kwargs.values())
            return result

        self._ours.append(wrapper)
        return wrapper

    def unrecorded(self) -> Unrecorded:
        return Unrecorded(self.recorder)

    def _label_ranks(self) -> None:
        """So that a stuck process can be named by its rank."""
        c10d: Any = getattr(torch.distributed, "distributed_c10d", None)
        real: Callable[[Any], None] | None = getattr(c10d, "_update_default_pg", None)
        if real is not None:

            def update(group: Any) -> None:
                real(group)
                if group is not None:
                    last_words.label(f"rank {group.rank()}")

            c10d._update_default_pg = update
