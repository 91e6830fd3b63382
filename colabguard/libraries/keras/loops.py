"""Child process: the steps of `fit`, on any back end. Keras shows them only to its callbacks."""

from __future__ import annotations

import functools
import math
import sys
import weakref
from types import ModuleType
from typing import Any

from colabguard.child.steps.library_loops import cells_steps
from colabguard.code import frames
from colabguard.compat.frames import variables_of
from colabguard.log import BestEffort
from colabguard.model.findings import Circumstances
from colabguard.plugins.training import LoopSupport
from colabguard.watch.framework import Hit
from colabguard.watch.scene.variables import name_of


def _ruined_weight(model: Any) -> Any:
    """Return the first weight that is not finite, or None. The model may be gone."""
    ops = sys.modules["keras"].ops
    getattr(model, "jax_state_sync", lambda: None)()  # under JAX, the model is given its weights on request
    weights = () if model is None else model.trainable_weights
    return next((weight for weight in weights if not ops.all(ops.isfinite(weight))), None)


def _hit_in(model: Any) -> Hit | None:
    """Describe the first ruined weight, if there is one."""
    if (weight := _ruined_weight(model)) is None:
        return None
    ops = sys.modules["keras"].ops
    stack = list(frames.outward())[::-1]
    name = f"{name_of(model, stack) or 'model'}: {weight.path}"
    value = "NaN" if ops.any(ops.isnan(weight)) else "infinite"
    reference = weakref.ref(model)
    return Hit(
        weight,
        name,
        value,
        "forward",
        _circumstances(model, stack),
        lasts=lambda: _ruined_weight(reference()) is not None,
    )


def _circumstances(model: Any, stack: list[Any]) -> Circumstances:
    ops = sys.modules["keras"].ops
    rates = []
    scale = None
    with BestEffort("reading the learning rate and the input"):
        rates = [float(ops.convert_to_numpy(model.optimizer.learning_rate))]
        given = next(
            variables_of(frame).get("x") for frame in reversed(stack) if frame.f_code.co_name == "fit"
        )
        if given is not None and hasattr(given, "shape"):
            scale = float(ops.max(ops.abs(ops.convert_to_tensor(given[:10_000]))))
    return Circumstances(rates, scale if scale is None or math.isfinite(scale) else None, is_traceable=False)


class Fits(LoopSupport):
    """Counts the steps of `fit`. It cannot be resumed."""

    name = "keras"

    def attach(self, module: ModuleType) -> None:
        if module.__name__ != "keras":
            return
        callbacks = module.callbacks.CallbackList
        real_begin = callbacks.on_epoch_begin
        real_end = callbacks.on_train_batch_end
        epoch = 0

        @functools.wraps(real_begin)
        def on_epoch_begin(self: Any, *args: Any, **kwargs: Any) -> Any:
            nonlocal epoch
            epoch = args[0] if args else kwargs["epoch"]
            plan = getattr(self, "params", None) or {}
            if (steps := cells_steps()) and plan.get("steps") and plan.get("epochs"):
                steps.expect(0, (plan["epochs"] - epoch) * plan["steps"])
            return real_begin(self, *args, **kwargs)

        @functools.wraps(real_end)
        def on_train_batch_end(self: Any, batch: int, logs: Any = None) -> Any:
            result = real_end(self, batch, logs)
            if steps := cells_steps():
                loss = None
                with BestEffort("reading the loss"):
                    loss = float(module.ops.convert_to_numpy(logs["loss"]))
                steps.library_stepped({"epoch": epoch, "batch": batch}, (loss, lambda: _hit_in(self.model)))
            return result

        callbacks.on_epoch_begin = on_epoch_begin
        callbacks.on_train_batch_end = on_train_batch_end


LOOPS = Fits()
