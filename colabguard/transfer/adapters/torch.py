"""Modules, optimizers, schedulers, scalers, loaders and compiled code.

torch's own `__getstate__` methods are written for checkpoints. They drop hooks, the scheduler's
patch of `optimizer.step` and a scaler's current scale, so these cross by their raw attributes.
"""

from __future__ import annotations

import inspect
import sys
from collections import OrderedDict
from typing import Any

import torch

from colabguard.transfer.adapters.stdlib import shared_or_copied
from colabguard.transfer.facets import ATTRIBUTES, Attributes, own_dict
from colabguard.transfer.handling import BOUND, Handling
from colabguard.transfer.instances import fill, new, protocol_authors, raw

_CHECKPOINT_MINDED = {"torch", "lightning", "pytorch_lightning", "lightning_fabric", "accelerate"}


def _raw_unless_customised(attributes: Attributes = ATTRIBUTES, make: Any = new) -> Any:
    def handling(cls: type) -> Handling | None:
        if protocol_authors(cls) - _CHECKPOINT_MINDED:
            return None
        return raw(cls, attributes, make)

    return handling


def new_optimizer(cls: Any) -> Any:
    """`Optimizer.__init__` wraps its class's `step` on first use, to run the step hooks."""
    optimizer = new(cls)
    torch.optim.Optimizer._patch_step_function(optimizer)
    return optimizer


def new_pretrained(cls: Any) -> Any:
    """`PreTrainedModel.__init__` enters its class in a table, without which `hidden_states` is None."""
    table = getattr(sys.modules["transformers.modeling_utils"], "_CAN_RECORD_REGISTRY", None)
    if table is not None:
        dict.__setitem__(table, str(cls), cls._can_record_outputs)
    return new(cls)


class ScalerAttributes(Attributes):
    """Between `step` and `update`, a scaler files its optimizers under their ids."""

    def content(self, obj: Any) -> Any:
        content = super().content(obj)
        if states := content.get("_per_optimizer_states"):
            content["_per_optimizer_states"] = type(states)(states.default_factory)
        return content


class LightningAttributes(Attributes):
    """A `fit` that ends early leaves a table of the metrics by their ids. It is made again on need."""

    def local(self, obj: Any) -> dict[str, Any]:
        return {"_metric_attributes": None}


class IdleWorkers:
    """In place of the iterator that a loader with `persistent_workers` keeps between epochs.

    Starting workers draws a seed that reusing them does not, so the generator is put back.
    """

    def _reset(self, loader: Any) -> None:
        generator = loader.generator or torch.default_generator
        state = generator.get_state()
        loader._iterator = loader._get_iterator()
        generator.set_state(state)
        loader._iterator._reset(loader)


class LoaderAttributes(Attributes):
    def local(self, obj: Any) -> dict[str, Any]:
        return {"_iterator": None if own_dict(obj).get("_iterator") is None else IdleWorkers()}


def _compile_options(context: Any) -> dict[str, Any] | None:
    """The arguments of the `torch.compile` call that made a Dynamo context."""
    backend = context.callback
    while not hasattr(backend, "compiler_name") or type(backend).__module__ != "torch":
        inner = (
            getattr(backend, name, None)
            for name in ("_torchdynamo_orig_backend", "_torchdynamo_orig_callable")
        )
        if (backend := next(filter(None, inner), None)) is None:
            return None
    fullgraph = getattr(context, "fullgraph", None)
    if fullgraph is None:
        fullgraph = getattr(context.callback._torchdynamo_orig_callable, "_one_graph", False)
    options = {"fullgraph": fullgraph, "dynamic": backend.dynamic}
    if hasattr(backend, "compiler_fn"):
        known = backend.compiler_name in torch.compiler.list_backends(())
        return options | {
            "backend": backend.compiler_name if known else backend.compiler_fn,
            **backend.kwargs,
        }
    return options | {"options": dict(backend.config) or None}


def reduce_compiled(function: Any) -> Any:
    """A function from `torch.compile` is compiled again on the other side."""
    context = inspect.getclosurevars(function).nonlocals.get("self")
    original = function._torchdynamo_orig_callable
    if type(context).__name__ == "DisableContext":
        return torch.compiler.disable, (original,)
    options = _compile_options(context) if hasattr(context, "callback") else None
    return None if options is None else (new_compiled, (original, options))


def new_compiled(original: Any, options: dict[str, Any]) -> Any:
    return torch.compile(original, **options)


class WrapperAttributes(Attributes):
    """The hooks of a compiled module's wrapper. The rest of it is rebuilt by compiling."""

    def view(self, obj: Any) -> Any:
        return {name: value for name, value in own_dict(obj).items() if type(value) is OrderedDict}

    def views(self, objects: Any, baseline: Any) -> list[Any]:
        return list(map(self.view, objects))

    def content(self, obj: Any) -> Any:
        return self.view(obj)

    def apply(self, obj: Any, content: Any) -> None:
        own_dict(obj).update(content)

    def edges(self, obj: Any, view: Any) -> Any:
        return [(("attr", "_modules"), obj._modules), *super().edges(obj, view)]


def _reduce_compiled_module(writer: Any, module: Any) -> Any:
    options = _compile_options(module.dynamo_ctx)
    if options is None:
        return module.__reduce__()
    state = [(WRAPPER, WRAPPER.content(module) | {"_modules": module._modules})]
    return new_compiled, (module._orig_mod, options), state, None, None, fill


WRAPPER = WrapperAttributes()
HANDLINGS: dict[str, Any] = {
    "torch.nn.modules.module.Module": _raw_unless_customised(),
    "torch.nn.modules.module._WrappedHook": _raw_unless_customised(),
    "torch.utils.hooks.RemovableHandle": _raw_unless_customised(),
    "torch.optim.optimizer.Optimizer": _raw_unless_customised(make=new_optimizer),
    "transformers.modeling_utils.PreTrainedModel": _raw_unless_customised(make=new_pretrained),
    "accelerate.optimizer.AcceleratedOptimizer": _raw_unless_customised(),
    # Around `forward` under mixed precision. It refuses pickle, to keep itself out of saved models.
    "accelerate.utils.operations.ConvertOutputsToFp32": raw,
    "lightning.pytorch.core.module.LightningModule": _raw_unless_customised(LightningAttributes()),
    "pytorch_lightning.core.module.LightningModule": _raw_unless_customised(LightningAttributes()),
    "torch.amp.grad_scaler.GradScaler": _raw_unless_customised(ScalerAttributes()),
    "torch.utils.data.dataloader.DataLoader": _raw_unless_customised(LoaderAttributes()),
    "torch.utils.data.dataloader._BaseDataLoaderIter": BOUND,
    "torch._dynamo.eval_frame.OptimizedModule": Handling(_reduce_compiled_module, (WRAPPER,)),
    "torch.jit._script.ScriptModule": BOUND,
    "torch._C.Generator": shared_or_copied("torch", "default_generator"),
}
